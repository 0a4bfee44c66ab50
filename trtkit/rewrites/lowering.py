"""Lowering an exported program to a plain graph, with its constants computed and no copies."""

import operator
from collections.abc import Callable, Iterable
from typing import cast

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from trtkit.export.quantization import is_quantizer
from trtkit.rewrites.nodes import arguments, aten, operand

MAX_FOLDED = 1 << 22  # values; a constant that grows past this is cheaper to compute than to read
TO_THE_END = 2**63 - 1  # how a slice says that it has no end

NO_OPS = (
    aten.clone.default,
    aten.alias.default,
    aten.detach.default,
    aten.contiguous.default,
    aten._assert_tensor_metadata.default,
)
VIEWS = (aten.view.default, aten._unsafe_view.default)
READS_MEMORY = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)


class Lowering:
    """Copies a program's nodes into a graph.

    Args:
        graph: An empty graph, to fill.
        hold: Keeps a tensor or a module beside the graph, and returns its name there.
    """

    def __init__(self, graph: fx.Graph, hold: Callable[[Tensor | nn.Module], str]) -> None:
        self._graph = graph
        self._hold = hold
        # For each of the program's nodes: its copy in the graph, or its value if that is constant.
        self._known: dict[fx.Node, object] = {}
        self._held: dict[fx.Node, fx.Node] = {}  # the constants that the graph reads

    def copy(self, program: ExportedProgram, input_names: Iterable[str]) -> None:
        """Fill the graph.

        Args:
            program: A program in which nothing works in place.
            input_names: What to call its inputs, in order.
        """
        nodes = list(program.graph.nodes)
        specs = program.graph_signature.input_specs
        weights = program.state_dict | program.constants
        names = iter(input_names)
        for node, spec in zip(nodes, specs, strict=False):
            if spec.target is None:
                self._known[node] = self._graph.placeholder(next(names))
            else:
                self._known[node] = weights[spec.target]

        for node in nodes[len(specs) :]:
            if node.op == "output":
                self._copy_output(node, program)
            elif node.op == "get_attr":  # a branch of torch.cond
                self._known[node] = getattr(program.graph_module, node.target)
            elif _does_nothing(node):
                self._known[node] = self._known[node.all_input_nodes[0]]
            elif self._is_constant(node):
                args, kwargs = fx.map_arg((node.args, node.kwargs), self._known.__getitem__)  # type: ignore[arg-type]
                self._known[node] = node.target(*args, **kwargs)
            else:
                self._known[node] = self._copy_call(node)

    def _copy_output(self, node: fx.Node, program: ExportedProgram) -> None:
        outputs = cast(list[fx.Node], node.args[0])
        results = []
        for output, spec in zip(outputs, program.graph_signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(self._as_argument(output))
        self._graph.output(results[0] if len(results) == 1 else tuple(results))

    def _copy_call(self, node: fx.Node) -> fx.Node:
        target = cast(Callable[..., object], node.target)
        if target in VIEWS:  # a view would insist on the layout that it was traced with
            target = aten.reshape.default
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._as_argument)
        if target in READS_MEMORY and operand(node).meta["val"].is_contiguous():
            layout = {"memory_format": torch.contiguous_format}
            dense = self._graph.call_function(aten.clone.default, args[:1], layout)  # type: ignore[arg-type]
            args = (dense, *args[1:])
        copy = self._graph.call_function(target, args, kwargs)
        _describe(copy, node.meta.get("val"))
        return copy

    def _as_argument(self, node: fx.Node) -> fx.node.Argument:
        """Return what stands for one of the program's nodes in the graph."""
        value = self._known[node]
        if isinstance(value, Tensor | nn.Module):
            if node not in self._held:
                self._held[node] = self._graph.create_node("get_attr", self._hold(value))
            value = self._held[node]
        if isinstance(value, fx.Node):
            _describe(value, node.meta.get("val"))
        return cast(fx.node.Argument, value)

    def _is_constant(self, node: fx.Node) -> bool:
        """Say whether a node can be computed now, and is small enough to keep."""
        given = [self._known[source] for source in node.all_input_nodes]
        if is_quantizer(node) or any(isinstance(value, fx.Node | nn.Module) for value in given):
            return False
        if node.target is operator.getitem:
            return True
        if torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            return False
        result = node.meta.get("val")
        size = result.numel() if isinstance(result, Tensor) else 0
        input_sizes = [value.numel() for value in given if isinstance(value, Tensor)]
        return isinstance(size, int) and size <= max([MAX_FOLDED, *input_sizes])


def _describe(node: fx.Node, value: object) -> None:
    """Note the shape and type of a node's result, for the rules to match on."""
    if not isinstance(value, Tensor):
        return
    sizes = [sympy.sympify(size) for size in value.shape]
    node.meta["shape"] = tuple(int(size) if size.is_number else size for size in sizes)
    node.meta["dtype"] = value.dtype


def _does_nothing(node: fx.Node) -> bool:
    if node.target is not aten.slice.Tensor:
        return node.target in NO_OPS
    given = arguments(node)
    return not given["start"] and given["step"] == 1 and given["end"] in (None, TO_THE_END)
