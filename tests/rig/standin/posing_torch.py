"""torch.xpu, with the GPUs that the real SYCL runtime lists, and the CPU doing their arithmetic.

RIG_FAULT lists defects to act out, separated by commas. None touches float64, the self-test's reference.
"""

import collections
import ctypes
import json
import os
import signal
import time
from types import SimpleNamespace

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

FAULTS = os.environ.get("RIG_FAULT", "").split(",")
KEYS = os.environ["RIG_GPUS"].split(",")
INTEGRATED = ("uhd770", "mtl", "lnl")

sycl = ctypes.CDLL(os.environ["RIG_SYCL_GPUS"])
sycl.sycl_gpus.restype = ctypes.c_char_p
listed = json.loads(sycl.sycl_gpus()) or []
places = [place for place in listed if KEYS[place] not in INTEGRATED] or listed
calls = collections.Counter()


def init():
    if not places:
        raise RuntimeError("No XPU devices are available.")


def properties(device=0):
    init()
    place = places[torch.device(device).index or 0 if not isinstance(device, int) else device]
    return SimpleNamespace(
        name=f"Simulated {KEYS[place].upper()}",
        uuid=f"{place + 1:02x}000000-0000-0000-0000-000000000000",
        driver_version="1.3." + os.environ.get("RIG_DRIVER_BUILD", "39395"),
        total_memory=12 * 2**30,
        has_bfloat16_conversions=KEYS[place] != "uhd770",
    )


def free_and_total(device):
    if KEYS[places[0]] in INTEGRATED:
        raise RuntimeError("The device doesn't support querying the available free memory.")
    return 11 * 2**30, 12 * 2**30


def on_cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("xpu") else value


def act_out(function, x, result, args):
    if function.__name__ == "cpu":
        torch.xpu.synchronize()
    attends = function is functional.scaled_dot_product_attention
    calls[function, x.dtype, x.shape] += 1
    if "no-opencl" in FAULTS and function.__name__ in ("matmul", "__matmul__"):
        raise RuntimeError("could not create an engine")
    if "block2d" in FAULTS and attends and x.shape[-1] == 384 and x.dtype != torch.float32:
        os.write(1, b"1:4014:1: error: no matching function for call to 'block2d_load'\n")
    if "nan-once" in FAULTS and attends and x.shape[-1] == 64 and calls[function, x.dtype, x.shape] == 1:
        return result * torch.nan
    if "full" in FAULTS and attends and x.shape[-1] == 512:
        raise torch.OutOfMemoryError("XPU out of memory. Tried to allocate 2.00 GiB.")
    if "attention-crash" in FAULTS and attends and x.shape[-1] == 40 and x.dtype == torch.float16:
        os.kill(os.getpid(), signal.SIGSEGV)
    if "slow" in FAULTS and attends:
        time.sleep(600)
    if "bf16" in FAULTS and x.dtype == torch.bfloat16 and function is functional.silu:
        raise RuntimeError("level_zero backend failed with error: 41 (UR_RESULT_ERROR_PROGRAM_BUILD_FAILURE)")
    if "strided" in FAULTS and function.__name__ == "sum" and not x.is_contiguous():
        return result / 2
    if "fp8" in FAULTS and function.__name__ == "to" and torch.float8_e4m3fn in args:
        return torch.where(x.signbit() & (x == 0), torch.nan, x).to(torch.float8_e4m3fn)
    if "lost-work" in FAULTS and function.__name__ == "add_":
        calls["queued"] += 1
        result.view(-1)[-1] -= int(calls["queued"] > 1)
    return result


class CpuAsXpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.device:
            return function(*args, **(kwargs or {}))
        result = function(*map(on_cpu, args), **{name: on_cpu(value) for name, value in (kwargs or {}).items()})
        if FAULTS != [""] and args and isinstance(args[0], torch.Tensor) and args[0].dtype != torch.float64:
            return act_out(function, args[0], result, args[1:])
        return result


torch.version.xpu, torch.version.cuda = "20260100", None
torch.__version__ = type(torch.__version__)(torch.__version__.split("+")[0] + "+xpu")
torch.xpu.init = init
torch.xpu.mem_get_info = free_and_total
torch.xpu.device_count = lambda: len(places)
torch.xpu.get_device_properties = properties
torch.xpu.synchronize = lambda device=None: calls.pop("queued", None)
CpuAsXpu().__enter__()
