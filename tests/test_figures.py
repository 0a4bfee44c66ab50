"""Every measured figure in the README and the manual comes from a stored row."""

import re
import shutil

import pytest
import record_benchmark
import benchmark_models
import report_benchmarks
import update_figures
from PIL import Image

from nbhelpers import Results, passed

# A time, a speed-up, a rate, a score, or a table's cell that is a decimal number.
FIGURE = re.compile(
    r"\d[\d,.]* (?:ms|milliseconds|us|replies|images a|tokens a)\b|\b\d+(?:\.\d+)?x(?![\dA-Z])"
    r"|\d\.\d+%|\| \**\d+\.\d+\** \||(?<!\w)(?:against|mAP is|took) \d"
)


@pytest.mark.parametrize("page", update_figures.PAGES, ids=lambda page: page.name)
def test_figures_are_those_of_the_stored_rows(page):
    text = page.read_text(encoding="utf-8")
    assert text == update_figures.updated(text), "run scripts/update_figures.py"
    assert FIGURE.findall(update_figures.BLOCK.sub("", text)) == []


@pytest.mark.parametrize("text", ["3.92 ms", "by 1.10x.", "4x NeMo", "| **10.9** |", "10.7%"])
def test_a_typed_figure_would_be_found(text):
    assert FIGURE.search(text)


def test_every_race_passed_its_check():
    files = list(update_figures.RECORDED.glob("*/*.json"))
    assert files and all(passed(row) for path in files for row in Results.load(path).rows)


def test_a_second_run_of_a_race_is_refused(tmp_path):
    for name in ("resnet50.json", "resnet50_again.json"):
        shutil.copy(report_benchmarks.TUNED_FOLDER / "resnet50.json", tmp_path / name)
    with pytest.raises(ValueError, match=r"resnet50_again\.json is not named after a model"):
        report_benchmarks.load(tmp_path)


def made_up(name, compiled_ms, engine_ms, searched=report_benchmarks.CONTENDERS):
    times = {"eager": 8.0, "torch.compile": compiled_ms, "tensorrt": engine_ms}
    rows = [{"backend": key, "median_ms": ms, "spread": 0.02} for key, ms in times.items() if ms]
    rows += [row | {"steps": [], "rules": []} for row in rows if row["backend"] in searched]
    return report_benchmarks.Benchmark(name, rows)


@pytest.mark.parametrize(
    ("engine_ms", "searched", "winner"),
    [
        (0.9, report_benchmarks.CONTENDERS, "tensorrt"),
        (1.1, report_benchmarks.CONTENDERS, "torch.compile"),
        (0.99, report_benchmarks.CONTENDERS, None),
        (0.5, ["tensorrt"], None),
        (0.5, [], "tensorrt"),
        (None, [], None),
    ],
)
def test_a_win_needs_a_clear_margin_and_the_same_help_for_both(engine_ms, searched, winner):
    assert made_up("resnet34", 1.0, engine_ms, searched).winner == winner


def test_the_sentences_follow_the_races(monkeypatch):
    unseen = [made_up("minilm", 4, 1), made_up("resnet34", 1, 2), made_up("bert_base", 1, None, [])]
    monkeypatch.setattr(update_figures, "unseen_races", lambda: unseen)
    monkeypatch.setattr(update_figures, "tuned_races", lambda: [made_up("vgg16", 1, 4)])
    headline = update_figures.headline()
    assert "wins 1 of 2 races, and the geometric mean of the ratios is 1.41x" in headline
    assert "0 of 1 convolutional networks and 1 of 1 transformers" in headline
    assert "wins 0 of 1, with a mean of 0.25x" in headline
    assert re.findall(r"[\d.]+x", update_figures.choosing()) == ["2.00x", "1.41x", "8.00x"]
    limits = update_figures.race_limits()
    assert "no ratio, for BERT-base." in limits and "earlier search" not in limits
    del unseen[0].rows[-1]["rules"]
    assert "1 of the 4 races had an earlier search" in update_figures.race_limits()


def test_the_chart_is_of_the_stored_races():
    every = update_figures.unseen_races() + update_figures.tuned_races()
    with Image.open(update_figures.CHART) as chart:
        assert chart.info["Description"] == report_benchmarks.ratios_in_words(every)


def test_the_script_repeats_each_stored_race_into_its_own_file(monkeypatch):
    monkeypatch.setattr(record_benchmark.machine, "gpu", lambda: "a card")
    monkeypatch.setattr(record_benchmark, "find_spec", lambda name: True)
    for path in update_figures.RECORDED.glob("*/*.json"):
        coco = ["--coco", "boxes", "images"] if path.stem == "detr" else []
        assert record_benchmark.arguments([path.stem, *coco]).out == path
        rows, model = Results.load(path).rows, benchmark_models.MODELS[path.stem]
        assert {row["batch"] for row in rows} == {model.batch}
        assert any("steps" in row for row in rows) == bool(model.search_seconds)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("resnet34", "needs a GPU"),
        ("resnet34 --backend eager", "give --out"),
        ("resnet34 --batch-size 0 --out race.json", "1 or more"),
        ("resnet34 --backend eager --out absent/race.json", "a folder that exists"),
        ("detr", "needs --coco"),
    ],
)
def test_no_other_run_replaces_a_stored_race(flags, cause, monkeypatch, capsys):
    monkeypatch.setattr(record_benchmark.machine, "gpu", lambda: None)
    with pytest.raises(SystemExit):
        record_benchmark.arguments(flags.split())
    assert cause in capsys.readouterr().err
