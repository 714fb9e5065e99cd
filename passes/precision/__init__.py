"""Decides the bit widths of layers, and from them which tensors are integer."""
