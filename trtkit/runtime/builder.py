"""From an ONNX file to a TensorRT plan."""

import re
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from trtkit import machine
from trtkit.error_hints import hint
from trtkit.errors import BadInput, BuildFailed, Unavailable
from trtkit.export.inputs import Shapes, as_ranges, check_against
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.tensors import EIGHT_BITS
from trtkit.paths import StrPath
from trtkit.progress import progress
from trtkit.runtime import cache, libraries
from trtkit.runtime import workarounds as trt_workarounds
from trtkit.runtime.known_bugs import workarounds_enabled
from trtkit.runtime.plan import Plan
from trtkit.runtime.trt_log import strip_source_lines, take_logged

OR_UPGRADE = "or install tensorrt-rtx 1.7 (Torch-TensorRT 2.11 then no longer loads, and 1.7 refuses an H100)"


def build_engine(
    onnx_path: StrPath,
    shapes: Shapes | None = None,
    *,
    workspace_mb: int | None = None,
    tf32: bool = True,
    workarounds: bool = True,
) -> Plan:
    """Build a plan, or take it from the cache. Its precision is that of the graph.

    `shapes` maps each input with a dynamic axis to its (min, opt, max) shapes; for an input whose
    values set a shape, it gives those values. `workspace_mb` limits a layer's scratch memory.
    `tf32=False` asks for FP32 products in full FP32, which TensorRT-RTX 1.4 has been seen to
    ignore for convolutions. `workarounds=False` builds the graph as it is, known faults and all.
    The plan has its bytes as `data`, says why it was built as `reason`, and has `save(path)`.

    Example:

        plan = build_engine("model.onnx", {"x": ((1, 16), (8, 16), (32, 16))})
    """
    if workspace_mb is not None and workspace_mb <= 0:
        raise BadInput(f"workspace_mb must be positive, not {workspace_mb}.")
    model, ranges = OnnxFile(onnx_path), as_ranges(shapes)
    gpu = machine.gpu()
    libraries.require_card_for(model.precision)
    revision = trt_workarounds.REVISION if workarounds and workarounds_enabled() else 0
    options = {"workspace_mb": workspace_mb, "tf32": tf32, "workarounds": revision}
    recipe = {
        "tensorrt": libraries.edition(),
        "gpu": gpu and "{} (compute capability {})".format(*gpu),
        "precision": model.precision,
        "model_sha256": model.fingerprint(),
        "shapes": ranges,
        "options": options,
    }
    return cache.get_or_build(recipe, model.path, partial(build_afresh, model, ranges, options))


def new_network() -> tuple[Any, Any]:
    """Return a builder and an empty, strongly typed network."""
    trt = libraries.import_tensorrt()
    if not libraries.is_rtx():
        libraries.require_gpu("Standard TensorRT's builder")
    for kind in ("error", "warning"):  # forget those of earlier work
        take_logged(kind)
    try:
        builder = trt.Builder(libraries.logger())
    except TypeError:  # how the bindings report a null builder
        raise Unavailable(f"TensorRT's builder did not start: {libraries.last_errors()}") from None
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def build_afresh(
    model: OnnxFile, ranges: Shapes, options: dict[str, Any]
) -> tuple[bytes, dict[str, Any]]:
    """Build with no cache. Return the plan, and the workarounds and warnings that it met."""
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    parser = trt.OnnxParser(network, libraries.logger())
    with tempfile.TemporaryDirectory() as folder:
        path, used = model.path, list[str]()
        if options["workarounds"]:
            path, used = trt_workarounds.apply(path, Path(folder))
        if not parser.parse_from_file(str(path)):
            raise BuildFailed(_failure(model, "parse", _parser_errors(model, parser)))
        config = _configure(builder, network, ranges, options)
        with progress(None, f"Building {model.path.name}", unit=" steps") as bar:
            config.progress_monitor = monitor = _monitor(trt, bar)
            with _stopped_by_ctrl_c(monitor), libraries.without_internal_errors():
                data = libraries.build_serialized(builder, network, config)
    if data is None:
        raise BuildFailed(_failure(model, "build", libraries.last_errors()))
    gpu, warnings = machine.gpu(), take_logged("warning")
    runs_on = gpu[0] if gpu else "any RTX card from the 30 series on"
    return data, {"runs_on": runs_on, "workarounds": used, "warnings": warnings}


