"""Fast sampling beside stock ComfyUI acting as on Intel, through KSampler, on seeded models of full width.

python benchmarks/sampling.py [TABLE ...]   on an NVIDIA GPU with 80 GB; by default all of TABLES
python benchmarks/sampling.py --tiny        narrow models on the CPU, which only shows that it runs
"""

from __future__ import annotations

import contextlib
import functools
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import as_intel
import comfy.ops
import comfy.sd
import comfy.utils
import latent_preview
import torch
from as_intel import DEVICE, TINY, management
from comfy.text_encoders import llama
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import networks, quantised
from support.seeded import fill
from xpu_safe.nodes.host import compatibility
from xpu_safe.xpu import events
from xpu_safe.xpu.device import accelerator
from xpu_safe.xpu.kernels import norm
from xpu_safe.xpu.sampling import dry_run

# Blocks of each model. Flux has twice as many single blocks besides, and Z-Image four that refine its inputs.
BLOCKS = {"Flux": 4, "Z-Image": 8, "Qwen-Image": 8, "Wan": 2, "SDXL": None, "LTX-2": 2, "MiniMax H3": 2}
PICTURES = ("Flux", "Z-Image", "Qwen-Image")
SIDES = (1024, 768)
STEPS = 2 if TINY else 7  # the first builds kernels and loads the model; of the rest, the fastest counts
REBUILT = "int8 ConvRot, rebuilt"  # on each call, as late core does on Intel
MiB = 2**20
FREE = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "lift_fresh"}


class Traffic(TorchDispatchMode):
    """Adds up what each kernel reads and writes. A wrapper, such as comfy-kitchen's operations, is looked into."""

    bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if dry_run.has_wrapper(types):
            return NotImplemented
        if "attention" not in name and (inner := dry_run.inner_kernel(func, DEVICE.type)):
            with self:
                return inner(*args, **kwargs)
        result = func(*args, **kwargs)
        if not func.is_view and name not in FREE:
            written = args[0] if name.startswith("_foreach") and name.endswith("_") else result
            tensors = (x for x in tree_leaves((args["copy_" in name :], written)) if isinstance(x, torch.Tensor))
            self.bytes += sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors if x.device == DEVICE)
        return result


class Figures(NamedTuple):
    seconds: float
    bytes: int
    memory: int  # at its peak, beyond what was there before


def measure(run: Callable[[int, Callable[..., None]], Any], steps: int = STEPS) -> Figures:
    """`run` takes a number of steps, and what to call after each. The last is counted and not timed."""
    ends, traffic, peak, before = [], Traffic(), 0, 0
    with contextlib.ExitStack() as counting:

        def after_step(*_: object) -> None:
            nonlocal peak, before
            accelerator.synchronize(DEVICE)
            ends.append(time.perf_counter())
            if len(ends) == 1 and not TINY:
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
            if len(ends) == steps:
                peak = 0 if TINY else torch.cuda.max_memory_allocated() - before
                counting.enter_context(traffic)
            elif len(ends) > steps:
                counting.close()

        run(steps + 1, after_step)
    return Figures(min(b - a for a, b in itertools.pairwise(ends[:steps])), traffic.bytes, peak)


def sampler(model: Any, *size: int, **options: Any) -> Callable[[int, Callable[..., None]], Any]:
    size, options = ((32, 32), options | {"frames": 1}) if TINY else (size, options)

    def run(steps: int, after_step: Callable[..., None]) -> Any:
        with mock.patch.object(latent_preview, "prepare_callback", lambda *_: after_step):
            return networks.sample(model, *size, steps=steps, **options)

    return run


def both(call: Callable[[], Any]) -> list[Any]:
    """Without the pack, and with its guard on."""
    results = []
    for choice in ("off", "on"):
        as_intel.guard(choice)
        results.append(call())
    as_intel.guard("off")
    return results


