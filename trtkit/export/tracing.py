"""From a PyTorch module to a `torch.export` program, or to the reason why not."""

import contextlib
import io
import sys
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar, overload

import torch
from torch.export import Dim, ExportedProgram

from trtkit.error_hints import explain
from trtkit.errors import BadInput, BuildFailed
from trtkit.export.calls import Flat, Inputs, Model, holds_tensors, name_inputs, named_outputs
from trtkit.export.dynamic_axes import traced_sizes
from trtkit.export.inputs import ModelInputs, Shapes, as_ranges, check_against
from trtkit.export.shapes import resolve_shapes
from trtkit.export.validate import assert_equivalent
from trtkit.measure.agreement import compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, copied, other_inputs
from trtkit.progress import quietly
from trtkit.runtime.casting import copy_of

T = TypeVar("T")


@dataclass
class Seen:
    """What a model's last call showed.

    Attributes:
        outputs: The name of each tensor that it returned, or "".
        left_out: The other values that it returned, which a graph cannot.
        hidden: Those of them that have tensors inside.
        changed: The attributes that the call changed.
    """

    outputs: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)
    changed: list[str] = field(default_factory=list)


class Watched(Flat):
    """A `Flat` that notes in `seen` what each call returns and changes, and undoes the changes."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.seen = Seen()

    def call(self, inputs: Sequence[object]) -> object:
        before = _state(self.model)
        attributes = {module: dict(vars(module)) for module in self.model.modules()}
        try:
            result = super().call(inputs)
            after = _state(self.model)
            self.seen.changed = [name for name, mark in after.items() if before.get(name) != mark]
        finally:  # what a model caches while it is traced is no real tensor
            for module, kept in attributes.items():
                vars(module).clear()
                vars(module).update(kept)
        parts = named_outputs(result)
        others = [(name or type(x).__name__, x) for name, x in parts if not tensors_in(x)]
        self.seen.outputs = [name for name, x in parts if tensors_in(x)]
        self.seen.left_out = [name for name, _ in others]
        self.seen.hidden = [name for name, x in others if _hides_tensors(x)]
        return result

    def refuse_state(self, call: Call) -> None:
        """Refuse a model whose answer depends on earlier calls. A cache changes no answer.

        Args:
            call: Inputs that the model takes.

        Raises:
            BadInput: Naming the attributes that hold the state.
        """
        if not self.seen.changed:
            return
        model = copy_of(self)

        def answer(inputs: Call) -> list[torch.Tensor]:
            with torch.no_grad(), torch.random.fork_rng():
                return copied(tensors_in(Flat.call(model, copied(inputs))))

        first = answer(call)
        answer(next(other_inputs(call)))
        if not compare(answer(call), first, tolerance=1e-4):
            raise BadInput(
                f"The model keeps state between calls, in {', '.join(self.seen.changed[:4])}, and "
                "an engine cannot. Pass the state in as an input, and return its new value as an "
                "output."
            )


class Trace:
    """A model that is ready to be traced, and after `run` its program.

    Args:
        model: A module in eval mode, or a program. It is left as it was.
        arguments: An example call.
        shapes: The (min, opt, max) shapes of each input that varies.

    Attributes:
        model: The model in an engine's form.
        watched: The same, noting what each call shows.
        given: The examples as they were given, and their ranges.
        inputs: The examples at their opt sizes, at which they are traced.

    Raises:
        BadInput: If the model is in training mode, or `shapes` does not fit the examples.
    """

    def __init__(
        self, model: torch.nn.Module | ExportedProgram, arguments: Inputs, shapes: Shapes | None
    ) -> None:
        module = runnable(model)
        is_training = any(part.training for part in module.modules())
        if is_training and not isinstance(module, torch.fx.GraphModule):
            raise BadInput("The model is in training mode. Call model.eval() before exporting it.")
        with contextlib.suppress(TypeError):  # one that holds a lock or a file cannot be copied
            module = copy_of(module, share_weights=True)
        self.given = ModelInputs(name_inputs(module, arguments), as_ranges(shapes))
        _require_ranges_fit(self.given)
        # Never 1, which the tracer takes for a constant.
        sizes = {axis: max(best, 2) for axis, (_, best, _) in self.given.axes.items()}
        self.inputs = self.given.holding([x.detach() for x in self.given.at(sizes)])
        self.model = Flat(module, arguments)
        self.watched = Watched(module, arguments)
        self._program: ExportedProgram | None = None

    @property
    def program(self) -> ExportedProgram:
        """The program that `run` made."""
        assert self._program is not None, "The model has not been traced."
        return self._program

    def calls(self, operator: str) -> bool:
        """Say whether there is a program, with an operator that has this in its name."""
        return self._program is not None and operator in self._program.graph_module.code

    def run(self) -> Self:
        """Trace the model. Whether the program holds at other sizes is not yet known.

        Returns:
            This trace.

        Raises:
            BuildFailed: If `torch.export` fails.
            BadInput: If the model fixes a dynamic axis, or as `review` does.
        """
        dynamic_shapes = tuple(self._dynamic_axes(name) for name in self.inputs.examples)
        try:
            # A failed trace prints its whole partial graph.
            with quietly(), torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
                self._program = torch.export.export(
                    self.watched, self.inputs.call, dynamic_shapes=(dynamic_shapes,)
                )
        except Exception as error:  # the model's own code, or the tracer's
            cause = explain(error) + self._missing_ranges()
            raise BuildFailed(f"torch.export could not trace the model. {cause}") from error
        self.review()
        self._refuse_fixed_axes()
        return self

    def review(self) -> None:
        """Act on what the traced call showed. Warn of outputs that a graph will lack.

        Raises:
            BadInput: If the model keeps state, or returns an object with tensors inside.
        """
        seen = self.watched.seen
        self.watched.refuse_state(self.given.call)
        if seen.hidden:
            raise BadInput(
                f"The output {seen.hidden[0]!r} is an object that holds tensors, and a graph would "
                "lack them. Return them in a tuple, a dict or a dataclass, from a small wrapper "
                "module."
            )
        if seen.left_out:
            left_out = ", ".join(seen.left_out)
            warnings.warn(
                f"Only tensors can be outputs, so these are left out: {left_out}.", stacklevel=4
            )

    def assert_equivalent(self, graph: Model) -> None:
        """Raise, as `validate.assert_equivalent` does, unless `graph` gives the model's answers."""
        names = self.watched.seen.outputs
        assert_equivalent(self.model, graph, self.inputs, names=names, program=self._program)

    def _dynamic_axes(self, name: str) -> dict[int, object]:
        # The tracer takes every size to be 2 or more, so to it a range of 1 to 2 is a constant.
        return {
            axis: Dim.AUTO(min=low, max=max(high, 3))
            for (owner, axis), (low, _, high) in self.inputs.axes.items()
            if owner == name
        }

    def _missing_ranges(self) -> str:
        """Return a hint that names the inputs which seem to share an axis but have no range."""
        examples = {name: x.shape for name, x in self.given.examples.items()}
        resolved = resolve_shapes(self.given.shapes, examples=examples)
        missing = [name for name in resolved if name not in self.given.shapes]
        if not missing:
            return ""
        return f" If the inputs {missing} share a dynamic axis, give their ranges in `shapes` too."

    def _refuse_fixed_axes(self) -> None:
        for (name, axis), size in traced_sizes(self.program, self.inputs).items():
            if isinstance(size, int) or size.node.expr.is_number:
                advice = self._missing_ranges() or (
                    " Take that axis out of `shapes`, or remove the constant, int() or loop at "
                    "fault."
                )
                raise BadInput(
                    f"The model fixes axis {axis} of input {name!r}: the export holds only at "
                    f"{size}.{advice}"
                )


