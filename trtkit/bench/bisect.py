"""Cutting an ONNX graph down to the fewest nodes that a backend gets wrong, or cannot build."""

import io
import math
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from trtkit import machine
from trtkit.bench.subgraphs import Cutter, Subgraph
from trtkit.errors import BadInput, BuildFailed, NbhelpersError
from trtkit.export.calls import Inputs, Model, bind_inputs
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.agreement import compare
from trtkit.measure.compare import Comparison
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import copied
from trtkit.paths import StrPath, atomic_write
from trtkit.progress import progress
from trtkit.runtime import libraries
from trtkit.runtime.builder import build_afresh
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.input_spec import validate_inputs
from trtkit.runtime.known_bugs import workarounds_enabled
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.trt_runner import TrtRunner

CALLS = 20  # of the whole graph, to tell a steady fault from one that comes and goes
FEW_NODES = 8  # no more are listed, and a larger result comes with advice
MAX_SINGLY_DROPPED = 32  # in a part of up to this many nodes, each is left out in turn
MAX_BUILD_THREADS = 8
Part = tuple[int, ...]  # the positions of nodes in the whole graph
Backend = str | Callable[[Path], Model]


@dataclass(frozen=True, repr=False)
class Fault:
    """What `find_fault` found. It is true if a fault was seen.

    Attributes:
        outcome: "wrong", "does not build", "comes and goes", "does not reproduce" or "not run".
        detail: What was seen, in words.
        nodes: The nodes that are left.
        path: Their ONNX file.
    """

    outcome: str
    detail: str
    nodes: tuple[str, ...] = ()
    path: Path | None = None

    def __bool__(self) -> bool:
        return self.path is not None

    def __repr__(self) -> str:
        summary = f"{self.outcome.capitalize()}. {self.detail}"
        if self.path is None:
            return summary
        listed = ", ".join(self.nodes[:FEW_NODES])
        if len(self.nodes) > FEW_NODES:
            listed += ", ..."
        return f"{summary}\n{len(self.nodes)} node(s), in {self.path.name}: {listed}"


@dataclass
class _Probe:
    """A part of the graph, and how the backend did on it."""

    part: Part
    subgraph: Subgraph
    built: bytes | Model | None = None  # a plan or a runner, until it has run
    build_error: str = ""
    comparison: Comparison | None = None  # once it has run

    @property
    def error(self) -> float:
        return 0.0 if self.comparison is None else self.comparison.error


def find_fault(
    onnx_path: StrPath,
    inputs: Inputs,
    *,
    backend: Backend = "tensorrt",
    out: StrPath = "fault.onnx",
    tolerance: float | None = None,
    workarounds: bool = True,
    seconds: float = 280,
    mismatch: float = 0.0,
) -> Fault:
    """Find the fewest nodes on which a backend disagrees with ONNX Runtime, or fails to build.

    With no GPU, only TensorRT's failures to build can be found.

    Args:
        onnx_path: The model, of under 2 GB with its weights.
        inputs: A call on which it fails. Every shape is fixed at this call's.
        backend: "tensorrt", "onnxruntime", or a function from an ONNX path to a runner.
        out: Where to write the nodes that are left. Their inputs, the expected outputs and a short
            account go beside it.
        tolerance: As in `compare`.
        workarounds: As in `build_engine`.
        seconds: No round of cuts starts after this long.
        mismatch: As in `compare`.

    Returns:
        A `Fault`, which is true if one was seen.

    Raises:
        BadInput: If an argument is wrong, or ONNX Runtime cannot run the model or gives NaN.

    Example:
        >>> fault = find_fault("model.onnx", x, out="bug.onnx")
        >>> print(fault.outcome, fault.nodes)
    """
    deadline = time.monotonic() + seconds
    file = OnnxFile(onnx_path)
    out = Path(out).expanduser()
    if out.resolve() == file.path.resolve() or out.is_dir():
        raise BadInput(f"out must name a new ONNX file, and {out} is the model or a folder.")
    if not callable(backend) and backend not in ("tensorrt", "onnxruntime"):
        raise BadInput(f"backend is 'tensorrt', 'onnxruntime' or a function, not {backend!r}.")
    named = bind_inputs(inputs, [value.name for value in file.inputs], f"{file.path.name} takes")
    given = validate_inputs(file.specs, (), named, torch.device("cpu"))
    cutter = Cutter(file, {name: x.numpy() for name, x in zip(named, given, strict=True)})
    with tempfile.TemporaryDirectory() as folder, libraries.without_internal_errors():
        search = _Search(
            cutter=cutter,
            backend=backend,
            workarounds=workarounds and workarounds_enabled(),
            compare=partial(compare, tolerance=tolerance, mismatch=mismatch),
            folder=Path(folder),
        )
        return _investigate(search, deadline, out)