def in_turns(turns: int, call: Callable[[], list[Figures]]) -> list[Figures]:
    """The fastest of each, where launches or uploads set the pace. Their speed drifts."""
    return list(map(min, zip(*(call() for _ in range(turns)), strict=True)))


def build(family: str, kind: str = "bf16", blocks: int | None = None) -> Any:
    management.current_loaded_models.clear()
    gc.collect()
    dtype = torch.float16 if family in ("SDXL", "Wan") else torch.bfloat16
    model = networks.build(family, not TINY, 1 if TINY else blocks or BLOCKS[family], dtype, DEVICE)
    if kind in ("bf16", "fp16"):
        return model
    return quantised.quantise(model, kind.removesuffix(", rebuilt"), rebuilt=kind == REBUILT)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def compared(title: str, *more: str) -> None:
    heading(title, "Model", "Weights", "Size", "Step, ms", "Speed", "Moved, GB", "Memory, MiB", *more)


def row(family: str, kind: str, size: str, stock: Figures, ours: Figures, *more: str) -> None:
    cells = (
        f"{stock.seconds * 1e3:.1f} → {ours.seconds * 1e3:.1f}",
        f"{stock.seconds / ours.seconds:.2f}",
        f"{stock.bytes / 1e9:.1f} → {ours.bytes / 1e9:.1f}",
        f"{stock.memory // MiB} → {ours.memory // MiB}",
    )
    print(f"| {' | '.join((family, kind, size, *cells, *more))} |", flush=True)


def pictures() -> None:
    compared("Pictures, stock → fast", "Of stock's bf16 step")
    for family in PICTURES:
        plain = {}
        for kind in ("bf16", "fp8", "plain fp8", "int8", "int8 ConvRot", REBUILT):
            model = build(family, kind)
            for side in SIDES[: 1 if kind in ("plain fp8", "int8") else None]:
                stock, ours = both(functools.partial(measure, sampler(model, side, side)))
                share = ours.seconds / plain.setdefault(side, stock.seconds)
                row(family, kind, f"{side}²", stock, ours, f"{share:.2f}")
            del model


def others() -> None:
    compared("Other models, formats and sizes, stock → fast")
    small, batch = ("256²", (256, 256), {}), ("512², batch 8", (512, 512), {"batch": 8})
    guided = [(f"{side}², CFG", (side, side), {"cfg": 7.0}) for side in SIDES]
    clip, square = ("832×480×33", (832, 480), {"frames": 33}), ("1024²", (1024, 1024), {})  # noqa: RUF001
    for family, kind, sizes in (
        ("SDXL", "fp16", guided),
        *(("Wan", kind, [clip]) for kind in ("fp16", "fp8", REBUILT)),
        ("LTX-2", "bf16", [("1280×704×121", (1280, 704), {"frames": 121})]),  # noqa: RUF001
        ("MiniMax H3", "bf16", [clip]),
        *(("Flux", kind, [small, batch]) for kind in ("bf16", "fp8", "int8 ConvRot")),
        *(("Flux", kind, [square]) for kind in ("mxfp8", "nvfp4", "int4 ConvRot")),
    ):
        model = build(family, kind, 2 if family == "Flux" else None)
        for label, size, options in sizes:
            pair = functools.partial(both, functools.partial(measure, sampler(model, *size, **options)))
            row(family, kind, label, *in_turns(3 if family == "SDXL" or label == small[0] else 1, pair))
        del model
    with unfused_rms_norm():
        run = sampler(build("Z-Image"), 1024, 1024)
        row("Z-Image", "bf16, torch before 2.12", "1024²", *both(functools.partial(measure, run)))
    for kind in ("fp8", REBUILT):
        run = encoder(kind)
        row("Qwen3 4B encoder", kind, "96 tokens", *both(functools.partial(measure, run)))


