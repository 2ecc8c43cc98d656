"""Linear layers whose weights are quantised, or carry LoRAs.

A weight is cast once. Its scale, its rotation and its LoRAs each go to whichever of input, weight and output is
smallest. No scale is a product's `alpha`, because oneDNN builds a kernel for each value of that.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..versions import numbers
from .constants import constant

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
# Before torch 2.14, XPU's `_foreach_copy_` lacks fp8, and from 2.11 on it raises for it.
_TYPED_FP8_CAST = numbers(torch.__version__) >= (2, 14)
# Up to so many rows, a weight of at least so many elements is multiplied as it is stored.
FEW_ROWS, LARGE = 8, 2**23
# The base and the number of the digits that stand for an input there. Each digit is exact in the weight's dtype.
DIGITS = {torch.int8: (128, 4), torch.float8_e4m3fn: (16, 6)}


class Weight(NamedTuple):
    """(outputs, inputs). Its value is `data * blocks * scale`, rotated back."""

    data: Tensor
    scale: Tensor | None = None  # fp32: one number, or one for each output
    group: int = 0  # ConvRot: so many inputs share a Hadamard matrix
    blocks: Tensor | None = None  # (outputs, blocks of inputs)

    def part(self, outputs: slice) -> Weight:
        scale = self.scale if self.scale is None or self.scale.numel() == 1 else self.scale[outputs]
        return Weight(self.data[outputs], scale, self.group, None if self.blocks is None else self.blocks[outputs])


class LoRA(NamedTuple):
    """Adds `strength * up @ down` to the weight, from the given output and input on."""

    up: Tensor
    down: Tensor
    strength: float
    start: tuple[int, int] = (0, 0)


def unpack_int4(packed: Tensor) -> Tensor:
    """Two signed numbers in each byte, the low one first, as int8."""
    pairs = _cast(packed.view(torch.int8), torch.int16).bitwise_left_shift_(4).view(torch.int8)
    return pairs.bitwise_right_shift_(_even_shifts(pairs.shape[1], pairs.device))


def unpack_fp4(packed: Tensor) -> Tensor:
    """Two E2M1 numbers in each byte, the high one first, as fp8 at 1/64 of their value."""
    pairs = _cast(packed, torch.int16).mul_(0x1001).view(torch.int8)  # each is now the top of a byte
    return pairs.bitwise_right_shift_(2).bitwise_and_(0b1001_1100 - 256).view(torch.float8_e4m3fn)


def has_few_rows(x: Tensor, data: Tensor) -> bool:
    """Whether `linear` may be asked for a `direct` product with a weight of these elements and no blocks."""
    outputs, inputs = data.shape
    return x.numel() <= FEW_ROWS * inputs and data.dtype in DIGITS and not (outputs % 16 or inputs % 16)


def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, loras: Sequence[LoRA] = (), *, direct: bool = False
) -> Tensor:
    """`weight` and `bias` are on the input's device. The LoRAs may be anywhere."""
    x, (outputs, inputs) = x.contiguous(), weight.data.shape
    if not loras:
        return _direct(*_rotated(x, weight), bias) if direct else _in_parts(x, weight, bias, None)
    (up, down), rows = _joined(loras, x, outputs), x.view(-1, inputs)
    # A long clip has more activations than weights. In fp16, `rows @ down.T` could overflow where the result does not.
    if not direct and (x.dtype == torch.float16 or len(rows) * (inputs + 2 * outputs) > 6 * outputs * inputs):
        return _in_parts(x, weight, bias, (up, down))
    y = linear(x, weight, bias, direct=direct)
    if x.dtype == torch.float16:
        return y.add_(x.float() @ down.float().T @ up.float().T)
    y.view(-1, outputs).addmm_(F.linear(rows, down), up.T)
    return y


