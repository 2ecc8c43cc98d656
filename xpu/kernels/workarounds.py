"""Works round the defects of Intel's LTS driver. Only a driver that failed the self-test gets these."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..device import accelerator
from ..device.limits import Limits

REDUCTIONS = {"sum", "mean", "var", "std", "var_mean", "std_mean", "linalg_vector_norm", "amax", "amin"}


def applied(device: torch.device, limits: Limits) -> contextlib.AbstractContextManager[Any]:
    needed = limits.contiguous_reductions or limits.sync_each_submission
    return _Workarounds(device, limits) if needed else contextlib.nullcontext()


class _Workarounds(TorchDispatchMode):
    def __init__(self, device: torch.device, limits: Limits) -> None:
        super().__init__()
        self.device, self.limits = device, limits

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode hands these over whole
                return func.decompose(*args, **kwargs)
        if self.limits.contiguous_reductions and func.overloadpacket.__name__ in REDUCTIONS:
            named = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
            args = (_dense_along(args[0], named.get("dim") or range(args[0].ndim)), *args[1:])
        result = func(*args, **kwargs)
        if self.limits.sync_each_submission and not func.is_view:
            accelerator.synchronize(self.device)
        return result


def _dense_along(x: torch.Tensor, axes: Any) -> torch.Tensor:
    """The same tensor, stored with `axes` innermost."""
    axes, innermost = tuple(axes), tuple(range(-len(axes), 0))
    return x.movedim(axes, innermost).contiguous().movedim(innermost, axes)