@contextlib.contextmanager
def unfused_rms_norm() -> Iterator[None]:
    """The operations that torch runs where it has no kernel."""

    def composite(input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None) -> Any:
        x = input.float()
        x = x * x.pow(2).mean(-1, keepdim=True).add_(eps or torch.finfo(x.dtype).eps).rsqrt()
        return (x if weight is None else x * weight).type_as(input)

    with (
        mock.patch.object(torch.nn.functional, "rms_norm", composite),
        mock.patch.object(norm, "rms_norm_is_fused", lambda device_type: False),
    ):
        yield


def encoder(kind: str) -> Callable[[int, Callable[..., None]], None]:
    """Eight of its layers, in fp32 as ComfyUI runs them."""
    narrow = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 8} if TINY else {}
    config = {"num_hidden_layers": 1 if TINY else 8, "vocab_size": 64} | narrow
    network = fill(llama.Qwen3_4B(config, torch.bfloat16, DEVICE, comfy.ops.manual_cast))
    quantised.quantise_network(network, kind.removesuffix(", rebuilt"), torch.bfloat16, rebuilt=True)
    tokens = torch.arange(96, device=DEVICE)[None] % 64

    def run(steps: int, after_step: Callable[..., None]) -> None:
        for _ in range(steps):
            network(tokens, dtype=torch.float32)
            after_step()

    return run


def loras() -> None:
    compared("Two LoRAs of rank 32 with every weight offloaded, stock → fast", "Of the fast step without them")
    for family, kind in (("Flux", "bf16"), ("Flux", "fp8"), ("Qwen-Image", "int8 ConvRot")):
        model = build(family, kind, 1)
        model.model.cpu()
        model.offload_device = torch.device("cpu")
        adapted = quantised.with_loras(model)
        with quantised.offloaded():
            for side in SIDES:
                without, stock, ours = in_turns(3, functools.partial(_lora_turn, model, adapted, side))
                row(family, kind, f"{side}²", stock, ours, f"{ours.seconds / without.seconds:.2f}")
        del model, adapted


def _lora_turn(model: Any, adapted: Any, side: int) -> list[Figures]:
    as_intel.guard("on")
    alone = measure(sampler(model, side, side), 3)
    return [alone, *both(functools.partial(measure, sampler(adapted, side, side), 3))]


def errors() -> None:
    kinds = ("bf16", "fp8", "int8 ConvRot", REBUILT)
    heading("Error of a model call against fp32 use of the same weights, stock → fast", "Model", "Half", *kinds[1:])
    for family in (*PICTURES, "Wan"):
        cells = []
        for kind in kinds:
            model = build(family, kind, 2)
            size = (32, 32) if TINY else (512, 512)
            outputs = both(functools.partial(quantised.model_output, model, *size))
            exact = quantised.model_output(quantised.in_fp32(model), *size)
            stock, ours = (((y - exact).norm() / exact.norm()).item() for y in outputs)
            cells.append(f"{stock:.2%} → {ours:.2%} ({ours / stock:.2f})")
            del model
        print(f"| {family} | {' | '.join(cells)} |", flush=True)


TABLES = {table.__name__: table for table in (pictures, others, loras, errors)}


@torch.inference_mode()
def main() -> None:
    comfy.utils.PROGRESS_BAR_ENABLED = False
    # ComfyUI chooses among NVIDIA's attention kernels on each call, which takes time that it does not take on Intel.
    comfy.ops.scaled_dot_product_attention = torch.nn.functional.scaled_dot_product_attention
    print(f"{accelerator.fingerprint(DEVICE)}, ComfyUI {compatibility.host_version()}")
    began = time.perf_counter()
    for name in [word for word in sys.argv[1:] if word != "--tiny"] or TABLES:
        TABLES[name]()
    refusals = [event.message for event in events.recent() if event.kind == "fast-sampling"]
    assert not (refusals or compatibility.failures), (refusals, compatibility.failures)
    print(f"\n{time.perf_counter() - began:.0f} s")


if __name__ == "__main__":
    main()
