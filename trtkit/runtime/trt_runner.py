"""A TensorRT engine, called like a model."""

from trtkit.errors import BadInput, Unavailable
from trtkit.measure.introspect import BackendInfo
from trtkit.paths import StrPath, cache_folder
from trtkit.runtime import libraries
from trtkit.runtime.engine import EngineRunner
from trtkit.runtime.input_spec import signature, validate_inputs
from trtkit.runtime.plan import REBUILD, Plan


class TrtRunner(EngineRunner):
    """Runs a plan: tensors in, a new GPU tensor (or a tuple) out, in order on the caller's stream.

    It takes tensors or NumPy arrays, by position or by name, in any layout and on any device.

    Args:
        plan_or_path: What `build_engine` returned, a plan's file, or its bytes.
        cuda_graph: Replay each input shape with a single launch. The first 8 shapes get a graph.
        specialize: TensorRT-RTX compiles kernels for each new shape, which takes seconds, and they
            are kept in the cache. False uses general kernels instead.

    Attributes:
        inputs: An `InputSpec` for each input, in order.
        warnings: What TensorRT has warned of, in the build and since.

    Raises:
        Unavailable: There is no GPU, or TensorRT is not installed.
        BadInput: The plan is damaged, or was built for another TensorRT or GPU.

    Example:
        runner = TrtRunner(build_engine("model.onnx"), cuda_graph=True)
        scores = runner(images)
    """

    def __init__(
        self,
        plan_or_path: Plan | StrPath | bytes,
        *,
        cuda_graph: bool = False,
        specialize: bool = True,
    ) -> None:
        plan = _as_plan(plan_or_path)
        libraries.require_gpu("Running an engine")
        trt = libraries.import_tensorrt()
        built_for = plan.metadata.get("gpu") or "an unknown GPU"
        try:
            super().__init__(
                trt,
                plan.data,
                precision=plan.precision,
                kernel_folder=cache_folder("engines"),
                hint=f"It was built for {built_for}. {REBUILD}",
                cuda_graph=cuda_graph,
                specialize=specialize,
            )
        except Unavailable as error:  # the machine is sound, and the plan is for another
            raise BadInput(str(error)) from None
        self.warnings.extend(plan.metadata.get("warnings", ()))

    def what_ran(self, *inputs: object) -> BackendInfo:
        """Say what runs.

        Args:
            *inputs: If given, the result says whether these replay a CUDA graph.

        Returns:
            The backend, the precision and the engine's number of layers.
        """
        is_replayed = self.cuda_graph
        if inputs:
            tensors = validate_inputs(self.inputs, inputs, {}, self.device)
            is_replayed = signature(tensors) in self._graphs
        return BackendInfo(
            backend="tensorrt",
            detail=f"1 TensorRT engine of {self.engine.num_layers} layers",
            device="cuda",
            precision=self.precision,
            engines=1,
            cuda_graph=is_replayed,
        )


def _as_plan(source: Plan | StrPath | bytes) -> Plan:
    if isinstance(source, Plan):
        return source
    if isinstance(source, bytes):
        plan = Plan(source)
        plan.check("The plan")
        return plan
    return Plan.load(source)
