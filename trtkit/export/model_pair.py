"""Comparing a model with its exported or rewritten form on one call.

A difference is a mismatch unless the model makes one as large by itself, through rounding or a tie.
That is measured only once a difference has been seen, so a right change is cheap to check.
"""

import math
from collections.abc import Sequence
from contextlib import suppress

import torch

from trtkit.error_hints import explain
from trtkit.export.calls import Model
from trtkit.export.noise import NoisyRun
from trtkit.export.overflow import OverflowWatch
from trtkit.export.quantization import has_quantizers
from trtkit.measure.agreement import compare
from trtkit.measure.compare import Comparison
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, copied
from trtkit.runtime.casting import cast

Outputs = list[torch.Tensor]

OVERFLOW_HINT = "In FP16 that is usually an overflow: keep the step that overflows in FP32."


class ModelFails(Exception):
    """The model itself does not take a call, so there is nothing to compare with."""


class Mismatch(Exception):
    """The changed form does not give the model's answer. The message names the output."""


class GraphFails(Mismatch):
    """The changed form raises an error on a call that the model takes."""


class ModelPair:
    """A model and its changed form, with what has been learned about the model's outputs.

    Args:
        before: The model, or a copy of it in FP32 on the CPU.
        after: The changed form.
        original: The model in its own type, on its own device.
        names: The names of the outputs.
        noise: The relative error that stands for rounding.

    Attributes:
        random_outputs: The outputs that the model changes from one seed to another.
    """

    def __init__(
        self, before: Model, after: Model, *, original: Model, names: Sequence[str], noise: float
    ) -> None:
        self.before = before
        self.after = after
        self.original = original
        self.names = names
        self.noise = noise
        self.random_outputs: list[str] = []
        # By an output's position:
        self._allowed_error: dict[int, float] = {}
        self._allowed_peak: dict[int, float] = {}  # the largest difference in one value
        self._always_nan: dict[int, bool] = {}

    @property
    def nan_outputs(self) -> list[str]:
        """The outputs in which the model has given nothing but NaN."""
        return [self._name(position) for position, is_nan in self._always_nan.items() if is_nan]

    def assert_same(self, call: Call) -> None:
        """Run both forms on a call, and raise at the first output that differs.

        Args:
            call: The input tensors, which are left as they are.

        Raises:
            ModelFails: If the model raises an error.
            GraphFails: If the changed form raises an error, or has other outputs.
            Mismatch: If an output differs by more than the model's own rounding.
        """
        try:
            expected = run_seeded(self.before, call)
        except Exception as error:  # the model's own code
            raise ModelFails(explain(error)) from error
        try:
            comparisons = _compare_outputs(run_seeded(self.after, call), expected)
        except Exception as error:  # any backend may raise anything
            raise GraphFails(f"the graph fails. {explain(error)}") from error
        for position, comparison in enumerate(comparisons):
            self._note_nan(position, expected[position])
            if comparison or self._is_allowed(comparison, position):
                continue
            if self._is_random(position, call, expected):
                continue
            if not self._is_rounding(comparison, position, call, expected):
                hint = f" {OVERFLOW_HINT}" if comparison.broken == "finite" else ""
                raise Mismatch(f"{self._name(position)} {comparison.finding}.{hint}")

    def _name(self, position: int) -> str:
        if position < len(self.names) and self.names[position]:
            return f"output {self.names[position]!r}"
        return f"output {position}"

    def _note_nan(self, position: int, output: torch.Tensor) -> None:
        is_all_nan = output.numel() > 0 and bool(output.isnan().all())
        self._always_nan[position] = is_all_nan and self._always_nan.get(position, True)

    def _is_random(self, position: int, call: Call, expected: Outputs) -> bool:
        name = self._name(position)
        if name in self.random_outputs:
            return True
        for seed in (1, 2, 3):  # one draw may land within the tolerance by chance
            with_other_seed = run_seeded(self.before, call, seed=seed)
            if not _compare_outputs(with_other_seed, expected)[position]:
                self.random_outputs.append(name)
                return True
        return False

    def _is_allowed(self, comparison: Comparison, position: int) -> bool:
        if comparison.error >= self._allowed_error.get(position, 0):
            return False
        if comparison.broken == "sample":
            return True
        # The other rules find an error in a few values, which hardly moves a sample's error.
        return comparison.max_abs_error <= self._allowed_peak[position]

    def _is_rounding(
        self, comparison: Comparison, position: int, call: Call, expected: Outputs
    ) -> bool:
        for seed in (0, 1):
            # The same noise with both signs, so that a close call tips over under one of them.
            for noise in (self.noise, -self.noise):
                with suppress(Exception):  # not every operator runs with noise
                    noisy = run_seeded(NoisyRun(self.before, noise, seed), call)
                    self._allow(_compare_outputs(noisy, expected))
                if self._is_allowed(comparison, position):
                    return True
        with suppress(Exception):  # the model's own code
            watch = OverflowWatch(in_own_type(self.original))
            own_errors = _compare_outputs(run_seeded(watch, call), expected)
            if not watch.operator:  # an overflow is not rounding
                self._allow(own_errors)
        return self._is_allowed(comparison, position)

    def _allow(self, own_errors: Sequence[Comparison]) -> None:
        """Allow each output twice the difference that the model itself has made."""
        for position, own in enumerate(own_errors):
            if not math.isfinite(own.error):  # noise that gives NaN excuses nothing
                continue
            error = self._allowed_error.get(position, 0)
            peak = self._allowed_peak.get(position, 0)
            self._allowed_error[position] = max(error, 2 * own.error)
            self._allowed_peak[position] = max(peak, 2 * own.max_abs_error)


def run_seeded(model: Model, call: Call, seed: int = 0) -> Outputs:
    """Run from a seed, so that two modules that draw the same random numbers can be compared."""
    torch.default_generator.manual_seed(seed)
    for index in {x.get_device() for x in call if x.is_cuda}:
        torch.cuda.default_generators[index].manual_seed(seed)
    return tensors_in(model(*copied(call)))


def in_own_type(model: Model) -> Model:
    """Return the model itself or, if it is quantized and on a GPU, a copy on the CPU.

    On a GPU, ModelOpt's quantizers need nvcc to compile an extension.
    """
    if not isinstance(model, torch.nn.Module) or not has_quantizers(model):
        return model
    if not any(weight.is_cuda for weight in model.parameters()):
        return model
    on_cpu = cast(model, None, device="cpu")
    return lambda *given: on_cpu(*(x.cpu() for x in given))


def in_fp32_on_cpu(model: torch.nn.Module) -> Model:
    """Return an FP32 copy of the model on the CPU, which takes the original's inputs."""
    copy = cast(model, torch.float32, device="cpu")

    def run(*given: torch.Tensor) -> object:
        return copy(*(x.cpu().float() if x.is_floating_point() else x.cpu() for x in given))

    return run


def _compare_outputs(actual: Outputs, expected: Outputs) -> list[Comparison]:
    return [_compare_output(ours, theirs) for ours, theirs in zip(actual, expected, strict=True)]


def _compare_output(actual: torch.Tensor, expected: torch.Tensor) -> Comparison:
    """Compare one output, except where the model itself gives NaN."""
    if not expected.numel():
        return compare(actual.numel(), 0)
    is_nan = expected.isnan()
    if actual.shape == expected.shape and is_nan.any():
        actual = actual.masked_fill(is_nan.to(actual.device), 0)
        expected = expected.masked_fill(is_nan, 0)
    return compare(actual, expected)
