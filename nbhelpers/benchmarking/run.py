"""Which back end is fastest for this model on this machine, and is it still right?"""

import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from nbhelpers import machine
from nbhelpers.benchmarking import backends as back_ends
from nbhelpers.benchmarking.backends import BACKENDS, Built, Subject, Variant
from nbhelpers.benchmarking.keep import earlier_files, keep
from nbhelpers.errors import BadInput, brief
from nbhelpers.measuring.accuracy import gate
from nbhelpers.measuring.complexity import count
from nbhelpers.measuring.memory import gpu_memory_mb, release_unused
from nbhelpers.measuring.results import Results, Row, failed_row, passed
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.paths import StrPath
from nbhelpers.runtimes import libraries, profiles
from nbhelpers.runtimes.export import Flat, Inputs, name_inputs
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.ort_runner import OrtRunner

Score = Callable[..., dict[str, Any]]


def benchmark(
    model: torch.nn.Module | StrPath,
    inputs: Inputs,
    *,
    name: str | None = None,
    backends: Sequence[str] | None = None,
    precision: str | None = None,
    device: str | None = None,
    shapes: profiles.Shapes | None = None,
    repetitions: int | None = None,
    tolerance: float | None = None,
    score: Score | None = None,
    save: StrPath | None = None,
    results: Results | None = None,
) -> Results:
    """Build, check and time a module or an ONNX file on each back end, and return the rows.

    The first row is the reference: eager FP32, or ONNX Runtime for a file. `backends` defaults to
    all that can run here. One that fails becomes a row with the reason. `score(fn, *inputs)`
    returns task-accuracy fields for a row. `save` keeps the fastest variant that passed. Rows are
    added to `results`, if given, as they finish. The model itself is never changed.
    """
    device = device or ("cuda" if machine.gpu() else "cpu")
    if device not in ("cuda", "cpu"):
        raise BadInput(f"device must be 'cuda' or 'cpu', not {device!r}.")
    if device == "cuda":
        libraries.require_gpu("device='cuda'")
    folder = None if save is None else Path(save).expanduser()
    if folder:
        earlier_files(folder)
    results = Results() if results is None else results

    with tempfile.TemporaryDirectory() as scratch, torch.backends.cudnn.flags(True, True):
        subject = _subject(model, inputs, shapes, device, Path(scratch))
        variants = _variants(subject, backends, precision)
        expected, facts = _reference(subject, variants[0])
        default = subject.model.name if isinstance(subject.model, Path) else type(model).__name__
        trial = _Trial(subject, expected, {"model": name or default, **facts}, results, score)
        fastest = float("inf")
        for variant in variants:
            row, built = trial.run(variant, repetitions, tolerance)
            if folder and built and passed(row) and row["median_ms"] < fastest:
                try:
                    keep(built, row, subject.inputs_for(variant), expected, folder)
                except Exception as error:  # it still has its row, and the next best stays saved
                    row["save_error"] = brief(error)
                else:
                    fastest = row["median_ms"]
                    for other in results.select(model=row["model"], batch=row["batch"]):
                        other["saved"] = other is row
            del built
    return results


def recommend(results: Results, **where: Any) -> str:
    """Name the fastest of the matching rows that passed its check, and say by how much it wins."""
    rows = [row for row in results.select(**where) if passed(row)]
    if not rows:
        return "No variant passed its check."
    best, *others = sorted(rows, key=lambda row: row["median_ms"])
    text = f"Fastest that passed: {best['label']}, {best['median_ms']:.3g} ms"
    rivals = {row["label"]: row for row in (rows[0], *others[:1]) if row is not best}
    for label, row in rivals.items():
        text += f"; {results.speedup(best, row):.2f}x {label}"
    if others and results.speedup(best, others[0]) < 1.05:
        text += ". The first two are within 5%, so take the one that is simpler to ship"
    return text + "."


def _subject(
    model: Any, inputs: Inputs, shapes: profiles.Shapes | None, device: str, scratch: Path
) -> Subject:
    ranges = profiles.tidy(shapes)
    if isinstance(model, torch.nn.Module):
        named = name_inputs(model, inputs)
    elif isinstance(model, str | Path):
        file = OnnxFile(model)
        model, names, given = file.path, [value.name for value in file.inputs], tensors_in(inputs)
        named = dict(inputs) if isinstance(inputs, dict) else dict(zip(names, given, strict=False))
        if len(given) != len(names) or named.keys() != set(names):
            raise BadInput(f"{model.name} takes the inputs {names}.")
        named = {name: named[name] for name in names}
        ranges = {name: [list(tensor.shape)] * 3 for name, tensor in named.items()} | ranges
    else:
        raise BadInput(
            f"The model must be an nn.Module or an ONNX file, not {type(model).__name__}."
        )
    for name in ranges.keys() - named.keys():
        raise BadInput(f"shapes names {name!r}, but the inputs are {list(named)}.")
    on_device = {name: tensor.detach().to(device).contiguous() for name, tensor in named.items()}
    return Subject(model, on_device, hasattr(inputs, "keys"), ranges, device, scratch)


