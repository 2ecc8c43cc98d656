"""The simulated Arc, counting what carries over to a real one: launches, bytes, shapes and reserved memory."""

import weakref

import torch
from torch.utils._pytree import tree_leaves

from support.arc import SDPA, SimulatedArc

MiB = 2**20
ALLOCATE = ("empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh")
PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "scaled_dot_product_attention")


class Trace(SimulatedArc):
    """Attention is one fused kernel, and so is RMS norm where `fused_norm`, as from torch 2.12 on. For `meta`."""

    def __init__(self, fused_norm=False, **options):
        super().__init__(device="meta", **options)
        self.fused_norm, self.segments, self.shapes = fused_norm, [], set()
        self.launches = self.bytes = self.slow_bytes = self.flops = 0

    @property
    def reserved(self):
        return sum(block[0] for _, blocks in self.segments for block in blocks)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not (func is SDPA or (self.fused_norm and func is torch.ops.aten.rms_norm.default)) or not args[0].is_meta:
            return super().__torch_dispatch__(func, types, args, kwargs)
        with self:
            given = args[0] if func is SDPA else args[0].contiguous()
        self.allocate(result := torch.empty_like(given))
        self.count(func, (given, *args[1:]), result)
        return result

    def run(self, func, args, kwargs):
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.empty(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = super().run(func, args, kwargs)
        if not func.is_view and func.overloadpacket.__name__ not in ALLOCATE:
            self.count(func, args, result)
        return result

    def count(self, func, args, result):
        name = func.overloadpacket.__name__
        tensors = [
            x for x in tree_leaves((args[name == "copy_" :], result)) if isinstance(x, torch.Tensor) and x.is_meta
        ]
        if not tensors:
            return
        size = sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)
        self.launches, self.bytes = self.launches + 1, self.bytes + size
        if name in PRODUCTS:
            self.shapes.add((name, *(x.shape for x in tensors)))
            inner = 2 * args[1].shape[-2] if func is SDPA else tensors[-2].shape[-2]
            self.flops += 2 * result.numel() * inner
        elif torch.Tag.pointwise in func.tags or name in ("copy_", "_to_copy", "clone"):
            dense = result.is_contiguous() and all(x.expand(result.shape).stride()[-1:] in ((), (1,)) for x in tensors)
            self.slow_bytes += size * (not dense or len({x.dtype for x in tensors}) > 1)

    def allocate(self, tensor):
        """As torch's caching allocator does: the best fit, split, and merged when freed. Nothing is given back."""
        super().allocate(tensor)
        size = -(-tensor.untyped_storage().nbytes() // 512) * 512
        small = size <= MiB
        free = [(blocks, x) for kind, blocks in self.segments if kind == small for x in blocks if x[1] and x[0] >= size]
        if not free:
            blocks = [[2 * MiB if small else 20 * MiB if size < 10 * MiB else -(-size // (2 * MiB)) * 2 * MiB, True]]
            self.segments.append((small, blocks))
            free = [(blocks, blocks[0])]
        blocks, block = min(free, key=lambda found: found[1][0])
        if block[0] - size > (0 if small else MiB):
            blocks.insert(next(at for at, x in enumerate(blocks) if x is block) + 1, [block[0] - size, True])
            block[0] = size
        block[1] = False
        weakref.finalize(tensor.untyped_storage(), _free, blocks, block)


def _free(blocks, block):
    block[1] = True
    for at in range(len(blocks) - 1, 0, -1):
        if blocks[at][1] and blocks[at - 1][1]:
            blocks[at - 1][0] += blocks.pop(at)[0]
