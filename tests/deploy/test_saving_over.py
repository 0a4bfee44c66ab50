"""Saving over a folder costs the user no file, whatever stops the save."""

import errno
import itertools
import os
import resource
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from torch import nn

from nbhelpers import NbhelpersError, benchmark
from nbhelpers.course.cli import main
from trtkit.deploy import folder as on_disk

QUICK = {"device": "cpu", "repetitions": 3, "seconds": 0.01, "backends": []}
MINE = {"Dockerfile": b"FROM x", "kernels-2024-notes.bin": b"cat", "tokenizer/vocab.txt": b"a"}
CHANGES = {"os.rename", "os.link", "os.symlink", "os.remove", "os.rmdir", "os.mkdir"}


def contents(folder):
    """Return every file as a reader of the folder finds it."""
    names = (name for name in on_disk.files_in(folder) if not name.startswith(on_disk.WORK))
    return {name: (folder / name).read_bytes() for name in names}


@pytest.fixture(scope="module")
def versions(tmp_path_factory):
    """Two saves that have some names in common, and some of their own."""
    root = tmp_path_factory.mktemp("versions")
    benchmark(nn.Linear(8, 8), torch.randn(2, 8), save=root / "first", **QUICK)
    shutil.copytree(Path(__file__).parents[1] / "stored/saved_with_ranges", root / "second")
    return root / "first", root / "second"


@pytest.fixture
def saved(versions, tmp_path):
    folder = shutil.copytree(versions[0], tmp_path / "my model")
    for name, content in MINE.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def test_the_users_files_and_requirements_are_kept(saved, dense_onnx, tmp_path):
    with (saved / "requirements.txt").open("a") as file:
        file.write("flask==3.1.0\n")
    (saved / "kernels-2x8.bin").write_bytes(b"compiled for the old engine")
    path, _ = dense_onnx(save_as_external_data=True, location="weights.bin", size_threshold=0)
    assert benchmark(path, torch.randn(2, 16), save=saved, **QUICK).rows[0]["saved"]
    assert contents(saved).items() >= MINE.items()
    assert not {"model.pt2", "kernels-2x8.bin", on_disk.WORK} & set(os.listdir(saved))
    lines = (saved / "requirements.txt").read_text().split()
    assert [line.partition("==")[0] for line in lines].count("torch") == 1
    assert "flask==3.1.0" in lines
    assert main(["verify", str(saved)]) == 0


@pytest.mark.parametrize("name", ["run.py", "check.py", "report.md"])
def test_an_edited_file_and_a_file_of_the_same_name_are_never_replaced(saved, tmp_path, name):
    with (saved / name).open("a") as script:
        script.write("# mine\n")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / name).write_text("mine")
    for folder, said in [(saved, "has been edited"), (tmp_path / "other", "already holds")]:
        before = contents(folder)
        with pytest.raises(NbhelpersError, match=said):
            benchmark(nn.ReLU(), torch.ones(2), save=folder, **QUICK)
        assert contents(folder) == before


@pytest.mark.parametrize("name", ["model.pt2", "_trtkit/runtime/engine.py"])
def test_a_changed_model_or_module_is_never_replaced(saved, name):
    with (saved / name).open("ab") as file:
        file.write(b"# mine\n")
    before = contents(saved)
    with pytest.raises(NbhelpersError, match="Move it away"):
        benchmark(nn.ReLU(), torch.ones(2), save=saved, **QUICK)
    assert contents(saved) == before


def test_a_server_that_the_user_edited_or_brought_is_kept(saved):
    (saved / "server.py").write_text("mine")
    for _ in range(2):  # after the first save, saved.json no longer lists it
        assert benchmark(nn.ReLU(), torch.ones(2), save=saved, **QUICK).rows[0]["saved"]
        assert (saved / "server.py").read_text() == "mine"


