"""Rotary position embedding in the input's own dtype, with every operand dense along the last axis.

`matrices` is (..., pairs, 2, 2): for each pair of channels, what it is multiplied by.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from .constants import constant

Rotation = Callable[[Tensor], Tensor]


def fits(x: Tensor, matrices: Tensor, channels: int) -> bool:
    """Whether the matrices are for so many channels of `x`, and broadcast to the rest of it."""
    leading = matrices.shape[:-3]
    return (
        matrices.shape[-3:] == (channels / 2, 2, 2)
        and len(leading) < x.ndim
        and all(size in (1, whole) for size, whole in zip(leading[::-1], x.shape[-2::-1], strict=False))
    )


def interleaved(matrices: Tensor, dtype: torch.dtype) -> Rotation:
    """Channels 2i and 2i + 1 are a pair. A product with a permutation swaps them, exactly and without a stride."""
    own = matrices.diagonal(0, -2, -1).to(dtype).flatten(-2)
    other = matrices.flatten(-2)[..., 1:3].to(dtype).flatten(-2)

    def rotate(x: Tensor, own: Tensor, other: Tensor) -> Tensor:
        x = x.contiguous()
        return F.linear(x, _swap(x.shape[-1], dtype, x.device)).mul_(other).addcmul_(x, own)

    return functools.partial(_in_memory_order, rotate, (own, other))


def split_half(matrices: Tensor, dtype: torch.dtype) -> Rotation:
    """Channel i is paired with the i-th of the second half."""
    columns = matrices.movedim(-1, 0).mT
    first, second = matrices.new_empty(columns.shape, dtype=dtype).copy_(columns).flatten(-2)

    def rotate(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
        y, halves = x.new_empty(x.shape), (2, x.shape[-1] // 2)
        (low, high), out = x.unflatten(-1, halves).chunk(2, -2), y.unflatten(-1, halves)
        torch.mul(low, first.unflatten(-1, halves), out=out).addcmul_(high, second.unflatten(-1, halves))
        return y

    return functools.partial(_in_memory_order, rotate, (first, second))


def _in_memory_order(rotate: Callable[..., Tensor], tables: tuple[Tensor, ...], x: Tensor) -> Tensor:
    """The result is laid out like `x`, as that of comfy-kitchen's kernels is."""
    if x.is_contiguous():
        return rotate(x, *tables)
    order = [*sorted(range(x.ndim - 1), key=x.stride, reverse=True), x.ndim - 1]
    y = rotate(*(operand.expand(x.shape).permute(order) for operand in (x, *tables)))
    return y.permute([order.index(axis) for axis in range(x.ndim)])


@constant
def _swap(channels: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.eye(channels, device="cpu")[torch.arange(channels, device="cpu") ^ 1].to(device, dtype)


def matrices(positions: Tensor, channels: int, theta: float) -> Tensor:
    """In fp32, on the positions' device. Whole turns are taken out exactly, which is what fp64 is otherwise for."""
    coarse, fine, phase = _frequencies(channels, theta, positions.device)
    positions = positions.float()[..., None]
    angles = (positions * coarse).frac_().mul_(math.tau).addcmul_(positions, fine).add_(phase)
    return angles.cos_().unflatten(-1, (-1, 2, 2))


@constant
def _frequencies(channels: int, theta: float, device: torch.device) -> tuple[Tensor, ...]:
    """For each entry: turns a position, to bf16's 8 bits; the rest in radians; and the shift that makes it a cosine."""
    radians = (
        theta ** -(torch.arange(0, channels, 2, dtype=torch.float64, device="cpu") / channels)
    ).repeat_interleave(4)
    coarse = (radians / math.tau).bfloat16().double()
    phase = radians.new_tensor([0, math.pi / 2, -math.pi / 2, 0] * (channels // 2))
    return torch.stack([coarse, radians - coarse * math.tau, phase]).float().to(device).unbind()
