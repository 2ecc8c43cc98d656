"""One decode or encode, and what both paths return for it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...xpu.device.limits import Limits
from ...xpu.vae.recognise import Direction
from .memory import Gauge


@dataclass
class Task:
    """A retry lowers `budget` or widens `dtype`."""

    vae: Any
    direction: Direction
    given: Tensor  # as ComfyUI's VAE takes it
    budget: int | None  # bytes; None is automatic
    dtype: torch.dtype
    limits: Limits
    gauge: Gauge
    show: Callable[[float], None]
    options: dict[str, Any] = field(default_factory=dict)
    allowed: int = 0  # the budget of the latest attempt
    needed: int = 0  # how much of it that attempt meant to use

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")


class Result(NamedTuple):
    tensor: Tensor  # as ComfyUI's VAE returns it
    finite: bool
