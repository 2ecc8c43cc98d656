"""Finds NaN and Inf by sums: one pass, and no tensor of the input's size."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


def along(x: Tensor, *kept: int) -> Tensor:
    """Whether each slice over the `kept` axes is finite."""
    others = [axis for axis in range(x.ndim) if axis not in kept]
    return (x.sum(others, dtype=torch.float32) if others else x).isfinite()


def throughout(value: Any) -> bool:
    """Of every tensor in it, with one wait. Training is left to its own handling of overflow."""
    sums = [x.sum(dtype=torch.float32) for x in _tensors(value)]
    if len(sums) > 1:
        sums = [torch.stack([x.to(sums[0].device) for x in sums]).sum()]
    return not sums or math.isfinite(sums[0].item())


def by_item(value: Any) -> tuple[bool, ...]:
    return tuple(good for x in _tensors(value) for good in along(x, 0).flatten().tolist())


def _tensors(value: Any) -> list[Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad]
