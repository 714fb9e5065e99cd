"""Chooses the ranges of activations and the scales of weights."""
