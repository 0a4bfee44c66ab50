"""`nbhelpers init` and `fetch`."""

import os
import re
import time

import pytest

from nbhelpers.course.cli import main
from trtkit import hub
from trtkit.paths import NOTEBOOKS

RESNET = "timm/resnet18.a1_in1k"


@pytest.mark.parametrize("kept_bytes", [0, 100, -1])
def test_init_keeps_an_edit_that_only_shortened_a_file(tmp_path, kept_bytes):
    main(["init", str(tmp_path)])
    notebook = tmp_path / "index.ipynb"
    shortened = notebook.read_bytes()[:kept_bytes]
    notebook.write_bytes(shortened)
    assert main(["init", str(tmp_path)]) == 0
    assert notebook.read_bytes() == shortened


def test_init_adds_what_is_missing_and_replaces_nothing(tmp_path):
    (tmp_path / "00_measuring.ipynb").write_text("my edits")
    (tmp_path / "index.ipynb").symlink_to(tmp_path / "elsewhere")
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / "00_measuring.ipynb").read_text() == "my edits"
    assert not (tmp_path / "elsewhere").exists()
    assert len(list(tmp_path.glob("*.ipynb"))) == len(list(NOTEBOOKS.glob("*.ipynb")))


def test_the_links_of_a_copied_course_lead_somewhere(tmp_path, capsys):
    course = tmp_path / "my course"
    main(["init", str(course)])
    assert f"cd '{course}' &&" in capsys.readouterr().out
    for page in (*course.rglob("*.ipynb"), *course.rglob("*.md")):
        for link in re.findall(r"\]\(([\w./-]+\.(?:md|ipynb|png))", page.read_text()):
            assert (page.parent / link).exists(), (page, link)


@pytest.fixture
def one_model_course(monkeypatch):
    monkeypatch.setattr(hub, "COURSE_MODELS", {RESNET: hub.COURSE_MODELS[RESNET]})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # read again only for MNIST


def test_fetch_makes_a_folder_that_works_offline(tmp_path, monkeypatch, one_model_course):
    assert main(["fetch", str(tmp_path)]) == 0
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("NBHELPERS_MODELS", str(tmp_path))
    assert (hub.model_folder(RESNET) / "model.safetensors").resolve().is_relative_to(tmp_path)


def test_fetch_completes_a_file_that_was_cut_short(tmp_path, one_model_course):
    main(["fetch", str(tmp_path)])
    weights = tmp_path / RESNET / "model.safetensors"
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    a_minute_later = time.time() + 60  # the hub trusts a file that is as old as its download
    os.utime(weights, (a_minute_later, a_minute_later))
    main(["fetch", str(tmp_path)])
    assert weights.read_bytes() == whole


def test_offline_fetch_copies_what_this_machine_has_and_names_the_rest(
    tmp_path, monkeypatch, capsys, one_model_course
):
    cached = hub.model_folder(RESNET) / "model.safetensors"
    hub.COURSE_MODELS["a/b"] = (None, ("c",))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert main(["fetch", str(tmp_path)]) == 1
    assert "MISSING  a/b" in capsys.readouterr().out
    assert (tmp_path / RESNET / "model.safetensors").read_bytes() == cached.read_bytes()
