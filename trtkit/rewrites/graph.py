"""A model as a plain graph of operators, on which rules can match whatever library it came from."""

import copy
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, fx, nn
from torch.fx.node import Argument

from trtkit.export.calls import Inputs
from trtkit.export.inputs import Shapes
from trtkit.export.tracing import Trace
from trtkit.progress import quietly
from trtkit.rewrites.conv_folding import fold_conv
from trtkit.rewrites.layers.convs import frozen
from trtkit.rewrites.lowering import Lowering
from trtkit.rewrites.nodes import aten, is_image_batch

# A rule is offered each node in turn, and says whether it changed the graph.
Rule = Callable[["Graph", fx.Node], bool]


class Step(nn.Module):
    """A function as a module, for a rule to put in a graph.

    Args:
        fn: Called as `fn(*inputs, **weights)`.
        **weights: Tensors that the module keeps, as frozen parameters.
    """

    def __init__(self, fn: Callable[..., Tensor], **weights: Tensor | None) -> None:
        super().__init__()
        self.fn = fn
        self.names = list(weights)
        for name, weight in weights.items():
            setattr(self, name, None if weight is None else frozen(weight))

    def forward(self, *inputs: Tensor) -> Tensor:
        weights = {name: getattr(self, name) for name in self.names}
        return self.fn(*inputs, **weights)


class Graph:
    """A traced model, in the form that the rules match on.

    Every node knows its shape, nothing works in place, and constants are computed. Each 2-D
    convolution of a batch is an `nn.Conv2d`, with any batch norm, scale or shift that followed it
    folded in.

    Args:
        model: The model, which is not changed.
        inputs: As for `export_onnx`.
        shapes: As for `export_onnx`.

    Attributes:
        module: Runs the graph. It takes the model's tensors by position.
        trace: The trace that it was made from, which can check a changed module.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, shapes: Shapes | None) -> None:
        self.trace = Trace(model, inputs, shapes).run()
        self.module = fx.GraphModule(nn.Module(), fx.Graph())
        self._parts = 0
        with quietly(), torch.no_grad():
            program = self.trace.program.run_decompositions({})
            Lowering(self.module.graph, self._hold).copy(program, self.trace.inputs.examples)
            self._make_conv_layers()
        self.module.graph.eliminate_dead_code()
        self.module = self.to_module()

    @property
    def nodes(self) -> list[fx.Node]:
        """The nodes in order, as a list that changes to the graph do not disturb."""
        return list(self.module.graph.nodes)

    def copy(self) -> Self:
        """Return a graph whose nodes can be changed. It shares this one's weights."""
        other = copy.copy(self)
        other.module = fx.GraphModule(self.module, copy.deepcopy(self.module.graph))
        return other

    def to_module(self) -> fx.GraphModule:
        """Return a module that runs the nodes as they are now, and holds only what they use."""
        return fx.GraphModule(self.module, self.module.graph)

    def constant(self, value: object) -> Tensor | None:
        """Return the tensor that a node holds. None if it depends on the inputs."""
        if isinstance(value, fx.Node) and value.op == "get_attr":
            return getattr(self.module, str(value.target))
        return None

    def layer(self, value: object) -> nn.Module | None:
        """Return the module that a node calls, if it calls one."""
        if isinstance(value, fx.Node) and value.op == "call_module":
            return getattr(self.module, str(value.target))
        return None

    def conv(self, value: object) -> nn.Conv2d | None:
        """Return the convolution that a node calls, if it calls one."""
        layer = self.layer(value)
        return layer if type(layer) is nn.Conv2d else None

    def put(self, node: fx.Node, module: nn.Module, *inputs: Argument) -> bool:
        """Make a node compute something else.

        Args:
            node: The node to change. Its shape must stay the same.
            module: What it is to call.
            *inputs: The nodes to call it on.

        Returns:
            True, so that a rule can end with `return graph.put(...)`.
        """
        node.op = "call_module"
        node.target = self._hold(module)
        node.args = inputs
        node.kwargs = {}
        return True

    def _hold(self, value: Tensor | nn.Module) -> str:
        """Keep a tensor or a layer in the module, and return its name there."""
        self._parts += 1
        name = f"part_{self._parts}"
        if isinstance(value, nn.Module):
            self.module.add_module(name, value)
        elif value.is_floating_point():
            self.module.register_parameter(name, frozen(value))
        else:
            self.module.register_buffer(name, value.contiguous())
        return name

    def _make_conv_layers(self) -> None:
        for node in self.nodes:
            if node.target is not aten.conv2d.default or not is_image_batch(node):
                continue
            folded = fold_conv(node, self.constant)
            if folded is not None:
                self.put(folded.last, folded.conv, node.args[0])
