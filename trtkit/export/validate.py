"""The check that every export and rewrite makes of its own work: the same answers afterwards.

A difference is a fault unless the model makes one as large by itself: through rounding or a tie.
That is measured only once a difference has been seen, so a right change is cheap.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from trtkit.error_hints import explain
from trtkit.errors import BuildFailed, WrongAnswer
from trtkit.export import dynamic_axes as sizes
from trtkit.export.inputs import ModelInputs, Sizes
from trtkit.export.overflow import HalfRun, ModelMode, OverflowWatch
from trtkit.export.quantization import has_quantizers
from trtkit.measure.agreement import Agreement, compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, copied, other_inputs
from trtkit.progress import quietly
from trtkit.runtime.baselines import cast

# The relative noise that stands for rounding: well above what each type really has.
NOISE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


class CannotCheck(BuildFailed):
    """The check could not be made, so the result is not known to be right or wrong."""


def assert_equivalent(
    before: torch.nn.Module,
    after: Callable[..., Any],
    inputs: ModelInputs,
    names: Sequence[str] = (),
    program: Any = None,
) -> None:
    """Compare on the examples, on other values, and at sizes across their ranges.

    Raises WrongAnswer, which names the output; BadInput, for a size at which they differ; or
    CannotCheck, if they cannot be compared. `program` is the trace that `after` was made from.
    """
    with _checking(inputs):
        for pair in _pairs(before, after, inputs, names):
            try:
                base = _require_examples(pair, inputs)
                break
            except WrongAnswer:
                raise
            except Exception as error:  # the model's own code, or a runtime's
                failure = error
        else:
            raise CannotCheck(explain(failure)) from failure
        suspected = sizes.suspects(program, inputs) if program else {}
        sizes.RangeCheck(pair, inputs, base).require(suspected)
    for place, only_nan in pair.only_nan.items():
        if only_nan:
            raise CannotCheck(f"The model's {pair.name(place)} is all NaN. Give a real example.")
    if pair.random:
        raise CannotCheck(f"The model's {pair.random[0]} is random. Make its noise an input.")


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
    tensors = [*model.parameters(), *inputs.call]
    if not any(x.dtype == torch.float16 for x in tensors):
        return
    problem = ""
    with _checking(inputs):
        watch = OverflowWatch(_in_own_type(model))
        for call in (inputs.at(_small_batch(inputs)), inputs.call):
            try:
                _run(watch, call)
                break
            except Exception as error:  # the first axis is not always a batch
                failure = error
        else:
            raise CannotCheck(f"The model does not run in FP16. {explain(failure)}") from failure
        if watch.operator:
            with suppress(Exception):  # a model that is tied to FP16 has no FP32 answer to lose
                pair = Pair(_on_cpu(model), watch, model, names, NOISE[torch.float16])
                problem = pair.difference(call)
    if problem:
        raise WrongAnswer(
            f"In FP16 the operator {watch.operator} gives infinity or NaN, and against FP32, "
            f"{problem} Keep that step in FP32 with .float(), or use BF16."
        )


@contextmanager
def _checking(inputs: ModelInputs) -> Iterator[None]:
    gpus = {x.device for x in inputs.examples.values() if x.is_cuda}
    with quietly(), torch.no_grad(), torch.random.fork_rng(gpus):
        yield


def _pairs(before: Any, after: Any, inputs: ModelInputs, names: Sequence[str]) -> Iterator["Pair"]:
    """Yield FP32 copies on the CPU, and then, for a model tied to its device or type, the models.

    On the CPU a size that is too large cannot crash the GPU. Two modules at one size need no copy,
    unless they are quantized: on a GPU, ModelOpt's quantizers need nvcc to compile an extension.
    """
    tensors = [*before.parameters(), *before.buffers(), *inputs.examples.values()]
    noise = max(NOISE.get(x.dtype, NOISE[torch.float32]) for x in tensors)
    is_module = isinstance(after, torch.nn.Module)
    if inputs.axes or not is_module or has_quantizers(before):
        with suppress(Exception):  # not every model can be copied
            copies = _on_cpu(before), _on_cpu(after) if is_module else after
            yield Pair(*copies, before, names, noise)
    if any(x.is_cuda for x in tensors):  # TF32 rounds as FP16 does
        noise = max(noise, NOISE[torch.float16])
    elif is_module and any(x.dtype == torch.float16 for x in tensors):
        yield Pair(HalfRun(before), HalfRun(after), before, names, noise)
    yield Pair(before, after, before, names, noise)


def _in_own_type(model: torch.nn.Module) -> Callable[..., Any]:
    """Return the model itself or, if it is quantized and on a GPU, a copy on the CPU."""
    if not (has_quantizers(model) and any(x.is_cuda for x in model.parameters())):
        return model
    on_cpu = cast(model, None, device="cpu")
    return lambda *given: on_cpu(*(x.cpu() for x in given))


def _on_cpu(model: torch.nn.Module) -> Callable[..., Any]:
    model = cast(model, torch.float32, device="cpu")
    return lambda *given: model(
        *(x.cpu().float() if x.is_floating_point() else x.cpu() for x in given)
    )


def _small_batch(inputs: ModelInputs) -> Sizes:
    least = {axis: max(limits[0], 2) for axis, limits in inputs.axes.items() if axis[1] == 0}
    return {axis: size for axis, size in least.items() if size < inputs.axes[axis][1]}


def _require_examples(pair: "Pair", inputs: ModelInputs) -> Sizes:
    """Compare on a small batch or, failing that, at the traced size. Return the sizes used."""
    base = _small_batch(inputs)
    problem = None
    with suppress(Exception):  # the first axis is not always a batch
        problem = pair.difference(inputs.at(base)) if base else None
    if problem != "":
        base, problem = {}, pair.difference(inputs.call)
    if problem:
        raise WrongAnswer(f"On the example, {problem}")
    others = inputs.holding(next(other_inputs(inputs.call)))
    with suppress(Exception):  # the model need not accept them
        problem = pair.problem(others.at(base))
    if problem:
        raise WrongAnswer(f"On other values than the example's, {problem}")
    return base


class Pair:
    """A model and its changed form. `original` is the model in its own type, on its own device."""

    def __init__(
        self, before: Any, after: Any, original: Any, names: Sequence[str], noise: float
    ) -> None:
        self.before, self.after, self.original = before, after, original
        self.names, self.noise = names, noise
        self.allowed: dict[int, float] = {}  # for an output, the error that the model itself makes
        self.allowed_peak: dict[int, float] = {}  # and the largest difference in one value
        self.only_nan: dict[int, bool] = {}  # whether the model has given nothing else in an output
        self.random: list[str] = []

    def name(self, place: int) -> str:
        named = place < len(self.names) and self.names[place]
        return f"output {named or place!r}"

    def problem(self, call: Call) -> str:
        """Like `difference`, but only an error of the model's own is raised."""
        expected = _run(self.before, call)
        try:
            return self.difference(call, expected)
        except Exception as error:  # any back end may raise anything
            return f"the graph fails. {explain(error)}"

    def difference(self, call: Call, expected: list[torch.Tensor] | None = None) -> str:
        """Say which output differs on this call, and how; or return ""."""
        expected = expected or _run(self.before, call)
        for place, found in enumerate(_compare(_run(self.after, call), expected)):
            is_nan = expected[place].numel() > 0 and bool(expected[place].isnan().all())
            self.only_nan[place] = is_nan and self.only_nan.get(place, True)
            if found or self._is_allowed(found, place) or self.name(place) in self.random:
                continue
            if not _compare(_run(self.before, call, seed=1), expected)[place]:
                self.random.append(self.name(place))
            elif not self._within_rounding(found, place, call, expected):
                return f"{self.name(place)} {found.finding}."
        return ""

    def _is_allowed(self, found: Agreement, place: int) -> bool:
        if found.error >= self.allowed.get(place, 0):
            return False
        # The other rules find a fault in a few values, which hardly moves a sample's error.
        return found.broken == "sample" or found.max_abs_error <= self.allowed_peak[place]

    def _within_rounding(self, found: Agreement, place: int, call: Call, expected: Any) -> bool:
        # The same noise with both signs, so that a close call tips over under one of them.
        noisy = [_Noisy(self.before, n, seed) for seed in (0, 1) for n in (self.noise, -self.noise)]
        for model in noisy:
            with suppress(Exception):  # not every operator runs with noise
                self._allow(_compare(_run(model, call), expected))
            if self._is_allowed(found, place):
                return True
        with suppress(Exception):  # the model's own code
            watch = OverflowWatch(_in_own_type(self.original))
            verdicts = _compare(_run(watch, call), expected)
            if not watch.operator:  # an overflow is no rounding
                self._allow(verdicts)
        return self._is_allowed(found, place)

    def _allow(self, verdicts: Sequence[Agreement]) -> None:
        """Allow each output twice the difference that the model itself has made."""
        for place, own in enumerate(verdicts):
            if math.isfinite(own.error):  # noise that gives NaN excuses nothing
                self.allowed[place] = max(self.allowed.get(place, 0), 2 * own.error)
                peak = max(self.allowed_peak.get(place, 0), 2 * own.max_abs_error)
                self.allowed_peak[place] = peak


