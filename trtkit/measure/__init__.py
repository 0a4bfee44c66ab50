"""Timing, comparing outputs, and tables of results. Nothing here imports TensorRT."""
