"""Cutting an ONNX graph down to the fewest nodes that a back end gets wrong, or cannot build."""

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
from typing import Any

import numpy as np
import torch

from trtkit import machine
from trtkit.bench.subgraphs import Arrays, Cutter
from trtkit.errors import BadInput, BuildFailed, NbhelpersError
from trtkit.export.calls import Inputs, bind_inputs
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.agreement import Agreement, compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import copied
from trtkit.paths import StrPath, atomic_write
from trtkit.progress import progress
from trtkit.runtime import libraries
from trtkit.runtime.builder import build_afresh
from trtkit.runtime.capabilities import why_missing
from trtkit.runtime.engine import admit_all, workarounds_enabled
from trtkit.runtime.ort_runner import OrtRunner
from trtkit.runtime.trt_runner import TrtRunner

CALLS = 20  # of the whole graph, to tell a steady fault from one that comes and goes
Part = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Fault:
    """True if a fault was seen. `outcome` is "wrong", "does not build", "comes and goes", "does
    not reproduce" or "not run"; `nodes` are those left, and `path` is their ONNX file."""

    outcome: str
    detail: str
    nodes: tuple[str, ...] = ()
    path: Path | None = None

    def __bool__(self) -> bool:
        return self.path is not None

    def __repr__(self) -> str:
        listed = ", ".join(self.nodes[:8]) + (", ..." if len(self.nodes) > 8 else "")
        saved = f"\n{len(self.nodes)} node(s), in {self.path.name}: {listed}" if self.path else ""
        return f"{self.outcome.capitalize()}. {self.detail}{saved}"


@dataclass
class _Probe:
    part: Part
    model: Any
    inputs: Arrays
    expected: Arrays
    built: Any = None
    build_error: str = ""
    agreement: Any = None  # once it has run

    @property
    def error(self) -> float:
        return 0.0 if self.agreement is None else self.agreement.error


def find_fault(
    onnx_path: StrPath,
    inputs: Inputs,
    *,
    backend: str | Callable[[Path], Callable[..., Any]] = "tensorrt",
    out: StrPath = "fault.onnx",
    tolerance: float | None = None,
    workarounds: bool = True,
    seconds: float = 280,
    mismatch: float = 0.0,
) -> Fault:
    """Find the fewest nodes on which `backend` disagrees with ONNX Runtime, or fails to build.

    `backend` is "tensorrt", "onnxruntime", or a function from an ONNX path to a runner. Shapes are
    fixed at those of `inputs`. `tolerance` and `mismatch` are those of `compare`, and `workarounds`
    is that of `build_engine`. With no GPU, only TensorRT's failures to build can be found. No round
    of cuts starts after `seconds`.

    The result is true if a fault was seen, and has an `outcome` and the `nodes` that are left.
    They go to `out`, with their inputs, the expected outputs and a short account beside it.
    """
    file, out, ends = OnnxFile(onnx_path), Path(out).expanduser(), time.monotonic() + seconds
    if out.resolve() == file.path.resolve() or out.is_dir():
        raise BadInput(f"out must name a new ONNX file, and {out} is the model or a folder.")
    if not callable(backend) and backend not in ("tensorrt", "onnxruntime"):
        raise BadInput(f"backend is 'tensorrt', 'onnxruntime' or a function, not {backend!r}.")
    named = bind_inputs(inputs, [value.name for value in file.inputs], f"{file.path.name} takes")
    given = admit_all(file.specs, (), named, torch.device("cpu"))
    cutter = Cutter(file, {name: x.numpy() for name, x in zip(named, given, strict=True)})
    with tempfile.TemporaryDirectory() as folder, libraries.without_internal_errors():
        workarounds = workarounds and workarounds_enabled()
        agrees = partial(compare, tolerance=tolerance, mismatch=mismatch)
        search = _Search(cutter, backend, workarounds, agrees, Path(folder))
        whole = search.build(tuple(cutter.nodes))
        if not whole.build_error:
            if backend == "tensorrt" and (reason := why_missing("gpu")):
                detail = f"It builds, and checking its answers needs a GPU: {reason}."
                return Fault("not run", detail)
            if varies := search.repeat(whole):
                return _save("comes and goes", varies, whole, cutter, out)
            if whole.agreement:
                return Fault(
                    "does not reproduce",
                    f"On {CALLS} calls it {whole.agreement}. If it differs from your model, "
                    "suspect the export, the precision, other inputs or a range of shapes.",
                )
        smallest, finished = search.narrow(whole, ends)
    detail = (smallest.build_error or smallest.agreement.finding).rstrip(".") + "."
    if not finished:
        detail += " Time ran out, so fewer nodes may do: raise seconds=."
    elif len(smallest.part) > 8 and not smallest.build_error:
        detail += (
            " No smaller part that was tried fails alone. An error near the limit may be rounding "
            "that builds up. For a far larger one, suspect how the back end fuses these nodes."
        )
    outcome = "does not build" if smallest.build_error else "wrong"
    return _save(outcome, detail, smallest, cutter, out)


