"""Seeded weights for ComfyUI's own classes: the same that the first-use check gives its narrow model."""

from xpu_safe.xpu.vae.weights import seed_weights as fill

__all__ = ["fill"]