def _configure(builder: Any, network: Any, ranges: Shapes, options: dict[str, Any]) -> Any:
    trt = libraries.import_tensorrt()
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    by_value = {tensor.name for tensor in inputs if tensor.is_shape_tensor}
    if name := min(by_value - ranges.keys(), default=None):
        raise BadInput(
            f"The values of input {name!r} set a shape. Make them a constant of the model, or give "
            f"build_engine their (min, opt, max), such as shapes={{{name!r}: ((1,), (4,), (8,))}}."
        )
    check_against(
        {name: limits for name, limits in ranges.items() if name not in by_value},
        {tensor.name: tuple(tensor.shape) for tensor in inputs if tensor.name not in by_value},
    )
    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the layer table
    if options.get("workspace_mb"):
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, options["workspace_mb"] << 20)
    if not options.get("tf32", True):
        config.clear_flag(trt.BuilderFlag.TF32)
    if ranges:
        profile = builder.create_optimization_profile()
        for name, limits in ranges.items():
            (profile.set_shape_input if name in by_value else profile.set_shape)(name, *limits)
        config.add_optimization_profile(profile)
    return config


def _failure(model: OnnxFile, step: str, details: str) -> str:
    """Say in one line what could not be built, why, and what to do."""
    start = f"{libraries.edition()} could not {step} {model.path.name}"
    for node in model.model.graph.node:  # TensorRT-RTX's own account of these names no node
        if libraries.is_rtx() and node.op_type in ("NonMaxSuppression", "NonZero"):
            return f"{start}: node {node.name!r} ({node.op_type}).{hint(node.op_type)}"
    advice = hint(details) or (hint("float64") if model.precision == "fp64" else "")
    if not advice and (sized := [v.name for v in model.inputs if model.sets_a_shape(v.name)]):
        advice = f" The values of {sized} set a shape. Make them constants, or resize afterwards."
    if step == "build" and model.precision in EIGHT_BITS:
        advice = _quantization_hint(model) or advice
    if place := re.search(r"MyelinCheckException: (\S+):", details):
        details = f"it failed one of its own checks, at {place[1]}"
    return f"{start}: {details.rstrip('. ')}.{advice}"


def _quantization_hint(model: OnnxFile) -> str:
    """Name the limit of TensorRT-RTX that a quantized graph has met, if it is a known one."""
    if not libraries.is_rtx() or libraries.is_rtx(at_least="1.7"):
        return ""
    nodes = model.model.graph.node
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    convolutions = [node for node in nodes if node.op_type in ("Conv", "ConvTranspose")]
    if any(dequantized.intersection(node.input) for node in convolutions):
        return f" Before 1.7, it cannot build INT8 convolutions. Leave them out, {OR_UPGRADE}."
    if machine.gpu() is None:
        return f" Before 1.7, it builds no quantized engine with no GPU. Use a GPU, {OR_UPGRADE}."
    return ""


def _parser_errors(model: OnnxFile, parser: Any) -> str:
    """List the parser's errors, and every operator that it does not know, with their nodes."""
    unknown = {
        node.op_type: f"node {node.name!r} ({node.op_type}, {node.domain or 'ai.onnx'})"
        for node in reversed(model.model.graph.node)
        if not parser.supports_operator(node.op_type)
    }
    lines = [
        f"node {e.node_name()!r} ({e.node_operator()}): {e.code().name}, {e.desc()}"
        for e in map(parser.get_error, range(min(parser.num_errors, 3)))
        if e.node_operator() not in unknown
    ]
    lines += [f"{node}: TensorRT has no such operator" for node in unknown.values()]
    return strip_source_lines("; ".join(lines)) or libraries.last_errors()


@contextmanager
def _stopped_by_ctrl_c(monitor: Any) -> Iterator[None]:
    """Turn Ctrl-C into a flag. Raised inside one of TensorRT's callbacks, it would be lost."""
    main = threading.current_thread() is threading.main_thread()
    before = main and signal.signal(signal.SIGINT, lambda *_: setattr(monitor, "interrupted", True))
    try:
        yield
    finally:
        if main:
            signal.signal(signal.SIGINT, before)
    if monitor.interrupted:
        raise KeyboardInterrupt


def _monitor(trt: Any, bar: Any) -> Any:
    """Return a progress monitor that moves `bar`, and can stop the build."""

    class Monitor(trt.IProgressMonitor):
        interrupted = False

        def phase_start(self, phase: str, parent: str | None, steps: int) -> None:
            pass

        def phase_finish(self, phase: str) -> None:
            pass

        def step_complete(self, phase: str, step: int) -> bool:
            try:
                bar.set_postfix_str(phase, refresh=False)
                bar.update()
            except KeyboardInterrupt:
                self.interrupted = True
            return not self.interrupted

    return Monitor()
