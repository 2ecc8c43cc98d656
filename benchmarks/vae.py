"""Times the VAE nodes beside ComfyUI's own, in one run, and prints a Markdown table.

python benchmarks/vae.py [--cpu] [--quick] [--profile] [PART OF A CASE'S NAME ...]
"""

from __future__ import annotations

import argparse
import functools
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("scripts", "tests")]
import workbench  # noqa: E402

MiB = 2**20


class Case(NamedTuple):
    family: str  # a builder in tests/support/vaes.py
    width: int
    height: int
    frames: int = 1
    budgets: tuple[float, ...] = (0,)  # MiB, or below 1 a share of stock's peak
    batch: int = 1
    encode: bool = False
    fallback: bool = False  # as if no family knew it

    @property
    def name(self) -> str:
        size = f"{self.width}x{self.height}" + f"x{self.frames}" * (self.frames > 1)
        notes = f", batch of {self.batch}" * (self.batch > 1) + ", fallback" * self.fallback
        return f"{'encode ' * self.encode}{self.family} {size}{notes}"


GPU_CASES = (
    Case("sd", 1024, 1024, budgets=(0, 0.4)),
    Case("sd", 2048, 2048, budgets=(0, 0.4)),
    Case("sd", 3840, 2160, budgets=(0, 2048)),
    Case("sd", 512, 512),
    Case("sd", 512, 512, batch=8),
    Case("sd", 1000, 1496),
    Case("sd", 64, 64),
    Case("sd", 128, 128, batch=64),
    Case("sd", 6144, 512),
    Case("sd", 1024, 1024, fallback=True),
    Case("sd", 1024, 1024, budgets=(0, 0.5), encode=True),
    Case("flux", 1024, 1024, budgets=(0, 0.4)),
    Case("flux", 2048, 2048, budgets=(0, 0.4)),
    Case("flux2", 1024, 1024),
    Case("wan21", 1328, 1328),
    Case("wan21", 832, 480, 81, budgets=(0, 0.5)),
    Case("wan21", 1280, 720, 81, budgets=(0, 1536)),
    Case("wan21", 424, 744, 33),
    Case("wan21", 832, 480, 33, fallback=True),
    Case("wan21", 832, 480, 81, budgets=(0, 0.5), encode=True),
    Case("wan22", 1280, 704, 121, budgets=(0, 1792)),
    Case("ltx", 1280, 704, 121, budgets=(0, 3072)),
    Case("hunyuan", 1280, 720, 65, budgets=(0, 8192)),
    Case("hunyuan15", 848, 480, 61),
)
CPU_CASES = (
    Case("sd", 512, 512),
    Case("sd", 128, 128, batch=8),
    Case("sd", 200, 328),
    Case("sd", 256, 256, encode=True),
    Case("wan21", 256, 256),
    Case("wan21", 160, 96, 9),
)


class Measure(NamedTuple):
    seconds: float
    first: float  # the first call, with its check, its plan and the kernels that it builds
    peak: int
    psnr: float


def measure(call: Callable[[], torch.Tensor], reference: torch.Tensor | None, device: torch.device) -> Measure:
    """The median of the calls after the first: one if that took seconds, and up to nine."""
    backend = torch.get_device_module(device)
    times: list[float] = []
    peak = 0
    while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 1.5):
        result = None
        torch.manual_seed(0)
        if device.type != "cpu":
            backend.reset_peak_memory_stats()
            before = backend.memory_allocated()
        start = time.perf_counter()
        result = call()
        backend.synchronize()
        times.append(time.perf_counter() - start)
        if device.type != "cpu":
            peak = backend.max_memory_allocated() - before
    assert result is not None
    return Measure(statistics.median(times[1:]), times[0], peak, psnr(result, reference))


def psnr(result: torch.Tensor, reference: torch.Tensor | None) -> float:
    if reference is None or result.shape != reference.shape:
        return math.nan
    error = sum(float((one - other).square().sum()) for one, other in zip(result, reference, strict=True))
    return 10 * math.log10(float(reference.max() - reference.min()) ** 2 * reference.numel() / max(error, 1e-20))


def cell(found: Measure | None) -> str:
    if found is None:
        return "-"
    figures = [f"{found.seconds * 1000:,.{int(found.seconds < 0.1)}f} ms"]
    figures += [f"{found.peak / MiB:,.0f} MiB"] * (found.peak > 0) + [f"{found.psnr:.1f} dB"] * (
        not math.isnan(found.psnr)
    )
    return ", ".join(figures)


