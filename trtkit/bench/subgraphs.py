"""Any set of an ONNX graph's nodes as a model of its own, with the values that reach it."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx import helper, numpy_helper

from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export.onnx_file import MAX_BYTES, OnnxFile
from trtkit.export.onnx_weights import load_external_weights

Arrays = dict[str, np.ndarray]
MAX_RANK = 8  # TensorRT's


class Subgraph(NamedTuple):
    """Some nodes as a model of fixed shapes, with its inputs and its right outputs."""

    model: onnx.ModelProto
    inputs: Arrays
    expected: Arrays


class Cutter:
    """Cuts parts out of a graph. A part is a sequence of nodes' positions.

    Args:
        file: The model.
        inputs: A value for each of its inputs.

    Attributes:
        nodes: The positions of the nodes that depend on an input. The rest prepare constants, and
            go with whichever part needs them.

    Raises:
        BadInput: If the model is over 2 GB with its weights.
    """

    def __init__(self, file: OnnxFile, inputs: Arrays) -> None:
        if sum(path.stat().st_size for path in (file.path, *file.weight_files)) >= MAX_BYTES:
            raise BadInput(f"{file.path} is over 2 GB with its weights, the limit for cutting.")
        self.model = copy.deepcopy(file.model)
        load_external_weights(self.model, file.path)
        self.inputs = inputs
        self.nodes: list[int] = []
        self._graph = ir.from_proto(self.model).graph
        self._all_nodes = list(self.model.graph.node)
        self._values = dict(inputs)
        self._varying = set(inputs)  # the names of the values that depend on an input
        for position, node in enumerate(self._all_nodes):
            if self._varying.intersection(_reads(node)):
                self._varying.update(name for name in node.output if name)
                self.nodes.append(position)

    def describe(self, position: int) -> str:
        """Return a node's operator and name."""
        node = self._all_nodes[position]
        return f"{node.op_type} {node.name}".strip()

    def prepare(self, parts: Iterable[Sequence[int]]) -> None:
        """Work out, in one run, the values that enter these parts. Earlier ones are dropped."""
        self._values = dict(self.inputs)
        names = {name for part in parts for name in self._entering(part)} - set(self.inputs)
        if names:
            model = self._extract(self.inputs, outputs=sorted(names), constants={})
            self._values |= run_as_written(model, self.inputs)

    def cut(self, part: Sequence[int]) -> Subgraph:
        """Cut out the whole graph, or a part that has been prepared.

        Args:
            part: The positions of its nodes, which need not be next to each other.

        Returns:
            The part, with the outputs that ONNX Runtime gives for it.

        Raises:
            BadInput: If these nodes cannot run alone.
        """
        inputs = {}
        constants = {}
        for name in self._entering(part):
            value = self._values[name]
            # A few integers from inside the graph are a shape, which a builder needs to know.
            if _is_shape(value) and name not in self.inputs:
                constants[name] = value
            else:
                inputs[name] = value
        model = self._extract(inputs, outputs=self._leaving(part), constants=constants)
        expected = run_as_written(model, inputs)
        del model.graph.output[:]
        model.graph.output.extend(_value_info(name, x) for name, x in expected.items())
        return Subgraph(model, inputs, expected)

    def _read_by(self, part: Iterable[int]) -> list[str]:
        return [name for position in part for name in _reads(self._all_nodes[position])]

    def _made_by(self, part: Iterable[int]) -> list[str]:
        return [name for position in part for name in self._all_nodes[position].output if name]

    def _entering(self, part: Sequence[int]) -> list[str]:
        from_outside = self._varying.difference(self._made_by(part))
        return [name for name in dict.fromkeys(self._read_by(part)) if name in from_outside]

    def _leaving(self, part: Sequence[int]) -> list[str]:
        wanted = set(self._read_by(set(self.nodes).difference(part)))
        wanted.update(value.name for value in self.model.graph.output)
        return [name for name in self._made_by(part) if name in wanted]

    def _extract(self, inputs: Arrays, outputs: list[str], constants: Arrays) -> onnx.ModelProto:
        """Return the nodes between these values, with the shapes of these inputs."""
        try:
            extracted = ir.convenience.extract(self._graph, [*inputs, *constants], outputs)
        except ValueError as error:
            raise BadInput(f"The graph cannot be cut there. {error}") from error
        proto = ir.to_proto(extracted)
        weights = sorted(proto.initializer, key=lambda tensor: tensor.name)
        weights += [numpy_helper.from_array(x, name) for name, x in constants.items()]
        graph = helper.make_graph(
            nodes=proto.node,
            name="part",
            inputs=[_value_info(name, x) for name, x in inputs.items()],
            outputs=[onnx.ValueInfoProto(name=name) for name in outputs],
            initializer=weights,
        )
        return helper.make_model(
            graph,
            ir_version=max(self.model.ir_version, 4),  # before that, weights had to be inputs
            opset_imports=self.model.opset_import,
            functions=self.model.functions,
        )


def run_as_written(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> Arrays:
    """Run a model in ONNX Runtime on the CPU, with nothing fused.

    Args:
        model: The model.
        inputs: Its inputs, by name.

    Returns:
        Its outputs, by name.

    Raises:
        BadInput: If ONNX Runtime cannot load or run it.
    """
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4  # fatal errors only
    options.enable_cpu_mem_arena = False
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        )
        outputs = session.run(None, dict(inputs))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BadInput(f"The reference, ONNX Runtime, cannot run it. {explain(error)}") from error
    names = [value.name for value in model.graph.output]
    return dict(zip(names, outputs, strict=True))


def _reads(node: onnx.NodeProto) -> list[str]:
    """List a node's inputs, and what its branches take from outside."""
    names = [name for name in node.input if name]
    for attribute in node.attribute:
        for inner in attribute.g.node:
            names += _reads(inner)
    return names


def _is_shape(value: object) -> bool:
    if not isinstance(value, np.ndarray) or value.dtype != np.int64:
        return False
    return value.ndim <= 1 and value.size <= MAX_RANK


def _value_info(name: str, value: object) -> onnx.ValueInfoProto:
    if not isinstance(value, np.ndarray):
        raise BadInput(f"The graph cannot be cut at {name}, which is not a tensor.")
    dtype = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, dtype, value.shape)
