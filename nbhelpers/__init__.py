"""Helpers that keep the TensorRT notebooks short and their numbers true.

Names load on first use, so importing the package loads neither PyTorch nor TensorRT.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbhelpers.benchmarking.run import benchmark
    from nbhelpers.errors import NbhelpersError
    from nbhelpers.lesson.start import setup
    from nbhelpers.measuring.agreement import compare
    from nbhelpers.measuring.results import Results
    from nbhelpers.measuring.timing import measure
    from nbhelpers.runtimes.build import build_engine
    from nbhelpers.runtimes.export import export_onnx
    from nbhelpers.runtimes.ort_runner import OrtRunner
    from nbhelpers.runtimes.trt_runner import TrtRunner
    from nbhelpers.speech.audio import load_audio
    from nbhelpers.vision.images import load_image

__all__ = [
    "NbhelpersError",
    "OrtRunner",
    "Results",
    "TrtRunner",
    "benchmark",
    "build_engine",
    "compare",
    "export_onnx",
    "load_audio",
    "load_image",
    "measure",
    "setup",
]

_HOMES = {
    "NbhelpersError": "errors",
    "OrtRunner": "runtimes.ort_runner",
    "Results": "measuring.results",
    "TrtRunner": "runtimes.trt_runner",
    "benchmark": "benchmarking.run",
    "build_engine": "runtimes.build",
    "compare": "measuring.agreement",
    "export_onnx": "runtimes.export",
    "load_audio": "speech.audio",
    "load_image": "vision.images",
    "measure": "measuring.timing",
    "setup": "lesson.start",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'nbhelpers' has no attribute {name!r}")
    return getattr(import_module(f"nbhelpers.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
