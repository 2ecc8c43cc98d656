"""A whole machine for full-size jobs: the real ComfyUI manages an Arc whose memory is `meta`, as it does on Intel.

Large tensors in RAM are counted and never touched, and no value is computed, so a job of minutes takes a second.
"""

import contextlib
import functools
import weakref
from collections import Counter
from types import SimpleNamespace

import comfy.model_management as management
import psutil
import torch
from torch.utils._pytree import tree_map_only

from support.arc import DEVICE_LOST, OUT_OF_MEMORY, SDPA, GiB, SimulatedArc
from xpu_safe.nodes.host import lifecycle
from xpu_safe.xpu.device import accelerator
from xpu_safe.xpu.guard import intercept
from xpu_safe.xpu.vae import check

aten = torch.ops.aten
CARD, RAM = torch.device("meta"), torch.device("cpu")
B580 = 0x500400400
LARGE = 2**16  # elements
PRODUCTS = {aten.convolution, aten.mm, aten.bmm, aten.addmm, aten.baddbmm_, aten.addmm_}
FILLED = {aten.zeros, aten.ones, aten.empty, aten.empty_strided}
NO_RAM = "DefaultCPUAllocator: can't allocate memory"

_results = {}  # an operation's result, by the shapes of its arguments: working it out on `meta` is slow


