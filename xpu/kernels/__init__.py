"""Attention, convolution and norms, within bounds."""
