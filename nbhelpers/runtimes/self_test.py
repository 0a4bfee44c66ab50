"""Finding out what works here by trying it on a tiny engine."""

from functools import cache

import torch

from nbhelpers import machine
from nbhelpers.errors import BuildFailed, NbhelpersError
from nbhelpers.measuring.agreement import compare
from nbhelpers.runtimes import libraries
from nbhelpers.runtimes.build import new_network
from nbhelpers.runtimes.trt_runner import TrtRunner


@cache
def why_missing(need: str) -> str | None:
    """Return why this machine lacks `need`, "builder" or "gpu"; None if it has it."""
    if need == "gpu" and (reason := machine.why_no_gpu()):
        return reason
    try:
        plan = _relu_plan()
        if need == "gpu":
            values = torch.tensor([[-1.0, 2.0, -3.0, 4.0]])
            compare(TrtRunner(plan)(values), values.relu()).require()
    except NbhelpersError as error:
        return str(error).rstrip(".")
    return None


@cache
def _relu_plan() -> bytes:
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    values = network.add_input("x", trt.float32, (1, 4))
    network.mark_output(network.add_activation(values, trt.ActivationType.RELU).get_output(0))
    plan = libraries.build_serialized(builder, network, builder.create_builder_config())
    if plan is None:
        raise BuildFailed(f"{libraries.edition()} builds no engine: {libraries.last_errors()}")
    return plan
