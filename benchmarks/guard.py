"""What the guard and the NaN check add to a sampling step, in ComfyUI's KSampler on seeded models.

python benchmarks/guard.py          on ComfyUI's GPU; the Flux-size model takes 24 GB
python benchmarks/guard.py --tiny   a short run on the CPU
"""

from __future__ import annotations

import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch

PACK = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(PACK / "scripts"), str(PACK / "tests")]
import workbench  # noqa: E402

TINY = "--tiny" in sys.argv
workbench.import_pack(cpu=TINY)

import comfy.model_management  # noqa: E402
import comfy.sample  # noqa: E402

from support import diffusion  # noqa: E402
from xpu_safe.nodes.host import lifecycle  # noqa: E402
from xpu_safe.xpu import events  # noqa: E402
from xpu_safe.xpu.device import accelerator, gpus  # noqa: E402
from xpu_safe.xpu.guard import rules  # noqa: E402

DEVICE = comfy.model_management.get_torch_device()
B580 = gpus.by_pci_id(0xE20B)
SD15, FLUX = (diffusion.unet, torch.float16, 77, 7.0), (diffusion.flux, torch.bfloat16, 512, 1.0)
# Name: model, dtype, text tokens, CFG, latent, pairs of blocks, and the torch whose rules for a B580 apply.
CASES = {
    "SD1.5-size UNet, 512², CFG": (*SD15, (1, 4, 64, 64), 60, (2, 11)),
    "SD1.5-size UNet, 512², CFG, batch 8": (*SD15, (8, 4, 64, 64), 12, (2, 11)),
    "Flux-size transformer, 1024²": (*FLUX, (1, 16, 128, 128), 8, (2, 11)),
    "SD1.5-size UNet, 512², CFG, with torch 2.8's rules": (*SD15, (1, 4, 64, 64), 12, (2, 8)),
}
BLOCK = 3  # steps between switches; the first of each pays for the switch and is left out


def step_times(model: Any, shape: tuple[int, ...], tokens: int, cfg: float, pairs: int) -> dict[str, list[float]]:
    """One run that switches the guard every few steps, so that drift in the machine's speed hits both alike."""
    times: dict[str, list[float]] = {"off": [], "on": []}
    start = 0.0

    def after_step(step: int, *_: object) -> None:
        nonlocal start
        block, place = divmod(step, BLOCK)
        last = place == BLOCK - 1
        if place == 0 or last:
            accelerator.synchronize(DEVICE)
        if place == 0:
            start = time.perf_counter()
        elif last:
            times[os.environ["XPU_SAFE_GUARD"]].append((time.perf_counter() - start) / (BLOCK - 1))
            set_guard("off" if block % 2 else "on")

    set_guard("off")
    text, latent = diffusion.conditioning(model, tokens), torch.zeros(shape)
    noise, steps = comfy.sample.prepare_noise(latent, 0), pairs * 2 * BLOCK
    comfy.sample.sample(
        model, noise, steps, cfg, "euler", "normal", text, text, latent, callback=after_step, disable_pbar=True
    )
    return times


def set_guard(choice: str) -> None:
    os.environ["XPU_SAFE_GUARD"] = choice
    lifecycle.refresh()


@torch.inference_mode()
def main() -> None:
    print(
        f"{accelerator.fingerprint(DEVICE)}: medians; the cost is that of neighbouring steps, with its 95% interval\n"
    )
    print("| Model | Step, guard off | Step, guard on | Cost |\n|---|---|---|---|")
    for name, (build, dtype, tokens, cfg, shape, pairs, version) in CASES.items():
        model = build() if TINY else build(full=True, dtype=dtype, device=DEVICE)
        events.clear()
        with mock.patch.object(rules, "for_device") as in_force:
            in_force.return_value = rules.select(version, B580, intel=True, worst_case=False)
            times = step_times(model, (*shape[:2], 8, 8) if TINY else shape, tokens, cfg, pairs)
        costs = sorted(on / off - 1 for off, on in zip(times["off"][1:], times["on"][1:], strict=True))
        margin = max(0, round(len(costs) / 2 - len(costs) ** 0.5) - 1)
        off, on = (statistics.median(times[choice]) * 1e3 for choice in ("off", "on"))
        cost = f"{statistics.median(costs):+.2%} ({costs[margin]:+.2%} to {costs[-1 - margin]:+.2%})"
        print(f"| {name} | {off:.2f} ms | {on:.2f} ms | {cost} |")
        expected = {"guard", "reroute"} if version == (2, 8) else {"guard"}
        assert {event.kind for event in events.recent()} <= expected, "a call was rerouted or redone"


if __name__ == "__main__":
    main()
