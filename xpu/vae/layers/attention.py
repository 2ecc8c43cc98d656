"""The VAEs' attention: one head over every pixel."""

from __future__ import annotations

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from ...kernels.attention import unchecked_attention
from ..geometry import Block, Shape, Span
from ..weights import Part, Recipe
from .base import Context, Cost, Layer

Projection = tuple[Recipe, Recipe]


@dataclass(frozen=True, eq=False)
class Attention(Layer):
    """Its block must hold whole frames, or with `across_frames` the whole clip.

    Keys and values are never built. The key matrix moves to the queries' side and the value matrix behind the softmax,
    so the input serves as both; the key's bias shifts all of a query's scores alike, and drops out.
    """

    query: Projection
    key: Recipe
    value: Projection
    output: Recipe
    bias: Recipe | None
    across_frames: bool

    @classmethod
    def of(cls, query: Part, key: Part, value: Part, output: Part) -> Attention:
        """Across frames."""
        projections = [(part.tensor("weight"), part.tensor("bias")) for part in (query, key, value, output)]
        return cls(projections[0], projections[1][0], projections[2], *projections[3], across_frames=True)

    @classmethod
    def of_joint(cls, joint: Part, output: Part) -> Attention:
        """Frame by frame, from one layer that makes queries, keys and values."""
        weight, bias = joint.tensor("weight"), joint.tensor("bias")

        def third(index: int) -> Projection:
            return lambda weights: weight(weights).chunk(3)[index], lambda weights: bias(weights).chunk(3)[index]

        return cls(third(0), third(1)[0], third(2), output.tensor("weight"), output.tensor("bias"), across_frames=False)

    def tokens(self, x: Shape) -> int:
        return x.rows * x.columns * (x.frames if self.across_frames else 1)

    def cost(self, x: Shape, y: Shape, whole: Shape) -> Cost:
        scores = x.pixels * self.tokens(x)
        flops = 4 * scores * x.channels + 8 * x.size * x.channels
        return Cost(3 * x.size + 2 * x.channels**2, x.size, flops=flops, traffic=4 * scores + 10 * x.size, launches=20)

    def run(self, block: Block, wanted: Span, context: Context) -> None:
        def matrix(recipe: Recipe) -> Tensor:
            return recipe(context.weights).flatten(1).to(block.data.dtype)

        def project(x: Tensor, weight: Recipe, bias: Recipe | None) -> Tensor:
            return F.linear(x, matrix(weight), None if bias is None else context.weights.vector(bias, x.dtype))

        x = block.data.flatten(1 if self.across_frames else 2, 3)
        y = project(x, *self.query) @ matrix(self.key)
        y = unchecked_attention(y, x, context.workspace, context.pause)
        y = project(y, *self.value)
        block.data, block.normed = project(y, self.output, self.bias).reshape(block.data.shape), False
