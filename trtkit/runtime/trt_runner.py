"""A TensorRT engine, called like a model."""

from typing import Any

from trtkit.errors import BadInput, Unavailable
from trtkit.measure.introspect import BackendInfo
from trtkit.paths import StrPath, cache_folder
from trtkit.runtime import libraries
from trtkit.runtime.engine import EngineRunner, admit_all, signature
from trtkit.runtime.plan import REBUILD, Plan


class TrtRunner(EngineRunner):
    """Runs a plan: tensors in, a new GPU tensor (or a tuple) out, in order on the caller's stream.

    It takes tensors or NumPy arrays, by position or by name, in any layout and on any device.
    `cuda_graph=True` replays each input shape with a single launch. TensorRT-RTX compiles kernels
    for each new shape, which takes seconds; `specialize=False` uses general kernels instead.
    The kernels are kept in the cache. `warnings` lists what TensorRT has warned of.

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
        plan = _plan(plan_or_path)
        libraries.require_gpu("Running an engine")
        trt, kernels = libraries.import_tensorrt(), cache_folder("engines")
        hint = f"It was built for {plan.metadata.get('gpu') or 'an unknown GPU'}. {REBUILD}"
        try:
            super().__init__(trt, plan.data, plan.precision, kernels, hint, cuda_graph, specialize)
        except Unavailable as error:  # the machine is sound, and the plan is for another
            raise BadInput(str(error)) from None
        self.warnings += plan.metadata.get("warnings", ())

    def what_ran(self, *inputs: Any) -> BackendInfo:
        """Say what runs, and whether these inputs replay a CUDA graph."""
        tensors = admit_all(self.inputs, inputs, {}, self.device) if inputs else []
        replayed = signature(tensors) in self._graphs if inputs else self.cuda_graph
        detail = f"1 TensorRT engine of {self.engine.num_layers} layers"
        return BackendInfo(
            "tensorrt", detail, "cuda", self.precision, engines=1, cuda_graph=replayed
        )


def _plan(source: Plan | StrPath | bytes) -> Plan:
    if isinstance(source, bytes):
        source = Plan(source)
        source.check("The plan")
    return source if isinstance(source, Plan) else Plan.load(source)
