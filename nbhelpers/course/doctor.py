"""`nbhelpers doctor`: what runs here, and one fix for each thing that does not."""

import argparse
from importlib import metadata
from typing import NamedTuple, TypedDict, cast

import nbformat
from packaging.requirements import Requirement
from packaging.version import Version

from nbhelpers.lesson.fingerprints import need_of
from trtkit import machine
from trtkit.errors import Unavailable, brief
from trtkit.paths import NOTEBOOKS
from trtkit.runtime import libraries
from trtkit.runtime.capabilities import why_missing

HOPPER = "9.0"
TORCH_TENSORRT_BUILDS = ("torch-tensorrt", "torch-tensorrt-rtx")


class Machine(TypedDict):
    """The fields of `trtkit.machine.describe()` that the doctor reads."""

    python: str
    system: str
    cpu: str
    gpu: str | None
    compute_capability: str | None
    driver_cuda: str | None
    versions: dict[str, str]


class Problem(NamedTuple):
    """Something that does not work, and the one command that fixes it."""

    cause: str
    fix: str


NO_DRIVER = Problem(
    "No NVIDIA driver was found. With no NVIDIA GPU that is as it should be; with one, install "
    "its driver",
    "sudo ubuntu-drivers install (on Ubuntu)",
)


def doctor(args: argparse.Namespace) -> int:
    """Print what runs here, and how to fix what does not.

    Returns:
        The exit status: 0 if every cell can run or there is simply no NVIDIA driver, else 1.
    """
    here = cast(Machine, machine.describe())
    print(f"Python {here['python']} on {here['system']} ({here['cpu']})")
    print(", ".join(f"{name} {version}" for name, version in here["versions"].items()))
    print(f"GPU: {here['gpu'] or 'none'}; driver's CUDA: {here['driver_cuda'] or 'none'}")
    print(f"The TensorRT that suits this machine: {_suited_extra(here)}\n")

    for need, action in (("builder", "Build"), ("gpu", "Run")):
        reason = why_missing(need)
        print(f"{action} a tiny engine:", f"no ({reason})" if reason else "ok")
    problems = diagnose(here, _torch_needed())
    if here["gpu"] and not problems:
        problems += _problems_in_use(here)
    missing_tools = machine.missing_tools(gpu=bool(here["gpu"]))
    if missing_tools:
        problems.append(Problem(*missing_tools))

    print()
    _print_live_cells()
    if here["gpu"] and not machine.version("onnxruntime-gpu"):
        print("\nOptional: ONNX Runtime joins the GPU benchmarks only in its GPU build.")
        print(f"  Fix: {machine.onnxruntime_gpu_command()}")
    for problem in problems:
        print(f"\n{problem.cause}.\n  Fix: {problem.fix}")
    return 1 if set(problems) - {NO_DRIVER} else 0


def diagnose(here: Machine, torch_needed: Requirement | None) -> list[Problem]:
    """Find the problems that versions alone show.

    Args:
        here: The machine.
        torch_needed: What the installed Torch-TensorRT requires of torch, if anything.

    Returns:
        The problems, each with its fix.
    """
    problems = _driver_problems(here)
    for cause in _install_problems(here, torch_needed) + _rtx_problems(here):
        problems.append(Problem(cause, _reinstall(here)))
    if "nemo-toolkit" not in here["versions"]:
        cause = "NeMo is not installed, and the speech notebook needs it"
        problems.append(Problem(cause, machine.install_command("speech")))
    return problems


def _driver_problems(here: Machine) -> list[Problem]:
    driver = here["driver_cuda"]
    if not driver:
        return [] if _is_mac(here) else [NO_DRIVER]
    if here["gpu"]:
        return []
    start = f"There is a driver (CUDA {driver}), but PyTorch sees no GPU"
    if Version(driver) < Version("13"):
        cause = f"{start}: the pinned set needs CUDA 13"
        return [Problem(cause, "sudo ubuntu-drivers install 580")]
    cause = f"{start}: it is a CPU build, or CUDA_VISIBLE_DEVICES hides it"
    return [Problem(cause, _reinstall(here))]


def _install_problems(here: Machine, torch_needed: Requirement | None) -> list[str]:
    versions = here["versions"]
    causes = []
    has_tensorrt = "tensorrt" in versions or "tensorrt-rtx" in versions
    if not has_tensorrt and not _is_mac(here):
        causes.append("TensorRT is not installed")
    if all(build in versions for build in TORCH_TENSORRT_BUILDS):
        causes.append("Both builds of Torch-TensorRT are installed, in one folder")
    torch_version = versions.get("torch", "0")
    if torch_needed and not torch_needed.specifier.contains(torch_version, prereleases=True):
        causes.append(f"Torch-TensorRT needs {torch_needed}, but torch is {torch_version}")
    return causes


def _rtx_problems(here: Machine) -> list[str]:
    versions = here["versions"]
    if "tensorrt-rtx" not in versions:
        return []
    rtx = Version(versions["tensorrt-rtx"])
    if here["compute_capability"] == machine.TURING:
        return ["On Turing GPUs, TensorRT-RTX has no FP32 matmuls"]
    if here["compute_capability"] == HOPPER and rtx >= Version("1.7"):
        return [f"TensorRT-RTX {rtx} refuses Hopper GPUs such as this one"]
    if versions.get("torch-tensorrt-rtx", "").startswith("2.11.") and rtx >= Version("1.5"):
        return [f"torch-tensorrt-rtx 2.11 needs tensorrt-rtx 1.4, not {rtx}"]
    return []


def _problems_in_use(here: Machine) -> list[Problem]:
    """Find what shows only when the libraries are loaded on the GPU."""
    causes = []
    try:
        libraries.import_torch_tensorrt()
    except Unavailable as error:
        causes.append(f"Torch-TensorRT does not load ({brief(error.__cause__ or error)})")
    reason = why_missing("gpu")
    if reason:
        causes.append(reason)
    return [Problem(cause, _reinstall(here)) for cause in causes]


def _print_live_cells() -> None:
    for path in sorted(NOTEBOOKS.glob("[0-9]*.ipynb")):
        cells = nbformat.read(path, as_version=4).cells
        needs = [need_of(cell.source) for cell in cells if cell.cell_type == "code"]
        live = sum(need is None or why_missing(need) is None for need in needs)
        print(f"{path.stem:30} {live} of {len(needs)} cells run live")


def _is_mac(here: Machine) -> bool:
    return here["system"] == "Darwin"


def _suited_extra(here: Machine) -> str:
    if _is_mac(here):
        return "none"
    return machine.tensorrt_extra(here["gpu"], here["compute_capability"])


def _reinstall(here: Machine) -> str:
    return machine.install_command(_suited_extra(here))


def _torch_needed() -> Requirement | None:
    for package in TORCH_TENSORRT_BUILDS:
        if not machine.version(package):
            continue
        for needed in map(Requirement, metadata.requires(package) or []):
            applies = not needed.marker or needed.marker.evaluate()
            if needed.name == "torch" and applies:
                return needed
    return None