@overload
def runnable(model: ExportedProgram) -> torch.nn.Module: ...
@overload
def runnable(model: T) -> T: ...
def runnable(model: object) -> object:
    """Turn a program into a module that, like an engine, leaves the checking of shapes to us.

    Args:
        model: A program, or anything else.

    Returns:
        The program's module; anything else as it is.
    """
    if not isinstance(model, ExportedProgram):
        return model
    with quietly():
        module = model.module(check_guards=False)
    module.validate_inputs = False  # type: ignore[assignment]
    return module


def _require_ranges_fit(inputs: ModelInputs) -> None:
    declared = {name: list(x.shape) for name, x in inputs.examples.items()}
    for name, axis in inputs.axes:
        if axis >= len(declared.get(name, ())):  # check_against names this mistake
            continue
        if declared[name][axis] == 0:
            raise BadInput(f"The example of input {name!r} is empty. Give it values.")
        declared[name][axis] = -1
    check_against(inputs.shapes, declared)


def _hides_tensors(output: object) -> bool:
    """A Transformers cache does not count: it is state for the next call, and not an answer."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(output, caches.Cache):
        return False
    return holds_tensors(output)


def _state(model: torch.nn.Module) -> dict[str, object]:
    """Return, for each attribute, a mark that changes whenever its value is changed."""
    marks = {}
    for prefix, module in model.named_modules():
        attributes = vars(module) | module._buffers | module._parameters
        for name, value in attributes.items():
            if name not in ("_buffers", "_parameters", "_modules"):
                marks[f"{prefix}.{name}".lstrip(".")] = _mark(value)
    return marks


def _mark(value: object) -> object:
    if type(value) in (int, float, bool):
        return [value]  # in a list, NaN equals itself
    return [(id(x), x.is_inference() or x._version) for x in tensors_in(value)]
