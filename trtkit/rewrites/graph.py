"""A model as a plain graph of operators, on which rules can match whatever library it came from."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import sympy
import torch
from torch import fx, nn
from torch.export.graph_signature import OutputKind

from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.export.quantization import is_quantizer
from trtkit.export.tracing import Trace
from trtkit.progress import quietly
from trtkit.rewrites.layers.convs import conv_with

aten = torch.ops.aten
Rule = Callable[["Graph", Any], bool]
MAX_FOLDED = 1 << 22  # values; a constant that grows past this is cheaper to compute than to read
_COPIES = (aten.clone.default, aten.alias.default, aten.detach.default, aten.contiguous.default)
_VIEWS = (aten.view.default, aten._unsafe_view.default)
_READS_MEMORY = (aten.as_strided.default, aten.view_as_complex.default, aten.view.dtype)


class Step(nn.Module):
    """`fn(*inputs, **weights)` as a module."""

    def __init__(self, fn: Callable[..., Any], **weights: torch.Tensor | None) -> None:
        super().__init__()
        self.fn, self.names = fn, list(weights)
        for name, weight in weights.items():
            setattr(self, name, weight if weight is None else _frozen(weight))

    def forward(self, *inputs: Any) -> Any:
        return self.fn(*inputs, **{name: getattr(self, name) for name in self.names})


class Graph:
    """`module` takes the model's tensors by position, and every node knows its shape.

    Nothing in it works in place, and constants are computed. Each 2-D convolution of a batch is an
    `nn.Conv2d`, with any batch norm, scale or shift that followed it folded in.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, shapes: Shapes | None) -> None:
        self.trace = Trace(model, inputs, shapes).run()
        self.module: Any = fx.GraphModule(nn.Module(), fx.Graph())
        self._parts = 0
        with quietly(), torch.no_grad():
            self._copy_nodes(self.trace.program.run_decompositions({}))
            for node in self.nodes:
                if node.target is aten.conv2d.default and is_image_batch(node):
                    self._make_conv(node)
        self.module.graph.eliminate_dead_code()
        # A new GraphModule takes from the old one only what the graph uses.
        self.module = fx.GraphModule(self.module, self.module.graph)

    @property
    def nodes(self) -> list[Any]:
        return list(self.module.graph.nodes)

    def constant(self, value: Any) -> Any:
        """Return the tensor that a node holds; None if it depends on the inputs."""
        held = isinstance(value, fx.Node) and value.op == "get_attr"
        return getattr(self.module, value.target) if held else None

    def conv(self, node: Any) -> Any:
        """Return the convolution that a node calls, if it calls one."""
        called = getattr(node, "op", None) == "call_module" and getattr(self.module, node.target)
        return called if type(called) is nn.Conv2d else None

    def put(self, node: Any, module: nn.Module, *inputs: Any) -> bool:
        """Make `node` compute `module(*inputs)` instead."""
        node.op, node.target, node.args, node.kwargs = "call_module", self._hold(module), inputs, {}
        return True

    def _hold(self, value: Any) -> str:
        """Keep a tensor or a layer in the module, and return its name there."""
        self._parts += 1
        name = f"part_{self._parts}"
        if torch.is_tensor(value) and not value.is_floating_point():
            self.module.register_buffer(name, value.contiguous())
        else:
            setattr(self.module, name, _frozen(value) if torch.is_tensor(value) else value)
        return name

    def _copy_nodes(self, program: Any) -> None:
        """Copy a program's nodes, but compute those that are constant and skip plain copies."""
        graph, held = self.module.graph, dict[Any, Any]()
        values, names = program.state_dict | program.constants, iter(self.trace.inputs.examples)
        known = {
            node: graph.placeholder(next(names)) if spec.target is None else values[spec.target]
            for node, spec in zip(
                program.graph.nodes, program.graph_signature.input_specs, strict=False
            )
        }

        def as_node(node: Any) -> Any:
            if isinstance(known[node], torch.Tensor | nn.Module) and node not in held:
                held[node] = graph.create_node("get_attr", self._hold(known[node]))
            found = held.get(node, known[node])
            if isinstance(found, fx.Node):
                _describe(found, node.meta.get("val"))
            return found

        for node in list(program.graph.nodes)[len(known) :]:
            given = [known[source] for source in node.all_input_nodes]
            if node.op == "output":
                specs = zip(node.args[0], program.graph_signature.output_specs, strict=True)
                results = [as_node(n) for n, spec in specs if spec.kind is OutputKind.USER_OUTPUT]
                graph.output(results[0] if len(results) == 1 else tuple(results))
            elif node.op == "get_attr":  # a branch of torch.cond
                known[node] = getattr(program.graph_module, node.target)
            elif _does_nothing(node):
                known[node] = given[0]
            elif _is_constant(node, given):
                args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
                known[node] = node.target(*args, **kwargs)
            else:  # a view would insist on the layout that it was traced with
                target = aten.reshape.default if node.target in _VIEWS else node.target
                args, kwargs = fx.map_arg((node.args, node.kwargs), as_node)
                if target in _READS_MEMORY and node.args[0].meta["val"].is_contiguous():
                    dense = {"memory_format": torch.contiguous_format}
                    args = (graph.call_function(aten.clone.default, args[:1], dense), *args[1:])
                known[node] = graph.call_function(target, args, kwargs)
                _describe(known[node], node.meta.get("val"))

    def _make_conv(self, node: Any) -> None:
        x, weight, bias, stride, padding, dilation, groups = arguments(node).values()
        if self.constant(weight) is None or (bias is not None and self.constant(bias) is None):
            return
        dtype, weight = self.constant(weight).dtype, self.constant(weight).double()
        bias = weight.new_zeros(len(weight)) if bias is None else self.constant(bias).double()
        while len(node.users) == 1 and (affine := self._affine(node, len(weight), dtype)):
            node, scale, shift = affine
            scale = torch.ones_like(bias) * scale
            weight, bias = weight * scale.view(-1, 1, 1, 1), bias * scale + shift
        settings = {"stride": stride, "padding": padding, "dilation": dilation}
        settings = {key: (*value, *value)[:2] for key, value in settings.items()}
        self.put(node, conv_with(weight.to(dtype), bias.to(dtype), groups, **settings), x)

    def _affine(self, node: Any, channels: int, dtype: torch.dtype) -> tuple[Any, Any, Any] | None:
        """If `node`'s user scales or shifts each channel, return its end and by how much."""
        (user,) = node.users
        values = [self.constant(source) for source in user.args[1:5]]
        if any(source is not node and source.op != "get_attr" for source in user.all_input_nodes):
            return None
        if user.target is aten._native_batch_norm_legit_no_training.default:
            gamma, beta, mean, variance = (None if v is None else v.double() for v in values)
            if mean is not None and variance is not None and len(user.users) == 1:
                scale = (1 if gamma is None else gamma) / (variance + user.args[6]).sqrt()
                return next(iter(user.users)), scale, (0 if beta is None else beta) - mean * scale
        elif len(values) == 1 and not user.kwargs and getattr(values[0], "dtype", None) == dtype:
            by, kind = values[0].double().flatten(), getattr(user.target, "overloadpacket", None)
            forms = {
                aten.mul: (by, 0),
                aten.div: (1 / by, 0),
                aten.add: (1, by),
                aten.sub: (1, -by),
            }
            if kind in forms and values[0].shape in ((channels, 1, 1), (1, channels, 1, 1)):
                return user, *forms[kind]
        return None


