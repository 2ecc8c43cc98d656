"""Tells what an exception from the device means. The doctor reads logs by the same patterns.

Intel's driver errors are plain RuntimeErrors. Only asking the device tells whether it is lost.
"""

from __future__ import annotations

import re

CODE_PREFIXES = ("UR_RESULT_ERROR_", "ZE_RESULT_ERROR_", "PI_ERROR_(?<!API_ERROR_)")


def codes(*names: str) -> tuple[str, ...]:
    """A result code as Unified Runtime, Level Zero and the older plugin interface spell it."""
    return tuple(f"{start}(?:{'|'.join(names)})" for start in CODE_PREFIXES)


XPU_OUT_OF_MEMORY = "XPU out of memory"
OUT_OF_MEMORY = (XPU_OUT_OF_MEMORY, *codes("OUT_OF_DEVICE_MEMORY"), "Allocation is out of device memory")
OUT_OF_RESOURCES = (*codes("OUT_OF_RESOURCES"), "CL_OUT_OF_RESOURCES")
ALLOCATION_CAP = ("can NOT allocate memory block with size larger than 4GB", *codes("UNSUPPORTED_SIZE"))
INDEX_LIMIT = ("must fit into 32-bit index math", "Non-uniform work-groups are not supported")
OUT_OF_RAM = (*codes("OUT_OF_HOST_MEMORY"), "DefaultCPUAllocator: (?:can't allocate|not enough) memory")
DEVICE_LOST = (*codes("DEVICE_LOST", "DEVICE_REQUIRES_RESET", "DEVICE_NOT_FOUND"), "has stopped answering")


def says(error: BaseException | str, patterns: tuple[str, ...]) -> bool:
    return any(re.search(pattern, str(error)) for pattern in patterns)


def is_out_of_ram(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or says(error, OUT_OF_RAM)


def is_out_of_memory(error: BaseException) -> bool:
    """On the device, or past what one tensor may hold there: a smaller piece of work would run."""
    patterns = (*OUT_OF_MEMORY, *OUT_OF_RESOURCES, *ALLOCATION_CAP, *INDEX_LIMIT)
    return not is_out_of_ram(error) and (type(error).__name__ == "OutOfMemoryError" or says(error, patterns))
