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


def layer_table(runner: TrtRunner, *inputs: Any) -> pd.DataFrame:
    """Profile `runner` on these inputs. Each row is a layer after fusion, in the order they run.

    The columns are `layer`, `type`, `output`, `format`, `onnx_nodes`, `ms` and its `share`.
    The profiler waits after every layer, so the times add up to more than one plain call.
    """
    trt = libraries.import_tensorrt()
    times: dict[str, list[float]] = defaultdict(list)

    class Profiler(trt.IProfiler):  # type: ignore[name-defined]
        def report_layer_time(self, name: str, ms: float) -> None:
            times[name].append(ms)

    tensors = validate_inputs(runner.inputs, inputs, {}, runner.device)
    context = runner.context(*tensors)
    context.trt.profiler, context.trt.enqueue_emits_profile = Profiler(), True
    measure(context, *tensors, repetitions=10)
    torch.cuda.synchronize()

    inspector = runner.engine.create_engine_inspector()
    inspector.execution_context = context.trt
    report = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))
    described = {row["layer"]: row for row in map(describe_layer, report["Layers"])}
    rows = [
        {**described.get(name, describe_layer(name)), "ms": median(samples)}
        for name, samples in times.items()
    ]
    table = pd.DataFrame(rows)
    return table.assign(share=table["ms"] / table["ms"].sum())


def describe_layer(layer: str | dict[str, Any]) -> dict[str, str]:
    """Read one entry of the inspector's JSON, in TensorRT 10's form or 11's."""
    if isinstance(layer, str):  # a plan built without detailed profiling has only names
        layer = {"Name": layer}
    output = (layer.get("Outputs") or [{}])[0]
    kind = output.get("Format/Datatype") or output.get("Datatype", "")
    return {
        "layer": layer["Name"],
        "type": layer.get("LayerType", ""),
        "output": "x".join(map(str, output.get("Dimensions", []))),
        "format": f"{kind} {output.get('Format', '')}".strip(),
        "onnx_nodes": " ".join(re.findall(r"ONNX Layer: ([^\]]+)\]", layer.get("Metadata", ""))),
    }
