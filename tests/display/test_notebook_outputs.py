"""What notebooks 10 and 12 hand to the reader: a labelled picture, and a file of results."""

import ast
import csv

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
import torch

from trtkit.paths import NOTEBOOKS


def function_of(notebook, name):
    cells = nbformat.read(NOTEBOOKS / notebook, 4).cells
    (source,) = (cell.source for cell in cells if f"def {name}(" in cell.source)
    body = [node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    names = {"plt": plt}
    exec(compile(ast.Module(body, []), notebook, "exec"), names)
    return names[name]


def labels_of(boxes):
    draw_box = function_of("10_detection.ipynb", "draw_box")
    figure, axis = plt.subplots()
    axis.set(xlim=(0, 100), ylim=(100, 0))
    for box in boxes:
        draw_box(axis, {"bbox": box, "name": "person", "score": 0.9}, "gold")
    plt.close(figure)
    return axis.texts


def test_in_a_crowd_each_label_stays_at_a_corner_of_its_box():
    boxes = [(40 + n / 4, 40, 10, 20) for n in range(12)]
    for label, (left, top, width, height) in zip(labels_of(boxes), boxes, strict=True):
        x, y = label.get_position()
        assert x in (left, left + width)
        assert y in (top, top + height)


def test_the_labels_of_two_small_boxes_do_not_hide_each_other():
    first, second = labels_of([(50, 50, 2, 2), (50, 50, 3, 2)])
    assert not first.get_window_extent().padded(-1).overlaps(second.get_window_extent())


def test_the_labels_file_has_every_row_and_each_failures_reason(tmp_path):
    rows = [
        {"file": '/a, "b"\né.jpg', "class": 285, "label": "Egyptian cat", "score": -0.5},
        {"file": "/not-utf-8-\udcff.jpg", "error": "It is damaged, or cut short."},
    ]
    save_labels = function_of("12_batch_pipeline.ipynb", "save_labels")
    path = save_labels(pd.DataFrame(rows, dtype=object), tmp_path / "labels.csv")
    with path.open(encoding="utf-8-sig", newline="") as file:
        good, failed = csv.DictReader(file)
    assert good == {key: str(value) for key, value in rows[0].items()} | {"error": ""}
    assert failed["file"] == r"/not-utf-8-\udcff.jpg"
    assert failed["error"] == rows[1]["error"]


def test_the_audit_allows_rounding_near_zero_and_no_wrong_score():
    require_close = function_of("12_batch_pipeline.ipynb", "require_close")
    scores = torch.linspace(-2, 8, 1001)
    require_close(scores + 0.07, scores)
    for wrong in (scores + 0.2, scores.index_fill(0, torch.tensor(200), 0.6)):
        with pytest.raises(AssertionError):
            require_close(wrong, scores)
