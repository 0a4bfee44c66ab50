"""From a PyTorch module to a `torch.export` program, or to the reason why not."""

import contextlib
import importlib
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx.proxy import GraphAppendingTracer

from nbhelpers.errors import BadInput, BuildFailed
from nbhelpers.measuring.agreement import compare
from nbhelpers.measuring.cases import copied, other_inputs, resized
from nbhelpers.measuring.tensors import tensors_in
from nbhelpers.progress import quietly
from nbhelpers.runtimes import profiles
from nbhelpers.runtimes.advice import explain
from nbhelpers.runtimes.baselines import copy_of
from nbhelpers.runtimes.exporting import sizes
from nbhelpers.runtimes.exporting.calls import Flat, Inputs, name_inputs, named_outputs

aten = torch.ops.aten


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    """Quieten PyTorch's exporters, and have them list their operators once, not 50 times."""
    utils, name = importlib.import_module("torch._export.utils"), "_materialize_cpp_cia_ops"
    list_operators = getattr(utils, name, lambda: None)
    setattr(utils, name, cache(list_operators))
    try:
        with quietly():
            yield
    finally:
        setattr(utils, name, list_operators)


class Watched(Flat):
    """A `Flat` that notes which outputs it keeps and drops, and the attributes a call changed."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs) -> None:
        super().__init__(model, inputs)
        self.seen = SimpleNamespace(outputs=[], left_out=[], changed=[])

    def call(self, inputs: Sequence[Any]) -> Any:
        before = _state(self.model)
        result = super().call(inputs)
        self.seen.changed = [k for k, v in _state(self.model).items() if before.get(k) != v]
        parts = named_outputs(result)
        self.seen.outputs = [name for name, x in parts if tensors_in(x)]
        self.seen.left_out = [name or type(x).__name__ for name, x in parts if not tensors_in(x)]
        return result


def examples_for(
    model: torch.nn.Module, inputs: Inputs, ranges: profiles.Ranges
) -> dict[str, torch.Tensor]:
    """Check the model and the ranges, and return a copy of each input at its opt size."""
    if any(m.training for m in model.modules()) and not isinstance(model, torch.fx.GraphModule):
        raise BadInput("The model is in training mode. Call model.eval() before exporting it.")
    named, axes = name_inputs(model, inputs), sizes.dynamic_axes(ranges)
    declared = {
        name: [-1 if (name, axis) in axes else size for axis, size in enumerate(x.shape)]
        for name, x in named.items()
    }
    profiles.check_against(ranges, declared)
    for name, axis in axes:  # never 1, which the tracer takes for a constant
        if not named[name].shape[axis]:
            raise BadInput(f"The example of input {name!r} is empty. Give one that holds values.")
        declared[name][axis] = max(axes[name, axis][1], 2)
    return {name: resized(x.detach(), declared[name]) for name, x in named.items()}


def trace(
    model: torch.nn.Module, inputs: Inputs, ranges: profiles.Ranges
) -> tuple[torch.export.ExportedProgram, list[str]]:
    """Return the program and its outputs' names. Whether it holds at other sizes is not known."""
    examples = examples_for(model, inputs, ranges)
    dynamic: dict[str, Any] = {name: {} for name in examples}
    for (name, axis), (low, _, high) in sizes.dynamic_axes(ranges).items():
        # The tracer takes every size to be 2 or more, so to it a range of 1 to 2 is a constant.
        dynamic[name][axis] = torch.export.Dim.AUTO(min=low, max=max(high, 3))
    flat, hint = Watched(runnable(model), inputs), _missing_ranges(model, inputs, ranges)
    try:
        # A failed trace prints its whole partial graph.
        with exporting(), torch.no_grad(), contextlib.redirect_stderr(io.StringIO()):
            program = torch.export.export(
                flat, copied(tuple(examples.values())), dynamic_shapes=(tuple(dynamic.values()),)
            )
    except Exception as error:
        raise BuildFailed(
            f"torch.export could not trace the model. {explain(error)}{hint}"
        ) from error
    review(flat, model, inputs)
    nodes = dict(
        zip(examples, program.graph.find_nodes(op="placeholder")[-len(examples) :], strict=True)
    )
    for name, axis in sizes.dynamic_axes(ranges):
        size = nodes[name].meta["val"].shape[axis]
        if isinstance(size, int) or size.node.expr.is_number:
            cure = (
                " Take that axis out of `shapes`, or remove the constant, int() or loop at fault."
            )
            raise BadInput(
                f"The model fixes axis {axis} of input {name!r}: the export holds only at {size}."
                + (hint or cure)
            )
    return program, flat.seen.outputs


