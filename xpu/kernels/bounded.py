"""Runs unknown model code within bounds: attention in chunks, and no oversized tensor on the device.

A result too large for the device rests in host memory. Convolutions still run on the device, in strips of rows; the
other operations on such a tensor run on the CPU. Nothing is blended, so the result is the code's own.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..device import errors
from ..device.limits import Limits
from .attention import attention

CPU = torch.device("cpu")
CONVOLUTIONS = {F.conv2d, F.conv3d}
CONVOLUTION_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
# Operations whose result can be much larger than their input.
GROWING = {
    *(F.interpolate, F.pad, F.linear, F.conv1d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d),
    *(torch.cat, torch.concat, torch.stack, torch.repeat_interleave, Tensor.repeat_interleave, Tensor.repeat),
    Tensor.float,
}
MOST_GROWTH = 64
# These write to their first argument, from either side.
TRANSFERS = {Tensor.copy_, Tensor.__setitem__}
MOVES = {Tensor.to, Tensor.type_as}


class DeviceFull(RuntimeError):
    """Out of memory, in a form that ComfyUI does not answer with blended tiles."""


class Bounded(TorchFunctionMode):
    """With `widen`, weights of that dtype are cast up wherever they meet activations of another."""

    def __init__(self, device: torch.device, limits: Limits, workspace: int, widen: torch.dtype | None = None) -> None:
        super().__init__()
        self.device, self.limits, self.workspace, self.widen = device, limits, workspace, widen
        self.spilled = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return self._call(func, args, kwargs or {})
        except RuntimeError as error:
            if errors.is_out_of_memory(error):
                raise DeviceFull(f"The device ran out of memory: {error}") from error
            raise

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.widen and func not in TRANSFERS and func not in MOVES:
            args, kwargs = self._widened((args, kwargs))
        if func is F.scaled_dot_product_attention:
            args, kwargs = self._moved((args, kwargs), self.device) if self.spilled else (args, kwargs)
            return attention(*args, **kwargs, workspace=self.workspace)
        if func in CONVOLUTIONS:
            return self._convolve(func, **dict(zip(CONVOLUTION_ARGUMENTS, args, strict=False)), **kwargs)
        if func in MOVES and args[0].is_cpu and not self._fits(args[0]):
            dtype = func(args[0].new_empty(0), *args[1:], **kwargs).dtype
            self.spilled = self.spilled or args[0].ndim > 3
            return args[0].to(dtype, copy=kwargs.get("copy", False)) if args[0].ndim > 3 else func(*args, **kwargs)
        if func in GROWING and self._outgrows(func, args, kwargs):
            self.spilled = True
            args, kwargs = self._moved((args, kwargs), CPU)
        elif self.spilled and func not in TRANSFERS and func not in MOVES:
            args, kwargs = self._gathered(func, (args, kwargs))
        return func(*args, **kwargs)

    def _fits(self, x: Tensor) -> bool:
        return self.limits.admits(x.numel(), x.element_size())

    def _outgrows(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        first = args[0] if args else kwargs.get("tensors", kwargs.get("input"))
        given = first if isinstance(first, list | tuple) else [first]
        if self.limits.admits(MOST_GROWTH * sum(x.numel() for x in given), given[0].element_size()):
            return False
        with _disable_current_modes():  # it is only a question about shapes
            args, kwargs = tree_map_only(Tensor, lambda x: x.to("meta") if x.ndim else x, (args, kwargs))
            return not self._fits(func(*args, **kwargs))

    def _gathered(self, func: Callable[..., Any], arguments: Any) -> Any:
        """Brings operands that lie on both sides to one: the side written to, or else the largest operand's."""
        tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.ndim]
        if len({x.device for x in tensors}) < 2:
            return arguments
        name = getattr(func, "__name__", "")
        in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
        return self._moved(arguments, (tensors[0] if in_place else max(tensors, key=Tensor.numel)).device)

    @staticmethod
    def _moved(arguments: Any, device: torch.device) -> Any:
        def move(x: Tensor) -> Tensor:
            return x if x.device == device else torch.empty_like(x, device=device).copy_(x)

        return tree_map_only(Tensor, move, arguments)

    def _widened(self, arguments: Any) -> Any:
        dtypes = {x.dtype for x in tree_leaves(arguments) if isinstance(x, Tensor) and x.is_floating_point()}
        if self.widen not in dtypes or len(dtypes) < 2:
            return arguments
        wider = max(dtypes - {self.widen}, key=lambda dtype: dtype.itemsize)
        return tree_map_only(Tensor, lambda x: x.to(wider) if x.dtype == self.widen else x, arguments)

    def _convolve(
        self,
        func: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        axes = weight.ndim - 2
        step, pad, gap = (_per_axis(value, axes) for value in (stride, padding, dilation))
        if isinstance(padding, str) or input.ndim != weight.ndim:
            return func(*self._gathered(func, (input, weight, bias)), stride, padding, dilation, groups)
        reach = [(size - 1) * spacing + 1 for size, spacing in zip(weight.shape[2:], gap, strict=True)]
        sizes = [(input.shape[2 + axis] + 2 * pad[axis] - reach[axis]) // step[axis] + 1 for axis in range(axes)]
        shape = (input.shape[0], weight.shape[0], *sizes)
        largest, itemsize = max(math.prod(shape), input.numel()), input.element_size()
        if self.spilled:
            weight, bias = self._moved((weight, bias), self.device)
        if self.limits.admits(largest, itemsize):
            return func(self._moved(input, weight.device), weight, bias, stride, padding, dilation, groups)

        self.spilled = True
        result = input.new_empty(shape, device=self.device if self.limits.admits(math.prod(shape), itemsize) else CPU)
        most = min(self.limits.tensor_elements, self.limits.tensor_bytes // itemsize) // 2
        rows = max(1, sizes[-2] * most // largest)
        for first in range(0, sizes[-2], rows):
            target = result[..., first : first + rows, :]
            start = first * step[-2] - pad[-2]
            stop = start + (target.shape[-2] - 1) * step[-2] + reach[-2]
            strip = self._moved(input[..., max(start, 0) : max(stop, 0), :], self.device)
            above = min(max(-start, 0), stop - start)
            strip = F.pad(strip, (0, 0, above, stop - start - above - strip.shape[-2]))
            target.copy_(func(strip, weight, bias, stride, (*pad[:-2], 0, pad[-1]), dilation, groups))
        return result


def _per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    values = tuple(value) if isinstance(value, list | tuple) else (value,)
    return values * (axes // len(values))
