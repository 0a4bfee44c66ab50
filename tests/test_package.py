"""What importing the packages gives, and the small modules at the toolkit's top."""

import subprocess
import sys

import pytest

import nbhelpers
from nbhelpers import display, speech, vision
from trtkit import hub
from trtkit.errors import Unavailable
from trtkit.paths import PACKAGE, atomic_write


@pytest.mark.parametrize(
    "code", ["import nbhelpers", "from nbhelpers.course.cli import parser; parser().format_help()"]
)
def test_import_and_help_load_nothing_heavy(code):
    heavy = "{'torch', 'tensorrt', 'tensorrt_rtx', 'numpy'} & set(sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", f"import sys; {code}; print({heavy})"])
    assert output.strip() == b"set()"


def test_every_public_name_resolves():
    for package in (nbhelpers, display, speech, vision):
        assert all(getattr(package, name) is not None for name in package.__all__)
    assert not hasattr(nbhelpers, "nothing")


def test_an_editor_finds_every_public_name():
    jedi = pytest.importorskip("jedi")  # JupyterLab's completer
    project = jedi.Project(PACKAGE.parent)
    for package in (nbhelpers, display, speech, vision):
        start = f"from {package.__name__} import "
        offered = {found.name for found in jedi.Script(start, project=project).complete()}
        assert offered >= set(package.__all__)
        for name in package.__all__:
            (found,) = jedi.Script(start + name, project=project).goto(follow_imports=True)
            assert found.module_path.suffix == ".py"
            assert found.get_line_code().startswith((f"def {name}(", f"class {name}", name))


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    path = atomic_write(tmp_path / "file", b"old")

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        atomic_write(path, b"new")
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_model_that_cannot_be_had_says_how_to_give_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(Unavailable, match=r"FOLDER/timm/absent/ and set NBHELPERS_MODELS"):
        hub.model_folder("timm/absent")
    monkeypatch.setenv("NBHELPERS_MODELS", str(tmp_path))
    (tmp_path / "timm/absent").mkdir(parents=True)
    with pytest.raises(Unavailable, match=r"lacks model\.safetensors"):
        hub.model_folder("timm/absent")
    (tmp_path / "timm/absent/model.safetensors").touch()
    assert hub.model_folder("timm/absent") == tmp_path / "timm/absent"
