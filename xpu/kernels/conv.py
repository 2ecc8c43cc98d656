"""Convolutions over (batch, frames, rows, columns, channels), with weights as (out, frames, rows, columns, in)."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import norm
from .forms import Chooser

Triple = tuple[int, int, int]
Pair = tuple[int, int]
Convolution = Callable[[Tensor, Tensor, "Tensor | None", Triple, Pair], Tensor]

# Matrix units work on tiles of this many channels; a layer with under NARROW leaves most of a tile idle.
TILE = 64
NARROW = 16


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Pair, choose: Chooser) -> Tensor:
    """`padding` is zeros on both sides of the rows and the columns; time is not padded."""
    if weight.shape[1:4] == stride == (1, 1, 1):
        return F.linear(x, weight.flatten(1), bias)
    ways = [_direct, *alternatives(weight.shape[0], weight.shape[1], weight.shape[-1], stride[0])]
    runs = [partial(way, x, weight, stride=stride, padding=padding) for way in ways]  # type: ignore[call-arg]
    return _with_bias((weight.shape, stride), x, runs, bias, choose)


def alternatives(outputs: int, taps: int, inputs: int, stride: int) -> list[Convolution]:
    """Forms of a 3-D convolution as 2-D ones with the same arithmetic, for widths that 3-D kernels serve badly."""
    if taps == 1 or stride != 1:
        return []
    if inputs <= NARROW:
        return [_taps_as_inputs]
    if outputs <= NARROW:
        return [_taps_as_outputs]
    return [_tap_by_tap] if outputs % TILE else []


def fold_upsampling(weight: Tensor) -> Tensor:
    """The 4x4 stride-2 transposed kernel that equals nearest upsampling and then this 3x3 one, at 4/9 of the work."""
    turned = weight.flip(1, 2, 3).transpose(0, -1).contiguous()
    folded = turned.new_zeros(*turned.shape[:2], 4, 4, turned.shape[-1], dtype=torch.float32)
    for row, column in itertools.product((0, 1), repeat=2):
        folded[:, :, row : row + 3, column : column + 3] += turned
    return folded.to(weight.dtype)


def upsample(x: Tensor, folded: Tensor, bias: Tensor | None, crop: Pair, choose: Chooser) -> Tensor:
    """Applies `fold_upsampling`'s kernel, and drops `crop` rows and columns from each side."""

    def run(bias: Tensor | None) -> Tensor:
        if (taps := folded.shape[1]) == 1:
            y = F.conv_transpose2d(x.flatten(0, 1).movedim(-1, 1), folded[:, 0].movedim(-1, 1), bias, 2, crop)
            return y.movedim(1, -1).unflatten(0, x.shape[:2])
        y = F.conv_transpose3d(x.movedim(-1, 1), folded.movedim(-1, 1), bias, (1, 2, 2), (taps - 1, *crop))
        return y.movedim(1, -1)

    return _with_bias(("upsample", folded.shape), x, [run], bias, choose)


def _with_bias(kind: object, x: Tensor, runs: list, bias: Tensor | None, choose: Chooser) -> Tensor:
    """oneDNN adds a bias inside the convolution. Where a library adds it in a slow pass, ours is the faster form."""
    forms = [partial(run, bias) for run in runs]
    if bias is not None:
        forms += [lambda run=run: norm.shift_(run(None).contiguous(), bias) for run in runs]  # type: ignore[misc]
    return choose((kind, bias is None), x, forms).contiguous()


def _direct(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Pair) -> Tensor:
    if weight.shape[1] == stride[0] == 1:
        y = F.conv2d(x.flatten(0, 1).movedim(-1, 1), weight[:, 0].movedim(-1, 1), bias, stride[1:], padding)
        return y.movedim(1, -1).unflatten(0, x.shape[:2])
    return F.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), bias, stride, (0, *padding)).movedim(1, -1)


def _windows(x: Tensor, taps: int) -> list[Tensor]:
    return [x[:, tap : x.shape[1] - taps + 1 + tap] for tap in range(taps)]


def _tap_by_tap(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Pair) -> Tensor:
    windows, kernels = _windows(x, weight.shape[1]), weight.transpose(0, 1).contiguous().unsqueeze(2)
    y = _direct(windows[0], kernels[0], bias, stride, padding)
    for window, kernel in zip(windows[1:], kernels[1:], strict=True):
        y += _direct(window, kernel, None, stride, padding)
    return y


def _taps_as_inputs(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Pair) -> Tensor:
    stacked = torch.cat(_windows(x, weight.shape[1]), -1)
    return _direct(stacked, torch.cat(weight.split(1, 1), -1), bias, stride, padding)


def _taps_as_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Triple, padding: Pair) -> Tensor:
    outputs, taps = weight.shape[:2]
    parts = _direct(x, torch.cat(weight.split(1, 1), 0), None, stride, padding).unflatten(-1, (taps, outputs))
    y = torch.stack([window[..., tap, :] for tap, window in enumerate(_windows(parts, taps))], -1).sum(-1)
    return y if bias is None else y.add_(bias)
