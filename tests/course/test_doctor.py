"""`doctor` names each problem with one fix, which suits the GPU and the way of installing."""

import sys
import sysconfig

import pytest
from packaging.requirements import Requirement

from nbhelpers.course.cli import main
from nbhelpers.course.doctor import diagnose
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


PINNED = {
    "torch": "2.11.0",
    "tensorrt-rtx": "1.4.0.76",
    "torch-tensorrt-rtx": "2.11.0",
    "nemo-toolkit": "3.0.0",
}
GEFORCE = {"gpu": "NVIDIA GeForce RTX 4090", "compute_capability": "8.9"}
H100 = {"gpu": "NVIDIA H100 80GB HBM3", "compute_capability": "9.0"}
L4 = {"gpu": "NVIDIA L4", "compute_capability": "8.9"}
T4 = {"gpu": "Tesla T4", "compute_capability": "7.5"}
NO_GPU = {"gpu": None, "compute_capability": None}


@pytest.fixture
def problems_of(monkeypatch):
    """Diagnose a machine that differs from a healthy one. A version of None is not installed."""

    def problems(machine, changes, *, by_make=False):
        versions = {name: version for name, version in (PINNED | changes).items() if version}
        monkeypatch.setattr("trtkit.machine.version", versions.get)
        monkeypatch.setattr("trtkit.machine.installed_by_make", lambda: by_make)
        here = {"system": "Linux", "driver_cuda": "13.0", "versions": versions} | machine
        return diagnose(here, Requirement("torch>=2.11,<2.12"))

    return problems


def test_a_healthy_machine_has_no_problem(problems_of):
    assert problems_of(GEFORCE, {}) == []


@pytest.mark.parametrize(
    ("machine", "changes", "cause", "fix"),
    [
        (NO_GPU | {"driver_cuda": None}, {}, "No NVIDIA driver", "ubuntu-drivers"),
        (NO_GPU | {"driver_cuda": "12.4"}, {}, "needs CUDA 13", "ubuntu-drivers"),
        (NO_GPU, {}, "PyTorch sees no GPU", "[rtx]"),
        (GEFORCE, {"tensorrt-rtx": None}, "TensorRT is not installed", "[rtx]"),
        (L4, {"tensorrt-rtx": None}, "TensorRT is not installed", "[standard]"),
        (GEFORCE, {"torch": "2.14.1"}, "but torch is 2.14.1", "[rtx]"),
        (GEFORCE, {"tensorrt-rtx": "1.6.1"}, "needs tensorrt-rtx 1.4", "[rtx]"),
        (H100, {"tensorrt-rtx": "1.7.1"}, "Hopper", "[standard]"),
        (T4, {}, "Turing", "[standard]"),
        (GEFORCE, {"nemo-toolkit": None}, "NeMo", "[speech]"),
    ],
)
def test_each_problem_has_its_cause_and_one_fix(problems_of, machine, changes, cause, fix):
    (problem,) = problems_of(machine, changes)
    assert cause in problem.cause
    assert fix in problem.fix
    assert "make" not in problem.fix
    assert ".venv" not in problem.fix


def test_an_install_by_make_is_mended_by_make(problems_of):
    (problem,) = problems_of(T4, {}, by_make=True)
    assert problem.fix == "make -B install TENSORRT=standard"


def test_no_fix_replaces_a_standard_install(problems_of):
    standard = {"tensorrt": "10.15", "tensorrt-rtx": None, "torch-tensorrt-rtx": None}
    (problem,) = problems_of(GEFORCE, standard | {"torch": "2.14.1"})
    assert "[standard]" in problem.fix


@pytest.mark.builder
def test_doctor_builds_an_engine(capsys):
    main(["doctor"])
    assert "Build a tiny engine: ok" in capsys.readouterr().out
