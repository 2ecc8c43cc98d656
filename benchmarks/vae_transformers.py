"""Decodes MiniMax H3 and LTX-2.5 beside ComfyUI's own code, and prints a Markdown table.

python benchmarks/vae_transformers.py [--long] [--count]

ComfyUI runs as on an Intel GPU: with comfy-kitchen's eager back end, and torch's own choice of attention kernel.
"""

from __future__ import annotations

import argparse
import copy
import functools
import importlib.util
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("scripts", "tests")]
import workbench  # noqa: E402

MiB = 2**20
LTX = "comfy.ldm.lightricks.vae.na_diffusion_decoder"
# Latent frames, rows and columns, and budgets in MB. The second of each pair is a template's length.
CASES = {
    "MiniMax H3": (((7, 48, 84), (0, 640)), ((37, 48, 84), (0,))),
    "LTX-2.5": (((4, 22, 40), (0,)), ((16, 22, 40), (0,))),
}
SMALL_CARD = 7 * 2**30  # an 8 GB card, less the desktop
CORNER = {"MiniMax H3": (7, 16, 28), "LTX-2.5": (3, 4, 4)}  # for the error, since fp32 is slow


def as_on_intel() -> None:
    import comfy.ldm.minimax.vae
    import comfy.ops
    import comfy_kitchen
    from comfy.ldm.modules.attention import attention_pytorch

    for backend in ("cuda", "triton"):
        comfy_kitchen.registry.disable(backend)
    comfy.ops.scaled_dot_product_attention = torch.nn.functional.scaled_dot_product_attention
    comfy.ldm.minimax.vae.optimized_attention = attention_pytorch


def build(name: str, device: torch.device) -> Any:
    from support import transformer_vaes, vaes

    dtype = torch.bfloat16 if name == "LTX-2.5" else torch.float16
    torch.set_default_dtype(dtype)  # converted weights would leave holes, which hide reserved memory
    options = {"full": True, "dtype": dtype, "device": str(device)}
    if name == "LTX-2.5":
        vae = vaes.wrap(lambda _: importlib.import_module(LTX).CausalDiffusionVAE(), **options)
    else:
        vae = transformer_vaes.minimax(**options)
    torch.set_default_dtype(torch.float32)
    return vae


def measure(call: Callable[[], torch.Tensor], device: torch.device, warm: bool = False) -> tuple[float, str]:
    """The second of two calls, unless the model is warm."""
    from xpu_safe.xpu.device import accelerator

    backend = torch.get_device_module(device)
    if not warm:
        call()
    backend.empty_cache()
    backend.reset_peak_memory_stats()
    before, seconds = backend.memory_reserved(), accelerator.seconds(call, device)
    return seconds, f"{seconds:.2f} s, {(backend.max_memory_reserved() - before) / MiB:,.0f} MiB"


def time_decodes(name: str, vae: Any, long: bool) -> None:
    from support import vaes
    from support.engine import last, psnr, safe_decode, stock_decode

    frames, rows, columns = CORNER[name]
    latent, wide = vaes.latent(vae, rows, columns, frames), copy.deepcopy(vae.first_stage_model).float()
    exact = vae.process_output(wide.decode(latent.to(vae.device))).cpu()[0].movedim(0, -1)
    del wide
    theirs, ours = (psnr(decode(vae, latent), exact) for decode in (stock_decode, safe_decode))
    print(f"| {name}, PSNR against fp32 | | {theirs:.1f} dB | {ours:.1f} dB | |", flush=True)
    for (frames, rows, columns), budgets in CASES[name][: 1 + long]:
        latent = vaes.latent(vae, rows, columns, frames)
        stock, theirs = measure(functools.partial(stock_decode, vae, latent), vae.device)
        for budget in budgets:
            safe, ours = measure(functools.partial(safe_decode, vae, latent, budget), vae.device)
            assert last("decode").details["path"] == "planned", last("decode").message
            _, length, height, width, _ = last("decode").details["shape"]
            row = f"{name} {width}x{height}x{length}", f"{budget:,} MB" if budget else "automatic", theirs, ours
            print("|", " | ".join(row), f"| **{stock / safe:.2f}** |", flush=True)
    if long and name == "LTX-2.5":
        time_on_a_small_card(name, vae)


