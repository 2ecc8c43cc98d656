"""Counts what each VAE job asks of Intel's stack, beside ComfyUI's own code. It runs on `meta` tensors, with no GPU.

python benchmarks/stack.py [--shapes FOLDER] [PART OF A CASE'S NAME ...]

FOLDER gets a file for each job, with a line for each distinct convolution and matrix product:
conv DTYPE CHANNELS_LAST BIAS INPUT KERNEL OUTPUT STRIDE PADDING, and mm DTYPE with the sizes and strides of its
operands and result, and their scale.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("scripts", "tests")]
import workbench  # noqa: E402

MiB = 2**20
# A name, a builder in tests/support/vaes.py, the input as (batch, frames, rows, columns, channels), and budgets in MiB.
CASES = (
    ("SD 1024x1024", "sd", (1, 1, 128, 128, 4), (8192, 877)),
    ("SD 2560x1440", "sd", (1, 1, 180, 320, 4), (1500,)),
    ("SD 3840x2160", "sd", (1, 1, 270, 480, 4), (8192, 2048)),
    ("Qwen-Image 1328x1328", "wan21", (1, 1, 166, 166, 16), (8192,)),
    ("Qwen-Image 2.1 2048x2048", "qwen21", (1, 1, 128, 128, 64), (8192, 2048)),
    ("Wan 2.1 1280x720x81", "wan21", (1, 21, 90, 160, 16), (8192, 2048)),
    ("Wan 2.2 1280x704x49", "wan22", (1, 13, 44, 80, 48), (8192, 3072)),
    ("LTX-Video 1280x704x121", "ltx", (1, 16, 22, 40, 128), (8192, 3072)),
    ("HunyuanVideo 1280x720x33", "hunyuan", (1, 9, 90, 160, 16), (8192,)),
    ("HunyuanVideo 1.5 848x480x33", "hunyuan15", (1, 9, 30, 53, 32), (8192,)),
    ("Encode SD 1024x1024", "sd", (1, 1, 1024, 1024, 3), (8192,)),
    ("Encode Wan 2.1 832x480x81", "wan21", (1, 81, 480, 832, 3), (8192,)),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--shapes", type=Path, metavar="FOLDER")
    parser.add_argument("--fused-rms", action="store_true", help="as from torch 2.12 on")
    options = parser.parse_args()
    workbench.import_pack(cpu=True)
    from support.engine import full, stock_trace, trace
    from xpu_safe.xpu.vae.geometry import Shape

    print("Each pair is ComfyUI's, then XPU Safe's.\n")
    print("| Case | Budget | Convolution shapes | Upsampling's arithmetic | Unvectorised bytes | Reserved, MiB |")
    print("|---" * 6 + "|")
    for name, family, size, budgets in CASES:
        if options.cases and not any(part in name for part in options.cases):
            continue
        job = (full(family), "encode" if name.startswith("Encode") else "decode", Shape(*size))
        traces = {"stock": (stock := stock_trace(*job))}
        for budget in budgets:
            traces[str(budget)] = ours = trace(*job, budget, fused_rms=options.fused_rms)[1]
            cells = (
                f"{len(stock.convolutions)}, {len(ours.convolutions)}",
                f"{ours.upsampling / stock.upsampling:.3f}" if stock.upsampling else "-",
                f"{stock.scalar_share:.0%}, {ours.scalar_share:.1%}",
                f"{stock.allocator.peak / MiB:,.0f}, {ours.allocator.peak / MiB:,.0f}",
            )
            print(f"| {name} | {budget:,} MiB |", " | ".join(cells), "|", flush=True)
        for label, found in traces.items() if options.shapes else ():
            options.shapes.mkdir(parents=True, exist_ok=True)
            lines = "".join(f"{line}\n" for line in (*found.convolutions, *found.products))
            (options.shapes / f"{name.replace(' ', '-')}-{label}.txt").write_text(lines)


if __name__ == "__main__":
    main()
