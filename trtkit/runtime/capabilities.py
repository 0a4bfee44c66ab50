"""Finding out what works here by trying it on a tiny engine."""

from functools import cache

import torch

from trtkit import machine
from trtkit.errors import BuildFailed, NbhelpersError
from trtkit.measure.agreement import compare
from trtkit.runtime import libraries
from trtkit.runtime.builder import new_network
from trtkit.runtime.trt_runner import TrtRunner


@cache
def why_missing(need: str) -> str | None:
    """Return why this machine lacks `need`, "builder" or "gpu"; None if it has it."""
    if need == "gpu" and (reason := machine.why_no_gpu()):
        return reason
    try:
        plan = _tiny_plan()
        if need == "gpu":
            values = torch.arange(16.0 * 16).view(16, 16).sin()
            if not (agreement := compare(TrtRunner(plan)(values), (values @ values).relu())):
                return f"its FP32 matrix product is wrong: {agreement}"
    except NbhelpersError as error:
        return str(error).rstrip(".")
    return None


@cache
def _tiny_plan() -> bytes:
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    values = network.add_input("x", trt.float32, (16, 16))
    as_is = trt.MatrixOperation.NONE
    product = network.add_matrix_multiply(values, as_is, values, as_is).get_output(0)
    network.mark_output(network.add_activation(product, trt.ActivationType.RELU).get_output(0))
    plan = libraries.build_serialized(builder, network, builder.create_builder_config())
    if plan is None:
        raise BuildFailed(f"{libraries.edition()} builds no engine: {libraries.last_errors()}")
    return plan
