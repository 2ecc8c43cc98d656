"""Simulated Intel GPUs: Intel's real Level Zero loader and SYCL runtime over the fake drivers in tests/rig.

    python scripts/rig.py                                 builds the rig into the workbench
    python scripts/rig.py uhd770,b580 python doctor.py    runs a command beside those GPUs

Linux only. Building needs g++, pip, micromamba and apt. The drivers run no kernels.
"""

from __future__ import annotations

import fcntl
import functools
import hashlib
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import workbench

SOURCES = workbench.PACK / "tests" / "rig"
HOME = workbench.HOME / "rig"
SYCL_VERSION = "2026.1.0"  # the one that torch 2.14 pins
LOADER_VERSION = "1.33.1"


def run(*command: str | Path) -> None:
    subprocess.run(command, cwd=HOME, check=True)


def fetch() -> None:
    pip = (sys.executable, "-m", "pip", "install", "-q", "--ignore-installed")
    run(*pip, "--prefix", "sycl", f"intel-sycl-rt=={SYCL_VERSION}")
    shutil.rmtree(HOME / "conda", ignore_errors=True)
    run("micromamba", "create", "-qyp", HOME / "conda", "-c", "conda-forge", f"level-zero={LOADER_VERSION}", "ocl-icd")
    run("apt-get", "download", "-qq", "libze-dev")
    run("dpkg", "-x", next(HOME.glob("libze-dev_*.deb")), "headers")


def compile_all() -> None:
    library = ("g++", "-std=c++17", "-shared", "-fPIC", "-Iheaders/usr/include", "-isystem", "sycl/include")
    driver = SOURCES / "level_zero_driver.cpp"
    wanted = set(re.findall(r"ze[st]?Get\w+(?=ProcAddrTable)", loader().read_bytes().decode("latin-1")))
    empty = wanted - set(re.findall(r"TABLE\((\w+)", driver.read_text()))
    run(*library, driver, "-o", "level_zero.so", *(f"-Wl,--defsym={name}ProcAddrTable=empty_table" for name in empty))
    run(*library, SOURCES / "opencl_driver.cpp", "-o", "opencl.so")
    runtime = HOME / "sycl" / "lib"
    run(
        *library,
        "-w",
        SOURCES / "sycl_gpus.cpp",
        "-o",
        "sycl_gpus.so",
        f"-L{runtime}",
        f"-Wl,-rpath,{runtime}",
        "-lsycl",
    )


def loader() -> Path:
    return HOME / "conda" / "lib" / "libze_loader.so.1"


@functools.cache
def build() -> None:
    """Does only what is missing or out of date."""
    HOME.mkdir(parents=True, exist_ok=True)
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]*")))).hexdigest()
    with (HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for step, state in ((fetch, f"{SYCL_VERSION} {LOADER_VERSION}"), (compile_all, SYCL_VERSION + sources)):
            stamp = HOME / f"{step.__name__}.done"
            if not stamp.exists() or stamp.read_text() != state:
                step()
                stamp.write_text(state)
        metadata = HOME / "site" / "torch-0.dist-info" / "METADATA"
        metadata.parent.mkdir(parents=True, exist_ok=True)
        version = importlib.metadata.version("torch").split("+")[0]
        content = f"Name: torch\nVersion: {version}+xpu\nRequires-Dist: intel-sycl-rt=={SYCL_VERSION}\n"
        if not metadata.exists() or metadata.read_text() != content:
            metadata.write_text(content)


def environment(*gpus: str, xpu_torch: bool = False, opencl: bool = True, fault: str = "") -> dict[str, str]:
    """Variables that put `gpus` (see tests/rig/gpus.h) in a process's sight.

    With `xpu_torch`, torch poses as an XPU build to the pack's probes, and ComfyUI stays on the CPU without a flag.
    """
    build()
    variables = {
        "RIG_GPUS": ",".join(gpus),
        "RIG_FAULT": fault,
        "RIG_SYCL_GPUS": str(HOME / "sycl_gpus.so"),
        "LD_LIBRARY_PATH": str(loader().parent),
        "ZE_ENABLE_ALT_DRIVERS": str(HOME / "level_zero.so"),
        "OCL_ICD_VENDORS": str(HOME / "opencl.so") if opencl else "none.icd",
    }
    if xpu_torch:
        folders = (SOURCES / "standin", HOME / "site", *HOME.glob("sycl/lib/python*/site-packages"))
        variables["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    return variables


def sycl_gpus(selector: str | None, *gpus: str) -> list[int] | None:
    """The places in `gpus` of those that the real SYCL runtime lists under `selector`; None where it throws."""
    variables = environment(*gpus) | ({} if selector is None else {"ONEAPI_DEVICE_SELECTOR": selector})
    ask = "from ctypes import *; import sys; f = CDLL(sys.argv[1]).sycl_gpus; f.restype = c_char_p; print(f().decode())"
    command = (sys.executable, "-S", "-c", ask, variables["RIG_SYCL_GPUS"])
    output = subprocess.run(command, env=variables, capture_output=True, text=True).stdout
    return json.loads(output.splitlines()[-1]) if output else None


if __name__ == "__main__":
    build()
    if len(sys.argv) > 2:
        os.execvpe(sys.argv[2], sys.argv[2:], {**environment(*sys.argv[1].split(","), xpu_torch=True), **os.environ})
