"""The check that every export and rewrite makes of its own work: the same answers afterwards."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch.export import ExportedProgram

from trtkit.error_hints import explain
from trtkit.errors import BuildFailed, WrongAnswer
from trtkit.export.calls import Model
from trtkit.export.dynamic_axes import Suspects, find_suspects
from trtkit.export.inputs import ModelInputs, Sizes
from trtkit.export.model_pair import (
    GraphFails,
    Mismatch,
    ModelFails,
    ModelPair,
    in_fp32_on_cpu,
    in_own_type,
    run_seeded,
)
from trtkit.export.noise import NOISE
from trtkit.export.overflow import HalfRun, OverflowWatch
from trtkit.export.quantization import has_quantizers
from trtkit.export.range_check import RangeCheck
from trtkit.measure.test_inputs import Call, other_inputs
from trtkit.progress import quietly


class CannotCheck(BuildFailed):
    """The check could not be made, so the result is not known to be right or wrong."""


def assert_equivalent(
    before: torch.nn.Module,
    after: Model,
    inputs: ModelInputs,
    names: Sequence[str] = (),
    program: ExportedProgram | None = None,
) -> None:
    """Compare on the examples, on other values, and at sizes across their ranges.

    Args:
        before: The model, which takes its tensors by position.
        after: Its exported or rewritten form.
        inputs: The examples and their ranges.
        names: The names of the outputs.
        program: The trace that `after` was made from. Its guards point to sizes worth trying.

    Raises:
        WrongAnswer: At the first output that differs, which it names.
        BadInput: At the first size at which they differ.
        CannotCheck: If they cannot be run, or an output is random or all NaN.
    """
    with _checking(inputs):
        pair, base = _first_pair_that_runs(_pairs(before, after, inputs, names), inputs)
        _assert_same_on_other_values(pair, inputs, base)
        suspects = Suspects() if program is None else find_suspects(program, inputs)
        RangeCheck(pair, inputs, base).assert_right(suspects)
    if pair.nan_outputs:
        raise CannotCheck(f"The model's {pair.nan_outputs[0]} is all NaN. Give a real example.")
    if pair.random_outputs:
        raise CannotCheck(
            f"The model's {pair.random_outputs[0]} is random. Make its noise an input."
        )


def require_no_overflow(model: torch.nn.Module, inputs: ModelInputs, names: Sequence[str]) -> None:
    """Refuse an FP16 model that loses FP32's answer to an overflow.

    Running its file cannot show that: on a CPU, ONNX Runtime does most FP16 work in FP32.

    Args:
        model: A model that takes its tensors by position.
        inputs: Its examples. Where the batch may vary, two samples are run.
        names: The names of its outputs.

    Raises:
        WrongAnswer: Naming the output, and the operator that overflows.
        CannotCheck: If the model does not run in FP16.
    """
    tensors = [*model.parameters(), *inputs.examples.values()]
    if not any(x.dtype == torch.float16 for x in tensors):
        return
    with _checking(inputs):
        watch = OverflowWatch(in_own_type(model))
        call = _run_in_fp16(watch, inputs)
        if not watch.operator:
            return
        try:
            in_fp32 = in_fp32_on_cpu(model)
        except Exception:  # not every model can be copied
            return
        pair = ModelPair(in_fp32, watch, original=model, names=names, noise=NOISE[torch.float16])
        try:
            pair.assert_same(call)
        except ModelFails:  # a model that is tied to FP16 has no FP32 answer to lose
            return
        except Mismatch as mismatch:
            raise WrongAnswer(
                f"In FP16 the operator {watch.operator} gives infinity or NaN, and against FP32, "
                f"{mismatch} Keep that step in FP32 with .float(), or use BF16."
            ) from None


@contextmanager
def _checking(inputs: ModelInputs) -> Iterator[None]:
    gpus = {x.device for x in inputs.examples.values() if x.is_cuda}
    with quietly(), torch.no_grad(), torch.random.fork_rng(gpus):
        yield


def _run_in_fp16(watch: OverflowWatch, inputs: ModelInputs) -> Call:
    """Run a small batch or, failing that, the examples. Return the call that ran."""
    with suppress(Exception):  # the first axis is not always a batch
        call = inputs.at(_small_batch(inputs))
        run_seeded(watch, call)
        return call
    try:
        run_seeded(watch, inputs.call)
    except Exception as error:  # the model's own code
        raise CannotCheck(f"The model does not run in FP16. {explain(error)}") from error
    return inputs.call


def _pairs(
    before: torch.nn.Module, after: Model, inputs: ModelInputs, names: Sequence[str]
) -> Iterator[ModelPair]:
    """Yield FP32 copies on the CPU, and then, for a model tied to its device or type, the models.

    On the CPU a size that is too large cannot crash the GPU. Two modules at one size need no copy,
    unless they are quantized: on a GPU, ModelOpt's quantizers need nvcc to compile an extension.
    """
    tensors = [*before.parameters(), *before.buffers(), *inputs.examples.values()]
    noise = max(NOISE.get(x.dtype, NOISE[torch.float32]) for x in tensors)
    both_modules = isinstance(after, torch.nn.Module)

    def pair_of(first: Model, second: Model, noise: float) -> ModelPair:
        return ModelPair(first, second, original=before, names=names, noise=noise)

    if inputs.axes or not both_modules or has_quantizers(before):
        with suppress(Exception):  # not every model can be copied
            after_on_cpu = in_fp32_on_cpu(after) if isinstance(after, torch.nn.Module) else after
            yield pair_of(in_fp32_on_cpu(before), after_on_cpu, noise)
    if any(x.is_cuda for x in tensors):
        noise = max(noise, NOISE[torch.float16])  # TF32 rounds as FP16 does
    elif both_modules and any(x.dtype == torch.float16 for x in tensors):
        yield pair_of(HalfRun(before), HalfRun(after), noise)
    yield pair_of(before, after, noise)


def _first_pair_that_runs(
    pairs: Iterator[ModelPair], inputs: ModelInputs
) -> tuple[ModelPair, Sizes]:
    """Return the first pair that takes the examples, and the sizes at which it agreed on them."""
    failure: BaseException = CannotCheck("There is nothing to compare.")
    for pair in pairs:
        try:
            return pair, _assert_same_on_examples(pair, inputs)
        except (ModelFails, GraphFails) as error:
            failure = error.__cause__ or error
        except Mismatch as mismatch:
            raise WrongAnswer(f"On the example, {mismatch}") from None
    raise CannotCheck(explain(failure)) from failure


def _assert_same_on_examples(pair: ModelPair, inputs: ModelInputs) -> Sizes:
    """Compare on a small batch or, failing that, at the traced size. Return the sizes used."""
    small = _small_batch(inputs)
    if small:
        # The first axis is not always a batch. A real mismatch is met again in the range check.
        with suppress(ModelFails, Mismatch):
            pair.assert_same(inputs.at(small))
            return small
    pair.assert_same(inputs.call)
    return {}


def _assert_same_on_other_values(pair: ModelPair, inputs: ModelInputs, sizes: Sizes) -> None:
    others = inputs.holding(next(other_inputs(inputs.call)))
    try:
        pair.assert_same(others.at(sizes))
    except ModelFails:  # the model need not accept them
        return
    except Mismatch as mismatch:
        raise WrongAnswer(f"On other values than the example's, {mismatch}") from None


def _small_batch(inputs: ModelInputs) -> Sizes:
    """Return the least size above 1 for each dynamic first axis, where that is below its opt."""
    sizes = {}
    for (name, axis), (low, best, _) in inputs.axes.items():
        least = max(low, 2)
        if axis == 0 and least < best:
            sizes[name, axis] = least
    return sizes
