"""Every measured figure in the README and the manual comes from a stored row."""

import json
import re
import shutil

import benchmark_models
import pytest
import record_benchmark
import update_figures
from figures import chart, model_benchmarks, recordings, tasks, whole_jobs
from figures.recordings import NotRecorded, Recording
from PIL import Image
from report_benchmarks import CONTENDERS, TUNED_FOLDER, Benchmark, load, summary

from nbhelpers import Results, failed_row, passed

BENCHMARK_FILES = sorted(recordings.RECORDED.glob("*/*.json"))
# A time, a speed-up, a rate, a score, or a table's cell that is a decimal number.
FIGURE = re.compile(
    r"\d[\d,.]* (?:ms|milliseconds|us|replies|images a|tokens a|texts a)\b"
    r"|\d \w+/s\b"
    r"|\b\d+(?:\.\d+)?x(?![\dA-Z])"
    r"|\d\.\d+%"
    r"|\| \**\d+\.\d+\** \|"
    r"|(?<!\w)(?:against|mAP is|took) \d"
)
every_page = pytest.mark.parametrize("page", update_figures.PAGES, ids=lambda page: page.name)


@every_page
def test_a_pages_figures_are_those_of_the_stored_rows(page):
    text, problems = update_figures.with_figures(page)
    assert problems == []
    assert text == page.read_text(encoding="utf-8"), "run scripts/update_figures.py"


@every_page
def test_no_figure_is_typed(page):
    prose = update_figures.BLOCK.sub("", page.read_text(encoding="utf-8"))
    assert FIGURE.findall(prose) == []


@pytest.mark.parametrize(
    "text", ["3.92 ms", "by 1.10x.", "4x NeMo", "| **10.9** |", "10.7%", "900 texts/s"]
)
def test_a_typed_figure_would_be_found(text):
    assert FIGURE.search(text)


def test_every_block_is_on_some_page():
    text = "\n".join(page.read_text(encoding="utf-8") for page in update_figures.PAGES)
    assert set(update_figures.BLOCK.findall(text)) == update_figures.BLOCKS.keys()


def test_the_chart_is_of_the_stored_benchmarks():
    benchmarks = model_benchmarks.unseen_benchmarks() + model_benchmarks.tuned_benchmarks()
    with Image.open(update_figures.CHART) as image:
        assert image.info["Description"] == chart.ratios_in_words(benchmarks)


def image_row(label, median_ms, **fields):
    return {
        "label": label,
        "model": "ResNet-50",
        "backend": "tensorrt",
        "precision": "fp16",
        "batch": 100,
        "scope": whole_jobs.FILES_TO_SCORES,
        "median_ms": median_ms,
        "per_second": 100_000 / median_ms,
        **fields,
    }


@pytest.fixture
def record_images(tmp_path, monkeypatch):
    """Return a function that stores rows as notebook 12's recording, the only one there is."""
    monkeypatch.setattr(recordings, "RECORDED", tmp_path)
    return lambda *rows: Results(list(rows), machine={}).save(tmp_path / "12_images.json")


def test_rows_that_lose_or_fail_stay_in_the_table(record_images):
    record_images(
        image_row(whole_jobs.DATALOADER, 100, note="3 workers"),
        image_row("Slower", 200),
        image_row("Quick but wrong", 10, status="wrong"),
        failed_row("Broken", "tensorrt", "no memory", batch=100, scope=whole_jobs.FILES_TO_SCORES)
        | {"model": "ResNet-50"},
    )
    lines = whole_jobs.image_files().splitlines()
    assert lines[3:6] == [
        "| Slower | 500 | 0.50x |",
        "| Quick but wrong | wrong |  |",
        "| Broken | failed |  |",
    ]


def test_a_wrong_row_is_never_the_fastest(record_images):
    record_images(image_row("Right", 100), image_row("Wrong", 10, status="wrong"))
    assert Recording("12").fastest()["label"] == "Right"
    with pytest.raises(NotRecorded, match="no row that passed its check with label='Wrong'"):
        Recording("12").fastest(label="Wrong")


def test_a_missing_row_note_or_recording_is_named(record_images):
    record_images(image_row("Only this", 100))
    with pytest.raises(NotRecorded, match=r"notebook 12 has no row .*DataLoader, eager FP16"):
        whole_jobs.image_files()
    with pytest.raises(NotRecorded, match="no row 'And this'"):
        Recording("12").rows("Only this", "And this")
    with pytest.raises(NotRecorded, match="no note 'load'"):
        Recording("12").note("load")
    with pytest.raises(NotRecorded, match="notebook 14 has no recording"):
        whole_jobs.whole_jobs()


@pytest.mark.parametrize(
    ("name", "cause"), [("whisper", "15 has no recording"), ("absent", "no block named absent")]
)
def test_a_block_that_cannot_be_written_keeps_no_old_figure(name, cause, record_images, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"Before\n<!-- figures: {name} -->\n\n9.99x\n\n<!-- end -->\nAfter\n")
    text, (problem,) = update_figures.with_figures(page)
    assert text == f"Before\n<!-- figures: {name} -->\n<!-- end -->\nAfter\n"
    assert cause in problem