def _missing_ranges(model: torch.nn.Module, inputs: Inputs, ranges: profiles.Ranges) -> str:
    shapes = {name: x.shape for name, x in name_inputs(model, inputs).items()}
    if others := [name for name in profiles.follow(ranges, shapes) if name not in ranges]:
        return f" If the inputs {others} share a dynamic axis, give their ranges in `shapes` too."
    return ""


def review(traced: Watched, model: torch.nn.Module, inputs: Inputs) -> None:
    """Refuse a model that was seen to keep state, and warn of outputs that a graph cannot give."""
    if traced.seen.changed:
        refuse_state(model, inputs, traced.seen.changed)
    if left_out := ", ".join(traced.seen.left_out):
        warnings.warn(
            f"Only tensors can be outputs, so these are left out: {left_out}.", stacklevel=4
        )


def refuse_state(model: torch.nn.Module, inputs: Inputs, changed: list[str]) -> None:
    """Raise an error if an answer depends on earlier calls. A cache changes no answer."""
    flat, call = Flat(copy_of(model), inputs), tuple(name_inputs(model, inputs).values())
    answers = []
    for given in (call, next(other_inputs(call)), call):
        with torch.no_grad(), torch.random.fork_rng():
            answers.append(copied(flat(*copied(given))))
    if not compare(answers[2], answers[0], 1e-4):
        raise BadInput(
            f"The model keeps state between calls, in {', '.join(changed[:4])}, and an engine "
            "cannot. Pass the state in as an input, and return its new value as an output."
        )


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


def rewrite_node(node: Any, fn: Callable[..., Any]) -> None:
    """Make `node` compute `fn` of its arguments instead. `fn` may call only `aten` operators."""
    graph = node.graph
    with graph.inserting_before(node):
        proxy: Any = partial(torch.fx.Proxy, tracer=GraphAppendingTracer(graph))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), proxy)
        last = fn(*args, **kwargs).node
    node.target, node.args, node.kwargs = last.target, last.args, last.kwargs
    graph.erase_node(last)


def fix_translations(program: torch.export.ExportedProgram) -> None:
    """Spell out two things that PyTorch does and their ONNX translations do not."""
    for node in list(program.graph.nodes):
        dtype = getattr(node.meta.get("val"), "dtype", None)
        if node.target is aten.scaled_dot_product_attention.default:
            mask = node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")
            if mask is not None and mask.meta["val"].dtype == torch.bool:
                rewrite_node(node, _attention(dtype))
        elif node.target in (aten.mul.Tensor, aten.div.Tensor) and dtype == torch.float16:
            factor = node.args[1]
            if isinstance(factor, int | float) and abs(factor) > torch.finfo(dtype).max:
                rewrite_node(node, _in_fp32(node.target))
    program.graph_module.recompile()


def _attention(dtype: Any) -> Callable[..., Any]:
    """A query with every key masked gives zeros, not a mean of the values."""

    def attend(q: Any, k: Any, v: Any, attn_mask: Any, *rest: Any, **options: Any) -> Any:
        keep = aten._to_copy.default(attn_mask, dtype=dtype)
        bias = aten.mul.Tensor(aten.rsub.Scalar(keep, 1), torch.finfo(dtype).min / 2)
        result = aten.scaled_dot_product_attention.default(q, k, v, bias, *rest, **options)
        return aten.mul.Tensor(result, aten.amax.default(keep, [-1], True))

    return attend


def _in_fp32(operator: Any) -> Callable[..., Any]:
    """A constant such as -1e9 is never rounded to FP16, where 0 times it would be NaN."""

    def compute(x: Any, factor: float) -> Any:
        wide = operator(aten._to_copy.default(x, dtype=torch.float32), factor)
        return aten._to_copy.default(wide, dtype=torch.float16)

    return compute