class Card(SimulatedArc):
    """`others` GiB are other programs'. `reports` is what the driver says is free: "truth", "zero" or "nothing"."""

    kind = B580
    reserved = property(lambda self: self.used)

    def __init__(self, size, ram, others=0.0, when_full="allocator", reports="truth", can_cap=True):
        super().__init__((size - others) * GiB, cap=size * GiB, when_full=when_full, device="meta")
        self.size, self.ram, self.reports, self.can_cap = size * GiB, ram * GiB, reports, can_cap
        self.ram_used = self.ram_peak = self.counted_peak = self.refusals = 0
        self.fraction, self.products, self.last = 1.0, Counter(), None

    def empty_cache(self):
        pass

    @contextlib.contextmanager
    def installed(self, monkeypatch):
        def free(_):
            if self.reports == "nothing":
                raise RuntimeError("The device doesn't support querying the available free memory.")
            return (self.memory - self.reserved) * (self.reports == "truth"), self.size

        def counts():
            return {"allocated_bytes": self.used, "reserved_bytes": self.reserved, "active_bytes": self.used}

        def stats(_):
            return {kind: {"all": {"current": now, "peak": self.counted_peak}} for kind, now in counts().items()}

        event = SimpleNamespace(record=lambda _: None, synchronize=lambda: None, query=lambda: True)
        xpu = {
            "get_device_properties": lambda _: SimpleNamespace(total_memory=self.size, architecture=self.kind),
            "mem_get_info": free,
            "memory_stats_as_nested_dict": stats,
            "memory_stats": lambda _: {f"{kind}.all.current": now for kind, now in counts().items()},
            "empty_cache": self.empty_cache,
            "reset_peak_memory_stats": lambda _: setattr(self, "counted_peak", self.used),
            "get_per_process_memory_fraction": lambda _: self.fraction,
            "set_per_process_memory_fraction": lambda fraction, _: setattr(self, "fraction", fraction),
            "Event": lambda: event,
        }
        xpu |= dict.fromkeys(("synchronize", "current_stream"), lambda *_: None)
        xpu |= dict.fromkeys(("get_rng_state", "set_rng_state"), lambda *_: None)
        ram = functools.partial(SimpleNamespace, total=self.ram)
        with monkeypatch.context() as patch:
            for name, function in xpu.items():
                patch.setattr(torch.xpu, name, function, raising=False)  # an older torch lacks some
            if not self.can_cap:
                patch.delattr(torch.xpu, "get_per_process_memory_fraction")
            patch.setattr(accelerator, "backend", lambda device: torch.xpu if device.type == self.device else None)
            patch.setattr(psutil, "virtual_memory", lambda: ram(available=self.ram - self.ram_used))
            patch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=0))
            patch.setattr(management, "is_intel_xpu", lambda: True)
            patch.setattr(management, "vram_state", management.VRAMState.NORMAL_VRAM)
            patch.setattr(management, "current_loaded_models", [])
            patch.setattr(intercept, "original", self.fused)
            patch.setattr(check, "verdict", lambda *_: "")  # there are no values to check
            with torch.inference_mode(), self:
                yield self

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, _kind(func)
        if self.lost:
            raise RuntimeError(DEVICE_LOST)
        if kind == "composite":
            with self:
                run = getattr(lifecycle._interceptor, "route", self.fused) if func is SDPA else func.decompose
                return run(*args, **kwargs)
        if kind == "view":
            return func(*args, **kwargs)
        leaves = [y for x in (*args, *kwargs.values()) for y in ((*x, None) if isinstance(x, list | tuple) else (x,))]
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        on_card = any(x.is_meta for x in tensors)
        place = kwargs.get("device") or (CARD if on_card else RAM)
        if func.overloadpacket in PRODUCTS:
            self.products.update({x.device.type for x in tensors})
        if func is aten._local_scalar_dense.default and on_card:
            return args[0].dtype == torch.bool or 8 * (self.last is aten.ones)  # finite, and the sum of eight ones
        if not tensors:
            self.last = func.overloadpacket
        is_small = all(x.numel() < LARGE for x in tensors) if tensors else self.last not in FILLED
        if place == RAM and not on_card and is_small:
            return func(*args, **kwargs)
        if kind == "in place":
            written = [kwargs[one.name] for one in func._schema.arguments if one.is_out] or args[:1]
            return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)
        key = (func, *kwargs, *((x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves))
        if (like := _results.get(key)) is None:
            like = _results[key] = _on_meta(func, args, kwargs)
        if isinstance(like, torch.Tensor):
            return self.make(like, place, func)
        return tree_map_only(torch.Tensor, lambda x: self.make(x, place, func), like)

    def fused(self, query, key, value, *_, **__):
        self.fused_calls += 1
        return query.new_empty(*query.shape[:-1], value.shape[-1])

    def make(self, like, place, func):
        x = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=place)
        if place == CARD:
            self.allocate(x)
        elif x.numel() < LARGE:
            x.fill_(func.overloadpacket is aten.ones)
        elif self.ram_used + x.nbytes > self.ram:
            raise RuntimeError(NO_RAM)
        else:
            self.take_ram(x.nbytes)
            weakref.finalize(x.untyped_storage(), self.take_ram, -x.nbytes)
        return x

    def take_ram(self, size):
        self.ram_used += size
        self.ram_peak = max(self.ram_peak, self.ram_used)

    def allocate(self, tensor):
        size = tensor.untyped_storage().nbytes()
        self.refusals += self.used + size > min(self.memory, self.fraction * self.size)
        if self.fraction < 1 and self.used + size > self.fraction * self.size:
            raise OUT_OF_MEMORY["allocator"]()
        super().allocate(tensor)
        self.counted_peak = max(self.counted_peak, self.used)


@functools.cache
def _kind(func):
    if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        return "composite"
    if func.is_view or func is aten._unsafe_view.default or torch.Tag.inplace_view in func.tags:
        return "view"
    return "in place" if func._schema.is_mutable else "new"


def _on_meta(func, args, kwargs):
    def hollow(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CARD)

    kwargs = {name: x for name, x in kwargs.items() if name != "pin_memory"} | (
        {"device": CARD} if "device" in kwargs else {}
    )
    args, kwargs = tree_map_only(torch.Tensor, hollow, (args, kwargs))
    result = func(*args, **kwargs)
    if func is aten.convolution.default and args[0].stride(1) == 1:  # as oneDNN does, and `meta` does not
        return result.movedim(1, -1).contiguous().movedim(-1, 1)
    return result
