"""Runs a model's own code in a wider dtype than its weights have, and leaves the weights as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CONVERSIONS = {Tensor.copy_, Tensor.__setitem__, Tensor.to, Tensor.type_as}


class Widened(TorchFunctionMode):
    """Tensors of the `narrow` dtype are cast wherever they meet tensors of another."""

    def __init__(self, narrow: torch.dtype) -> None:
        super().__init__()
        self.narrow = narrow

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (args, kwargs or {})
        dtypes = {x.dtype for x in tree_leaves(given) if isinstance(x, Tensor) and x.is_floating_point()}
        if self.narrow in dtypes and len(dtypes) > 1 and func not in CONVERSIONS:
            wider = max(dtypes - {self.narrow}, key=lambda dtype: dtype.itemsize)
            given = tree_map_only(Tensor, lambda x: x.to(wider) if x.dtype == self.narrow else x, given)
        return func(*given[0], **given[1])
