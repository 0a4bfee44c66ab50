"""From an ONNX file to a TensorRT plan."""

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from trtkit import machine
from trtkit.errors import BadInput, Unavailable
from trtkit.export.inputs import Shapes, as_ranges, check_against
from trtkit.export.onnx_file import OnnxFile
from trtkit.paths import StrPath
from trtkit.runtime import cache, libraries
from trtkit.runtime.build_errors import build_failure, parse_failure
from trtkit.runtime.build_progress import monitored
from trtkit.runtime.known_bugs import workarounds_enabled
from trtkit.runtime.plan import Plan
from trtkit.runtime.plan_metadata import Metadata
from trtkit.runtime.trt_log import last_errors, take_logged
from trtkit.runtime.workarounds import REVISION, apply_workarounds

if TYPE_CHECKING:
    from tensorrt import Builder, IBuilderConfig, INetworkDefinition

ANY_RTX_GPU = "any RTX GPU from the 30 series on"  # what a plan built with no GPU runs on

BuildOptions = Mapping[str, int | None]  # "workarounds", and perhaps "workspace_mb" and "tf32"


def build_engine(
    onnx_path: StrPath,
    shapes: Shapes | None = None,
    *,
    workspace_mb: int | None = None,
    tf32: bool = True,
    workarounds: bool = True,
) -> Plan:
    """Build a plan, or take it from the cache. Its precision is that of the graph.

    Args:
        onnx_path: The ONNX file.
        shapes: The (min, opt, max) shapes of each input that has a dynamic axis. For an input whose
            values set a shape, give those values.
        workspace_mb: A limit on a layer's scratch memory.
        tf32: False asks for FP32 matmuls in full FP32. TensorRT-RTX 1.4 has been seen to ignore
            that for convolutions.
        workarounds: False builds the graph as it is, even where TensorRT is known to get it wrong.

    Returns:
        The plan. It has its bytes as `data`, says why it was built as `reason`, and has `save`.

    Raises:
        BadInput: The file is not an ONNX model, or `shapes` does not fit its inputs.
        Unavailable: TensorRT is not installed, or this machine lacks the GPU that it needs.
        BuildFailed: TensorRT could not parse or build the graph. The message says where and why.

    Example:
        plan = build_engine("model.onnx", {"x": ((1, 16), (8, 16), (32, 16))})
    """
    if workspace_mb is not None and workspace_mb <= 0:
        raise BadInput(f"workspace_mb must be positive, not {workspace_mb}.")
    model = OnnxFile(onnx_path)
    ranges = as_ranges(shapes)
    libraries.require_card_for(model.precision)
    revision = REVISION if workarounds and workarounds_enabled() else 0
    options = {"workspace_mb": workspace_mb, "tf32": tf32, "workarounds": revision}
    recipe = {
        "tensorrt": libraries.edition(),
        "gpu": _describe_gpu(),
        "precision": model.precision,
        "model_sha256": model.fingerprint(),
        "shapes": ranges,
        "options": options,
    }
    return cache.get_or_build(recipe, model.path, partial(build_afresh, model, ranges, options))


def new_network() -> tuple["Builder", "INetworkDefinition"]:
    """Start a network that you will fill yourself, with layers or with TensorRT's ONNX parser.

    Returns:
        A builder, and an empty, strongly typed network.

    Raises:
        Unavailable: TensorRT is not installed, or is the standard one and there is no GPU.

    Example:
        builder, network = new_network()
        x = network.add_input("x", import_tensorrt().float32, (1, 16))
    """
    trt = libraries.import_tensorrt()
    if not libraries.is_rtx():
        libraries.require_gpu("Standard TensorRT's builder")
    take_logged("error")  # forget the messages of earlier work
    take_logged("warning")
    try:
        builder = trt.Builder(libraries.logger())
    except TypeError:  # how the bindings report a null builder
        raise Unavailable(f"TensorRT's builder did not start: {last_errors()}") from None
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def build_afresh(model: OnnxFile, ranges: Shapes, options: BuildOptions) -> tuple[bytes, Metadata]:
    """Build with no cache.

    Args:
        model: The ONNX file.
        ranges: The (min, opt, max) of each dynamic input.
        options: `build_engine`'s keyword arguments. Only "workarounds" is required.

    Returns:
        The plan's bytes, and what it runs on, the workarounds used and TensorRT's warnings.

    Raises:
        BadInput: `ranges` does not fit the inputs.
        BuildFailed: TensorRT could not parse or build the graph.
    """
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    parser = trt.OnnxParser(network, libraries.logger())
    with tempfile.TemporaryDirectory() as folder:
        path = model.path
        used: list[str] = []
        if options["workarounds"]:
            path, used = apply_workarounds(path, Path(folder))
        if not parser.parse_from_file(str(path)):
            raise parse_failure(model, parser)

        config = _make_config(builder, options)
        _add_profile(builder, network, config, ranges)
        with monitored(config, f"Building {model.path.name}"), libraries.without_internal_errors():
            data = libraries.build_serialized(builder, network, config)
    if data is None:
        raise build_failure(model)

    gpu = machine.gpu()
    runs_on = gpu.name if gpu else ANY_RTX_GPU
    return data, {"runs_on": runs_on, "workarounds": used, "warnings": take_logged("warning")}


def _describe_gpu() -> str | None:
    gpu = machine.gpu()
    if gpu is None:
        return None
    return f"{gpu.name} (compute capability {gpu.compute_capability})"


def _make_config(builder: "Builder", options: BuildOptions) -> "IBuilderConfig":
    trt = libraries.import_tensorrt()
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the layer table
    workspace_mb = options.get("workspace_mb")
    if workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb * 2**20)
    if not options.get("tf32", True):
        config.clear_flag(trt.BuilderFlag.TF32)
    return config


def _add_profile(
    builder: "Builder", network: "INetworkDefinition", config: "IBuilderConfig", ranges: Shapes
) -> None:
    """Check the ranges against the network's inputs, and add them as an optimization profile."""
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    shape_inputs = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
    missing = sorted(shape_inputs - ranges.keys())
    if missing:
        name = missing[0]
        raise BadInput(
            f"The values of input {name!r} set a shape. Make them a constant of the model, or give "
            f"build_engine their (min, opt, max), such as shapes={{{name!r}: ((1,), (4,), (8,))}}."
        )
    check_against(
        {name: limits for name, limits in ranges.items() if name not in shape_inputs},
        {tensor.name: tuple(tensor.shape) for tensor in inputs if tensor.name not in shape_inputs},
    )
    if not ranges:
        return

    profile = builder.create_optimization_profile()
    for name, (low, best, high) in ranges.items():
        if name in shape_inputs:
            profile.set_shape_input(name, low, best, high)
        else:
            profile.set_shape(name, low, best, high)
    config.add_optimization_profile(profile)
