"""How layers name their weights, and how a job gets them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# Gives the tensor with that name in the model, on that device, in any dtype. It is never written to.
Source = Callable[[str, torch.device], Tensor]


class Weights:
    """A job's view of the model. It keeps the vectors that it derives; kernels are the runner's to keep."""

    def __init__(self, source: Source, device: torch.device, dtype: torch.dtype) -> None:
        self.source, self.device, self.dtype = source, device, dtype
        self._vectors: dict[Hashable, Tensor] = {}

    def __getitem__(self, name: str) -> Tensor:
        return self.source(name, self.device)

    def vector(self, recipe: Recipe, dtype: torch.dtype = torch.float32) -> Tensor:
        if (vector := self._vectors.get((recipe, dtype))) is None:
            vector = self._vectors[recipe, dtype] = recipe(self).flatten().to(dtype)
        return vector

    def preload(self, recipes: Sequence[Recipe]) -> None:
        """Makes the fp32 form of many plain vectors in two launches, in place of one each."""
        if vectors := [recipe(self) for recipe in recipes]:
            parts = torch.cat(vectors).float().split([vector.shape[0] for vector in vectors])
            self._vectors.update({(recipe, torch.float32): part for recipe, part in zip(recipes, parts, strict=True)})

    def index(self, table: Tensor) -> Tensor:
        """A layer's own table, on the device."""
        if id(table) not in self._vectors:
            self._vectors[id(table)] = table.to(self.device)
        return self._vectors[id(table)]


Recipe = Callable[[Weights], Tensor]


def plain_source(model: nn.Module) -> Source:
    def read(name: str, device: torch.device) -> Tensor:
        return getattr(*locate(model, name)).to(device)

    return read


def locate(model: Any, name: str) -> tuple[nn.Module, str]:
    """A tensor's module, and its name there. `get_submodule` would cost a small job a fifth of its time."""
    *path, leaf = name.split(".")
    for step in path:
        model = model._modules[step]
    return model, leaf


def seed_weights(model: nn.Module, seed: int = 0) -> nn.Module:
    tensors = {name: x for name, x in model.state_dict().items() if x.is_floating_point() and x.ndim}
    generator = torch.Generator(next((x.device for x in tensors.values()), "cpu")).manual_seed(seed)
    for name, tensor in tensors.items():
        tensor.copy_(plausible(name, torch.randn(tensor.shape, generator=generator, device=generator.device)))
    return model.eval()


def plausible(name: str, noise: Tensor) -> Tensor:
    """Matrices are normal over the root of their fan-in, norm gains near 1, and biases small but not zero."""
    is_gain = name.endswith(("gamma", "running_var", "std-of-means", "norm.scale"))
    if is_gain or (name.endswith("weight") and noise.ndim == 1):
        return 1 + 0.1 * noise
    return noise * (0.05 if noise.ndim < 2 else noise[0].numel() ** -0.5)


@dataclass(frozen=True)
class Part:
    """A submodule of ComfyUI's model, which a family reads to describe its layers."""

    module: Any
    path: str = ""

    def __getitem__(self, name: str | int) -> Part:
        return Part(self.module.get_submodule(str(name)), f"{self.path}{name}.")

    def __contains__(self, name: str) -> bool:
        found = self.module
        for step in name.split("."):
            found = getattr(found, step, None)
        return found is not None

    def __iter__(self) -> Iterator[Part]:
        return (self[name] for name, _ in self.module.named_children())

    def tensor(self, leaf: str) -> Recipe:
        name = self.path + leaf  # the recipe must not hold the module
        return lambda weights: weights[name]