def time_on_a_small_card(name: str, vae: Any) -> None:
    """There ComfyUI's own decode runs out of memory, and falls back to tiles."""
    import comfy.model_management as management

    from support import vaes
    from support.engine import last, safe_decode, stock_decode

    (frames, rows, columns), backend = CASES[name][1][0], torch.get_device_module(vae.device)
    latent = vaes.latent(vae, rows, columns, frames)
    backend.empty_cache()
    backend.set_per_process_memory_fraction(SMALL_CARD / backend.get_device_properties(vae.device).total_memory)
    with mock.patch.object(management, "get_total_memory", return_value=SMALL_CARD):
        safe, ours = measure(functools.partial(safe_decode, vae, latent), vae.device)
        assert last("decode").details["path"] == "planned", last("decode").message
        stock, theirs = measure(functools.partial(stock_decode, vae, latent), vae.device, warm=True)
    backend.set_per_process_memory_fraction(1.0)
    print(f"| the same, on an 8 GB card | automatic | {theirs} | {ours} | **{stock / safe:.2f}** |")


def count(name: str, vae: Any, long: bool) -> None:
    """On `meta`, where comfy-kitchen's operations would be opaque, so its eager functions take their place."""
    import comfy_kitchen
    from comfy_kitchen.backends import eager

    from support.trace import Trace
    from xpu_safe.xpu.kernels import norm
    from xpu_safe.xpu.vae import transformers
    from xpu_safe.xpu.vae.geometry import Shape
    from xpu_safe.xpu.vae.transformers.base import Job

    def mask(axes: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        size = math.prod(len(ends) for _, ends in axes), math.prod(max(ends) for _, ends in axes)
        return torch.empty(1, 1, *size, dtype=dtype, device=device)

    comfy_kitchen.apply_rope_split_half, norm.rms_norm_is_fused = eager.apply_rope_split_half, lambda _: True
    if name == "LTX-2.5":
        comfy_kitchen.na3d, comfy_kitchen.rms_rope_ = eager.na.na3d, eager.rms_rope_
        eager.na._group_mask, eager.rope.check_rope_inplace = mask, lambda *_, **__: None
    model, size = vae.first_stage_model, CASES[name][long][0]
    family, z = transformers.family_of(model), Shape(1, *size, vae.latent_channels)
    latent, result = torch.zeros(z).movedim(-1, 1), torch.empty(y := family.shape(model, z))
    job, step = Job(vae.device, vae.vae_dtype, vae.process_output, lambda _: None), min(family.plans(model, z, 2)).step
    for who, call in (
        ("ComfyUI", lambda: model.decode(latent.to(vae.device, vae.vae_dtype))),
        ("XPU Safe", lambda: transformers.run(family, model, latent, result, step, job)),
    ):
        with mock.patch("torch.Generator", return_value=torch.Generator()), Trace(True, cap=math.inf) as trace:
            call()
        figures = trace.launches, trace.bytes / 1e9, trace.slow_bytes / 1e9, trace.flops / 1e12, len(trace.shapes)
        print(f"| {name} {y.columns}x{y.rows}x{y.frames} | {who} |", *(f"{x:,.0f} |" for x in figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="clips of a template's length")
    parser.add_argument("--count", action="store_true", help="count launches and bytes instead, without a GPU")
    options = parser.parse_args()
    workbench.import_pack(cpu=options.count)
    import comfy.model_management
    from comfyui_version import __version__

    as_on_intel()
    device = torch.device("meta") if options.count else comfy.model_management.get_torch_device()
    if options.count:
        print(
            "| Case | Code | Launches | GB moved | GB not vectorised | TFLOP | Shapes of products |\n"
            + "|---" * 7
            + "|"
        )
    else:
        print(f"{comfy.model_management.get_torch_device_name(device)}, torch {torch.__version__}\n")
        print(f"| Case | Budget | ComfyUI {__version__} | XPU Safe | Speed-up |\n" + "|---" * 5 + "|")
    with torch.inference_mode():
        for name in CASES:
            if name != "LTX-2.5" or importlib.util.find_spec(LTX):
                (count if options.count else time_decodes)(name, build(name, device), options.long)


if __name__ == "__main__":
    main()