@pytest.fixture
def record_task(tmp_path, monkeypatch):
    """Return a function that stores one task's file, as measured on the given GPU."""
    monkeypatch.setattr(tasks, "FOLDER", tmp_path)
    job = {"items": 64, "per_second": 300, "library_per_second": 400, "library_batch": 8}
    record = {
        "model": "tiny",
        "task": "embedding",
        "library": "encode",
        "seconds": {"save": 30, "predict": 2, "server start": 4},
        "errors": {"predict": 0.001, "serve": 0.002},
        "jobs": {"sentences": job | {"error": 0.003}},
    }

    def store(gpu):
        (tmp_path / "tiny.json").write_text(json.dumps(record | {"machine": {"gpu": gpu}}))

    return store


def test_a_task_shows_its_ratio_its_largest_error_and_its_steps(record_task):
    record_task("a GPU")
    lines = tasks.tasks().splitlines()
    assert "| tiny | 64 sentences | `encode`, batch 8 | 400 | 300 | **0.8x** |" in lines
    assert "| tiny | 3.0e-03 | 30.0 | 2.00 | 4.00 |" in lines


def test_tasks_need_a_file_from_a_gpu(record_task):
    with pytest.raises(NotRecorded, match="has no file"):
        tasks.tasks()
    record_task(None)
    with pytest.raises(NotRecorded, match=r"tiny\.json was not measured on a GPU"):
        tasks.tasks()


def test_every_model_benchmark_passed_its_check():
    assert BENCHMARK_FILES
    assert all(passed(row) for path in BENCHMARK_FILES for row in Results.load(path).rows)


def test_a_second_run_of_a_benchmark_is_refused(tmp_path):
    for name in ("resnet50.json", "resnet50_again.json"):
        shutil.copy(TUNED_FOLDER / "resnet50.json", tmp_path / name)
    with pytest.raises(ValueError, match=r"resnet50_again\.json is not named after a model"):
        load(tmp_path)


def made_up(name, compiled_ms, engine_ms, searched=CONTENDERS):
    times = {"eager": 8.0, "torch.compile": compiled_ms, "tensorrt": engine_ms}
    rows = [{"backend": key, "median_ms": ms, "spread": 0.02} for key, ms in times.items() if ms]
    rows += [row | {"steps": []} for row in rows if row["backend"] in searched]
    return Benchmark(name, rows)


@pytest.mark.parametrize(
    ("engine_ms", "searched", "winner"),
    [
        (0.9, CONTENDERS, "tensorrt"),
        (1.1, CONTENDERS, "torch.compile"),
        (0.99, CONTENDERS, None),
        (0.5, ["tensorrt"], None),
        (0.5, [], "tensorrt"),
        (None, [], None),
    ],
)
def test_a_win_needs_a_clear_margin_and_the_same_help_for_both(engine_ms, searched, winner):
    assert made_up("resnet34", 1.0, engine_ms, searched).winner == winner


def test_the_sentences_follow_the_benchmarks(monkeypatch):
    unseen = [
        made_up("minilm", compiled_ms=4, engine_ms=1),
        made_up("resnet34", compiled_ms=1, engine_ms=2),
        made_up("bert_base", compiled_ms=1, engine_ms=None, searched=[]),
    ]
    tuned = [made_up("vgg16", compiled_ms=1, engine_ms=4)]
    monkeypatch.setattr(model_benchmarks, "unseen_benchmarks", lambda: unseen)
    monkeypatch.setattr(model_benchmarks, "tuned_benchmarks", lambda: tuned)

    headline = model_benchmarks.models_alone()
    assert re.findall(r"[\d.]+x", headline) == ["1.41x", "0.25x"]
    assert "faster on 1 of 2" in headline
    assert "0 of 1 convolutional networks and 1 of 1 transformers" in summary(unseen)
    assert re.findall(r"[\d.]+x", model_benchmarks.choosing()) == ["2.00x", "1.41x", "8.00x"]
    assert "no ratio, for BERT-base." in model_benchmarks.benchmark_gaps()


@pytest.mark.parametrize("path", BENCHMARK_FILES, ids=lambda path: path.stem)
def test_the_script_repeats_a_stored_benchmark_into_its_own_file(path, monkeypatch):
    monkeypatch.setattr(record_benchmark.machine, "gpu", lambda: "a GPU")
    monkeypatch.setattr(record_benchmark, "find_spec", lambda name: True)
    coco = ["--coco", "boxes", "images"] if path.stem == "detr" else []
    assert record_benchmark.arguments([path.stem, *coco]).out == path

    rows = Results.load(path).rows
    model = benchmark_models.MODELS[path.stem]
    assert {row["batch"] for row in rows} == {model.batch}
    assert any("steps" in row for row in rows) == bool(model.search_seconds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("resnet34", "needs a GPU"),
        ("resnet34 --backend eager", "give --out"),
        ("resnet34 --batch-size 0 --out other.json", "1 or more"),
        ("resnet34 --backend eager --out absent/other.json", "a folder that exists"),
        ("detr", "needs --coco"),
    ],
)
def test_no_other_run_replaces_a_stored_benchmark(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(record_benchmark.machine, "gpu", lambda: None)
    with pytest.raises(SystemExit):
        record_benchmark.arguments(flags.split())
    assert cause in capsys.readouterr().err
