"""Turns a float graph and its plan into stock ONNX."""

from qc.runtime.lowering.graph import is_coded, lower, lower_float, lower_segment

__all__ = ["is_coded", "lower", "lower_float", "lower_segment"]
