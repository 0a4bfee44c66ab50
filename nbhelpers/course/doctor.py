"""`nbhelpers doctor`: what runs here, and one fix for each thing that does not."""

import argparse
import re
from importlib import metadata
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from trtkit import machine
from trtkit.errors import Unavailable, brief
from trtkit.paths import NOTEBOOKS
from trtkit.runtime import libraries
from trtkit.runtime.capabilities import why_missing

Problem = tuple[str, str]


def suited(facts: dict[str, Any]) -> str:
    """Return the TENSORRT choice that suits the machine."""
    if facts["system"] == "Darwin":
        return "none"
    return machine.tensorrt_extra(facts["gpu"], facts["compute_capability"])


def diagnose(facts: dict[str, Any], torch_needed: Requirement | None) -> list[Problem]:
    """Find the faults that versions alone show. Each comes with one command."""
    versions, capability = facts["versions"], facts["compute_capability"]
    reinstall = machine.install_command(suited(facts))
    problems = []
    if facts["system"] != "Darwin" and not facts["driver_cuda"]:
        cause = "No NVIDIA driver was found. With no NVIDIA GPU that is as it should be; with one"
        problems.append((f"{cause}, install its driver", "sudo ubuntu-drivers install (on Ubuntu)"))
    elif facts["driver_cuda"] and not facts["gpu"]:
        cause = f"There is a driver (CUDA {facts['driver_cuda']}), but PyTorch sees no GPU"
        if Version(facts["driver_cuda"]) < Version("13"):
            why, fix = "the pinned set needs CUDA 13", "sudo ubuntu-drivers install 580"
        else:
            why, fix = "it is a CPU build, or CUDA_VISIBLE_DEVICES hides it", reinstall
        problems.append((f"{cause}: {why}", fix))
    if facts["system"] != "Darwin" and not {"tensorrt", "tensorrt-rtx"} & versions.keys():
        problems.append(("TensorRT is not installed", reinstall))
    if {"torch-tensorrt", "torch-tensorrt-rtx"} <= versions.keys():
        problems.append(("Both builds of Torch-TensorRT are installed, in one folder", reinstall))
    torch_version = versions.get("torch", "0")
    if torch_needed and not torch_needed.specifier.contains(torch_version, prereleases=True):
        cause = f"Torch-TensorRT needs {torch_needed}, but torch is {torch_version}"
        problems.append((cause, reinstall))
    rtx = Version(versions.get("tensorrt-rtx", "0"))
    if capability == machine.TURING and "tensorrt-rtx" in versions:
        problems.append(("On Turing GPUs, TensorRT-RTX has no FP32 matrix products", reinstall))
    elif capability == "9.0" and rtx >= Version("1.7"):
        problems.append((f"TensorRT-RTX {rtx} refuses Hopper GPUs such as this one", reinstall))
    elif versions.get("torch-tensorrt-rtx", "").startswith("2.11.") and rtx >= Version("1.5"):
        problems.append((f"torch-tensorrt-rtx 2.11 needs tensorrt-rtx 1.4, not {rtx}", reinstall))
    if "nemo-toolkit" not in versions:
        problems.append(
            (
                "NeMo is not installed, and the speech notebook needs it",
                machine.install_command("speech"),
            )
        )
    return problems


def doctor(args: argparse.Namespace) -> int:
    """Exit 0 where every cell can run or there is simply no NVIDIA driver, and 1 otherwise."""
    facts = machine.describe()
    print(f"Python {facts['python']} on {facts['system']} ({facts['cpu']})")
    print(", ".join(f"{name} {version}" for name, version in facts["versions"].items()))
    print(f"GPU: {facts['gpu'] or 'none'}; driver's CUDA: {facts['driver_cuda'] or 'none'}")
    print(f"The TensorRT that suits this machine: {suited(facts)}\n")

    missing = {need: why_missing(need) for need in ("builder", "gpu")}
    for need, action in (("builder", "Build"), ("gpu", "Run")):
        print(f"{action} a tiny engine: {f'no ({missing[need]})' if missing[need] else 'ok'}")
    problems = diagnose(facts, _torch_needed())
    fix = machine.install_command(suited(facts))
    if facts["gpu"] and not problems:
        try:
            libraries.import_torch_tensorrt()
        except Unavailable as error:
            cause = brief(error.__cause__ or error)
            problems.append((f"Torch-TensorRT does not load ({cause})", fix))
        if missing["gpu"]:
            problems.append((missing["gpu"], fix))
    if tools := machine.missing_tools(gpu=bool(facts["gpu"])):
        problems.append(tools)

    print()
    for notebook in sorted(NOTEBOOKS.glob("[0-9]*.ipynb")):
        text = notebook.read_text(encoding="utf-8")
        cells = text.count('"cell_type": "code"')
        skipped = sum(bool(missing.get(need)) for need in re.findall(r'"# needs: (\w+)', text))
        print(f"{notebook.stem:30} {cells - skipped} of {cells} cells run live")
    for cause, command in problems:
        print(f"\n{cause}.\n  Fix: {command}")
    no_driver = facts["system"] != "Darwin" and not facts["driver_cuda"]
    faults = problems[1:] if no_driver else problems  # that one is listed first, and is no fault
    return 1 if faults else 0


def _torch_needed() -> Requirement | None:
    for package in filter(machine.version, ("torch-tensorrt", "torch-tensorrt-rtx")):
        for needed in map(Requirement, metadata.requires(package) or []):
            if needed.name == "torch" and (not needed.marker or needed.marker.evaluate()):
                return needed
    return None
