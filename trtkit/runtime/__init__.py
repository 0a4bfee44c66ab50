"""Building, caching and running models: TensorRT, ONNX Runtime and the PyTorch baselines."""
