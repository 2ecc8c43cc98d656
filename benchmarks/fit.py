"""Sampling on an NVIDIA GPU that acts as a small Arc, through KSampler, beside stock ComfyUI.

python benchmarks/fit.py [wan] [longest] [families] [error] [alternating]     all of them take about five minutes

Only `wan` runs a whole model. The others run a few blocks, beside idle weights that make up the model's real size.
"""

from __future__ import annotations

import gc
import itertools
import sys
import time
from typing import Any, NamedTuple

import as_intel
import comfy.model_management as management
import torch
from as_intel import DEVICE, GiB

from support import networks, quantised
from xpu_safe.xpu import events

RAM = torch.device("cpu")
VIDEO = (1280, 720, 81)


class Job(NamedTuple):
    latent: torch.Tensor | None  # None if it ran out of memory
    seconds: float
    step: float  # the last one's seconds
    failed_allocations: int
    reserved: float
    said: str

    def __str__(self) -> str:
        outcome = "out of memory" if self.latent is None else f"{self.step:.2f} s a step"
        return f"{outcome} | {self.failed_allocations} | {self.reserved:.1f} GiB | {self.said}"


def build(family: str, kind: str | None, blocks: int | None = None, size: float = 0, **options: Any) -> Any:
    model = networks.build(family, True, blocks, device=DEVICE, **{"dtype": torch.bfloat16} | options)
    model = quantised.quantise(model, kind) if kind else model
    model.model.to(RAM)
    model.model.device = model.offload_device = RAM
    return networks.with_idle_weights(model, size)


def job(model: Any, guard: str, *size: int, steps: int = 2) -> Job:
    as_intel.guard(guard)
    events.clear()
    marks = []

    def mark(apply_model: Any, call: dict[str, Any]) -> torch.Tensor:
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
        return apply_model(call["input"], call["timestep"], **call["c"])

    model.set_model_unet_function_wrapper(mark)
    torch.cuda.reset_peak_memory_stats()
    failed, start = torch.cuda.memory_stats()["num_ooms"], time.perf_counter()
    try:
        latent = networks.sample(model, *size, steps=steps)
    except torch.OutOfMemoryError:
        latent = None
    end, stats = time.perf_counter(), torch.cuda.memory_stats()
    if latent is None:
        gc.collect()
        management.unload_all_models()
        torch.cuda.empty_cache()
    said = " ".join(event.message for event in events.recent() if "fit" in event.kind)
    reserved = stats["reserved_bytes.all.peak"] / GiB
    return Job(latent, end - start, end - marks[-1], stats["num_ooms"] - failed, reserved, said)


def wan() -> None:
    model = build("Wan", "fp8")
    print(
        "| Card | Guard | Wan 14B fp8, 720p, 81 frames | Failed allocations | Reserved | Sidebar |\n" + "|---" * 6 + "|"
    )
    job(model, "off", 256, 256, 5)
    print(f"| whole GPU | off | {job(model, 'off', *VIDEO, steps=1)} |")
    print(f"| whole GPU | on | {job(model, 'on', *VIDEO)} |")
    as_intel.guard("off")
    for size in (12, 8):
        with as_intel.card(size):
            for guard in ("off", "on"):
                print(f"| {size} GiB | {guard} | {job(model, guard, *VIDEO)} |")


def longest() -> None:
    model = build("Wan", "fp8", 2, 13.3)
    with as_intel.card(12):
        for guard, first, stride in (("off", 45, 4), ("on", 137, 8)):
            for frames in itertools.count(first, stride):
                if (done := job(model, guard, 1280, 720, frames)).latent is None or "What would fit" in done.said:
                    break
                best = f"{frames} frames, {done}"
            print(f"Longest at 720p on 12 GiB with no warning, guard {guard}: {best if frames > first else 'shorter'}")
            print(f"  {frames} frames: {done}")


def families() -> None:
    print("| Model | Size | Guard | A few blocks | Failed allocations | Reserved | Sidebar |\n" + "|---" * 7 + "|")
    models = {
        family: build(family, kind, 2, size)
        for family, (kind, size, _) in networks.TOO_LARGE.items()
        if family != "Wan"
    }
    with as_intel.card(12):
        for (family, model), guard in itertools.product(models.items(), ("off", "on")):
            size = networks.TOO_LARGE[family][2]
            print(f"| {family} | {size} | {guard} | {job(model, guard, *size)} |")


def error() -> None:
    size, model = (832, 480, 81), build("Wan", None, 2)
    wide = build("Wan", None, 2, dtype=torch.float32)
    wide.model.load_state_dict(model.model.state_dict())
    exact, stock = (job(x, "off", *size, steps=1).latent for x in (wide, model))
    with as_intel.card(5.5):
        split = job(model, "on", *size, steps=1)
    assert exact is not None and "pieces" in split.said, split
    errors = [f"{((x - exact).norm() / exact.norm()).item():.6f}" for x in (stock, split.latent)]
    print(f"Error against fp32: stock {errors[0]}, split {errors[1]}")


def alternating() -> None:
    models = [build("Wan", "fp8", 1, 13.3) for _ in range(2)]
    with as_intel.card(12):
        jobs = [job(models[number % 2], "on", *VIDEO) for number in range(10)]
    print("Ten jobs on two models, seconds:", *(f"{one.seconds:.2f}" for one in jobs))
    print("  failed allocations:", sum(one.failed_allocations for one in jobs), "| last:", jobs[-1])


@torch.inference_mode()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for part in (wan, longest, families, error, alternating):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            print()
            part()
            management.unload_all_models()


if __name__ == "__main__":
    main()
