"""The call that every notebook starts with."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from IPython import get_ipython

from nbhelpers.display.tables import caveat, table
from nbhelpers.errors import BadInput, Unavailable
from nbhelpers.lesson import gate
from nbhelpers.measuring.memory import release_unused
from nbhelpers.measuring.results import Results
from nbhelpers.paths import DATA, cache_folder, recording_to
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.running.self_test import why_missing

T = TypeVar("T")
SCALES = ("quick", "small", "full")
FULL_SCALE_GB = 20  # of free GPU memory


@dataclass(frozen=True, repr=False)
class Lesson:
    """What a notebook can run here, its results, and a folder for the files that it makes."""

    gpu: bool
    builder: bool
    scale: str
    results: Results
    folder: Path

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    def pick(self, *, quick: T, full: T, small: T | None = None) -> T:
        """Choose a count or a sweep by the scale. `small` is for a GPU with little memory free."""
        if self.scale == "small" and small is not None:
            return small
        return full if self.scale == "full" else quick

    def release(self) -> None:
        """Hand back the GPU memory of whatever has been dropped, and PyTorch's cached blocks."""
        if self.gpu:
            torch.compiler.reset()  # its caches hold on to the weights of every compiled model
            release_unused()

    def __repr__(self) -> str:
        return f"{self._what_runs()}\n{caveat(self.results)}".strip()

    def _what_runs(self) -> str:
        if recording_to():
            return (
                f"STORED OUTPUTS, here and below: recorded on {self.results.machine['gpu']} with "
                f"{libraries.edition()}.\nRun this cell to see what your own machine can do."
            )
        if self.gpu:
            where = f"{torch.cuda.get_device_name()} with {libraries.edition()}: every cell runs"
        else:
            skipped = "GPU cells" if self.builder else "TensorRT's cells"
            where = f"{skipped} are skipped ({why_missing('gpu')}); GPU timings are recorded ones"
        return f"{where}. Scale: {self.scale}."


def setup(name: str = "notebook", model: str = "model") -> Lesson:
    """Seed PyTorch, switch the cell gate on, and find out what this machine can run.

    With a GPU the results start empty, and rows are named `model` unless they say otherwise.
    Without one they are those recorded for the notebook `name`.
    """
    if (need := gate.required()) and (reason := why_missing(need)):
        raise Unavailable(f"NBHELPERS_REQUIRE={need}, but {reason}.")
    gpu = why_missing("gpu") is None
    scale = os.environ.get("NBHELPERS_SCALE") or _default_scale(gpu)
    if scale not in SCALES:
        raise BadInput(f"NBHELPERS_SCALE is {scale!r}; it must be one of {', '.join(SCALES)}.")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # let the eager baselines try cuDNN's kernels
    # For older copies of notebook 12: Dask gives up on a worker that takes over 15 s to restart.
    os.environ.setdefault("DASK_DISTRIBUTED__DEPLOY__LOST_WORKER_TIMEOUT", "10m")

    stored = DATA / "recorded" / f"{name}.json"
    if gpu:
        results = Results(model=model, echo=True)
    else:
        results = Results.load(stored) if stored.exists() else Results(recorded=True)
    folder = cache_folder("notebooks", name)
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):  # a cache may be read-only
        folder = Path(tempfile.mkdtemp(prefix=f"{name}-"))
    gate.recorded = results

    if shell := get_ipython():
        if gate.gate not in shell.input_transformers_cleanup:
            shell.input_transformers_cleanup.append(gate.gate)
        html = shell.display_formatter.formatters["text/html"]
        html.for_type(Results, lambda shown: table(shown)._repr_html_())
        if target := recording_to():
            shell.events.register("post_run_cell", lambda _: results.save(target))
    return Lesson(gpu, why_missing("builder") is None, scale, results, folder)


def _default_scale(gpu: bool) -> str:
    if not gpu:
        return "quick"
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return "full" if free > FULL_SCALE_GB * 1e9 else "small"