def _run(model: Callable[..., Any], call: Call, seed: int = 0) -> list[torch.Tensor]:
    """Run from a seed, so that two modules that draw the same random numbers can be compared."""
    torch.default_generator.manual_seed(seed)
    for index in {x.get_device() for x in call if x.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(seed)
    return tensors_in(model(*copied(call)))


def _compare(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> list[Agreement]:
    """Compare each output, but for the places where the model itself gives NaN."""
    found = []
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape == theirs.shape and (unknown := theirs.isnan()).any():
            ours, theirs = (x.masked_fill(unknown.to(x.device), 0) for x in (ours, theirs))
        found.append(compare(ours, theirs) if theirs.numel() else compare(ours.numel(), 0))
    return found


class _Noisy(ModelMode):
    """Runs a model with noise on each result, as from rounding, and breaks ties as ONNX does."""

    def __init__(self, model: Callable[..., Any], noise: float, seed: int) -> None:
        super().__init__(model)
        self.noise = noise
        self.generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __call__(self, *call: torch.Tensor) -> Any:
        with self:
            return self.model(*(x.clone() for x in call))  # cloning puts noise on the inputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.topk.default:
            return _stable_topk(*args)
        result = op(*args, **(kwargs or {}))
        if not isinstance(op, torch._ops.OpOverload) or op.is_view or op._schema.is_mutable:
            return result
        return tree_map_only(torch.Tensor, self._disturb, result)

    def _disturb(self, x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point():
            return x
        exact = (x == x.round()) & (x.abs() < 256)  # no type rounds a mask or a small count
        share = x.new_empty(x.shape).uniform_(-1, 1, generator=self.generator(x.device))
        return x.clone().mul_(1 + self.noise * share.masked_fill(exact, 0))


def _stable_topk(x: torch.Tensor, k: int, axis: int = -1, largest: bool = True, *_: Any) -> Any:
    ranked = x.sort(dim=axis, descending=largest, stable=True)
    return tuple(part.narrow(axis, 0, k).contiguous() for part in ranked)
