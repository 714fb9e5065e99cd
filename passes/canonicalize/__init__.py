"""Rewrites that leave the float result as it is."""
