"""Any set of an ONNX graph's nodes as a model of its own, with the values that reach it."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from trtkit.error_hints import explain
from trtkit.errors import BadInput
from trtkit.export.onnx_file import MAX_BYTES, OnnxFile

Arrays = dict[str, np.ndarray]


class Cutter:
    """`nodes` lists the nodes that depend on an input. The rest only prepare constants."""

    def __init__(self, file: OnnxFile, inputs: Arrays) -> None:
        if sum(path.stat().st_size for path in (file.path, *file.weight_files)) >= MAX_BYTES:
            raise BadInput(f"{file.path} is over 2 GB with its weights, the limit for cutting.")
        self.model, self.inputs, self._values = onnx.load(file.path), inputs, dict(inputs)
        self._all, self._live = list(self.model.graph.node), set(inputs)
        self.nodes: list[int] = []
        for place, node in enumerate(self._all):
            if self._live.intersection(_reads(node)):
                self._live.update(filter(None, node.output))
                self.nodes.append(place)

    def describe(self, place: int) -> str:
        return f"{self._all[place].op_type} {self._all[place].name}".strip()

    def prepare(self, parts: Iterable[Sequence[int]]) -> None:
        """Work out, in one run, the values that enter these parts."""
        self._values = {name: self._values[name] for name in self.inputs}
        if names := {name for part in parts for name in self._edges(part)[0]} - set(self.inputs):
            model = self._model(self.nodes, self.inputs, sorted(names), {})
            self._values |= run_as_written(model, self.inputs)

    def cut(self, part: Sequence[int]) -> tuple[onnx.ModelProto, Arrays, Arrays]:
        """Return a prepared part as a model of fixed shapes, its inputs and its right outputs."""
        entering, leaving = self._edges(part)
        given = {name: self._values[name] for name in entering}
        # A few integers from inside the graph are a shape, which a builder needs to know.
        shapes = {k: x for k, x in given.items() if _is_shape(x) and k not in self.inputs}
        inputs = {name: x for name, x in given.items() if name not in shapes}
        model = self._model(part, inputs, leaving, shapes)
        expected = run_as_written(model, inputs)
        del model.graph.output[:]
        model.graph.output.extend(map(_described, expected.items()))
        return model, inputs, expected

    def _edges(self, part: Sequence[int]) -> tuple[list[str], list[str]]:
        made = [name for place in part for name in self._all[place].output if name]
        read = dict.fromkeys(name for place in part for name in _reads(self._all[place]))
        others = set(self.nodes).difference(part)
        wanted = {name for place in others for name in _reads(self._all[place])}
        wanted.update(value.name for value in self.model.graph.output)
        entering = [name for name in read if name in self._live.difference(made)]
        return entering, [name for name in made if name in wanted]

    def _model(self, part: Sequence[int], inputs: Arrays, outputs: list[str], fixed: Arrays) -> Any:
        kept, needed, inside = list[Any](), set(outputs), set(part)
        for place, node in reversed(list(enumerate(self._all))):
            wanted = needed.intersection(node.output)
            makes_a_constant = wanted - self._live
            if makes_a_constant or (wanted and place in inside):
                kept.insert(0, node)
                needed.update(_reads(node))
        weights = [tensor for tensor in self.model.graph.initializer if tensor.name in needed]
        weights += [numpy_helper.from_array(x, name) for name, x in fixed.items()]
        ends = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(kept, "part", [*map(_described, inputs.items())], ends, weights)
        same = {"opset_imports": self.model.opset_import, "functions": self.model.functions}
        return helper.make_model(graph, ir_version=max(self.model.ir_version, 4), **same)


def run_as_written(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> Arrays:
    """Run a model in ONNX Runtime on the CPU, with nothing fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.enable_cpu_mem_arena = 4, False
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        outputs = session.run(None, dict(inputs))
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise BadInput(f"The reference, ONNX Runtime, cannot run it. {explain(error)}") from error
    return dict(zip((value.name for value in model.graph.output), outputs, strict=True))


def _reads(node: onnx.NodeProto) -> list[str]:
    """List a node's inputs, and what its branches take from outside."""
    inner = [step for attribute in node.attribute for step in attribute.g.node]
    return [*filter(None, node.input), *(name for step in inner for name in _reads(step))]


def _is_shape(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.dtype == np.int64 and x.ndim <= 1 and x.size <= 8


def _described(item: tuple[str, Any]) -> onnx.ValueInfoProto:
    name, x = item
    if not isinstance(x, np.ndarray):
        raise BadInput(f"The graph cannot be cut at {name}, which is not a tensor.")
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
