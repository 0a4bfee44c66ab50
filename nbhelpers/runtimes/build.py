"""From an ONNX file to a TensorRT plan."""

from typing import Any

from nbhelpers import machine
from nbhelpers.errors import BadInput, BuildFailed, Unavailable
from nbhelpers.paths import StrPath
from nbhelpers.progress import progress
from nbhelpers.runtimes import cache, libraries, profiles
from nbhelpers.runtimes.onnx_file import OnnxFile
from nbhelpers.runtimes.plan import Plan


def build_engine(
    onnx_path: StrPath,
    shapes: profiles.Shapes | None = None,
    *,
    workspace_mb: int | None = None,
    tf32: bool = True,
) -> Plan:
    """Build a plan, or take it from the cache. Its precision is that of the graph.

    `shapes` maps each input with a dynamic axis to its (min, opt, max) shapes. `workspace_mb`
    limits a layer's scratch memory. `tf32=False` asks for FP32 products in full FP32, which
    TensorRT-RTX 1.4 has been seen to ignore for convolutions.
    """
    if workspace_mb is not None and workspace_mb <= 0:
        raise BadInput(f"workspace_mb must be positive, not {workspace_mb}.")
    model, ranges = OnnxFile(onnx_path), profiles.tidy(shapes)
    gpu = machine.gpu()
    recipe = {
        "tensorrt": libraries.edition(),
        "gpu": gpu and "{} (compute capability {})".format(*gpu),
        "precision": model.precision,
        "model_sha256": model.fingerprint(),
        "shapes": ranges,
        "options": {"workspace_mb": workspace_mb, "tf32": tf32},
    }
    return cache.get_or_build(recipe, model.path, lambda: _build(model, ranges, workspace_mb, tf32))


def new_network() -> tuple[Any, Any]:
    """Return a builder and an empty, strongly typed network."""
    trt = libraries.import_tensorrt()
    if not libraries.is_rtx():
        libraries.require_gpu("Standard TensorRT's builder")
    libraries.last_errors()  # forget those of earlier work
    try:
        builder = trt.Builder(libraries.logger())
    except TypeError:  # how the bindings report a null builder
        raise Unavailable(f"TensorRT's builder did not start: {libraries.last_errors()}") from None
    flags = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    return builder, builder.create_network(flags)


def _build(model: OnnxFile, ranges: profiles.Ranges, workspace_mb: int | None, tf32: bool) -> bytes:
    trt = libraries.import_tensorrt()
    builder, network = new_network()
    parser = trt.OnnxParser(network, libraries.logger())
    if not parser.parse_from_file(str(model.path)):
        raise BuildFailed(_parse_failure(model, parser))
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    for tensor in inputs:
        if tensor.is_shape_tensor:
            raise BadInput(
                f"The values of input {tensor.name!r} set a shape, which is not supported. "
                "Make it a constant, or take the size from another input's shape."
            )
    profiles.check_against(ranges, {tensor.name: tuple(tensor.shape) for tensor in inputs})

    config = builder.create_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # for the layer table
    if workspace_mb:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace_mb << 20)
    if not tf32:
        config.clear_flag(trt.BuilderFlag.TF32)
    if ranges:
        profile = builder.create_optimization_profile()
        for name, limits in ranges.items():
            profile.set_shape(name, *limits)
        config.add_optimization_profile(profile)

    with progress(None, f"Building {model.path.name}", unit=" steps") as bar:
        config.progress_monitor = monitor = _monitor(trt, bar)
        data = libraries.build_serialized(builder, network, config)
    if monitor.interrupted:
        raise KeyboardInterrupt
    if data is None:
        raise BuildFailed(
            f"{libraries.edition()} could not build {model.path.name}: {libraries.last_errors()}"
        )
    return data


def _parse_failure(model: OnnxFile, parser: Any) -> str:
    """List the parser's errors, and every operator that it does not know, with their nodes."""
    errors = [parser.get_error(index) for index in range(parser.num_errors)]
    lines = [
        f"node {e.node_name()!r} ({e.node_operator()}): {e.code().name}, {e.desc()}"
        for e in errors[:3]
    ]
    unknown = {
        node.op_type: f"node {node.name!r} ({node.op_type}, {node.domain or 'ai.onnx'})"
        for node in reversed(model.model.graph.node)
        if not parser.supports_operator(node.op_type)
    }
    lines += [f"{node}: TensorRT has no such operator" for node in unknown.values()]
    details = "\n  ".join(lines or [libraries.last_errors()])
    return f"{libraries.edition()} could not parse {model.path.name}:\n  {details}"


def _monitor(trt: Any, bar: Any) -> Any:
    """Return a progress monitor that moves `bar`, and lets Ctrl-C stop the build."""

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
