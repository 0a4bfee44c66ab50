"""Turning a library's error into the user's line, the cause and a hint."""

import re
import textwrap
import traceback
from pathlib import Path

from trtkit.errors import NbhelpersError, brief

_DATA_SHAPED = (
    "Its output's size depends on the data, as with NMS, boolean indexing or nonzero, and "
    "TensorRT-RTX cannot build that. Return a fixed number of results with topk, or cut the model "
    "before that step: see notebook 10."
)
# The first pattern that an error's text matches gives its hint.
CURES = {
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


def hint(text: str) -> str:
    """Return a space and the hint for the error that `text` describes, or nothing."""
    return next((f" {advice}" for sign, advice in CURES.items() if re.search(sign, text, re.S)), "")


def explain(error: BaseException) -> str:
    """Say in which line of the model an error arose, what its first cause was, and what to do."""
    if isinstance(error, NbhelpersError):
        return " ".join(str(error).split())
    frames = list(traceback.extract_tb(error.__traceback__))
    while error.__cause__:
        error = error.__cause__
        frames += traceback.extract_tb(error.__traceback__)
    # ONNX Runtime puts its own source file and C++ signature before the cause.
    text = re.sub(r"/onnxruntime_src/\S+ [^(]*\(.*?\)( const)? ", "", brief(error, 2000))
    text = textwrap.shorten(text, 600, placeholder="...")
    # The model's own frames lie below a module's call, and outside PyTorch and this package.
    start = next((i for i, f in enumerate(frames) if f.name == "_call_impl"), len(frames))
    for frame in reversed(frames[start:]):
        path = Path(frame.filename)
        ours = path.is_relative_to(Path(__file__).parents[1])
        if frame.line and not ours and not _LIBRARIES & set(path.parts[-7:-1]):
            text = f"In {path.name}, line {frame.lineno}, `{frame.line}`: {text}"
            break
    return text.rstrip(".") + "." + hint(text)
