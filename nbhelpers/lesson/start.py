"""The call that every notebook starts with."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from IPython import InteractiveShell, get_ipython

from nbhelpers.lesson import skip_cells as gate
from nbhelpers.lesson.history import Recorder, Replay
from trtkit.errors import BadInput, Unavailable
from trtkit.machine import missing_tools
from trtkit.measure.memory import release_unused
from trtkit.measure.results import Results
from trtkit.measure.tables import caveat, table
from trtkit.paths import DATA, cache_folder, recording_to
from trtkit.runtime import libraries
from trtkit.runtime.capabilities import why_missing

T = TypeVar("T")
SCALES = ("quick", "small", "full")
FULL_SCALE_GB = 70  # of free GPU memory: the full scale has run only on an 80 GB GPU


@dataclass(frozen=True, repr=False)
class Lesson:
    """What a notebook can run here. As the last value of a cell, it says that in words.

    `gpu` says whether engines run, and `builder` whether they build. `scale` is `"quick"` with no
    GPU, `"full"` with 70 GB free and otherwise `"small"`, unless `NBHELPERS_SCALE` names one.
    `results` holds the notebook's rows, and `folder` is for the files that it makes.
    """

    gpu: bool
    builder: bool
    scale: str
    results: Results
    folder: Path

    @property
    def device(self) -> str:
        """Where to put tensors: `"cuda"` if engines run here, and otherwise `"cpu"`."""
        return "cuda" if self.gpu else "cpu"

    def pick(self, *, quick: T, full: T, small: T | None = None) -> T:
        """Return the argument that `scale` names. Where `small` is not given, `quick` stands in."""
        if self.scale == "small" and small is not None:
            return small
        return full if self.scale == "full" else quick

    def release(self) -> None:
        """Hand back the GPU memory of whatever has been dropped, and PyTorch's cached blocks."""
        if self.gpu:
            torch.compiler.reset()  # its caches hold on to the weights of every compiled model
            release_unused()

    def __repr__(self) -> str:
        problem = ". Fix: ".join(missing_tools(self.gpu) or ())
        lines = [self._what_runs(), problem, caveat(self.results)]
        return "\n".join(line for line in lines if line)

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
        stored = "Until you run them, the cells below show STORED OUTPUTS, from an earlier run."
        return f"{where}. Scale: {self.scale}.\n{stored}"


def setup(name: str = "notebook", model: str = "model") -> Lesson:
    """Seed PyTorch, have `# needs:` cells skipped where they cannot run, and return a `Lesson`.

    With a GPU its results start empty, and rows are named `model` unless they say otherwise.
    Without one they are those recorded for the notebook `name`: each of its cells sees the rows
    that it saw in the recorded run, and any other cell sees them all.

    Example:
        lesson = setup("my_notebook", model="ResNet-50")
        batch = lesson.pick(quick=4, small=32, full=128)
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
        _follow_cells(shell, results)
    return Lesson(gpu, why_missing("builder") is None, scale, results, folder)


def _follow_cells(shell: InteractiveShell, results: Results) -> None:
    """Replay recorded rows, or record live ones, cell by cell. This replaces an earlier `setup`."""
    for event, callbacks in shell.events.callbacks.items():
        for callback in list(callbacks):
            if isinstance(getattr(callback, "__self__", None), Recorder | Replay):
                shell.events.unregister(event, callback)
    target = recording_to()
    if target:
        shell.events.register("post_run_cell", Recorder(results, target).after_cell)
    elif results.recorded:
        shell.events.register("pre_run_cell", Replay(results).before_cell)


def _default_scale(gpu: bool) -> str:
    if not gpu:
        return "quick"
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
    return "full" if free > FULL_SCALE_GB * 1e9 else "small"
