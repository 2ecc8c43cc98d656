"""Finds what a model call needs of the GPU, and makes it need less."""
