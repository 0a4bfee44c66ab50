"""Helpers that keep the TensorRT notebooks short and their numbers true.

Names load on first use, so importing the package loads neither PyTorch nor TensorRT.
"""

from nbhelpers.lazy import offer

__all__, __getattr__ = offer(
    __name__,
    {
        "benchmarking.faults": "find_fault",
        "benchmarking.rules": "rewrite",
        "benchmarking.run": "benchmark recommend",
        "errors": "NbhelpersError Unavailable",
        "hub": "DETR DISTILBERT model_folder",
        "lesson.exercises": "check",
        "lesson.start": "setup",
        "loading": "in_groups read_ahead",
        "measuring.accuracy": "in_whole_batches top1",
        "measuring.agreement": "compare",
        "measuring.complexity": "count",
        "measuring.metrics": "Metric",
        "measuring.proof": "what_ran",
        "measuring.results": "Results failed_row passed",
        "measuring.timing": "measure",
        "measuring.trial": "Trial",
        "runtimes.baselines": "best_torch_compile cast",
        "runtimes.build": "build_engine new_network",
        "runtimes.cuda_graph": "CudaGraph",
        "runtimes.export": "export_onnx export_program",
        "runtimes.layers": "layer_table",
        "runtimes.libraries": "edition import_tensorrt import_torch_tensorrt logger",
        "runtimes.ort_runner": "OrtRunner has_provider",
        "runtimes.quantize": "quantizable_nodes quantize_int8",
        "runtimes.trt_runner": "TrtRunner",
        "speech.audio": "load_audio",
        "vision.images": "load_image",
    },
)
