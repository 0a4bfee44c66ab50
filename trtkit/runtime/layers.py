"""What an engine's fused layers are, and how long each takes."""

import json
import re
from collections import defaultdict
from statistics import median
from typing import Any

import pandas as pd
import torch

from trtkit.measure.timing import measure
from trtkit.runtime import libraries
from trtkit.runtime.input_spec import validate_inputs
from trtkit.runtime.trt_runner import TrtRunner


def layer_table(runner: TrtRunner, *inputs: object) -> pd.DataFrame:
    """Profile an engine, layer by layer.

    The profiler waits after every layer, so the times add up to more than one plain call.

    Args:
        runner: The engine.
        *inputs: What to call it with.

    Returns:
        A row for each layer after fusion, in the order they run. The columns are `layer`, `type`,
        `output`, `format`, `onnx_nodes`, `ms` and its `share` of the total.

    Raises:
        BadInput: The inputs do not fit the engine.

    Example:
        layer_table(runner, images).nlargest(5, "ms")
    """
    trt = libraries.import_tensorrt()
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, name: str, ms: float) -> None:
            times[name].append(ms)

    tensors = validate_inputs(runner.inputs, inputs, {}, runner.device)
    context = runner.context(*tensors)
    profiler = Profiler()
    context.trt.profiler = profiler
    context.trt.enqueue_emits_profile = True
    measure(context, *tensors, repetitions=10)
    torch.cuda.synchronize()

    inspector = runner.engine.create_engine_inspector()
    inspector.execution_context = context.trt
    report = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    descriptions = {row["layer"]: row for row in map(describe_layer, report["Layers"])}
    rows = []
    for name, samples in times.items():
        description = descriptions.get(name) or describe_layer(name)
        rows.append({**description, "ms": median(samples)})
    table = pd.DataFrame(rows)
    return table.assign(share=table["ms"] / table["ms"].sum())


def describe_layer(layer: str | dict[str, Any]) -> dict[str, str]:
    """Read one layer of the engine inspector's JSON, in TensorRT 10's form or 11's.

    Args:
        layer: An item of "Layers". A plan built without detailed profiling has only names.

    Returns:
        The text columns of its row in `layer_table`.
    """
    if isinstance(layer, str):
        layer = {"Name": layer}
    outputs = layer.get("Outputs") or [{}]
    output = outputs[0]
    datatype = output.get("Format/Datatype") or output.get("Datatype", "")
    onnx_nodes = re.findall(r"ONNX Layer: ([^\]]+)\]", layer.get("Metadata", ""))
    return {
        "layer": layer["Name"],
        "type": layer.get("LayerType", ""),
        "output": "x".join(str(size) for size in output.get("Dimensions", [])),
        "format": f"{datatype} {output.get('Format', '')}".strip(),
        "onnx_nodes": " ".join(onnx_nodes),
    }
