"""Convolutions over (batch, frames, rows, columns, channels). Kernels have torch's axes, 2-D or 3-D, channels-last."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from . import norm
from .forms import Chooser

Triple = tuple[int, int, int]
Pair = tuple[int, int]
Convolution = Callable[[Tensor, Tensor, Triple, Pair, Tensor | None], Tensor]

# Matrix units work on tiles of this many channels; a layer with under NARROW leaves most of a tile idle.
TILE = 64
NARROW = 16


def channels_last(weight: Tensor, dtype: torch.dtype) -> Tensor:
    return weight.to(dtype, memory_format=torch.channels_last if weight.ndim == 4 else torch.channels_last_3d)


def convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, stride: Triple, padding: Pair, choose: Chooser) -> Tensor:
    """`padding` is zeros on both sides of the rows and the columns; time is not padded."""
    outputs, inputs, *size = kernel.shape
    if size == [1, 1] and stride == (1, 1, 1):
        return F.linear(x, kernel.flatten(1), bias)
    ways = [_direct, *alternatives(outputs, size[0] if len(size) == 3 else 1, inputs, stride[0])]
    runs = [partial(way, x, kernel, stride, padding) for way in ways]
    return _with_bias((kernel.shape, stride), x, runs, bias, choose)


def alternatives(outputs: int, taps: int, inputs: int, stride: int) -> list[Convolution]:
    """Forms of a 3-D convolution as 2-D ones with the same arithmetic, for widths that 3-D kernels serve badly."""
    if taps == 1 or stride != 1:
        return []
    if inputs <= NARROW:
        return [_taps_as_inputs]
    if outputs <= NARROW:
        return [_taps_as_outputs]
    return [_tap_by_tap] if outputs % TILE else []


def fold_upsampling(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """The 4x4 stride-2 transposed kernel that equals nearest upsampling and then this 3x3 one, at 4/9 of the work."""
    turned = channels_last(weight.flip(tuple(range(2, weight.ndim))).transpose(0, 1), dtype)
    folded = turned.new_zeros(len(turned), *turned.shape[2:-2], 4, 4, turned.shape[1], dtype=torch.float32)
    folded = folded.movedim(-1, 1)
    for row, column in itertools.product((0, 1), repeat=2):
        folded[..., row : row + 3, column : column + 3].add_(turned)
    return folded.to(dtype)


def upsample(x: Tensor, folded: Tensor, bias: Tensor | None, crop: Pair, choose: Chooser) -> Tensor:
    """Applies `fold_upsampling`'s kernel, and drops `crop` rows and columns from each side."""

    if x.is_cpu and x.dtype == torch.float16:  # without fp16 hardware, torch would add up the taps in fp16
        return upsample(x.float(), folded.float(), None if bias is None else bias.float(), crop, choose).half()

    def run(bias: Tensor | None) -> Tensor:
        if folded.ndim == 4:
            return _frame_by_frame(F.conv_transpose2d, x, folded, bias, 2, crop)
        return F.conv_transpose3d(x.movedim(-1, 1), folded, bias, (1, 2, 2), (folded.shape[2] - 1, *crop)).movedim(
            1, -1
        )

    return _with_bias(("upsample", folded.shape), x, [run], bias, choose)


def _with_bias(
    kind: Hashable, x: Tensor, runs: Sequence[Callable[[Tensor | None], Tensor]], bias: Tensor | None, choose: Chooser
) -> Tensor:
    """oneDNN adds a bias inside the convolution. Where a library adds it in a slow pass, ours is the faster form."""
    forms = [partial(run, bias) for run in runs]
    if bias is not None:
        forms += [partial(_bias_apart, run, bias) for run in runs]
    return choose((kind, bias is None), x, forms).contiguous()


def _bias_apart(run: Callable[[Tensor | None], Tensor], bias: Tensor) -> Tensor:
    return norm.shift_(run(None).contiguous(), bias)


def _frame_by_frame(convolution: Callable[..., Tensor], x: Tensor, *arguments: object) -> Tensor:
    y = convolution(x.flatten(0, 1).permute(0, 3, 1, 2), *arguments).permute(0, 2, 3, 1)
    return y.view(x.shape[:2] + y.shape[1:])


def _direct(x: Tensor, kernel: Tensor, stride: Triple, padding: Pair, bias: Tensor | None) -> Tensor:
    if kernel.ndim == 4:
        return _frame_by_frame(F.conv2d, x, kernel, bias, stride[1:], padding)
    return F.conv3d(x.movedim(-1, 1), kernel, bias, stride, (0, *padding)).movedim(1, -1)


def _windows(x: Tensor, taps: int) -> list[Tensor]:
    return [x[:, tap : x.shape[1] - taps + 1 + tap] for tap in range(taps)]


def _tap_by_tap(x: Tensor, kernel: Tensor, stride: Triple, padding: Pair, bias: Tensor | None) -> Tensor:
    (window, tap), *others = zip(_windows(x, kernel.shape[2]), kernel.unbind(2), strict=True)
    y = _direct(window, tap, stride, padding, bias)
    for window, tap in others:
        y += _direct(window, tap, stride, padding, None)
    return y


def _taps_as_inputs(x: Tensor, kernel: Tensor, stride: Triple, padding: Pair, bias: Tensor | None) -> Tensor:
    stacked = torch.cat(_windows(x, kernel.shape[2]), -1)
    return _direct(stacked, torch.cat(kernel.unbind(2), 1), stride, padding, bias)


def _taps_as_outputs(x: Tensor, kernel: Tensor, stride: Triple, padding: Pair, bias: Tensor | None) -> Tensor:
    outputs, _, taps = kernel.shape[:3]
    parts = _direct(x, torch.cat(kernel.unbind(2)), stride, padding, None).unflatten(-1, (taps, outputs))
    y = torch.stack([window[..., tap, :] for tap, window in enumerate(_windows(parts, taps))], -1).sum(-1)
    return y if bias is None else y.add_(bias)
