"""Steps that lower the error of a quantized model without gradients."""
