"""What a job on `meta` tensors would ask of Intel's stack: kernels to build, bytes to move, and memory to reserve."""

import functools
import math
import weakref
from collections import Counter
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

from support.arc import SimulatedArc
from xpu_safe.xpu.device import accelerator
from xpu_safe.xpu.kernels import norm
from xpu_safe.xpu.sampling import allocator

aten = torch.ops.aten
MiB = 2**20
COPIES = {"copy_", "clone", "_to_copy", "fill_", "zero_"}
# Kernels of their own that move each element singly, through computed addresses.
SCALAR_KERNELS = {"cat", "stack", "gather", "index", "index_select", "constant_pad_nd", "avg_pool2d", "flip"}
SCALAR_KERNELS |= {f"{kind}{axes}d" for kind in ("replication_pad", "reflection_pad") for axes in (2, 3)}
SCALAR_KERNELS |= {f"{kind}{axes}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for axes in (2, 3)}
# Kernels of their own that load several channels at once (batch norm's from torch 2.7 on).
VECTOR_KERNELS = {"native_batch_norm", "native_layer_norm", "native_group_norm"}


class CachingAllocator(allocator.CachingAllocator):
    """Also stands for `torch.xpu`."""

    releases = 0

    def empty_cache(self):
        self.releases += 1
        super().empty_cache()

    def memory_stats_as_nested_dict(self, device):
        return {f"{kind}_bytes": {"all": {"current": getattr(self, kind)}} for kind in ("allocated", "reserved")}

    def current_stream(self, device):
        return None

    def Event(self):
        return SimpleNamespace(record=lambda stream: None, synchronize=lambda: None)


class MetaArc(SimulatedArc):
    """Like oneDNN and cuDNN, and unlike `meta` itself, it keeps a convolution's result channels-last."""

    def __init__(self):
        super().__init__(device="meta")

    def run(self, func, args, kwargs):
        if func is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros_like(args[0], **kwargs)
        if func.is_view or not (args and isinstance(args[0], torch.Tensor) and args[0].is_meta):
            return super().run(func, args, kwargs)
        key, target = (func, _signature(args), _signature(kwargs)), kwargs.get("out", args[0])
        if key in _REPEATS:
            return _REPEATS[key](target)
        before, result = _signature(target), super().run(func, args, kwargs)
        if func is aten.convolution.default and args[0].stride(1) == 1:
            result = result.movedim(1, -1).contiguous().movedim(-1, 1)
        if result is target and before == _signature(target):
            _REPEATS[key] = lambda target: target
        elif not func._schema.is_mutable and all(_is_new(x, args[0]) for x in tree_leaves(result)):
            makers = tree_map(_maker, result)
            _REPEATS[key] = lambda target: tree_map(lambda make: make(), makers)
        return result


# Most of torch's `meta` kernels are slow Python, and a job repeats its calls. So each distinct call runs once.
_REPEATS = {}


def _signature(x):
    if isinstance(x, torch.Tensor):
        return x.shape, x.stride(), x.dtype, x.is_meta
    if isinstance(x, list | tuple | dict):
        return tuple(map(_signature, x.items() if isinstance(x, dict) else x))
    return type(x), x


def _is_new(x, given):
    return isinstance(x, torch.Tensor) and x.is_meta and x.untyped_storage() is not given.untyped_storage()


def _maker(x):
    return functools.partial(torch.empty_strided, x.shape, x.stride(), dtype=x.dtype, device="meta")


class Trace(MetaArc):
    """`convolutions` and `products` count flops by shape. The shapes are lines for a oneDNN probe."""

    def __init__(self, *, capped=True):
        super().__init__()
        self.capped = capped
        self.allocator, self.scratch = CachingAllocator(), 0
        self.convolutions, self.products = Counter(), Counter()
        self.upsampling, self.upsampled = 0, False  # flops of the convolutions that follow or contain an upsampling
        self.vectorised, self.scalar = Counter(), Counter()  # elementwise bytes, by operation

    @property
    def scalar_share(self):
        return self.scalar.total() / (self.scalar.total() + self.vectorised.total())

    @contextmanager
    def as_device(self, *, fused_rms=False):
        """`fused_rms`: as from torch 2.12 on."""
        with (
            mock.patch.multiple(accelerator, backend=lambda device: self.allocator, shares_ram=lambda device: True),
            mock.patch.object(norm, "rms_norm_is_fused", lambda device_type: fused_rms),
            self,
        ):
            yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.upsampled |= "upsample" in func.name()
        if func is not aten.rms_norm.default:
            return super().__torch_dispatch__(func, types, args, kwargs)
        self.vectorised["rms_norm"] += 2 * args[0].nbytes
        self.allocate(result := torch.empty_like(args[0]))
        self.allocate(torch.empty(args[0].shape[:-1], device="meta"))
        return result

    def allocate(self, tensor):
        if self.capped:
            super().allocate(tensor)
        if size := tensor.untyped_storage().nbytes():
            weakref.finalize(tensor.untyped_storage(), self.allocator.release, self.allocator.allocate(size))
        if size := self.scratch:
            self.scratch = 0
            self.allocate(torch.empty(size, dtype=torch.uint8, device="meta"))

    def run(self, func, args, kwargs):
        result, name = super().run(func, args, kwargs), func.overloadpacket.__name__
        if name == "convolution":
            flops = 2 * result.numel() * args[1].shape[1:].numel()
            self.convolutions[_convolution(result, *args)] += flops
            self.upsampling += flops * (self.upsampled or args[1].shape[-1] == 2)
            self.upsampled = False
            self.scratch = args[1].nbytes  # oneDNN lays the kernel out anew
        elif name in ("mm", "addmm", "bmm", "baddbmm_", "baddbmm"):
            self.products[_product(*args[-2:], result)] += 2 * result.numel() * args[-1].shape[-2]
        elif name in COPIES | SCALAR_KERNELS | VECTOR_KERNELS or (torch.Tag.pointwise in func.tags and name != "equal"):
            self.count_bytes(name, tree_leaves(result)[0], args[1:] if name in ("copy_", "fill_", "zero_") else args)
        return result

    def count_bytes(self, name, output, args):
        inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and (x.is_meta or x.ndim)]
        if all(x.is_meta for x in (output, *inputs)) and output.numel():
            fast = name in VECTOR_KERNELS or (name not in SCALAR_KERNELS and is_vectorised(output, inputs))
            (self.vectorised if fast else self.scalar)[name] += sum(map(_distinct_bytes, (output, *inputs)))


