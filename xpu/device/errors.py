"""Tells what an exception from the device means. Intel's driver errors are plain RuntimeErrors."""

from __future__ import annotations

import re

OUT_OF_MEMORY = re.compile(
    r"out of memory|OUT_OF_(?:RESOURCES|DEVICE_MEMORY|HOST_MEMORY)"
    r"|can NOT allocate memory block|DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    re.IGNORECASE,
)
DEVICE_LOST = re.compile(r"DEVICE_LOST|DEVICE_REQUIRES_RESET")


class DeviceLost(RuntimeError):
    """The GPU no longer answers, and this process cannot use it again."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, RuntimeError) and not is_device_lost(error) and bool(OUT_OF_MEMORY.search(str(error)))


def is_device_lost(error: BaseException) -> bool:
    return isinstance(error, DeviceLost) or (isinstance(error, RuntimeError) and bool(DEVICE_LOST.search(str(error))))


def is_from_device(error: BaseException) -> bool:
    return is_out_of_memory(error) or is_device_lost(error)
