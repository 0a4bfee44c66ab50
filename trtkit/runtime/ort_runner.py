"""An ONNX Runtime session, called like a model."""

import contextlib
import io
from typing import Any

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
from trtkit.runtime.engine import MAX_GRAPHS, admit_all
from trtkit.runtime.ort_session import bound, open_session

GRAPH = {"enable_cuda_graph": "1"}
PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


def has_provider(provider: str) -> bool:
    """Say whether this build lists the provider. One that is listed may still fail to load."""
    return PROVIDERS[provider][0] in onnxruntime.get_available_providers()


class OrtRunner:
    """Runs an ONNX file like a model, on the provider asked for or not at all.

    `provider` is "cpu", "cuda" or "tensorrt". On a GPU no call copies through the host. The CUDA
    provider can keep `channels_last`, and replay a `cuda_graph` if every node runs on the GPU.
    On the CPU it takes as many threads as PyTorch has, which `OMP_NUM_THREADS` sets.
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
        self.cuda_graph = cuda_graph and provider == "cuda"
        options = {"prefer_nhwc": "1"} if channels_last and provider == "cuda" else {}
        if self.cuda_graph:
            try:
                self.session, self.settings = _open(model, provider, options | GRAPH)
            except BuildFailed:  # it keeps a node on the CPU, or has a branch
                self.cuda_graph = False
        if not self.cuda_graph:
            self.session, self.settings = _open(model, provider, options)
        self.precision = model.precision
        self.inputs = model.specs
        self.device = torch.device("cpu")
        if provider != "cpu":
            self.device = torch.device("cuda", torch.cuda.current_device())
        self._graphs: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = admit_all(self.inputs, args, kwargs, self.device)
        key = tuple(x.shape for x in tensors)
        if self.cuda_graph and key not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._graphs[key] = bound(self.session, tensors, len(self._graphs) + 1)
        outputs = (self._graphs.get(key) or bound(self.session, tensors))(*tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def what_ran(self, *inputs: Any) -> BackendInfo:
        """Name the provider that runs the model."""
        provider = self.session.get_providers()[0]
        if self.device.type == "cpu" and self.precision == "fp16":
            provider += ", which computes in FP32 what it is given in FP16"
        place = self.device.type, self.precision
        return BackendInfo("onnxruntime", provider, *place, cuda_graph=self.cuda_graph)


def _open(model: OnnxFile, provider: str, settings: dict[str, str]) -> tuple[Any, dict[str, Any]]:
    """Return a session, and the settings that would open another like it."""
    wanted = PROVIDERS[provider]
    if not has_provider(provider):
        raise Unavailable(
            f"This ONNX Runtime has no {wanted[0]}, only {onnxruntime.get_available_providers()}. "
            f"Run: {machine.onnxruntime_gpu_command()}"
        )
    card = {}
    if provider != "cpu":
        libraries.require_gpu(wanted[0])
        card["device_id"] = str(torch.cuda.current_device())
        # Errors only: it warns of plugins that it never needs.
        onnxruntime.set_default_logger_severity(3)
    recurrent = any(node.op_type in ("GRU", "LSTM", "RNN") for node in model.model.graph.node)
    # At its highest level, ONNX Runtime's optimiser crashes the process on such a graph in FP16.
    level = "ORT_ENABLE_EXTENDED" if recurrent and model.precision == "fp16" else "ORT_ENABLE_ALL"
    if model.precision in EIGHT_BITS and model.model.producer_name == "pytorch":
        level = "ORT_DISABLE_ALL"  # its optimiser makes an invalid graph of ModelOpt's Q and DQ
    try:
        with contextlib.redirect_stdout(io.StringIO()) as complaints:
            session = open_session(model.path, dict.fromkeys(wanted, settings | card), level)
    except Exception as error:  # ONNX Runtime's errors share no base class
        wide = hint("float64") if model.precision == "fp64" else ""
        raise BuildFailed(
            f"ONNX Runtime cannot load {model.path.name}. {explain(error)}{wide}"
        ) from error
    if session.get_providers()[0] != wanted[0]:
        raise Unavailable(
            f"{wanted[0]} did not load, and ONNX Runtime would have used "
            f"{session.get_providers()[0]} instead. {' '.join(complaints.getvalue().split())}"
        )
    return session, {"providers": dict.fromkeys(wanted, settings), "level": level}
