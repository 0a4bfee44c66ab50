"""What every variant of a model is held to: its reference, and the calls that it is checked on."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from nbhelpers.benchmarking.subject import Subject
from nbhelpers.errors import BadInput
from nbhelpers.measuring.agreement import compare
from nbhelpers.measuring.cases import copied
from nbhelpers.measuring.complexity import count
from nbhelpers.measuring.distance import limit_for
from nbhelpers.measuring.results import Results
from nbhelpers.measuring.tensors import DTYPES, tensors_in
from nbhelpers.measuring.trial import Trial
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.baselines import cast
from nbhelpers.runtimes.exporting import tracing
from nbhelpers.runtimes.exporting.calls import Flat
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.running.ort_runner import OrtRunner


def tolerance_for(subject: Subject, precision: str, given: float | None) -> float | None:
    """Return a variant's limit, or None where the type of each output is to set it.

    A file that is converted to FP16 still returns FP32, which says nothing of how exact it is.
    """
    if given is None and isinstance(subject.model, Path) and precision in ("fp16", "bf16"):
        return limit_for(DTYPES[precision])
    return given


def trial_for(
    subject: Subject, given: Any, check_inputs: Sequence[Any], results: Results, **settings: Any
) -> tuple[Trial, list[str]]:
    """Return the trial for this subject, and the names of its outputs."""
    inputs = tuple(subject.inputs_for("fp32"))
    batch = len(inputs[0]) if inputs[0].ndim else 1
    if given is not None and not isinstance(subject.model, Path):
        raise BadInput("reference= is for an ONNX file. A module's reference is itself in FP32.")
    try:
        reference, names, params, macs = _run_once(subject, given, inputs)
        facts: Any = {"batch": batch, "params": params, "macs": macs and macs // batch}
        if isinstance(given, Mapping) and given.keys() == set(names):
            given = [given[name] for name in names]
        expected = None if given is None or callable(given) else tensors_in(given)
        trial = Trial(results, reference, *inputs, expected=expected, **settings, **facts)
        trial.input_names = list(subject.inputs)
        first = trial.cases()[0].expected
    except Exception as error:  # the user's own code, which may raise anything
        shapes = {name: tuple(x.shape) for name, x in subject.inputs.items()}
        raise BadInput(f"The model does not run on inputs {shapes}. {explain(error)}") from error
    for number, call in enumerate(check_inputs, 1):
        call = subject.another_call(call, name := f"check input {number}")
        try:
            trial.also(name, call)
        except Exception as error:
            raise BadInput(f"The model does not run on {name}. {explain(error)}") from error
    left_out = [name for name, call in subject.across_the_range() if not _add(trial, name, call)]
    if isinstance(subject.model, Path) and given is None:
        trial.caveat += ", against ONNX Runtime on the CPU"
    elif expected is not None:
        trial.caveat += "; all but the first against ONNX Runtime on the CPU"
    if left_out:
        trial.caveat += f"; NOT at {', '.join(left_out)}, where the reference fails"
    alone = len(tensors_in(first)) == 1
    return trial, [name or ("output" if alone else f"output_{i}") for i, name in enumerate(names)]


def _add(trial: Trial, name: str, call: Any) -> bool:
    """Add a case that was cut or repeated from real inputs, unless the reference refuses it."""
    try:
        trial.also(name, call)
    except Exception:  # the user's own code
        return False
    answer = trial.further[-1].expected
    with suppress(BadInput):  # an empty answer
        if compare(answer, answer):  # NaN is unlike itself
            return True
    trial.further.pop()
    return False


def _in_fp32(_: torch.nn.Module, inputs: Any) -> Any:
    return tuple(x.float() if x.is_floating_point() else x for x in inputs)


def _run_once(subject: Subject, given: Any, inputs: Any) -> tuple[Any, list[str], int, int | None]:
    """Return the reference, the names of its outputs, and its parameters and MACs."""
    if isinstance(subject.model, Path):
        file, reference = OnnxFile(subject.model), given
        if isinstance(given, torch.nn.Module):
            parameters = inspect.signature(given.forward).parameters
            takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            by_name = subject.inputs.keys() <= parameters.keys() or (
                subject.by_keyword and takes_any
            )
            call = subject.inputs if by_name else inputs
            reference = Flat(cast(given, torch.float32, device=subject.device), call)
            reference.keywords = list(subject.inputs) if by_name else None  # the file's order
            if any(x.dtype in (torch.float16, torch.bfloat16) for x in inputs):
                reference.register_forward_pre_hook(_in_fp32)
        elif not callable(given):
            reference = OrtRunner(subject.model)
        names = [value.name for value in file.model.graph.output]
        return reference, names, *file.count([x.shape for x in inputs])
    model, arguments = subject.module("fp32")
    with torch.no_grad():
        (watched := tracing.Watched(model, arguments))(*copied(inputs))
    if watched.seen.changed:
        tracing.refuse_state(model, arguments, watched.seen.changed)
    params, macs = sum(weight.numel() for weight in model.parameters()), None
    with suppress(Exception):  # the counter cannot follow every model
        macs = count(Flat(model, arguments), *copied(inputs)).macs
    return Flat(model, arguments), watched.seen.outputs, params, macs
