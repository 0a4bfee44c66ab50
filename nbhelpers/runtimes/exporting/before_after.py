"""The check that every export and rewrite makes of its own work: the same answers afterwards.

A difference is a fault unless the model makes one as large by itself: through rounding, a tie, or
random numbers. That is measured only once a difference has been seen, so a right change is cheap.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from nbhelpers.errors import BuildFailed, WrongAnswer
from nbhelpers.measuring.agreement import Agreement, compare
from nbhelpers.measuring.cases import Call, copied, other_inputs
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.progress import quietly
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.baselines import cast
from nbhelpers.runtimes.exporting import sizes
from nbhelpers.runtimes.inputs import ModelInputs, Sizes

# The relative noise that stands for rounding: well above what each type really has.
NOISE = {torch.float32: 1e-4, torch.float16: 8e-3, torch.bfloat16: 6e-2}


def require_same(
    before: torch.nn.Module,
    after: Callable[..., Any],
    inputs: ModelInputs,
    names: Sequence[str] = (),
    program: Any = None,
) -> None:
    """Compare on the examples, on other values, and at sizes across their ranges.

    Raises WrongAnswer, which names the output; BadInput, for a size at which they differ; or
    BuildFailed, if the two cannot be run. `program` is the trace that `after` was made from.
    """
    gpus = {x.device for x in inputs.examples.values() if x.is_cuda}
    with quietly(), torch.no_grad(), torch.random.fork_rng(gpus):
        for pair in _pairs(before, after, inputs, names):
            try:
                base = _require_examples(pair, inputs)
                break
            except WrongAnswer:
                raise
            except Exception as error:  # the model's own code, or a runtime's
                failure = error
        else:
            raise BuildFailed(explain(failure)) from failure
        suspected = sizes.suspects(program, inputs) if program else {}
        sizes.RangeCheck(pair, inputs, base).require(suspected)
    for name in pair.random:
        warnings.warn(f"The model's {name} is random, so it cannot be checked.", stacklevel=3)


def _pairs(before: Any, after: Any, inputs: ModelInputs, names: Sequence[str]) -> Iterator["Pair"]:
    """Yield FP32 copies on the CPU, and then, for a model tied to its device or type, the models.

    On the CPU a size that is too large cannot crash the GPU. Two modules at one size need no copy.
    """
    tensors = [*before.parameters(), *before.buffers(), *inputs.examples.values()]
    noise = max(NOISE.get(x.dtype, NOISE[torch.float32]) for x in tensors)
    is_module = isinstance(after, torch.nn.Module)
    if inputs.axes or not is_module:
        with suppress(Exception):  # not every model can be copied
            copies = _on_cpu(before), _on_cpu(after) if is_module else after
            yield Pair(*copies, before, names, noise)
    if any(x.is_cuda for x in tensors):  # TF32 rounds as FP16 does
        noise = max(noise, NOISE[torch.float16])
    elif is_module and any(x.dtype == torch.float16 for x in tensors):
        yield Pair(_QuickHalf(before), _QuickHalf(after), before, names, noise)
    yield Pair(before, after, before, names, noise)


def _on_cpu(model: torch.nn.Module) -> Callable[..., Any]:
    model = cast(model, torch.float32, device="cpu")
    return lambda *given: model(
        *(x.cpu().float() if x.is_floating_point() else x.cpu() for x in given)
    )


def _require_examples(pair: "Pair", inputs: ModelInputs) -> Sizes:
    """Compare on a small batch or, failing that, at the traced size. Return the sizes used."""
    least = {axis: max(limits[0], 2) for axis, limits in inputs.axes.items() if axis[1] == 0}
    base, problem = {axis: n for axis, n in least.items() if n < inputs.axes[axis][1]}, None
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
        self.random: list[str] = []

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
            if found or found.error < self.allowed.get(place, 0):
                continue
            named = place < len(self.names) and self.names[place]
            name = f"output {named or place!r}"
            if not _compare(_run(self.before, call), expected)[place]:
                self.random.append(name)
                self.allowed[place] = math.inf
            elif not self._within_rounding(found, place, call, expected):
                return f"{name} {found.finding}."
        return ""

    def _within_rounding(self, found: Agreement, place: int, call: Call, expected: Any) -> bool:
        # The same noise with both signs, so that a close call tips over under one of them.
        noisy = [_Noisy(self.before, n, seed) for seed in (0, 1) for n in (self.noise, -self.noise)]
        for model in (*noisy, self.original):
            with suppress(Exception):  # not every operator runs with noise
                for n, own in enumerate(_compare(_run(model, call), expected)):
                    if math.isfinite(own.error):  # noise that gives NaN excuses nothing
                        self.allowed[n] = max(self.allowed.get(n, 0), 2 * own.error)
                    elif model is self.original and n == place and found.broken == own.broken:
                        return True  # the model overflows in its own type, and the change with it
            if found.error < self.allowed.get(place, 0):
                return True
        return False


def _run(model: Callable[..., Any], call: Call) -> list[torch.Tensor]:
    return tensors_in(model(*copied(call)))


def _compare(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> list[Agreement]:
    """Compare each output, but for the places where the model itself gives NaN."""
    found = []
    for ours, theirs in zip(actual, expected, strict=True):
        if ours.shape == theirs.shape and (unknown := theirs.isnan()).any():
            ours, theirs = (x.masked_fill(unknown.to(x.device), 0) for x in (ours, theirs))
        found.append(compare(ours, theirs) if theirs.numel() else compare(ours.numel(), 0))
    return found


class _QuickHalf(TorchDispatchMode):
    """Runs a model with each FP16 convolution summed in FP32 and then rounded, as a GPU does.

    On a CPU with no FP16 instructions, PyTorch's own takes some twenty times as long.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model

    def __call__(self, *call: torch.Tensor) -> Any:
        with self:
            return self.model(*call)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_convolution = op is torch.ops.aten.convolution.default
        if is_convolution and all(x.dtype == torch.float16 for x in tensors_in(args)):
            return op(*tree_map_only(torch.Tensor, torch.Tensor.float, args)).half()
        return op(*args, **(kwargs or {}))


class _Noisy(TorchDispatchMode):
    """Runs a model with noise on each result, as from rounding, and breaks ties as ONNX does."""

    def __init__(self, model: Callable[..., Any], noise: float, seed: int) -> None:
        super().__init__()
        self.model, self.noise = model, noise
        self.generator = cache(lambda device: torch.Generator(device).manual_seed(seed))

    def __call__(self, *call: torch.Tensor) -> Any:
        with self:
            return self.model(*(x.clone() for x in call))  # cloning puts noise on the inputs

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.topk.default:
            return _stable_topk(*args)
        result = op(*args, **(kwargs or {}))
        if op.is_view or op._schema.is_mutable:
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
