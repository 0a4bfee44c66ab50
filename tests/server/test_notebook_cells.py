"""The functions that notebook 12 defines, on the files that readers really have."""

import ast
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from trtkit.paths import NOTEBOOKS


def functions_of(notebook, **given):
    """Run a notebook's imports and function definitions alone, with `given` as its variables."""
    names = {}
    for cell in json.loads((NOTEBOOKS / notebook).read_bytes())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not source.startswith("# needs:"):
            kinds = ast.Import | ast.ImportFrom | ast.FunctionDef
            body = [node for node in ast.parse(source).body if isinstance(node, kinds)]
            exec(compile(ast.Module(body, []), notebook, "exec"), names)
    names.update(given)
    return SimpleNamespace(**names)


def paint(path, shade, size=(40, 30)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, shade).save(path, "PNG")
    return path


@pytest.fixture
def job(tmp_path):
    """Return a function that runs notebook 12's job, with a model whose class is the shade."""
    model, worker = tmp_path / "model", SimpleNamespace()
    cells = functions_of(
        "12_batch_pipeline.ipynb",
        BATCH=2,
        NAMES=list(map(str, range(300))),
        model_path=model,
        get_worker=lambda: worker,
        SHORT_SIDE=235,
    )
    client = SimpleNamespace(submit=lambda task, *args, pure: task(*args))

    def run(paths, shift=0):
        model.write_text(str(shift))
        worker.model = cells.checksum(model.read_bytes())
        worker.runner = lambda x: torch.eye(300)[x[:, 0, 0, 0].long() + shift]
        new = sum(cells.submit(client, paths, tmp_path / "out"))
        rows = cells.rows_in(tmp_path / "out").sort_values("file")
        return new, rows.label.fillna("error").tolist()

    return run


def test_each_file_has_one_row_from_todays_file_and_model(job, tmp_path, monkeypatch):
    a, b, c, d, e = paths = [paint(tmp_path / "mine" / f"{n}.png", n) for n in range(5)]
    b.write_bytes(b"broken")
    paint(c, 2, (1, 30_000))
    assert job(paths) == (5, ["0", "error", "error", "3", "4"])

    paint(b, 11), paint(c, 12)
    shutil.copy2(paint(tmp_path / "other.png", 13, (9, 9)), d)
    assert job(paths) == (3, ["0", "11", "12", "13", "4"])

    monkeypatch.chdir(a.parent)
    (tmp_path / "link").symlink_to(a.parent)
    assert job(["0.png", "../mine/1.png", tmp_path / "link" / "2.png", *paths])[0] == 0

    e.unlink()
    assert job(paths[:4]) == (0, ["0", "11", "12", "13"])
    before = {path: path.read_bytes() for path in a.parent.iterdir()}
    assert job(paths, shift=100) == (5, ["100", "111", "112", "113", "error"])
    assert {path: path.read_bytes() for path in a.parent.iterdir()} == before
