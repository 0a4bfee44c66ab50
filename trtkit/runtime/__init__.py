"""Export, build, cache and run: TensorRT, ONNX Runtime and the PyTorch baselines."""
