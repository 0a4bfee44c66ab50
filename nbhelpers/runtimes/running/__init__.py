"""Calling an engine or an ONNX Runtime session like a model."""