def _joined(loras: Sequence[LoRA], x: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """One `up` and one `down` for all. The copies come first, since each waits for the device."""
    moved = [(lora.up.to(x.device), lora.down.to(x.device)) for lora in loras]
    ups, downs = [], []
    for (up, down), (_, _, strength, (first_output, first_input)) in zip(moved, loras, strict=True):
        up, down = up.to(x.dtype) * strength, down.to(x.dtype)
        if (len(up), down.shape[1]) != (outputs, x.shape[-1]):
            up = F.pad(up, (0, 0, first_output, outputs - first_output - len(up)))
            down = F.pad(down, (first_input, x.shape[-1] - first_input - down.shape[1]))
        ups.append(up)
        downs.append(down)
    return (torch.cat(ups, 1), torch.cat(downs)) if len(loras) > 1 else (ups[0], downs[0])


def _in_parts(x: Tensor, weight: Weight, bias: Tensor | None, merged: tuple[Tensor, Tensor] | None) -> Tensor:
    (outputs, inputs), dtype = weight.data.shape, x.dtype
    rows = x.numel() // inputs
    if merged is None and rows < outputs and (scale := weight.scale) is not None:
        if weight.group:
            x, weight = _rotated(x, weight)
        elif inputs <= outputs and dtype != torch.float16 and scale.numel() == 1:  # fp16 would underflow
            x, weight = _times(x, scale), Weight(weight.data, None, 0, weight.blocks)
    # Half at a time: in fp32, and where ComfyUI's int8 product would need less memory than a whole cast.
    small = rows < inputs if dtype == torch.float32 else 5 * rows < inputs and weight.data.dtype == torch.int8
    if not small or weight.data.dtype == dtype or outputs * inputs < 1.5 * LARGE:
        return _product(x, weight, bias, merged)
    y, step = x.new_empty(*x.shape[:-1], outputs), -(-outputs // 16) * 8
    for part in (slice(start, start + step) for start in range(0, outputs, step)):
        factors = merged and (merged[0][part], merged[1])
        y[..., part] = _product(x, weight.part(part), None if bias is None else bias[part], factors)
    return y


def _product(x: Tensor, weight: Weight, bias: Tensor | None, merged: tuple[Tensor, Tensor] | None) -> Tensor:
    data, scale, group, blocks = weight
    # In fp16 a product without its scale would overflow.
    if scale is None or merged or x.dtype == torch.float16 or x.numel() >= data.shape[1] ** 2:
        is_ready = data.dtype == x.dtype and not merged
        dense = data if is_ready else _dense(weight, x.dtype)
        return F.linear(x, dense.addmm_(*merged) if merged else dense, bias)
    y = F.linear(x, _dense(Weight(data, None, group, blocks), x.dtype))
    return _finish(y, y.new_empty(len(data)).copy_(scale.view(-1)), bias, y)


def _finish(y: Tensor, scale: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    return torch.mul(y, scale, out=out) if bias is None else torch.addcmul(bias, y, scale, out=out)


def _dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    """A copy that holds the weight's value."""
    data, scale, group, blocks = weight
    if scale is not None and data.dtype == torch.int8 and dtype == torch.float16:  # the scale alone may be subnormal
        dense, scale = torch.mul(data, scale.reshape(-1, 1), out=torch.empty_like(data, dtype=dtype)), None
    else:
        dense = _cast(data, dtype)
    if blocks is not None:
        _scale_blocks(dense, blocks)
    if scale is not None and scale.numel() == 1:
        torch._foreach_mul_([dense], scale.view(()).to(dtype))
    elif scale is not None:
        _scale_blocks(dense, scale.view(-1, 1))
    return (dense.view(-1, group) @ _hadamard(group, 1, dtype, dense.device)).view_as(dense) if group else dense


def _cast(data: Tensor, dtype: torch.dtype) -> Tensor:
    """`_foreach_copy_` has a kernel for each pair of dtypes, where `to` looks the pair up for each element."""
    if data.is_xpu and data.dtype in FP8 and not _TYPED_FP8_CAST:
        return data.to(dtype, memory_format=torch.contiguous_format)
    result = data.new_empty(data.shape, dtype=dtype)
    torch._foreach_copy_([result], [data])
    return result


def _times(x: Tensor, scale: Tensor) -> Tensor:
    """`_foreach_mul` is vectorised for a number on the device. `*` is not, but it takes one launch fewer."""
    number = scale.view(()) if scale.ndim else scale
    return x * number if 16 * x.numel() < LARGE else torch._foreach_mul([x], number.to(x.dtype))[0]


def _scale_blocks(dense: Tensor, factors: Tensor) -> None:
    """XPU does not vectorise a broadcast along the last axis, so each factor is written out a few times."""
    size = dense.shape[1] // factors.shape[1]
    lanes = next(lanes for lanes in (8, 4, 2, 1) if size % lanes == 0 and 4 * lanes <= max(size, 4))
    spread = dense.new_empty(*factors.shape, 1, lanes).copy_(factors[..., None, None])
    dense.view(*factors.shape, -1, lanes).mul_(spread)


def _rotated(x: Tensor, weight: Weight) -> tuple[Tensor, Weight]:
    """The same product with the rotation on the input. In fp16 that is shrunk too, so that no value can grow."""
    data, scale, group, _ = weight
    if not group or scale is None:
        return x, weight
    shrink = int(group**0.5) if x.dtype == torch.float16 else 1
    rotated = torch.mm(x.view(-1, group), _hadamard(group, shrink, x.dtype, x.device))
    return rotated.view_as(x), Weight(data, scale * shrink if shrink > 1 else scale)


def _direct(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    """Reads the stored weight once, and copies none of it.

    Each row is written as a few rows of digits in the weight's dtype. They hold 24 bits or more of its largest value.
    """
    data, one = weight.data, _one(x.device)
    (outputs, inputs), rows = data.shape, x.view(-1, 1, data.shape[1])
    values, least = _place_values(data.dtype, len(rows), x.device)
    units = torch.addcmul(least, torch.linalg.vector_norm(rows, torch.inf, 2, True), values)
    digits = torch.div(rows, units, rounding_mode="trunc").fmod_(DIGITS[data.dtype][0]).to(data.dtype).view(-1, inputs)
    if data.dtype == torch.int8:
        sums = torch._int_mm(digits, data.T).float()
    else:
        sums = torch._scaled_mm(digits, data.T, one, one, out_dtype=torch.float32)
    y = torch.bmm(units.mT, sums.view(len(rows), -1, outputs)).view(*x.shape[:-1], outputs)
    return _finish(y, one if weight.scale is None else weight.scale.view(-1), bias, x.new_empty(y.shape))


@constant
def _hadamard(size: int, shrink: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """ConvRot's: regular, symmetric and its own inverse. `size` is a power of 4."""
    matrix = four = 0.5 - torch.eye(4, device="cpu").flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return (matrix / shrink).to(device, dtype)


@constant
def _place_values(dtype: torch.dtype, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """As shares of a row's largest value, whose first digit stays under the base; and those of a row of zeros."""
    base, places = DIGITS[dtype]
    spare = -(-32 // rows) - places if dtype == torch.int8 else 0  # CUDA refuses fewer rows; these digits are 0
    values = [[1.01 / base**place] for place in range(1, places + 1)] + [[1.01]] * spare
    shares = torch.tensor(values, dtype=torch.float32, device=device)
    return shares, shares * 2**-90


@constant
def _even_shifts(inputs: int, device: torch.device) -> Tensor:
    return torch.tensor([4, 0] * (inputs // 2), dtype=torch.int8, device=device)


@constant
def _one(device: torch.device) -> Tensor:
    return torch.ones((), dtype=torch.float32, device=device)