def is_vectorised(output, inputs):
    """The rule of `gpu_kernel_impl` in torch-xpu-ops' Loops.h.

    All operands have one dtype, and they are dense in one order; or else the output is contiguous, every input is
    contiguous along its last axis, and every row starts at an even element.
    """
    axes = sorted((axis for axis, size in enumerate(output.shape) if size > 1), key=output.stride)
    operands = [x.expand(output.shape) for x in (output, *inputs)]
    if any(x.dtype != output.dtype or x.storage_offset() % 2 for x in operands):
        return False
    strides = [[x.stride(axis) for axis in axes] for x in operands]
    dense = [math.prod(output.shape[axis] for axis in axes[:at]) for at in range(len(axes))]
    if all(its == dense for its in strides):
        return True
    joined = next(at for at in range(len(axes)) if any(its[at] != dense[at] for its in strides))
    return output.is_contiguous() and joined > 0 and all(step % 2 == 0 for its in strides for step in its[joined:])


def _distinct_bytes(x):
    return x.itemsize * math.prod(size for size, step in zip(x.shape, x.stride(), strict=True) if step)


def _line(kind, x, *fields):
    words = (",".join(map(str, field)) if hasattr(field, "__len__") else str(int(field)) for field in fields)
    return " ".join([kind, str(x.dtype).removeprefix("torch."), *words])


def _convolution(y, x, weight, bias, stride, padding, dilation, transposed, *rest):
    stride, padding = (list(field) * ((x.ndim - 2) // len(field)) for field in (stride, padding))
    fields = (x.stride(1) == 1, bias is not None, x.shape, weight.shape, y.shape, stride, padding)
    return _line("deconv" if transposed else "conv", x, *fields)


def _product(left, right, result):
    return _line("mm", left, *(field for x in (left, right, result) for field in (x.shape, x.stride())), 1)
