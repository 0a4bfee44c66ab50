"""Finding out what works here by trying it on a tiny engine."""

from functools import cache

import torch

from trtkit import machine
from trtkit.errors import BuildFailed, NbhelpersError
from trtkit.measure.agreement import compare
from trtkit.runtime import libraries
from trtkit.runtime.builder import new_network
from trtkit.runtime.trt_log import last_errors
from trtkit.runtime.trt_runner import TrtRunner

SIZE = 16


@cache
def why_missing(need: str) -> str | None:
    """Say why this machine cannot build engines, or cannot run them.

    Args:
        need: "builder" to build one, or "gpu" to run it too.

    Returns:
        The reason as a clause, or None if it can.
    """
    if need == "gpu" and machine.why_no_gpu():
        return machine.why_no_gpu()
    try:
        plan = _tiny_plan()
        if need == "gpu":
            return _why_wrong(plan)
    except NbhelpersError as error:
        return str(error).rstrip(".")
    return None


@cache
def _tiny_plan() -> bytes:
    """Build relu(x @ x)."""
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    x = network.add_input("x", trt.float32, (SIZE, SIZE))
    as_is = trt.MatrixOperation.NONE
    matmul = network.add_matrix_multiply(x, as_is, x, as_is)
    relu = network.add_activation(matmul.get_output(0), trt.ActivationType.RELU)
    network.mark_output(relu.get_output(0))
    plan = libraries.build_serialized(builder, network, builder.create_builder_config())
    if plan is None:
        raise BuildFailed(f"{libraries.edition()} builds no engine: {last_errors()}")
    return plan


def _why_wrong(plan: bytes) -> str | None:
    x = torch.arange(float(SIZE * SIZE)).view(SIZE, SIZE).sin()
    comparison = compare(TrtRunner(plan)(x), (x @ x).relu())
    if comparison:
        return None
    return f"its FP32 matmul is wrong: {comparison}"
