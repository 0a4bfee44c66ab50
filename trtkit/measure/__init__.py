"""Timing, agreement, proof and results. Nothing here imports TensorRT."""