def profile(call: Callable[[], torch.Tensor]) -> None:
    with torch.profiler.profile() as trace:
        call()
    kernels = [event for event in trace.key_averages() if event.device_type.name != "CPU"]
    print(f"  device time {sum(event.device_time_total for event in kernels) / 1000:.1f} ms")
    for event in sorted(kernels, key=lambda event: -event.device_time_total)[:14]:
        name = event.key.replace("at::native::", "").replace("(anonymous namespace)::", "")
        print(f"  {event.device_time_total / 1000:8.1f} ms {event.count:6} {name[:150]}")


@functools.lru_cache(maxsize=2)
def build(family: str, dtype: torch.dtype, device: torch.device) -> Any:
    from support import vaes

    vae = getattr(vaes, family)(full=True, dtype=dtype, device=str(device))
    if family == "ltx":  # fp32 and bf16 draw different noise from one seed
        vae.first_stage_model.decode_noise_scale = 0.0
    return vae


def run_case(case: Case, options: argparse.Namespace, device: torch.device) -> None:
    import nodes
    from support import vaes
    from xpu_safe.nodes.vae import XPUSafeVAEDecode, XPUSafeVAEEncode

    vae = build(case.family, torch.float32 if options.cpu else torch.bfloat16, device)
    if case.encode:
        size = (case.batch * case.frames, case.height, case.width, 3)
        pixels = torch.rand(size, generator=torch.Generator().manual_seed(0))

        def stock(vae: Any) -> torch.Tensor:
            return nodes.VAEEncode().encode(vae, pixels)[0]["samples"]

        def tiled() -> torch.Tensor:
            return nodes.VAEEncodeTiled().encode(vae, pixels, 512, 64)[0]["samples"]

        def safe(budget: int) -> torch.Tensor:
            return XPUSafeVAEEncode.execute(pixels, vae, budget)[0]["samples"]
    else:
        scale, frames = (
            vae.spacial_compression_decode(),
            (case.frames - 1) // (vae.temporal_compression_decode() or 1) + 1,
        )
        samples = {"samples": vaes.latent(vae, case.height // scale, case.width // scale, frames, case.batch)}

        def stock(vae: Any) -> torch.Tensor:
            return nodes.VAEDecode().decode(vae, samples)[0]

        def tiled() -> torch.Tensor:
            return nodes.VAEDecodeTiled().decode(vae, samples, 512)[0]

        def safe(budget: int) -> torch.Tensor:
            return XPUSafeVAEDecode.execute(samples, vae, budget)[0]

    reference = None if options.quick else stock(build(case.family, torch.float32, device))
    theirs = measure(lambda: stock(vae), reference, device)
    tiles = None if options.quick or options.cpu or case.fallback else measure(tiled, reference, device)
    hook = vae.first_stage_model.register_forward_hook(lambda *_: None) if case.fallback else None
    for budget in case.budgets:
        megabytes = int(budget * theirs.peak / MiB if budget < 1 else budget)
        ours = measure(functools.partial(safe, megabytes), reference, device)
        row = (case.name, f"{megabytes:,} MiB" if megabytes else "automatic", cell(theirs), cell(tiles), cell(ours))
        firsts = f"{theirs.first:.2f} s, {ours.first:.2f} s"
        print("|", " | ".join(row), f"| **{theirs.seconds / ours.seconds:.2f}** | {firsts} |", flush=True)
        if options.profile:
            profile(functools.partial(safe, megabytes))
    if hook:
        hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--cpu", action="store_true", help="smaller cases, in fp32")
    parser.add_argument("--quick", action="store_true", help="without the tiled node and the fp32 reference")
    parser.add_argument("--profile", action="store_true", help="list the safe node's slowest kernels")
    options = parser.parse_args()
    workbench.import_pack(cpu=options.cpu)
    import comfy.model_management

    device = comfy.model_management.get_torch_device()
    print(f"{comfy.model_management.get_torch_device_name(device)}, torch {torch.__version__}\n")
    print("| Case | Budget | ComfyUI | ComfyUI, tiled | XPU Safe | Speed-up | First call: ComfyUI, XPU Safe |")
    print("|---" * 7 + "|")
    with torch.inference_mode():
        for case in CPU_CASES if options.cpu else GPU_CASES:
            if not options.cases or any(part in case.name for part in options.cases):
                run_case(case, options, device)


if __name__ == "__main__":
    main()
