"""Finds the attention calls that are fragile on this GPU, and repairs calls that gave NaN."""
