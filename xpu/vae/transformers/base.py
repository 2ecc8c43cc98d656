"""What the transformer decoders share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.norm import root_mean_square
from ..transfer import Transfer


class Plan(NamedTuple):
    """The least is the fastest."""

    work: float
    peak: int  # bytes that torch reserves
    largest: int  # elements of a tensor
    step: Any  # what the family's `decode` does at once


class Job:
    """One decode. `finish` maps the pixels of the model's own `decode` to 0 to 1, and may overwrite them."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        finish: Callable[[Tensor], Tensor],
        watch: Callable[[float], None],
    ) -> None:
        self.device, self.dtype, self.finish, self.watch = device, dtype, finish, watch
        self.transfer, self.total = Transfer(device), torch.zeros((), device=device)
        self.clips, self.done = 1, 0.0

    def advance(self, share: float) -> None:
        self.done += share / self.clips
        self.transfer.pace()
        self.watch(min(self.done, 1.0))

    def deliver(self, target: Tensor, frame: Tensor) -> None:
        self.total += frame.sum()
        self.transfer.copy(target, frame)


def linear(layer: Any, x: Tensor, part: int = 0, parts: int = 1, shift: Tensor | None = None) -> Tensor:
    """One of the equal parts of `layer(x + shift)`, as a dense tensor."""
    weight = layer.weight.chunk(parts)[part].to(x)
    bias = None if layer.bias is None else layer.bias.chunk(parts)[part].to(x)
    return F.linear(x, weight, bias if shift is None else F.linear(shift, weight, bias))


def norm(layer: Any, x: Tensor, scale: Tensor | None = None) -> Tensor:
    """An RMS norm, times `1 + scale`."""
    gain = layer.weight.to(x)
    return root_mean_square(x, gain if scale is None else torch.addcmul(gain, gain, scale), None, layer.eps, fp32=True)
