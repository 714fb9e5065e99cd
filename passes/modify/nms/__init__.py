"""Box decoding and non-maximum suppression, as stock ONNX ops."""
