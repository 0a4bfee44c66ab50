import csv
import itertools
import json

import pytest
import torch

from nbhelpers import NbhelpersError, Results, Trial
from trtkit.paths import DATA


def row(label, ms=1.0, **fields):
    base = {"backend": "eager", "precision": "fp32", "batch": 1, "scope": "on device"}
    return {"label": label, "median_ms": ms, **base, **fields}


def test_a_row_joins_timing_check_and_backend():
    model = torch.nn.Linear(4, 2).bfloat16()
    x = torch.randn(3, 4).bfloat16()
    results = Results(model="linear")
    for _ in range(2):  # running a cell again replaces its row
        Trial(results, model, x).run("mine", model, repetitions=3)
    (found,) = results.rows
    wanted = {"model": "linear", "backend": "eager", "precision": "bf16", "batch": 3, "error": 0}
    assert wanted.items() <= found.items()
    assert found["samples"] == 3


def test_a_wrong_answer_raises_is_kept_and_has_no_speedup(tmp_path):
    results = Results()
    x = torch.ones(2)
    results.add(row("base"))
    with pytest.raises(AssertionError, match="NaN"):
        Trial(results, None, x, expected=x).run("bad", lambda x: x * torch.nan, repetitions=1)
    with pytest.raises(NbhelpersError, match="did not pass"):
        results.speedup(results.row("bad"), results.row("base"))
    results.save(tmp_path / "r.json")
    assert Results.load(tmp_path / "r.json").row("bad")["status"] == "wrong"


def test_an_answer_that_is_wrong_only_now_and_then_is_caught():
    results = Results()
    x = torch.ones(2)
    calls = itertools.count(1)
    trial = Trial(results, None, x, expected=x)
    with pytest.raises(AssertionError, match="DIFFERS"):
        trial.run("racy", lambda x: x * bool(next(calls) % 7), repetitions=1)
    assert results.row("racy")["status"] == "wrong"


@pytest.mark.parametrize("change", [{"batch": 8}, {"scope": "with host copies"}, {"model": "m2"}])
def test_unlike_rows_have_no_ratio(change):
    results = Results()
    for each in (row("slow", 6.0), row("fast", 2.0), row("other", **change)):
        results.add(each)
    assert results.speedup(results.row("fast"), results.row("slow")) == 3
    with pytest.raises(NbhelpersError, match=f"differ in {next(iter(change))}"):
        results.speedup(results.row("other"), results.row("slow"))


def test_rows_of_two_machines_never_mix(tmp_path):
    live = Results()
    live.add(row("a"))
    live.save(tmp_path / "r.json")
    recorded = Results.load(tmp_path / "r.json")
    with pytest.raises(NbhelpersError, match="other results"):
        live.speedup(live.row("a"), recorded.row("a"))
    with pytest.raises(NbhelpersError, match="no new rows"):
        recorded.add(row("b"))


def test_a_schema_1_file_opens_whole(tmp_path):
    rows = [row("é", model="m", extra=[1])]
    stored = {"schema": 1, "machine": {"gpu": None, "rack": 4}, "rows": rows, "theirs": {"a": 1}}
    (tmp_path / "in.json").write_text(json.dumps(stored), encoding="utf-8-sig")
    Results.load(tmp_path / "in.json").save(tmp_path / "out.json")
    assert stored.items() <= json.loads((tmp_path / "out.json").read_text()).items()


@pytest.mark.parametrize("path", sorted((DATA / "recorded").rglob("*.json")), ids=lambda p: p.stem)
def test_recordings_open_and_name_their_gpu(path):
    assert Results.load(path).machine["gpu"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "Expecting value"),
        ("[]", "no schema"),
        ('{"schema": 2}', "upgrade"),
        ('{"schema": 1, "machine": {}}', "no rows"),
        ('{"schema": 1, "machine": {}, "rows": [{"label": "a"}]}', "lacks model"),
    ],
)
def test_bad_files_are_named(tmp_path, text, said):
    (tmp_path / "r.json").write_text(text)
    with pytest.raises(NbhelpersError, match=rf"r\.json.*{said}"):
        Results.load(tmp_path / "r.json")


def test_csv_keeps_formulas_as_text(tmp_path):
    results = Results(model="=1+1")
    results.add(row('a,"b"\nc', delta=-1.5))
    results.save_csv(tmp_path / "r.csv")
    with (tmp_path / "r.csv").open(newline="") as file:
        (read,) = csv.DictReader(file)
    assert read["model"] == "'=1+1"
    assert read["label"] == 'a,"b"\nc'
    assert read["delta"] == "-1.5"


def test_an_older_unchecked_row_gets_its_field(tmp_path):
    rows = [row("a", model="m", checked="UNCHECKED: why"), row("b", model="m", checked="a call")]
    (tmp_path / "r.json").write_text(json.dumps({"schema": 1, "machine": {}, "rows": rows}))
    assert [r.get("unchecked") for r in Results.load(tmp_path / "r.json").rows] == [True, None]