@dataclass
class _Search:
    """Builds and runs parts of one graph on one backend."""

    cutter: Cutter
    backend: Backend
    workarounds: bool
    compare: Callable[[object, object], Comparison]
    folder: Path

    def build(self, part: Part) -> _Probe:
        probe = _Probe(part, self.cutter.cut(part))
        path = Path(tempfile.mkdtemp(dir=self.folder), "part.onnx")
        path.write_bytes(probe.subgraph.model.SerializeToString())
        try:
            probe.built = self._build_file(path)
        except BuildFailed as error:
            probe.build_error = " ".join(str(error).split())
        return probe

    def _build_file(self, path: Path) -> bytes | Model:
        if callable(self.backend):
            return self.backend(path)
        if self.backend == "onnxruntime":
            return OrtRunner(path, "cuda" if machine.gpu() else "cpu")
        plan, _ = build_afresh(OnnxFile(path), {}, {"workarounds": self.workarounds})
        return plan

    def run(self, probe: _Probe, calls: int = 1) -> list[list[torch.Tensor]]:
        """Run a part that has been built, and note how its first call compares."""
        assert probe.built is not None
        runner = probe.built if callable(probe.built) else TrtRunner(probe.built)
        probe.built = None  # so that a probe that is kept holds no GPU memory
        inputs = tensors_in(probe.subgraph.inputs)
        outputs = [copied(tensors_in(runner(*copied(inputs)))) for _ in range(calls)]
        probe.comparison = self.compare(outputs[0], tensors_in(probe.subgraph.expected))
        return outputs

    def count_unsteady(self, whole: _Probe) -> int:
        """Run the whole graph many times. Count the wrong calls, unless all are wrong alike."""
        outputs = self.run(whole, CALLS)
        expected = tensors_in(whole.subgraph.expected)
        if not compare(expected, expected):
            raise BadInput("The reference gives NaN for these inputs, so suspect the precision.")
        wrong = sum(not self.compare(output, expected) for output in outputs)
        if wrong == CALLS and _all_alike(outputs):
            return 0
        return wrong

    def narrow(self, whole: _Probe, deadline: float) -> tuple[_Probe, bool]:
        """Go on to the worst of some smaller parts for as long as any of them has the fault.

        Returns:
            The smallest such part, and whether the search finished in time.
        """
        smallest = whole
        tried = {whole.part}
        rounds = list(_smaller(whole.part))
        workers = min(os.cpu_count() or 1, MAX_BUILD_THREADS) if self.backend == "tensorrt" else 1
        with ThreadPoolExecutor(workers) as pool:
            while rounds and time.monotonic() <= deadline:
                parts = [part for part in rounds.pop(0) if part not in tried]
                tried.update(parts)
                self.cutter.prepare(parts)
                probes = pool.map(partial(self._faulty, whole), parts)
                shown = progress(probes, "Cutting", total=len(parts), unit=" parts")
                worst = max(filter(None, shown), key=lambda probe: probe.error, default=None)
                if worst is not None:
                    smallest = worst
                    rounds = list(_smaller(worst.part))
        return smallest, not rounds

    def _faulty(self, whole: _Probe, part: Part) -> _Probe | None:
        """Try a part, and return it only if it fails in the way that the whole does."""
        try:
            probe = self.build(part)
        except BadInput:  # not every set of nodes can stand alone
            return None
        if whole.build_error or probe.build_error:
            is_alike = _error_kind(probe.build_error) == _error_kind(whole.build_error)
            return probe if is_alike else None
        with suppress(NbhelpersError):
            self.run(probe)
            # Later layers may have magnified the error, so a part need show only a third of it.
            if not probe.comparison or probe.error > whole.error / 3:
                return probe
        return None


