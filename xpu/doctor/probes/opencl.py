"""Looks for Intel's OpenCL GPU driver, through which oneDNN compiles even on Level Zero. Runs in a child process."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_size_t, c_uint32, c_uint64, c_void_p, sizeof
from typing import Any

from .level_zero import INTEL

TYPE_GPU, VENDOR_ID, DRIVER_VERSION = 4, 0x1001, 0x102D


def answer() -> dict[str, Any]:
    try:
        loader = ctypes.CDLL("OpenCL.dll" if sys.platform == "win32" else "libOpenCL.so.1")
    except OSError:
        return {"driver": None}
    platforms = (c_void_p * 32)()
    loader.clGetPlatformIDs(len(platforms), platforms, None)
    for platform in filter(None, platforms):
        device, vendor, version = c_void_p(), c_uint32(), ctypes.create_string_buffer(256)
        if loader.clGetDeviceIDs(c_void_p(platform), c_uint64(TYPE_GPU), 1, byref(device), None):
            continue
        loader.clGetDeviceInfo(device, VENDOR_ID, c_size_t(sizeof(vendor)), byref(vendor), None)
        if vendor.value == INTEL:
            loader.clGetDeviceInfo(device, DRIVER_VERSION, c_size_t(sizeof(version)), version, None)
            return {"driver": version.value.decode(errors="replace")}
    return {"driver": None}
