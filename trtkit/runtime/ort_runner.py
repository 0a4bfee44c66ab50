"""An ONNX file in ONNX Runtime, called like a model."""

import contextlib
import io
from collections.abc import Hashable, Sequence

import onnxruntime
import torch

from trtkit import machine
from trtkit.error_hints import explain, hint
from trtkit.errors import BadInput, BuildFailed, Unavailable
from trtkit.export.onnx_file import OnnxFile
from trtkit.measure.introspect import BackendInfo
from trtkit.measure.tensors import EIGHT_BITS
from trtkit.paths import StrPath
from trtkit.runtime import libraries
from trtkit.runtime.cuda_graph import MAX_GRAPHS, Outputs, Run, one_or_tuple
from trtkit.runtime.input_spec import validate_inputs
from trtkit.runtime.ort_session import OrtSession

# The execution providers behind each short name, best first.
PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


def has_provider(provider: str) -> bool:
    """Say whether this build of ONNX Runtime lists an execution provider.

    Args:
        provider: "cpu", "cuda" or "tensorrt".

    Returns:
        Whether it is listed. One that is listed may still fail to load.

    Example:
        runner = OrtRunner("model.onnx", "cuda" if has_provider("cuda") else "cpu")
    """
    return PROVIDERS[provider][0] in onnxruntime.get_available_providers()


class OrtRunner:
    """Runs an ONNX file like a model, on the provider asked for or not at all.

    On a GPU no call copies through the host. On the CPU it takes as many threads as PyTorch has,
    which `OMP_NUM_THREADS` sets.

    Args:
        onnx_path: The ONNX file.
        provider: "cpu", "cuda" or "tensorrt".
        cuda_graph: On the CUDA provider, replay each input shape with a single launch. This is
            dropped for a model that has a branch, or a node that runs on the CPU.
        channels_last: On the CUDA provider, run convolutions in the channels-last layout.

    Attributes:
        inputs: An `InputSpec` for each input, in order.
        session: ONNX Runtime's own `InferenceSession`.
        settings: The providers and the optimization level that would open another like it.

    Raises:
        BadInput: The provider's name is unknown, or the file is not an ONNX model.
        Unavailable: The provider is not installed, or did not load.
        BuildFailed: ONNX Runtime cannot load the model.

    Example:
        runner = OrtRunner("model.onnx")
        scores = runner(images)
    """

    def __init__(
        self,
        onnx_path: StrPath,
        provider: str = "cpu",
        *,
        cuda_graph: bool = False,
        channels_last: bool = False,
    ) -> None:
        if provider not in PROVIDERS:
            raise BadInput(f"provider must be one of {list(PROVIDERS)}, not {provider!r}.")
        model = OnnxFile(onnx_path)
        level = _optimization_level(model)
        options = {}
        if channels_last and provider == "cuda":
            options["prefer_nhwc"] = "1"

        self.cuda_graph = cuda_graph and provider == "cuda"
        if self.cuda_graph:
            graph_options = options | {"enable_cuda_graph": "1"}
            try:
                self._session = _open(model, provider, graph_options, level)
                options = graph_options
            except BuildFailed:  # it keeps a node on the CPU, or has a branch
                self.cuda_graph = False
        if not self.cuda_graph:
            self._session = _open(model, provider, options, level)

        self.session = self._session.session
        self.settings = {"providers": dict.fromkeys(PROVIDERS[provider], options), "level": level}
        self.precision = model.precision
        self.inputs = model.specs
        self.device = torch.device("cpu")
        if provider != "cpu":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._graphs: dict[Hashable, Run] = {}

    def __call__(self, *args: object, **kwargs: object) -> Outputs:
        """Run the model.

        Args:
            *args: Inputs by position: tensors or NumPy arrays, in any layout and on any device.
            **kwargs: Inputs by name.

        Returns:
            A new tensor on the provider's device, or a tuple of them.

        Raises:
            BadInput: An input is missing, or its shape or type does not fit.
        """
        tensors = validate_inputs(self.inputs, args, kwargs, self.device)
        run = self._function_for(tensors)
        return one_or_tuple(run(*tensors))

    def what_ran(self, *inputs: object) -> BackendInfo:
        """Name the provider that runs the model. It is the same for any `inputs`."""
        detail = self._session.provider
        if self.device.type == "cpu" and self.precision == "fp16":
            detail += ", which computes in FP32 what it is given in FP16"
        return BackendInfo(
            backend="onnxruntime",
            detail=detail,
            device=self.device.type,
            precision=self.precision,
            cuda_graph=self.cuda_graph,
        )

    def _function_for(self, tensors: Sequence[torch.Tensor]) -> Run:
        if not self.cuda_graph:
            return self._session
        shapes = tuple(tensor.shape for tensor in tensors)
        if shapes not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._graphs[shapes] = self._session.capture(*tensors)
        return self._graphs.get(shapes, self._session)


def _optimization_level(model: OnnxFile) -> str:
    """Return the highest level at which ONNX Runtime's optimizer handles this model."""
    if model.precision in EIGHT_BITS and model.model.producer_name == "pytorch":
        return "ORT_DISABLE_ALL"  # it makes an invalid graph of ModelOpt's Q and DQ nodes
    is_recurrent = any(node.op_type in ("GRU", "LSTM", "RNN") for node in model.model.graph.node)
    if is_recurrent and model.precision == "fp16":
        return "ORT_ENABLE_EXTENDED"  # at the highest level it crashes the process
    return "ORT_ENABLE_ALL"


def _open(model: OnnxFile, provider: str, options: dict[str, str], level: str) -> OrtSession:
    """Open a session on `provider`, and refuse one that fell back to another."""
    wanted = PROVIDERS[provider][0]
    if not has_provider(provider):
        raise Unavailable(
            f"This ONNX Runtime has no {wanted}, only {onnxruntime.get_available_providers()}. "
            f"Run: {machine.onnxruntime_gpu_command()}"
        )
    if provider != "cpu":
        libraries.require_gpu(wanted)
        options = options | {"device_id": str(torch.cuda.current_device())}
        # Errors only: it warns of plugins that it never needs.
        onnxruntime.set_default_logger_severity(3)
    providers = dict.fromkeys(PROVIDERS[provider], options)
    try:
        with contextlib.redirect_stdout(io.StringIO()) as complaints:
            session = OrtSession(model.path, providers=providers, level=level)
    except Exception as error:  # ONNX Runtime's errors share no base class
        advice = hint("float64") if model.precision == "fp64" else ""
        raise BuildFailed(
            f"ONNX Runtime cannot load {model.path.name}. {explain(error)}{advice}"
        ) from error
    if session.provider != wanted:
        reason = " ".join(complaints.getvalue().split())
        raise Unavailable(
            f"{wanted} did not load, and ONNX Runtime would have used {session.provider} instead. "
            f"{reason}"
        )
    return session