def test_an_older_folders_files_are_kept_since_edits_cannot_be_told(versions, tmp_path):
    folder = shutil.copytree(versions[1], tmp_path / "older")
    (folder / "report.md").write_text("mine")
    assert benchmark(nn.ReLU(), torch.ones(2), save=folder, **QUICK).rows[0]["saved"]
    assert (folder / "report.md.old").read_text() == "mine"


def test_a_save_never_replaces_the_file_that_it_reads(versions, tmp_path, run):
    folder = shutil.copytree(versions[1], tmp_path / "kept")
    before, said = contents(folder), "is what this command reads"
    for command in ("build", "bench --device cpu --model"):
        assert said in run(f"{command} kept/model.onnx --precision fp16 --save kept")[1]
    with pytest.raises(NbhelpersError, match=said):
        benchmark(folder / "model.onnx", torch.load(folder / "example.pt")["inputs"], save=folder)
    assert contents(folder) == before


def test_a_failed_backend_or_another_save_under_way_leaves_the_last(saved):
    before, failing = contents(saved), QUICK | {"backends": ["tensorrt"]}
    row = benchmark(nn.ReLU(), torch.ones(2), save=saved, **failing).rows[0]
    assert "left as it was" in row["save_error"]
    with FileLock(saved / on_disk.WORK / "lock"):
        (row,) = benchmark(nn.ReLU(), torch.ones(2), save=saved, **QUICK).rows
    assert not row["saved"]
    assert "Another save" in row["save_error"]
    assert contents(saved) == before


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def full():
    raise OSError(errno.ENOSPC, "No space left on device")


def replace_and_stop(folder, staging, step, stop):
    """In a child that works inside `folder`, stop at one change to the disk, if it comes."""
    pid = os.fork()
    if not pid:
        changes = itertools.count()
        try:
            os.chdir(folder)
            sys.addaudithook(lambda event, _: event in CHANGES and next(changes) == step and stop())
            on_disk.replace_with(Path(), staging)
        finally:
            os._exit(next(changes) > step)
    return os.waitpid(pid, 0)[1] != 0


@pytest.mark.parametrize("stop", [killed, full])
def test_a_save_stopped_at_any_step_leaves_the_old_or_the_new(saved, versions, tmp_path, stop):
    # Each file adds steps. One module of _trtkit stays, as a file in a subfolder.
    skipped = ("check.py", "server.py", "example.pt", "re*", "deploy", "measure", "models")
    fewer = shutil.ignore_patterns(*skipped, "runtime", "__*")
    saved = shutil.copytree(saved, tmp_path / "old", ignore=fewer)
    second = shutil.copytree(versions[1], tmp_path / "new", ignore=fewer)
    old, new, seen = contents(saved), contents(second) | MINE, set()
    for step in itertools.count():
        folder = shutil.copytree(saved, tmp_path / f"{step}/folder")
        staging = shutil.copytree(second, tmp_path / f"{step}/staging")
        if not replace_and_stop(folder, staging, step, stop):
            break
        found = contents(folder)
        assert found in (old, new), step
        beside_the_script = contents((folder / "run.py").resolve().parent)
        assert beside_the_script | MINE == found, step
        seen.add(found == new)
        on_disk.recover(folder)
        assert contents(folder) == found, step
        assert not [p for p in folder.iterdir() if p.is_symlink() or p.name.startswith(".")], step
    assert seen == {False, True}
    assert contents(folder) == new


def test_a_file_system_with_no_links_is_still_saved_to(saved, versions, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "symlink", refuse)
    on_disk.replace_with(saved, shutil.copytree(versions[1], tmp_path / "staging"))
    assert contents(saved) == contents(versions[1]) | MINE


def test_no_room_for_the_model_is_an_error_and_no_abort(saved):
    before, limits = contents(saved), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**25, limits[1]))  # with room for pytest's logs
    try:
        (row,) = benchmark(nn.Linear(2**12, 2**11), torch.ones(1, 2**12), save=saved, **QUICK).rows
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in row["save_error"]
    assert contents(saved) == before
    assert runpy.run_path(str(saved / "run.py"))["model"](torch.ones(2, 8)).shape == (2, 8)
