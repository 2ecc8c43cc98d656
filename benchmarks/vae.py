"""Times the VAE nodes beside ComfyUI's own, in one run, and prints Markdown tables.

python benchmarks/vae.py [--cpu] [--quick] [--tiled] [--profile] [--minutes N] [PART OF A CASE'S NAME ...]
"""

from __future__ import annotations

import argparse
import functools
import gc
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
NAMES = {"sd": "SD", "flux": "Flux", "flux2": "Flux 2", "qwen21": "Qwen-Image 2.1", "ltx": "LTX-Video"}
NAMES |= {"wan21": "Wan 2.1", "wan22": "Wan 2.2", "hunyuan": "HunyuanVideo", "hunyuan15": "HunyuanVideo 1.5"}


class Case(NamedTuple):
    family: str  # a builder in tests/support/vaes.py
    width: int
    height: int
    frames: int = 1
    budgets: tuple[int, ...] = (0,)  # MiB
    batch: int = 1
    encode: bool = False

    @property
    def name(self) -> str:
        size = f"{self.width}x{self.height}" + f"x{self.frames}" * (self.frames > 1)
        notes = f", batch of {self.batch}" * (self.batch > 1)
        family = "Qwen-Image" if (self.family, self.frames) == ("wan21", 1) else NAMES[self.family]
        return f"{'Encode ' * self.encode}{family} {size}{notes}"


GPU_CASES = {
    "Main cases": (
        Case("sd", 1024, 1024, budgets=(0, 877)),
        Case("flux", 1024, 1024),
        Case("sd", 2560, 1440, budgets=(0, 1500)),
        Case("sd", 3840, 2160, budgets=(0, 2048)),
        Case("wan21", 1328, 1328),
        Case("qwen21", 2048, 2048, budgets=(0, 2048)),
        Case("wan21", 832, 480, 81),
        Case("wan21", 1280, 720, 81, budgets=(8192, 2048)),
    ),
    "Other pictures": (
        Case("sd", 2048, 2048),
        Case("sd", 1000, 1496),
        Case("sd", 512, 512),
        Case("sd", 512, 512, batch=8),
        Case("sd", 64, 64),
        Case("flux2", 1024, 1024),
        Case("qwen21", 1024, 1024),
    ),
    "Encoding": (
        Case("sd", 1024, 1024, budgets=(0, 640), encode=True),
        Case("qwen21", 1024, 1024, encode=True),
        Case("wan21", 832, 480, 81, budgets=(0, 1200), encode=True),
    ),
    "Other videos": (
        Case("ltx", 1280, 704, 121, budgets=(0, 3072)),
        Case("wan22", 1280, 704, 49, budgets=(0, 3072)),
        Case("hunyuan15", 848, 480, 33),
        Case("hunyuan", 1280, 720, 25, budgets=(0, 8192)),
    ),
}
CPU_CASES = {
    "On the CPU": (
        Case("sd", 512, 512),
        Case("sd", 128, 128, batch=8),
        Case("sd", 200, 328),
        Case("sd", 256, 256, encode=True),
        Case("wan21", 256, 256),
        Case("wan21", 160, 96, 9),
    )
}


class Measure(NamedTuple):
    seconds: float
    first: float  # the first call, with its check, its plan and the kernels that it builds
    reserved: int  # the most that torch's allocator held beyond the weights, in any call
    psnr: float


def measure(call: Callable[[], torch.Tensor], reference: torch.Tensor | None, device: torch.device) -> Measure:
    """The median of the calls after the first: one if that took seconds, and up to nine."""
    backend = torch.get_device_module(device)
    times: list[float] = []
    if on_gpu := device.type != "cpu":
        backend.empty_cache()
        backend.reset_peak_memory_stats()
        before = backend.memory_reserved()
    while len(times) < 2 or (len(times) < 10 and sum(times[1:]) < 0.8):
        result = None
        torch.manual_seed(0)
        start = time.perf_counter()
        result = call()
        backend.synchronize()
        times.append(time.perf_counter() - start)
    assert result is not None
    reserved = backend.max_memory_reserved() - before if on_gpu else 0
    return Measure(statistics.median(times[1:]), times[0], reserved, psnr(result, reference))


def psnr(result: torch.Tensor, reference: torch.Tensor | None) -> float:
    if reference is None or result.shape != reference.shape:
        return math.nan
    error = sum(float((one - other).square().sum()) for one, other in zip(result, reference, strict=True))
    return 10 * math.log10(float(reference.max() - reference.min()) ** 2 * reference.numel() / max(error, 1e-20))


def cell(found: Measure) -> str:
    figures = [f"{found.seconds * 1000:,.{int(found.seconds < 0.1)}f} ms"]
    figures += [f"{found.reserved / MiB:,.0f} MiB"] * (found.reserved > 0) + [f"{found.psnr:.1f} dB"] * (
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
    import comfy.model_management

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
    comfy.model_management.unload_all_models()  # so that no holes between weights take a job's tensors
    vae.first_stage_model.cpu()
    gc.collect()
    comfy.model_management.soft_empty_cache()
    comfy.model_management.load_models_gpu([vae.patcher])
    theirs = measure(lambda: stock(vae), reference, device)
    others = [cell(theirs), *([cell(measure(tiled, reference, device))] if options.tiled else [])]
    for budget in case.budgets:
        ours = measure(functools.partial(safe, budget), reference, device)
        row = (case.name, f"{budget:,} MiB" if budget else "automatic", *others, cell(ours))
        firsts = f"{theirs.first:.2f} s, {ours.first:.2f} s"
        print("|", " | ".join(row), f"| **{theirs.seconds / ours.seconds:.2f}** | {firsts} |", flush=True)
        if options.profile:
            profile(functools.partial(safe, budget))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--cpu", action="store_true", help="smaller cases, in fp32")
    parser.add_argument("--quick", action="store_true", help="without the fp32 reference")
    parser.add_argument("--tiled", action="store_true", help="with ComfyUI's tiled node")
    parser.add_argument("--minutes", type=float, default=3.5, help="start no case after so long")
    parser.add_argument("--profile", action="store_true", help="list the safe node's slowest kernels")
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    workbench.import_pack(cpu=options.cpu)
    import comfy.model_management
    from comfyui_version import __version__ as version

    device = comfy.model_management.get_torch_device()
    print(f"{comfy.model_management.get_torch_device_name(device)}, torch {torch.__version__}, ComfyUI {version}")
    columns = ["Case", "Budget", "ComfyUI", *["ComfyUI, tiled"] * options.tiled, "XPU Safe", "Speed-up"]
    for title, cases in (CPU_CASES if options.cpu else GPU_CASES).items():
        chosen = [case for case in cases if not options.cases or any(part in case.name for part in options.cases)]
        if chosen:
            print(f"\n### {title}\n\n| {' | '.join(columns)} | First call: ComfyUI, XPU Safe |")
            print("|---" * (len(columns) + 1) + "|")
        for case in chosen:
            if time.monotonic() > deadline:
                print(f"| {case.name} | not run: out of time |")
                continue
            with torch.inference_mode():
                run_case(case, options, device)


if __name__ == "__main__":
    main()
