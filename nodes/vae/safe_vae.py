"""A VAE whose own methods use the engine, and how the nodes call any VAE."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import comfy.sd
from torch import Tensor

from ...xpu.vae.recognise import Direction
from . import host, jobs


class Safe:
    """Mixed in before the VAE's own class. The engine needs no tiles, so their sizes are ignored."""

    xpu_safe_budget_mb = 0

    def decode(self, samples_in: Tensor, vae_options: dict[str, Any] | None = None) -> Tensor:
        return perform(self, "decode", samples_in, options={"vae_options": vae_options} if vae_options else {}).tensor

    def encode(self, pixel_samples: Tensor) -> Tensor:
        return perform(self, "encode", pixel_samples).tensor

    def decode_tiled(self, samples: Tensor, *tiles: Any, **named: Any) -> Tensor:
        return self.decode(samples) if host.makes_pictures(self) else super().decode_tiled(samples, *tiles, **named)  # type: ignore[misc]

    def encode_tiled(self, pixels: Tensor, *tiles: Any, **named: Any) -> Tensor:
        return self.encode(pixels) if host.makes_pictures(self) else super().encode_tiled(pixels, *tiles, **named)  # type: ignore[misc]

    def clone(self) -> Any:
        """Newer ComfyUI has this, and builds a plain VAE."""
        return make_safe(super().clone(), self.xpu_safe_budget_mb)  # type: ignore[misc]


def make_safe(vae: Any, budget_mb: int) -> Any:
    """Shares the model and its patcher with `vae`, which stays as it is."""
    safe = copy.copy(vae)
    if isinstance(vae, comfy.sd.VAE):
        kind: type = type(vae)
        safe.__class__, safe.xpu_safe_budget_mb = _safe_class(kind), budget_mb
    return safe


@functools.cache
def _safe_class(kind: type) -> type:
    return kind if issubclass(kind, Safe) else type(kind.__name__, (Safe, kind), {})


def perform(
    vae: Any, direction: Direction, given: Tensor, budget_mb: int = 0, options: dict[str, Any] | None = None
) -> jobs.Outcome:
    if not isinstance(vae, comfy.sd.VAE):
        return jobs.Outcome(
            getattr(vae, direction)(given), "This VAE is another pack's, so its own code ran, unbudgeted."
        )
    budget_mb = budget_mb or getattr(vae, "xpu_safe_budget_mb", 0)
    return jobs.perform(vae, direction, given, budget_mb, options, _own_method(vae, direction))


def _own_method(vae: Any, direction: Direction) -> Callable[..., Tensor] | None:
    """What another pack has put in the place of ComfyUI's method: on the VAE, in a subclass, or in the class."""
    if replaced := vars(vae).get(direction):
        return lambda _, *args, **kwargs: replaced(*args, **kwargs)
    method = next(vars(kind)[direction] for kind in type(vae).__mro__ if kind is not Safe and direction in vars(kind))
    return None if getattr(inspect.unwrap(method), "__globals__", None) is vars(comfy.sd) else method
