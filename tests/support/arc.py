"""A simulated Arc: a torch mode that enforces an Intel GPU's limits and raises its errors.

Tensors on the CPU stand for the GPU's. With `device="meta"` those on `meta` do, and the CPU's are the host's: that
checks a full-size job's memory without running it.
"""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GiB = 2**30
DEVICE_LOST = "level_zero backend failed with error: 20 (UR_RESULT_ERROR_DEVICE_LOST)"
OUT_OF_MEMORY = {
    "allocator": lambda: torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2.00 GiB."),
    "resources": lambda: RuntimeError("UR backend failed. UR backend returns:40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
    "device-memory": lambda: RuntimeError(
        "Native API failed. Native API returns: 39 (UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY)"
    ),
    "ipex": lambda: RuntimeError("Current platform can NOT allocate memory block with size larger than 4GB!"),
}


class SimulatedArc(TorchDispatchMode):
    """Counts what is allocated while it is active. Past `memory` it raises `when_full`, or is "lost" for good."""

    def __init__(self, memory=float("inf"), *, cap=4 * GiB - 8192, when_full="allocator", device="cpu"):
        super().__init__()
        self.memory, self.cap, self.when_full, self.device = memory, cap, when_full, device
        self.used = self.peak = self.largest = 0
        self.lost = False
        self.operations = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.lost:
            raise RuntimeError(DEVICE_LOST)
        kwargs = kwargs or {}
        self.operations.add(func.overloadpacket.__name__)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:  # inference mode hands these over whole, which would hide what they allocate
                return func.decompose(*args, **kwargs)
        result = self.run(func, args, kwargs)
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor) and x.device.type == self.device and id(x.untyped_storage()) not in given:
                self.allocate(x)
        return result

    def run(self, func, args, kwargs):
        if func is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]
        return func(*args, **kwargs)

    def allocate(self, tensor):
        size = tensor.untyped_storage().nbytes()
        if size > self.cap:
            raise OUT_OF_MEMORY["allocator"]()
        if tensor.numel() >= 2**31:
            raise RuntimeError("input tensor must fit into 32-bit index math")
        if self.used + size > self.memory:
            self.lost = self.when_full == "lost"
            raise RuntimeError(DEVICE_LOST) if self.lost else OUT_OF_MEMORY[self.when_full]()
        self.used += size
        self.peak, self.largest = max(self.peak, self.used), max(self.largest, size)
        weakref.finalize(tensor.untyped_storage(), self.release, size)

    def release(self, size):
        self.used -= size