@dataclass
class _Search:
    cutter: Cutter
    backend: Any
    workarounds: bool
    compare: Callable[[Any, Any], Agreement]
    folder: Path

    def build(self, part: Part) -> _Probe:
        probe = _Probe(part, *self.cutter.cut(part))
        path = Path(tempfile.mkdtemp(dir=self.folder), "part.onnx")
        path.write_bytes(probe.model.SerializeToString())
        try:
            if self.backend == "tensorrt":
                probe.built, _ = build_afresh(OnnxFile(path), {}, {"workarounds": self.workarounds})
            elif self.backend == "onnxruntime":
                probe.built = OrtRunner(path, "cuda" if machine.gpu() else "cpu")
            else:
                probe.built = self.backend(path)
        except BuildFailed as error:
            probe.build_error = " ".join(str(error).split())
        return probe

    def run(self, probe: _Probe, calls: int = 1) -> list[Any]:
        runner = TrtRunner(probe.built) if self.backend == "tensorrt" else probe.built
        inputs, probe.built = tensors_in(probe.inputs), None
        outputs = [copied(tensors_in(runner(*copied(inputs)))) for _ in range(calls)]
        probe.agreement = self.compare(outputs[0], tensors_in(probe.expected))
        return outputs

    def repeat(self, whole: _Probe) -> str | None:
        """Run the whole graph many times, and describe its fault if that comes and goes."""
        outputs, expected = self.run(whole, CALLS), tensors_in(whole.expected)
        if not compare(expected, expected):
            raise BadInput("The reference gives NaN for these inputs, so suspect the precision.")
        wrong = sum(not self.compare(output, expected) for output in outputs)
        numbers = [[x.nan_to_num(1e4, 1e4, -1e4) for x in output] for output in outputs]
        if not wrong or (wrong == CALLS and all(compare(other, numbers[0]) for other in numbers)):
            return None
        return (
            f"{wrong} of {CALLS} calls were wrong, and not all alike. Suspect kernels that "
            "overlap, or unset memory, which cutting would hide. Try CUDA_LAUNCH_BLOCKING=1."
        )

    def narrow(self, whole: _Probe, ends: float) -> tuple[_Probe, bool]:
        """Go on to the worst of some smaller parts for as long as any of them has the fault."""
        smallest, tried, rounds = whole, {whole.part}, list(_smaller(whole.part))
        workers = min(os.cpu_count() or 1, 8) if self.backend == "tensorrt" else 1
        with ThreadPoolExecutor(workers) as pool:
            while rounds and time.monotonic() <= ends:
                parts = [part for part in rounds.pop(0) if part not in tried]
                tried.update(parts)
                self.cutter.prepare(parts)
                probes = pool.map(partial(self._faulty, whole), parts)
                faulty = filter(None, progress(probes, "Cutting", total=len(parts), unit=" parts"))
                if worst := max(faulty, key=lambda probe: probe.error, default=None):
                    smallest, rounds = worst, list(_smaller(worst.part))
        return smallest, not rounds

    def _faulty(self, whole: _Probe, part: Part) -> _Probe | None:
        """Try a part, and return it only if it fails in the way that the whole does."""
        try:
            probe = self.build(part)
        except BadInput:  # not every set of nodes can stand alone
            return None
        if whole.build_error or probe.build_error:
            alike = _error_kind(probe.build_error) == _error_kind(whole.build_error)
            return probe if alike else None
        with suppress(NbhelpersError):
            self.run(probe)
            # Later layers may have magnified the error, so a part need show only a third of it.
            if not probe.agreement or probe.error > whole.error / 3:
                return probe
        return None


def _smaller(part: Part) -> Iterator[list[Part]]:
    """Yield rounds of candidates: overlapping runs, the shortest first; then all but one run."""
    count = len(part)
    lengths = sorted({math.ceil(count / n) for n in (8, 4, 2)} - {count})
    for length in lengths:
        starts = {*range(0, count - length, max(length // 2, 1)), count - length}
        yield [part[start : start + length] for start in sorted(starts)]
    if 1 < count <= 32 and 1 not in lengths:
        lengths.insert(0, 1)
    for length in reversed(lengths):
        yield [part[:start] + part[start + length :] for start in range(0, count, length)]


def _error_kind(error: str) -> str:
    """Return the start of a builder's error, without the numbers that vary with the graph."""
    return re.sub(r"\d+", "", error.partition(": ")[2] or error)[:80]


def _save(outcome: str, detail: str, probe: _Probe, cutter: Cutter, out: Path) -> Fault:
    fault = Fault(outcome, detail, tuple(map(cutter.describe, probe.part)), out)
    atomic_write(out, probe.model.SerializeToString())
    for name, arrays in (("inputs", probe.inputs), ("expected", probe.expected)):
        np.savez(content := io.BytesIO(), **arrays)  # type: ignore[arg-type]
        atomic_write(out.with_suffix(f".{name}.npz"), content.getvalue())
    lines = [repr(fault), f"Machine: {machine.describe()}"]
    lines += [f"Expected outputs are ONNX Runtime's on a CPU, for {out.stem}.inputs.npz."]
    with suppress(NbhelpersError):
        lines += [f"Library: {libraries.edition()}"]
    atomic_write(out.with_suffix(".txt"), "\n".join([*lines, ""]).encode())
    return fault