def _variants(
    subject: Subject, names: Sequence[str] | None, precision: str | None
) -> list[Variant]:
    if isinstance(subject.model, Path):
        own = OnnxFile(subject.model).precision
        if precision not in (None, own):
            raise BadInput(f"An ONNX file runs in its own precision, {own}, not in {precision}.")
        names = (
            back_ends.everything(subject.model, subject.device, None) if names is None else names
        )
        chosen = [Variant.parse(name, None, subject.device).backend for name in names]
        return [Variant(backend, own) for backend in dict.fromkeys(["onnxruntime", *chosen])]
    if names is None:
        names = back_ends.everything(subject.model, subject.device, precision)
    parsed = [Variant.parse(name, precision, subject.device) for name in names]
    return list(dict.fromkeys([Variant("eager", "fp32"), *parsed]))


def _reference(subject: Subject, variant: Variant) -> tuple[Any, Row]:
    """Return the output that every variant must match, and what all their rows have in common."""
    inputs = subject.inputs_for(variant)
    batch = len(inputs[0]) if inputs[0].ndim else 1
    macs: int | None
    try:
        if isinstance(subject.model, Path):
            expected = OrtRunner(subject.model)(*inputs)
            params, macs = OnnxFile(subject.model).count([tensor.shape for tensor in inputs])
        else:
            module = Flat(*subject.module(variant))
            with torch.no_grad():
                expected = module(*inputs)
            counted = count(module, *inputs)
            params, macs = counted.params, counted.macs
    except Exception as error:  # the user's own code, which may raise anything
        shapes = {name: tuple(tensor.shape) for name, tensor in subject.inputs.items()}
        raise BadInput(f"The model does not run on inputs {shapes}. {brief(error)}") from error
    return expected, {"batch": batch, "params": params, "macs": macs and macs // batch}


class _Trial:
    """Takes one variant after another from a build to a finished row."""

    def __init__(
        self, subject: Subject, expected: Any, facts: Row, results: Results, score: Score | None
    ) -> None:
        self.subject, self.expected, self.facts = subject, expected, facts
        self.results, self.score = results, score
        self.reference_top1: float | None = None

    def run(
        self, variant: Variant, repetitions: int | None, tolerance: float | None
    ) -> tuple[Row, Built | None]:
        place = {"scope": "on device", "device": self.subject.device, **self.facts}
        backend, built = BACKENDS[variant.backend][1], None
        row = failed_row(variant.label, backend, "", precision=variant.precision, **place)
        try:
            before, started = self._memory(), time.perf_counter()
            built = back_ends.build(self.subject, variant)
            fields = {**self.facts, "build_s": time.perf_counter() - started, **built.fields}
            inputs = self.subject.inputs_for(variant)
            one = Results(machine=self.results.machine)
            one.run(
                fields.pop("label", variant.label),
                built.fn,
                *inputs,
                expected=self.expected,
                tolerance=tolerance,
                strict=False,
                repetitions=repetitions,
                **fields,
            )
            row = one.rows[0]
            if self.subject.device == "cuda":
                row["memory_mb"] = self._memory(lambda: built.fn(*inputs)) - before
            if self.score:
                self._gate(row, self.score(built.fn, *inputs))
        except Exception as error:  # any back end may raise anything; the others still run
            row |= {"status": "failed", "reason": brief(error)}
        self.results.add(row)
        where = {key: row[key] for key in ("model", "batch", "scope", "device")}
        return self.results.row(row["label"], **where), built

    def _gate(self, row: Row, accuracy: Row) -> None:
        row |= accuracy
        if "top1" in row:
            if self.reference_top1 is None:
                self.reference_top1 = row["top1"]
            gate(row, self.reference_top1 - row["top1"], row.get("images", 100))

    def _memory(self, call: Callable[[], Any] = lambda: None) -> float:
        """Return the GPU memory held after `call`, which includes the peak that it needed."""
        if self.subject.device != "cuda":
            return 0.0
        release_unused()
        with torch.no_grad():
            call()
        return gpu_memory_mb()
