"""The manual's table of races is the one that the recorded rows give."""

import runpy
from pathlib import Path

import pytest

from nbhelpers import Results, passed

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def script():
    return runpy.run_path(str(ROOT / "scripts/report_races.py"))


def test_the_manual_quotes_the_recorded_races(script):
    manual = (ROOT / "docs/benchmarks.md").read_text(encoding="utf-8")
    assert script["report"](script["load"]()) in manual
    files = list(script["FOLDER"].glob("*.json"))
    assert files and all(passed(row) for path in files for row in Results.load(path).rows)


@pytest.mark.parametrize(
    ("engine_ms", "searched", "winner"),
    [(0.9, True, "tensorrt"), (1.1, True, "torch.compile"), (0.99, True, None), (0.5, False, None)],
)
def test_a_win_needs_a_clear_margin_and_a_search_for_both(script, engine_ms, searched, winner):
    rival = {"backend": "torch.compile", "median_ms": 1.0, "spread": 0.02}
    engine = {"backend": "tensorrt", "median_ms": engine_ms, "spread": 0.0, "steps": []}
    rows = [engine, rival | {"steps": []} if searched else rival]
    assert script["Race"]("model", rows).winner == winner
