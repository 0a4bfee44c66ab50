"""`doctor` looks for what `torch.compile` needs of the system."""

import sys
import sysconfig

import pytest

from nbhelpers.course.cli import main
from trtkit.machine import missing_tools

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is checked")
FIX = f"sudo apt install build-essential python3.{sys.version_info.minor}-dev"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Start from a system with no compiler and no headers, and return a way to add files."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    return lambda *names: [(tmp_path / name).touch(0o755) for name in names]


@pytest.mark.parametrize(
    ("gpu", "installed", "said"),
    [
        (True, ["Python.h"], "a C compiler (gcc or clang)"),
        (True, ["gcc"], "Python.h"),
        (False, ["gcc", "Python.h"], "a C++ compiler (g++)"),
        (False, ["g++"], "Python.h"),
    ],
)
def test_a_missing_tool_is_named_with_one_fix(install, gpu, installed, said):
    install(*installed)
    cause, fix = missing_tools(gpu)
    assert cause.endswith(f"cannot find {said}")
    assert fix.startswith(FIX)


@pytest.mark.parametrize(("gpu", "compiler"), [(True, "gcc"), (True, "clang"), (False, "g++")])
def test_a_compiler_and_the_header_are_enough(install, gpu, compiler):
    install(compiler, "Python.h")
    assert missing_tools(gpu) is None


def test_a_compiler_that_is_named_is_the_only_one_tried(install, monkeypatch):
    install("gcc", "Python.h")
    monkeypatch.setenv("CC", "gcc-99")
    assert "(gcc-99)" in missing_tools(gpu=True)[0]
    install("gcc-99")
    assert missing_tools(gpu=True) is None


def test_doctor_fails_without_a_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert main(["doctor"]) == 1
    assert f"(no-such-compiler).\n  Fix: {FIX}" in capsys.readouterr().out
