"""What a model call keeps for later calls. It is put back before a redo, so that nothing of the bad call remains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..device import accelerator

DEPTH = 7
INERT = (str, int, float, type, type(None), nn.Module)
TORCH_OWN = frozenset(vars(nn.Module()))


class Snapshot:
    """Of the random state, the network's own attributes, the dicts and lists in `roots`, and all that is named a cache.

    Large tensors are not copied: caches replace them, or write behind an index that is put back.
    """

    def __init__(self, roots: tuple[Any, ...], device: torch.device) -> None:
        self.roots, self.restore_random = roots, accelerator.random_state(device)
        found = [value for _, value in _walk(roots, everything=False)]
        self.containers = [(x, x.copy()) for x in found if isinstance(x, (dict, list))]
        self.counters = [(x, x.clone()) for x in found if type(x) is Tensor and not x.ndim and not x.requires_grad]

    def restore(self) -> None:
        for _, value in list(_walk(self.roots, everything=False)):
            if _pins_memory(value):
                value.free()  # the redo fills it again
        for container, content in self.containers:
            container.clear()
            container.update(content) if isinstance(container, dict) else container.extend(content)
        for counter, value in self.counters:
            counter.copy_(value)
        self.restore_random()


def spoilt_cache(roots: tuple[Any, ...]) -> str:
    """The name of something kept that holds NaN, looking also into the network's layers and the patches' closures."""
    kept = ((name, x) for name, x in _walk(roots, everything=True) if type(x) is Tensor and x.is_floating_point())
    return next((name.strip(".") for name, x in kept if not x.is_meta and x.isnan().any()), "")


def _pins_memory(value: Any) -> bool:
    """Wan Animate 2's and Qwen-Image 2.1's cache. Only it can let go of its tensors."""
    return type(value).__name__ == "PoseBranchCache"


def _walk(roots: tuple[Any, ...], *, everything: bool) -> Iterator[tuple[str, Any]]:
    waiting: list[tuple[str, Any, int]] = [("", vars(x) if isinstance(x, nn.Module) else x, 0) for x in roots]
    if everything:
        waiting += [
            (name, vars(x), 0) for root in roots if isinstance(root, nn.Module) for name, x in root.named_modules()
        ]
    seen = set()
    for name, value, depth in waiting:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield name, value
        if depth < DEPTH and not isinstance(value, Tensor) and not _pins_memory(value):
            parts = ((key, x) for key, x in _parts(name, value, everything) if not isinstance(x, INERT))
            waiting += [(f"{name}.{key}".removesuffix("."), x, depth + 1) for key, x in parts]


def _parts(name: str, value: Any, everything: bool) -> list[tuple[Any, Any]]:
    if isinstance(value, dict):
        return [(key, x) for key, x in value.items() if key not in TORCH_OWN]
    if isinstance(value, (list, tuple)):
        return list(enumerate(value))
    if everything and (cells := getattr(value, "__closure__", None)):
        return [
            (key, cell.cell_contents)
            for key, cell in zip(value.__code__.co_freevars, cells, strict=True)
            if "empty" not in repr(cell)
        ]
    attributes = getattr(value, "__dict__", {})
    if "cache" in f"{name.rpartition('.')[2]} {type(value).__name__}".lower():
        return [("", attributes)]
    return [(key, x) for key, x in attributes.items() if "cache" in key]
