"""The machine and the libraries that the figures were measured with."""

from typing import Any

from figures import recordings, tasks
from figures.markdown import listed
from nbhelpers import Results

LIBRARIES = ("torch", "tensorrt", "tensorrt-rtx", "torch-tensorrt", "torch-tensorrt-rtx")


def hardware() -> str:
    """One sentence, which names every stack that any stored file was measured on."""
    machines = [Results.load(path).machine for path in recordings.RECORDED.rglob("*.json")]
    machines += [record["machine"] for record in tasks.records()]
    stacks = sorted({_stack(machine) for machine in machines})
    return f"The figures are from {'; or '.join(stacks)}."


def _stack(machine: dict[str, Any]) -> str:
    versions = machine["versions"]
    libraries = listed(f"{name} {versions[name]}" for name in LIBRARIES if name in versions)
    return f"one {machine['gpu']} (CPU: {machine['cpu']}), with {libraries}"


BLOCKS = [hardware]
