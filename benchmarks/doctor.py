"""Times the doctor through its command line, and the start-up script: `python benchmarks/doctor.py`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))

import rig
import workbench

RUNS = 5
START = "pytorch version: 2.8.0+xpu\nDevice: xpu:0 Intel(R) Arc(TM) B580 Graphics\n"
FAILURE = (
    "Traceback (most recent call last):\n"
    + '  File "C:\\ComfyUI\\custom_nodes\\Pack\\nodes.py", line 7, in run\n    step()\n' * 30
    + "RuntimeError: Native API returns: 20 (UR_RESULT_ERROR_DEVICE_LOST)\n"
)
PROGRESS = "[2026-03-01 10:00:00.123] \x1b[32m[INFO]\x1b[0m  45%|████▌     | 9/20 [00:04<00:05,  2.1it/s]\r\n"
# What ComfyUI has imported by the time it runs the script.
PRESTARTUP = (
    "import folder_paths, app.logger, app.assets.seeder, runpy, sys, time; began = time.perf_counter()\n"
    "runpy.run_path(sys.argv[1]); print(time.perf_counter() - began)"
)


def doctor(*arguments: str | Path, env: dict[str, str] | None = None) -> float:
    times = []
    for _ in range(RUNS):
        began = time.perf_counter()
        command = [sys.executable, workbench.PACK / "doctor.py", *arguments]
        subprocess.run(command, env=os.environ | (env or {}), capture_output=True)
        times.append(time.perf_counter() - began)
    return min(times)


def prestartup(env: dict[str, str]) -> float:
    command = [sys.executable, "-c", PRESTARTUP, str(workbench.PACK / "prestartup_script.py")]
    runs = (
        subprocess.run(command, cwd=workbench.comfyui(), env=os.environ | env, capture_output=True) for _ in range(RUNS)
    )
    return min(float(run.stdout) for run in runs)


def main(scratch: Path) -> None:
    os.environ["XPU_SAFE_HOME"] = str(scratch)
    b580 = rig.environment("b580", xpu_torch=True)
    print(f"start-up script, no Intel GPU: {prestartup({}):.3f} s")
    print(f"start-up script, simulated B580, a repair: {prestartup(b580 | {'ONEAPI_DEVICE_SELECTOR': 'gpu'}):.3f} s")
    print(f"report, no Intel GPU: {doctor():.2f} s")
    print(f"report, simulated B580: {doctor(env=b580):.2f} s")
    logs = {
        "3 kB": (FAILURE, 3_000, "utf-8"),
        "10 MB of progress bars": (PROGRESS, 10**7, "utf-8"),
        "10 MB of tracebacks": (FAILURE, 10**7, "utf-8"),
        "10 MB in UTF-16": (FAILURE + PROGRESS * 50, 10**7, "utf-16"),
        "10 MB of one error": ("UR error ", 10**7, "utf-8"),
        "30 MB": (FAILURE + PROGRESS * 50, 3 * 10**7, "utf-8"),
        "200 MB, refused": (PROGRESS, 2 * 10**8, "utf-8"),
    }
    for name, (piece, size, encoding) in logs.items():
        (scratch / "log").write_bytes((START + piece * (size // len(piece.encode(encoding)))).encode(encoding))
        print(f"log, {name}: {doctor('--log', scratch / 'log'):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
