"""Norms and the other layers that keep a tensor's shape."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import norm
from ..geometry import Block, Shape, Span
from ..weights import Part, Recipe
from .base import Context, Cost, Layer


@dataclass(frozen=True, eq=False)
class GroupNorm(Layer):
    """Needs statistics of its whole input: the runner gathers them first, unless one block is the whole."""

    gain: Recipe
    bias: Recipe
    groups: int
    eps: float
    offset: Recipe | None = None  # a bias that the layers before have left out

    @classmethod
    def of(cls, part: Part) -> GroupNorm:
        return cls(part.tensor("weight"), part.tensor("bias"), part.module.num_groups, part.module.eps)

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        in_fp32 = min(x.size, max(norm.FEW, x.batch * norm.LEAST_PIXELS * x.channels))
        return Cost(x.size + max(x.size, 2 * in_fp32), x.size, traffic=3 * x.size, launches=14)

    def gather(self, x: Tensor, context: Context, before: norm.Moments | None = None) -> norm.Moments:
        """The statistics of `x` together with those gathered `before`."""
        return norm.merge([*filter(None, [before]), *norm.moments(x, self.groups, self._offset(context))])

    def _offset(self, context: Context) -> Tensor | None:
        return None if self.offset is None else context.weights.vector(self.offset).view(self.groups, -1)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        block.normed = True
        total, vector = context.known.get(self) or self.gather(block.data, context), context.weights.vector
        block.data = norm.group_norm(
            block.data, total, self._offset(context), vector(self.gain), vector(self.bias), self.eps
        )


@dataclass(frozen=True, eq=False)
class PixelNorm(Layer):
    """Divides each pixel by the root mean square of its channels; `centred` makes that a LayerNorm."""

    gain: Recipe | None = None
    bias: Recipe | None = None
    eps: float = 1e-30
    centred: bool = False

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        return Cost(2 * x.size + 2 * norm.LANES * x.pixels, x.size, traffic=3 * x.size, launches=2)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        x = block.data = block.data.contiguous()
        block.normed = True
        gain, bias = (None if v is None else context.weights.vector(v, x.dtype) for v in (self.gain, self.bias))
        if self.centred:
            block.data = F.layer_norm(x, x.shape[-1:], gain, bias, self.eps)
        else:
            block.data = norm.root_mean_square(x, gain, bias, self.eps)


@dataclass(frozen=True, eq=False)
class Affine(Layer):
    scale: Recipe
    shift: Recipe

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        x, vector = block.data, context.weights.vector
        block.data = torch.addcmul(vector(self.shift), x, vector(self.scale), out=x.new_empty(x.shape))


@dataclass(frozen=True, eq=False)
class Noise(Layer):
    """Adds one noise picture, which the runner draws for the job, to every frame."""

    scale: Recipe

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        x = block.data
        noise = context.known[self][block.top : block.top + x.shape[2], :, None]
        block.data = torch.addcmul(x, noise, context.weights.vector(self.scale, x.dtype))
