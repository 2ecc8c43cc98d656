"""A decoder or encoder as layers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from .geometry import Shape
from .layers import Attention, Conv, GroupNorm, Layer, Layers, Residual
from .layers.base import shapes
from .weights import Recipe, Weights


@dataclass(frozen=True, eq=False)
class Section:
    layers: Layers
    chunk: int | None = None  # GroupNorm takes its statistics over so many input frames at a time, not the clip
    vectors: tuple[Recipe, ...] = ()


@dataclass(frozen=True, eq=False)
class Network:
    sections: tuple[Section, ...]
    input_noise: float = 0.0  # the share of the input that is replaced by noise

    @classmethod
    def of(cls, layers: Iterable[Layer], input_noise: float = 0.0) -> Network:
        return cls((section(layers),), input_noise)

    @property
    def layers(self) -> Layers:
        return tuple(layer for part in self.sections for layer in part.layers)

    @property
    def vectors(self) -> list[Recipe]:
        """The plain vectors that its GroupNorms take in fp32."""
        return [recipe for part in self.sections for recipe in part.vectors]

    def shape(self, x: Shape) -> Shape:
        return shapes(self.layers, x)[-1]


def section(layers: Iterable[Layer], chunk: int | None = None) -> Section:
    steps = tuple(step for layer in layers for step in (layer.taps_apart() if type(layer) is Conv else (layer,)))
    leaves = [leaf for step in steps for leaf in (step.body if isinstance(step, Residual) else [step])]
    vectors = [recipe for leaf in leaves if isinstance(leaf, GroupNorm) for recipe in (leaf.gain, leaf.bias)]
    if vectors:  # they take in the biases of the convolutions too
        vectors += [leaf.bias for leaf in leaves if isinstance(leaf, Conv) and leaf.bias]
    return Section(_defer_biases(steps, None), chunk, tuple(vectors))


def _defer_biases(layers: Layers, owed: Recipe | None) -> Layers:
    """Leaves out each bias that a GroupNorm can take into its own pass, also along the residual stream.

    `owed` is what the input lacks. The output lacks nothing.
    """
    rewritten = []
    for index, layer in enumerate(layers):
        may_owe = index + 1 < len(layers) and _absorbs(layers[index + 1])
        if isinstance(layer, GroupNorm):
            layer, owed = replace(layer, offset=owed), None
        elif isinstance(layer, Conv) and may_owe:
            layer, owed = replace(layer, bias=None), layer.bias
        elif isinstance(layer, Residual) and _absorbs(layer):
            layer, owed = _defer_in_residual(layer, owed, absorbed=may_owe)
        rewritten.append(layer)
    return tuple(rewritten)


def _absorbs(layer: Layer) -> bool:
    if isinstance(layer, Residual):
        linear = all(isinstance(step, Conv) and step.kernel == (1, 1, 1) for step in layer.shortcut)
        return linear and _absorbs(layer.body[0]) and isinstance(layer.body[-1], Conv | Attention)
    return isinstance(layer, GroupNorm)


def _defer_in_residual(layer: Residual, owed: Recipe | None, *, absorbed: bool) -> tuple[Residual, Recipe | None]:
    *body, end = _defer_biases(layer.body, owed)
    for step in layer.shortcut:
        assert isinstance(step, Conv)
        owed = _through(step.weight, owed)
    assert isinstance(end, Conv | Attention)
    owed = _sum(owed, end.bias)
    return Residual((*body, replace(end, bias=None if absorbed else owed)), layer.shortcut), owed if absorbed else None


def _through(matrix: Recipe, offset: Recipe | None) -> Recipe | None:
    def product(weights: Weights) -> torch.Tensor:
        assert offset is not None
        return matrix(weights).flatten(1).float() @ weights.vector(offset)

    return offset and product


def _sum(one: Recipe | None, other: Recipe | None) -> Recipe | None:
    if one is None or other is None:
        return one or other
    return lambda weights: weights.vector(one) + weights.vector(other)
