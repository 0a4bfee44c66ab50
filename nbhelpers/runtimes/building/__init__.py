"""From an ONNX file to a TensorRT plan, and the cache of plans."""
