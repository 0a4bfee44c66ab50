"""The files of the engine cache, and those beside a saved plan. None of this needs TensorRT."""

import json
import os
import subprocess
import sys

import pytest
from filelock import FileLock

from trtkit.errors import BadInput
from trtkit.paths import cache_folder
from trtkit.runtime import cache_files
from trtkit.runtime.plan import Plan

METADATA = {"source": "m.onnx", "precision": "fp16", "tensorrt": "1", "gpu": None, "shapes": {}}


def add_entry(digit, size=100):
    plan = Plan(bytes(size), METADATA)
    return plan.save(cache_folder("engines", digit * 32 + ".plan"))


def test_clearing_deletes_only_what_the_cache_wrote(run):
    entry = add_entry("a")
    kernels = entry.with_suffix(".kernels")
    kernels.write_bytes(b"kernels")
    users_plan = Plan(b"mine", METADATA).save(entry.with_name("mine.plan"))
    other_names = ["mine.kernels", ".mine.partial"]
    for name in other_names:
        entry.with_name(name).write_bytes(b"mine")

    status, printed = run("cache --clear")

    assert status == 0
    assert "Deleted 1 plans" in printed
    assert not entry.exists()
    assert not kernels.exists()
    assert users_plan.read_bytes() == b"mine"
    assert entry.with_name("mine.plan.json").exists()
    for name in other_names:
        assert entry.with_name(name).read_bytes() == b"mine"


def test_clearing_spares_a_plan_that_is_being_worked_on():
    entry = add_entry("a")
    with FileLock(entry.with_suffix(".lock")):
        assert cache_files.clear() == 0
    assert entry.exists()


def test_trimming_deletes_what_was_used_longest_ago(monkeypatch):
    monkeypatch.setenv("NBHELPERS_CACHE_GB", "0.0025")
    oldest, older, newest = [add_entry(digit, size=1_000_000) for digit in "abc"]
    os.utime(oldest, (1, 1))
    os.utime(older, (2, 2))

    cache_files.trim(keep=newest)

    assert not oldest.exists()
    assert older.exists()
    assert newest.exists()


def test_listing_the_cache_loads_nothing_heavy():
    add_entry("a")
    code = (
        "import sys; from nbhelpers.course.cli import main; main(['cache']); "
        "print({'torch', 'numpy', 'onnx', 'tensorrt', 'tensorrt_rtx'} & set(sys.modules))"
    )
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert lines[0].startswith("m.onnx: fp16")
    assert lines[-1] == "set()"


@pytest.mark.parametrize("content", ['{"labels": ["cat"]}', '{"schema": 1}', "[]", "not JSON"])
def test_saving_a_plan_never_replaces_another_json_file(tmp_path, content):
    users_file = tmp_path / "model.json"
    users_file.write_text(content)

    with pytest.raises(BadInput, match=r"model\.json is not a plan's metadata"):
        Plan(b"plan").save(tmp_path / "model")

    assert users_file.read_text() == content
    assert not (tmp_path / "model").exists()


def test_saving_a_plan_replaces_an_earlier_plans_metadata(tmp_path):
    Plan(b"first").save(tmp_path / "model")
    Plan(b"the second").save(tmp_path / "model")
    metadata = json.loads((tmp_path / "model.json").read_text())
    assert metadata["bytes"] == len(b"the second")
