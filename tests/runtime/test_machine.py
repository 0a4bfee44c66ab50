"""Finding TensorRT under any of its names, and giving advice that suits the machine."""

import sys
from functools import partial
from importlib import metadata

import pytest

from trtkit import machine


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Start from an environment with no packages, and return a function that adds one."""

    def distribution(name):
        for found in metadata.distributions(name=name, path=[str(tmp_path)]):
            return found
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "distribution", distribution)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    return partial(write_package, tmp_path)


def write_package(folder, name):
    info = folder / f"{name.replace('-', '_')}-10.1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 10.1\n")


@pytest.mark.parametrize("name", ["tensorrt", "tensorrt-cu12", "tensorrt-cu13"])
def test_tensorrt_is_found_under_each_of_its_names(install, name):
    install(name)
    assert machine.installed_as("tensorrt") == name
    assert machine.version("tensorrt") == "10.1"
    assert machine.installed_as("tensorrt-rtx") is None


@pytest.mark.parametrize(
    ("name", "compute_capability", "extra"),
    [
        (None, None, "rtx"),
        ("NVIDIA GeForce RTX 4090", "8.9", "rtx"),
        ("NVIDIA GeForce RTX 2080", "7.5", "standard"),
        ("Tesla T4", "7.5", "standard"),
        ("NVIDIA A10", "8.6", "standard"),
        ("NVIDIA L4", "8.9", "standard"),
    ],
)
def test_each_gpu_gets_a_tensorrt_that_supports_it(install, name, compute_capability, extra):
    assert machine.tensorrt_extra(name, compute_capability) == extra


def test_a_standard_install_is_never_given_up(install):
    install("tensorrt-cu13")
    assert machine.tensorrt_extra("NVIDIA GeForce RTX 4090", "8.9") == "standard"


def test_advice_names_pip_outside_the_makefiles_environment(install, monkeypatch):
    monkeypatch.setattr(machine, "gpu", lambda: machine.Gpu("NVIDIA L4", "8.9"))
    assert machine.install_command() == "python -m pip install 'nbhelpers[standard]'"
    assert machine.install_command("speech") == "python -m pip install 'nbhelpers[speech]'"
    assert "make" not in machine.onnxruntime_gpu_command()


def test_advice_names_make_inside_it(install, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "gpu", lambda: machine.Gpu("NVIDIA L4", "8.9"))
    (tmp_path / "installed-rtx").touch()
    assert machine.install_command() == "make -B install TENSORRT=standard"
    assert machine.install_command("speech") == "make -B install"