def _investigate(search: _Search, deadline: float, out: Path) -> Fault:
    whole = search.build(tuple(search.cutter.nodes))
    if not whole.build_error:
        no_gpu = why_missing("gpu") if search.backend == "tensorrt" else None
        if no_gpu:
            return Fault("not run", f"It builds, and checking its answers needs a GPU: {no_gpu}.")
        wrong = search.count_unsteady(whole)
        if wrong:
            detail = (
                f"{wrong} of {CALLS} calls were wrong, and not all alike. Suspect kernels that "
                "overlap, or unset memory, which cutting would hide. Try CUDA_LAUNCH_BLOCKING=1."
            )
            return _save("comes and goes", detail, whole, search.cutter, out)
        if whole.comparison:
            return Fault(
                "does not reproduce",
                f"On {CALLS} calls it {whole.comparison}. If it differs from your model, "
                "suspect the export, the precision, other inputs or a range of shapes.",
            )
    smallest, finished = search.narrow(whole, deadline)
    outcome = "does not build" if smallest.build_error else "wrong"
    return _save(outcome, _describe(smallest, finished), smallest, search.cutter, out)


def _describe(probe: _Probe, finished: bool) -> str:
    seen = probe.build_error if probe.comparison is None else probe.comparison.finding
    detail = seen.rstrip(".") + "."
    if not finished:
        return f"{detail} Time ran out, so fewer nodes may do: raise seconds=."
    if len(probe.part) <= FEW_NODES or probe.build_error:
        return detail
    return (
        f"{detail} No smaller part that was tried fails alone. An error near the limit may be "
        "rounding that builds up. For a far larger one, suspect how the backend fuses these nodes."
    )


def _all_alike(outputs: list[list[torch.Tensor]]) -> bool:
    """Say whether calls gave the same answer, counting NaN and infinity as numbers."""
    finite = [[x.nan_to_num(nan=1e4, posinf=1e4, neginf=-1e4) for x in call] for call in outputs]
    return all(compare(call, finite[0]) for call in finite)


def _smaller(part: Part) -> Iterator[list[Part]]:
    """Yield rounds of candidates: overlapping runs, the shortest first; then all but one run."""
    count = len(part)
    lengths = sorted({math.ceil(count / pieces) for pieces in (8, 4, 2)} - {count})
    for length in lengths:
        last_start = count - length
        starts = {*range(0, last_start, max(length // 2, 1)), last_start}
        yield [part[start : start + length] for start in sorted(starts)]
    if 1 < count <= MAX_SINGLY_DROPPED and 1 not in lengths:
        lengths.insert(0, 1)
    for length in reversed(lengths):
        yield [part[:start] + part[start + length :] for start in range(0, count, length)]


def _error_kind(error: str) -> str:
    """Return the start of a builder's error, without the numbers that vary with the graph."""
    cause = error.partition(": ")[2] or error
    return re.sub(r"\d+", "", cause)[:80]


def _save(outcome: str, detail: str, probe: _Probe, cutter: Cutter, out: Path) -> Fault:
    nodes = tuple(cutter.describe(position) for position in probe.part)
    fault = Fault(outcome, detail, nodes=nodes, path=out)
    subgraph = probe.subgraph
    atomic_write(out, subgraph.model.SerializeToString())
    for name, arrays in (("inputs", subgraph.inputs), ("expected", subgraph.expected)):
        content = io.BytesIO()
        np.savez(content, **arrays)  # type: ignore[arg-type]
        atomic_write(out.with_suffix(f".{name}.npz"), content.getvalue())
    account = (
        f"{fault!r}\n"
        f"Machine: {machine.describe()}\n"
        f"Expected outputs are ONNX Runtime's on a CPU, for {out.stem}.inputs.npz.\n"
    )
    with suppress(NbhelpersError):  # TensorRT need not be installed
        account += f"Library: {libraries.edition()}\n"
    atomic_write(out.with_suffix(".txt"), account.encode())
    return fault
