"""Turns an ONNX file into a `Module`."""
