"""Safe attention beside ComfyUI's sub-quadratic attention and torch's fused kernel.

python benchmarks/attention.py          on ComfyUI's GPU
python benchmarks/attention.py --tiny   a short run on the CPU
"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "scripts"))
import workbench

TINY = "--tiny" in sys.argv
workbench.import_pack(cpu=TINY)

import comfy.model_management  # noqa: E402
from comfy.ldm.modules.attention import attention_pytorch, attention_sub_quad  # noqa: E402

from xpu_safe.nodes.sampling.attention import SafeOverride  # noqa: E402
from xpu_safe.xpu.device import accelerator  # noqa: E402

DEVICE = comfy.model_management.get_torch_device()
# Name: batch, heads, tokens, head size, dtype, and the size of one channel that all queries and keys share.
CASES: dict[str, tuple] = {
    "SDXL 1024²": (2, 10, 4096, 64, torch.float16),
    "Flux 1024²": (1, 24, 4608, 128, torch.bfloat16),
    "Flux 1024², shared channel of 30": (1, 24, 4608, 128, torch.bfloat16, 30),
    "SDXL 1024², shared channel of 30": (2, 10, 4096, 64, torch.float16, 30),
    "Flux 1024², shared channel of 100": (1, 24, 4608, 128, torch.bfloat16, 100),
    "Wan 832x480x81": (1, 12, 32760, 128, torch.bfloat16),
    "SD VAE 1024²": (1, 1, 16384, 512, torch.bfloat16),
    "SD VAE 1000²": (1, 1, 15625, 512, torch.bfloat16),
    "SD VAE 1896²": (1, 1, 56169, 512, torch.bfloat16),
    "SD VAE 2048²": (1, 1, 65536, 512, torch.bfloat16),
    "Wan VAE 1280x720": (1, 1, 14400, 384, torch.bfloat16),
}
KERNELS: dict[str, Callable[..., torch.Tensor]] = {
    "safe": partial(SafeOverride(None), attention_pytorch),
    "sub-quadratic": attention_sub_quad,
    "fused": attention_pytorch,
}
CHECKED_ROWS = 256


def milliseconds(call: Callable[[], object]) -> float:
    return statistics.median(accelerator.seconds(call, DEVICE) for _ in range(7)) * 1e3


def workspace(call: Callable[[], torch.Tensor]) -> str:
    """Peak memory beyond the inputs and the result."""
    if not (backend := accelerator.backend(DEVICE)):
        return "unknown"
    backend.reset_peak_memory_stats(DEVICE)
    before, result = backend.memory_allocated(DEVICE), call()
    return f"{(backend.max_memory_allocated(DEVICE) - before - result.nbytes) / 2**20:.0f}"


def row(name: str, batch: int, heads: int, tokens: int, head: int, dtype: torch.dtype, shared: float = 0) -> str:
    generator = torch.Generator(DEVICE).manual_seed(0)
    q, k, v = torch.randn(3, batch, tokens, heads * head, generator=generator, device=DEVICE, dtype=dtype)
    q[..., ::head] += shared
    k[..., ::head] += shared
    exact = attention_pytorch(*(x.cpu().double() for x in (q[:, :CHECKED_ROWS], k, v)), heads)  # an A770 has no fp64
    cells = []
    for kernel in KERNELS.values():
        call = partial(kernel, q, k, v, heads)
        error = (call()[:, :CHECKED_ROWS].cpu() - exact).norm() / exact.norm()
        cells.append(f"{milliseconds(call):.2f} ms, {workspace(call)} MiB, {error:.2e}")
    return f"| {name}: {batch * heads} x {tokens} x {head}, {str(dtype)[6:]} | {' | '.join(cells)} |"


@torch.inference_mode()
def main() -> None:
    print(f"{accelerator.fingerprint(DEVICE)}: median time, workspace, relative RMS error against fp64\n")
    print(f"| Heads x tokens x head size | {' | '.join(KERNELS)} |\n|{'---|' * (len(KERNELS) + 1)}")
    for name, (batch, heads, tokens, *rest) in CASES.items():
        print(row(name, batch, heads, tokens // 128 if TINY else tokens, *rest))


if __name__ == "__main__":
    main()
