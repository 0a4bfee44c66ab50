"""Turning a library's error into the user's line, the cause and a hint."""

import re
import textwrap
import traceback
from collections.abc import Sequence
from pathlib import Path

from trtkit.errors import NbhelpersError, brief
from trtkit.paths import PACKAGE

_DATA_SHAPED = (
    "Its output's size depends on the data, as with NMS, boolean indexing or nonzero, and "
    "TensorRT-RTX cannot build that. Return a fixed number of results with topk, or cut the model "
    "before that step: see notebook 10."
)
# The first pattern that an error's text matches gives its hint.
HINTS = {
    r"\b(NonMaxSuppression|NonZero|Compress|Unique)\b": _DATA_SHAPED,
    r"pack_padded|zeros\(\).*FakeTensor": (
        "A size comes from a tensor's values, as with pack_padded_sequence. Run the layer on the "
        "padded batch, and pick each row's last step by its length."
    ),
    r"NestedTensor": "Build nn.TransformerEncoder with enable_nested_tensor=False.",
    r"data-dependent|GuardOnDataDependent": (
        "Python looks at a tensor's values there. Use torch.where or torch.cond, or move that step "
        "out of the module."
    ),
    r"(?i)(stft|fft).*(half|float16)|(half|float16).*(stft|fft)|complex32": (
        "Fourier transforms need FP32. Cast with .float() before that step, or compute the "
        "features outside the model."
    ),
    r"\((STFT|DFT)\b": "Compute the features outside the model, or write them as a Conv1d.",
    r"(?i)should be the same|same dtype|expected (scalar type|m1 and m2)": (
        "Two floating-point types meet there. Casting a model reaches only its parameters and "
        "buffers: use register_buffer for a tensor that it keeps, or write .to(x.dtype)."
    ),
    r"(?i)\bdouble\b|float64": (
        "TensorRT has no float64, and ONNX Runtime little. Cast the model and inputs with .float()."
    ),
    r"zero point|DynamicQuantize|ConvInteger|MatMulInteger": (
        "TensorRT takes only symmetric INT8 with fixed scales. Run quantize_int8 on the FP32 file."
    ),
    r"\(Scatter(ND|Elements)\b": (
        "TensorRT-RTX cannot scatter with a reduction, as index_add and scatter_add do. Multiply "
        "by a one-hot matrix of the indices instead."
    ),
    r"\(Col2Im\b": (
        "That is nn.Fold. Use F.pixel_shuffle where the windows do not overlap, and otherwise "
        "F.conv_transpose2d with an identity kernel."
    ),
    r"\(ZipMap\b": "Convert it again with skl2onnx's options={'zipmap': False}.",
    r"(?i)uint8": "TensorRT can only cast uint8. Make x.float() or x.half() the first step.",
    r"\(GridSample\).*nbDims": "TensorRT samples only 2-D images. Cut the model before that step.",
    r"Antialiasing": "Resize outside the model, or with antialias=False.",
    r"\(TopK\)|ITopKLayer": "TensorRT's TopK takes a k of at most 3,840.",
    r"Unsupported model IR version": (
        "The file is newer than this ONNX Runtime reads. Upgrade onnxruntime, or save the file "
        "again with model.ir_version = 10."
    ),
}
_LIBRARIES = {"torch", "torchvision", "torch_tensorrt", "onnxscript", "onnx_ir", "sympy"}
# ONNX Runtime puts its own source file and C++ signature before the cause.
_ONNXRUNTIME_PREFIX = re.compile(r"/onnxruntime_src/\S+ [^(]*\(.*?\)( const)? ")


def hint(text: str) -> str:
    """Look up what to do about an error.

    Args:
        text: The error's message.

    Returns:
        A space and the hint, ready to be added to a message; or "" if there is none.
    """
    for pattern, advice in HINTS.items():
        if re.search(pattern, text, re.DOTALL):
            return f" {advice}"
    return ""


def explain(error: BaseException) -> str:
    """Describe an error from tracing, exporting or loading a model.

    Args:
        error: The exception, with its traceback and its causes.

    Returns:
        One line: where in the model it arose, what its first cause was, and what to do.
    """
    if isinstance(error, NbhelpersError):
        return " ".join(str(error).split())
    frames = list(traceback.extract_tb(error.__traceback__))
    while error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)

    text = _ONNXRUNTIME_PREFIX.sub("", brief(error, limit=2000))
    text = textwrap.shorten(text, 600, placeholder="...")
    frame = _last_frame_of_the_model(frames)
    if frame is not None:
        text = f"In {Path(frame.filename).name}, line {frame.lineno}, `{frame.line}`: {text}"
    return text.rstrip(".") + "." + hint(text)


def _last_frame_of_the_model(
    frames: Sequence[traceback.FrameSummary],
) -> traceback.FrameSummary | None:
    """The model's own frames lie below a module's call, and outside PyTorch and our packages."""
    names = [frame.name for frame in frames]
    if "_call_impl" not in names:
        return None
    below_the_call = frames[names.index("_call_impl") :]
    for frame in reversed(below_the_call):
        if frame.line and not _is_library_file(Path(frame.filename)):
            return frame
    return None


def _is_library_file(path: Path) -> bool:
    if path.is_relative_to(PACKAGE) or path.is_relative_to(PACKAGE.with_name("nbhelpers")):
        return True
    nearest_folders = path.parts[-7:-1]
    return not _LIBRARIES.isdisjoint(nearest_folders)
