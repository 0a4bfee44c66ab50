"""`nbhelpers predict` keeps its input's order, and writes all of its output or none."""

import csv
import json
import runpy
import shutil

import numpy as np
import pytest
from task_models import WORDS

from nbhelpers import NbhelpersError
from nbhelpers.vision import PHOTOS
from trtkit.deploy.predict_inputs import read_texts
from trtkit.deploy.predict_outputs import all_or_nothing

TEXTS = ["the cat sleeps", " ".join(WORDS * 2), "", "=1+1, a dog runs", "café\u2028river"]


def predict(folder, items):
    return runpy.run_path(str(folder / "run.py"))["model"].predict(items)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_each_line_gets_its_vector_and_long_ones_are_counted(task_folder, run, tmp_path):
    folder = task_folder("embedder")[1]
    texts = TEXTS * 120  # more than one chunk
    (tmp_path / "texts.txt").write_bytes(("\r\n".join(texts) + "\r\n").encode("utf-8-sig"))
    status, said = run(f"predict {folder} texts.txt --out vectors.npy")
    assert status == 0, said
    assert "Truncated to 32 tokens: 120 of the texts" in said
    np.testing.assert_allclose(np.load(tmp_path / "vectors.npy"), predict(folder, texts), atol=1e-6)


def test_a_text_stays_text_in_csv_and_whole_in_json_lines(task_folder, run, tmp_path):
    folder = task_folder("text_classifier")[1]
    lines = [json.dumps({"id": 1, "text": text}) for text in TEXTS]
    (tmp_path / "texts.jsonl").write_text("\n".join(lines))
    for name in ("out.csv", "out.jsonl"):
        assert run(f"predict {folder} texts.jsonl --out {name}")[0] == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [row["input"] for row in rows] == TEXTS
    assert [row["label"] for row in rows] == [answer["label"] for answer in predict(folder, TEXTS)]
    table = read_csv(tmp_path / "out.csv")
    assert list(table[0]) == ["input", "label", "score", "error"]
    assert table[3]["input"] == "'=1+1, a dog runs"
    assert [float(row["score"]) for row in table] == [row["score"] for row in rows]


def test_pairs_are_read_from_csv(task_folder, run, tmp_path):
    folder = task_folder("reranker")[1]
    (tmp_path / "pairs.csv").write_text('text_pair,text\n"a cat,\nsleeps",how many\n')
    assert run(f"predict {folder} pairs.csv --out out.csv")[0] == 0
    (row,) = read_csv(tmp_path / "out.csv")
    pair = ("how many", "a cat,\nsleeps")
    assert json.loads(row["input"]) == list(pair)
    assert float(row["score"]) == pytest.approx(predict(folder, [pair])[0]["score"])


def test_an_unreadable_image_gets_an_error_and_the_rest_go_on(task_folder, run, tmp_path):
    folder = task_folder("image_classifier")[1]
    (tmp_path / "photos").mkdir()
    shutil.copy(PHOTOS[0], tmp_path / "photos/a.png")
    (tmp_path / "photos/b.jpg").write_bytes(b"no image")
    status, said = run(f"predict {folder} photos {PHOTOS[2]} --out out.csv")
    assert status == 0
    assert "Unreadable: 1" in said
    first, broken, last = read_csv(tmp_path / "out.csv")
    assert "is not an image" in broken["error"]
    assert broken["label"] == ""
    expected = predict(folder, [PHOTOS[0], PHOTOS[2]])
    assert float(first["score"]) == pytest.approx(expected[0]["score"])
    assert float(last["score"]) == pytest.approx(expected[1]["score"])


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", b"caf\xe9", "not UTF-8"),
        ("a.txt", "cat".encode("utf-16-le"), "as UTF-16 does"),
        ("a.csv", b"id;text\n1;cat\n", "needs commas"),
        ("a.csv", b"text\na cat, a dog\n", "Line 2 of .* has 2 columns"),
        ("a.csv", b'text\n"a cat\nb\n', "is not CSV"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 3}\n', "Line 2 of .* needs a string"),
        ("a.jsonl", b"[\n", "Line 1 of .* is not JSON"),
        ("a.pdf", b"cat", "not a .txt"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_with_the_cause(tmp_path, name, content, said):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(NbhelpersError, match=said):
        list(read_texts([tmp_path / name]))


@pytest.mark.parametrize(
    ("out", "said"), [("texts.csv", "is what this command reads"), ("a.npy", ".csv or .jsonl")]
)
def test_an_unusable_output_is_refused(task_folder, run, tmp_path, out, said):
    (tmp_path / "texts.csv").write_text("text\ncat\n")
    status, printed = run(f"predict {task_folder('text_classifier')[1]} texts.csv --out {out}")
    assert status == 1
    assert said in printed
    assert (tmp_path / "texts.csv").read_text() == "text\ncat\n"


def test_until_a_run_ends_its_folder_holds_only_the_old_output(tmp_path):
    out = tmp_path / "out" / "vectors.npy"
    out.parent.mkdir()
    out.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), all_or_nothing(out) as file:
        file.write(b"half")
        file.flush()
        assert list(out.parent.iterdir()) == [out]
        raise KeyboardInterrupt
    assert out.read_bytes() == b"old"


def test_a_stream_reads_only_a_few_chunks_ahead(task_folder):
    pipeline = runpy.run_path(str(task_folder("embedder")[1] / "run.py"))["model"].pipeline
    texts = iter(["cat"] * 100_000)
    next(pipeline.stream(texts))
    assert len(list(texts)) >= 100_000 - 5 * pipeline.chunk_size