def arguments(node: Any) -> dict[str, Any]:
    """Return every argument of an operator by name, defaults included."""
    parameters = node.target._schema.arguments
    given = dict(zip((item.name for item in parameters), node.args, strict=False)) | node.kwargs
    return {item.name: given.get(item.name, item.default_value) for item in parameters}


def shape(node: Any) -> tuple[Any, ...]:
    """Return the shape of a node's result, with a SymPy expression for each size that varies."""
    return node.meta.get("shape", ()) if isinstance(node, fx.Node) else ()


def is_fixed(sizes: Sequence[Any]) -> bool:
    return all(isinstance(size, int) for size in sizes)


def is_image_batch(node: Any) -> bool:
    return len(shape(node)) == 4 and node.meta["dtype"].is_floating_point


def _describe(node: fx.Node, value: Any) -> None:
    if torch.is_tensor(value):
        sizes = map(sympy.sympify, value.shape)
        node.meta["shape"] = tuple(int(n) if n.is_number else n for n in sizes)
        node.meta["dtype"] = value.dtype


def _frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach().contiguous(), requires_grad=False)


def _does_nothing(node: Any) -> bool:
    if node.target is aten.slice.Tensor:
        _, _, start, end, step = arguments(node).values()
        return not start and step == 1 and end in (None, 2**63 - 1)
    return node.target in (*_COPIES, aten._assert_tensor_metadata.default)


def _is_constant(node: Any, given: list[Any]) -> bool:
    if is_quantizer(node) or any(isinstance(value, fx.Node | nn.Module) for value in given):
        return False
    size = node.meta["val"].numel() if torch.is_tensor(node.meta.get("val")) else 0
    room = max([MAX_FOLDED, *(value.numel() for value in given if torch.is_tensor(value))])
    random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
    return node.target is operator.getitem or (
        isinstance(size, int) and size <= room and not random
    )
