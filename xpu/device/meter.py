"""Measures the memory that any code takes, on any device."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """`peak` is the most bytes that operations' results held on the device at once."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.used, self.peak = device, 0, 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = {
            id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if type(x) in (Tensor, torch.nn.Parameter)
        }
        for x in tree_leaves(result):
            if type(x) is Tensor and x.device.type == self.device.type and id(x.untyped_storage()) not in given:
                self._count(size := x.untyped_storage().nbytes())
                weakref.finalize(x.untyped_storage(), self._count, -size)
        return result

    def _count(self, size: int) -> None:
        self.used += size
        self.peak = max(self.peak, self.used)
