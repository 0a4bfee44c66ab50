"""From a PyTorch module to a `torch.export` program, or to the reason why not."""

import contextlib
import io
import sys
import warnings
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from trtkit.error_hints import explain
from trtkit.errors import BadInput, BuildFailed
from trtkit.export.calls import (
    Flat,
    Inputs,
    holds_tensors,
    name_inputs,
    named_outputs,
)
from trtkit.export.dynamic_axes import traced_sizes
from trtkit.export.inputs import ModelInputs, Shapes, as_ranges, check_against, follow
from trtkit.export.validate import assert_equivalent
from trtkit.measure.agreement import compare
from trtkit.measure.tensors import tensors_in
from trtkit.measure.test_inputs import Call, copied, other_inputs
from trtkit.progress import quietly
from trtkit.runtime.baselines import copy_of


class Watched(Flat):
    """A `Flat` that notes which outputs it keeps and drops, and the attributes a call changed."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.seen = SimpleNamespace(outputs=[], left_out=[], hidden=[], changed=[])

    def call(self, inputs: Sequence[Any]) -> Any:
        before, attributes = _state(self.model), {m: dict(vars(m)) for m in self.model.modules()}
        try:
            result = super().call(inputs)
            self.seen.changed = [k for k, v in _state(self.model).items() if before.get(k) != v]
        finally:  # what a model caches while it is traced is no real tensor
            for module, kept in attributes.items():
                vars(module).clear()
                vars(module).update(kept)
        parts = named_outputs(result)
        self.seen.outputs = [name for name, x in parts if tensors_in(x)]
        self.seen.left_out = [name or type(x).__name__ for name, x in parts if not tensors_in(x)]
        self.seen.hidden = [name or type(x).__name__ for name, x in parts if _hides_tensors(x)]
        return result

    def refuse_state(self, call: Call) -> None:
        """Raise an error if an answer depends on earlier calls. A cache changes no answer."""
        if not (changed := self.seen.changed):
            return
        model, answers = copy_of(self), []
        for given in (call, next(other_inputs(call)), call):
            with torch.no_grad(), torch.random.fork_rng():
                answers.append(copied(tensors_in(Flat.call(model, copied(given)))))
        if not compare(answers[2], answers[0], 1e-4):
            raise BadInput(
                f"The model keeps state between calls, in {', '.join(changed[:4])}, and an engine "
                "cannot. Pass the state in as an input, and return its new value as an output."
            )


class Trace:
    """A `model` in an engine's form, its `inputs` at their opt sizes, and then its `program`."""

    def __init__(self, model: Any, arguments: Inputs, shapes: Shapes | None) -> None:
        model = runnable(model)
        if any(m.training for m in model.modules()) and not isinstance(model, torch.fx.GraphModule):
            raise BadInput("The model is in training mode. Call model.eval() before exporting it.")
        with contextlib.suppress(TypeError):  # one that holds a lock or a file cannot be copied
            model = copy_of(model, share_weights=True)
        self.given = given = ModelInputs(name_inputs(model, arguments), as_ranges(shapes))
        declared = {name: list(x.shape) for name, x in given.examples.items()}
        for name, axis in given.axes:
            if axis < len(declared.get(name, ())):
                if not declared[name][axis]:
                    raise BadInput(f"The example of input {name!r} is empty. Give it values.")
                declared[name][axis] = -1
        check_against(given.shapes, declared)
        # Never 1, which the tracer takes for a constant.
        sizes = {axis: max(best, 2) for axis, (_, best, _) in given.axes.items()}
        self.inputs = given.holding([x.detach() for x in given.at(sizes)])
        self.model, self.watched = Flat(model, arguments), Watched(model, arguments)
        self.program: Any = None

    def run(self) -> "Trace":
        """Trace the model. Whether the program holds at other sizes is not yet known."""
        dynamic: dict[str, Any] = {name: {} for name in self.inputs.examples}
        for (name, axis), (low, _, high) in self.inputs.axes.items():
            # The tracer takes every size to be 2 or more, so to it a range of 1 to 2 is a constant.
            dynamic[name][axis] = torch.export.Dim.AUTO(min=low, max=max(high, 3))
        examples = {name: x.shape for name, x in self.given.examples.items()}
        others = [n for n in follow(self.inputs.shapes, examples) if n not in self.inputs.shapes]
        hint = f" If the inputs {others} share a dynamic axis, give their ranges in `shapes` too."
        try:
            # A failed trace prints its whole partial graph.
            with quietly(), torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
                self.program = torch.export.export(
                    self.watched, self.inputs.call, dynamic_shapes=(tuple(dynamic.values()),)
                )
        except Exception as error:
            cause = explain(error) + (hint if others else "")
            raise BuildFailed(f"torch.export could not trace the model. {cause}") from error
        self.review()
        fix = " Take that axis out of `shapes`, or remove the constant, int() or loop at fault."
        for (name, axis), size in traced_sizes(self.program, self.inputs).items():
            if isinstance(size, int) or size.node.expr.is_number:
                fault = f"fixes axis {axis} of input {name!r}: the export holds only at {size}."
                raise BadInput(f"The model {fault}{hint if others else fix}")
        return self

    def review(self) -> None:
        """Refuse a model that keeps state or hides tensors, and warn of outputs a graph lacks."""
        self.watched.refuse_state(self.given.call)
        if self.watched.seen.hidden:
            raise BadInput(
                f"The output {self.watched.seen.hidden[0]!r} is an object that holds tensors, and "
                "a graph would lack them. Return them in a tuple, a dict or a dataclass, from a "
                "small wrapper module."
            )
        if left_out := ", ".join(self.watched.seen.left_out):
            warnings.warn(
                f"Only tensors can be outputs, so these are left out: {left_out}.", stacklevel=4
            )

    def assert_equivalent(self, graph: Callable[..., Any]) -> None:
        """Raise an error unless something made from the trace gives the model's answers."""
        assert_equivalent(self.model, graph, self.inputs, self.watched.seen.outputs, self.program)


def _hides_tensors(output: object) -> bool:
    """A Transformers cache does not count: it is state for the next call, and not an answer."""
    caches = sys.modules.get("transformers.cache_utils")
    if caches and isinstance(output, caches.Cache):
        return False
    return not tensors_in(output) and holds_tensors(output)


def _state(model: torch.nn.Module) -> dict[str, Any]:
    """Return, for each attribute, something that changes whenever its value is changed."""

    def mark(value: Any) -> Any:
        plain = value if type(value) in (int, float, bool) else None
        return plain, [(id(x), x.is_inference() or x._version) for x in tensors_in(value)]

    return {
        f"{prefix}.{name}".lstrip("."): mark(value)
        for prefix, module in model.named_modules()
        for name, value in (vars(module) | module._buffers | module._parameters).items()
        if name not in ("_buffers", "_parameters", "_modules")
    }


def runnable(model: Any) -> Any:
    """Return a program as a module that, like an engine, leaves the checking of shapes to us."""
    if isinstance(model, torch.export.ExportedProgram):
        with quietly():
            model = model.module(check_guards=False)
        model.validate_inputs = False
    return model
