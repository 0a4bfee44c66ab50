"""The call that every notebook starts with."""

import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import torch
from IPython import InteractiveShell, get_ipython

from nbhelpers.lesson import skip_cells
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

    Attributes:
        gpu: Whether engines run.
        builder: Whether engines build.
        scale: "quick" with no GPU, "full" with 70 GB free, and otherwise "small".
            `NBHELPERS_SCALE` overrides it.
        results: The notebook's rows.
        folder: A place for the files that the notebook makes.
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
        """Choose a value by the lesson's scale.

        Args:
            quick: The value for a laptop.
            full: The value for a GPU like the recorded one.
            small: The value for any other GPU. By default it is `quick`.

        Returns:
            The argument that `scale` names.
        """
        if self.scale == "small" and small is not None:
            return small
        return full if self.scale == "full" else quick

    def release(self) -> None:
        """Hand back the GPU memory of whatever has been dropped, and PyTorch's cached blocks."""
        if self.gpu:
            torch.compiler.reset()  # its caches hold on to the weights of every compiled model
            release_unused()

    def __repr__(self) -> str:
        lines = [self._what_runs()]
        problem = missing_tools(self.gpu)
        if problem:
            cause, fix = problem
            lines.append(f"{cause}. Fix: {fix}")
        lines.append(caveat(self.results))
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
    """Seed PyTorch, and have `# needs:` cells skipped where they cannot run.

    With a GPU the lesson's results start empty. Without one they are the recorded ones: each of the
    notebook's cells sees the rows that it saw in the recorded run, and other cells see them all.

    Args:
        name: The notebook's name, which finds its recording and names its folder.
        model: The model that rows are said to be of, unless they name another.

    Returns:
        The `Lesson`, which says what can run here.

    Raises:
        Unavailable: If this machine lacks what `NBHELPERS_REQUIRE` names.
        BadInput: If that variable, or `NBHELPERS_SCALE`, is misspelled.

    Example:
        ```python
        lesson = setup("my_notebook", model="ResNet-50")
        batch = lesson.pick(quick=4, small=32, full=128)
        ```
    """
    need = skip_cells.required()
    if need and why_missing(need):
        raise Unavailable(f"NBHELPERS_REQUIRE={need}, but {why_missing(need)}.")
    gpu = why_missing("gpu") is None
    scale = os.environ.get("NBHELPERS_SCALE") or _default_scale(gpu)
    if scale not in SCALES:
        raise BadInput(f"NBHELPERS_SCALE is {scale!r}; it must be one of {', '.join(SCALES)}.")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True  # let the eager baselines try cuDNN's kernels

    results = Results(model=model, echo=True) if gpu else _recording_of(name)
    skip_cells.recorded = results
    shell = get_ipython()
    if shell:
        _prepare_shell(shell)
        _follow_cells(shell, results)
    return Lesson(
        gpu=gpu,
        builder=why_missing("builder") is None,
        scale=scale,
        results=results,
        folder=_writable_folder(name),
    )


def _recording_of(name: str) -> Results:
    path = DATA / "recorded" / f"{name}.json"
    return Results.load(path) if path.exists() else Results(recorded=True)


def _writable_folder(name: str) -> Path:
    folder = cache_folder("notebooks", name)
    with suppress(OSError):  # a cache may be read-only
        folder.mkdir(parents=True, exist_ok=True)
    if os.access(folder, os.W_OK):
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{name}-"))


def _prepare_shell(shell: InteractiveShell) -> None:
    """Skip the cells that cannot run, and show `Results` as a table."""
    if skip_cells.replace_if_unmet not in shell.input_transformers_cleanup:
        shell.input_transformers_cleanup.append(skip_cells.replace_if_unmet)
    html = shell.display_formatter.formatters["text/html"]
    html.for_type(Results, lambda results: table(results)._repr_html_())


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
