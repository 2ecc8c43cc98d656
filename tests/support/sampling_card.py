"""Arcs for samplers, with torch's caching allocator and its cap: one for full-size jobs, and a tiny one with values."""

import contextlib
import weakref

import comfy.float
import comfy.model_management as management
import torch
from comfy_kitchen.tensor import int8_utils

from support.arc import DEVICE_LOST, OUT_OF_MEMORY, SDPA, GiB, SimulatedArc
from support.card import CARD, RAM, Card
from xpu_safe.xpu.guard.intercept import Interceptor
from xpu_safe.xpu.sampling import allocator, dry_run, need

A770 = 0x30DC00800


class _WithGenerators:
    """torch, for the code that rounds a merged LoRA at random. `meta` has no generator."""

    def __getattr__(self, name):
        return (lambda device: torch.Generator()) if name == "Generator" else getattr(torch, name)


class SamplingCard(Card, allocator.CachingAllocator):
    """`refusals` counts failed allocations. One for which `fails(size)` is true fails, however much is free."""

    reserved = 0

    def __init__(self, size, others=1.0, *, ram=64, alchemist=False, integrated=False, **driver):
        Card.__init__(self, size, ram, others, **driver)
        allocator.CachingAllocator.__init__(self)
        self.kind = A770 if alchemist else 0x501000400 if integrated else self.kind
        self.cap = 4 * GiB - 8192 if alchemist else float("inf")
        self.fails, self.uploaded, self.caps = lambda size: False, 0, set()

    empty_cache = allocator.CachingAllocator.empty_cache

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        with monkeypatch.context() as patch:
            start = Interceptor.__init__  # torch takes no kernel for `meta`, so the card hands attention over itself
            patch.setattr(Interceptor, "__init__", lambda guard, _: start(guard, RAM))
            patch.setattr(management, "get_torch_device", lambda: torch.device(self.device))
            patch.setattr(comfy.float, "torch", _WithGenerators())
            patch.setattr(int8_utils, "_HADAMARD_CACHE", {})  # a matrix made on this card has no values
            patch.setattr(management, "MIN_WEIGHT_MEMORY_RATIO", 0.4)
            patch.setattr(management, "supports_fp64", lambda device=None: False, raising=False)
            with super().installed(monkeypatch):
                yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if dry_run.has_wrapper(types):
            return NotImplemented
        if func.namespace == dry_run.KITCHEN and not (func._schema.is_mutable and self.device == "cpu"):
            with self:
                return dry_run.inner_kernel(func, "meta")(*args, **kwargs or {})
        if func is torch.ops.aten._to_copy.default and args[0].is_cpu and (kwargs or {}).get("device") == CARD:
            self.uploaded += args[0].nbytes
        if func is torch.ops.aten.copy_.default and args[0].is_meta and args[1].is_cpu:
            self.uploaded += args[1].nbytes
        return self.operate(func, types, args, kwargs)

    operate = Card.__torch_dispatch__

    def allocate(self, tensor):
        size = tensor.untyped_storage().nbytes()
        self.caps.add(self.fraction)
        if size > self.cap or self.fails(size):
            self.refuse("allocator" if self.when_full == "lost" else self.when_full)
        block = allocator.CachingAllocator.allocate(self, size)
        self.used, self.largest = self.allocated, max(self.largest, size)
        weakref.finalize(tensor.untyped_storage(), self.give_back, block)

    def give_back(self, block):
        allocator.CachingAllocator.release(self, block)
        self.used = self.allocated

    def reserve(self, size):
        """torch holds its cap itself. Past it or after the driver's refusal it gives up its cache, and asks again."""
        for is_last in (False, True):
            if self.fraction < 1 and self.reserved + size > self.fraction * self.size:
                refusal = "allocator"
            elif self.reserved + size <= self.memory or self.when_full == "spills":
                return super().reserve(size)
            else:
                refusal = self.when_full
            if is_last or refusal != "allocator":
                break
            self.empty_cache()
        return self.refuse(refusal)

    def refuse(self, how):
        self.refusals += 1
        self.lost = how == "lost"
        raise RuntimeError(DEVICE_LOST) if self.lost else OUT_OF_MEMORY[how]()


class TinyCard(SamplingCard):
    """Of so many MiB, with the allocator's sizes shrunk to match. It is the CPU, so it computes real values, and
    weights take none of it."""

    operate = SimulatedArc.__torch_dispatch__

    def __init__(self, size, **driver):
        super().__init__(size / 1024, 0, **driver)
        self.device = "cpu"

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        with monkeypatch.context() as patch:
            patch.setattr(allocator, "MiB", 1024)
            patch.setattr(need, "LARGE", need.LARGE // 1024)
            with super().installed(monkeypatch):
                yield self

    def fused(self, *args, **kwargs):
        return SDPA._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
