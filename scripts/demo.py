"""Encodes a picture with the real SD VAE in the real ComfyUI, and decodes it with and without the pack."""

from __future__ import annotations

import argparse
import contextlib
import json
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import workbench
from comfy_server import Server

OUTPUT = workbench.PACK / "demo-output"
SIZE = (384, 256)
SMALL_BUDGET_MB = 256
# File name, what the table calls it, node and settings. The first is the reference.
DECODES: list[tuple[str, str, str, dict[str, Any]]] = [
    ("stock", "VAE Decode (ComfyUI's own)", "VAEDecode", {}),
    ("xpu-safe", "XPU Safe VAE Decode, first use", "XPUSafeVAEDecode", {"memory_budget_mb": 0}),
    (
        "xpu-safe-small",
        f"XPU Safe VAE Decode in {SMALL_BUDGET_MB} MB",
        "XPUSafeVAEDecode",
        {"memory_budget_mb": SMALL_BUDGET_MB},
    ),
    # ComfyUI passes an unknown input over, but will not take the first row's picture from its cache.
    ("guarded", "VAE Decode, with the guard on", "VAEDecode", {"guard": "on"}),
]


def workflow(vae: Path, decode: str | None = None, **settings: Any) -> dict[str, Any]:
    encoding = {
        "1": {"class_type": "LoadImage", "inputs": {"image": "original.png"}},
        "2": {"class_type": "VAELoader", "inputs": {"vae_name": vae.name}},
        "3": {"class_type": "XPUSafeVAEEncode", "inputs": {"pixels": ["1", 0], "vae": ["2", 0]}},
    }
    if decode is None:
        return {
            **encoding,
            "4": {"class_type": "SaveLatent", "inputs": {"samples": ["3", 0], "filename_prefix": "demo"}},
        }
    return {
        **encoding,
        "4": {"class_type": decode, "inputs": {"samples": ["3", 0], "vae": ["2", 0], **settings}},
        "5": {"class_type": "SaveImage", "inputs": {"images": ["4", 0], "filename_prefix": "demo"}},
    }


def run(server: Server, prompt: dict[str, Any]) -> tuple[dict[str, Any], float]:
    """The job's outputs, and its seconds by ComfyUI's clock."""
    entry = server.run(prompt)
    messages = dict(entry["status"]["messages"])
    if "execution_error" in messages:
        sys.exit(f"{server.console}\nThe demo failed: {messages['execution_error']['exception_message']}")
    return entry["outputs"], (
        messages["execution_success"]["timestamp"] - messages["execution_start"]["timestamp"]
    ) / 1000


def compare(server: Server, vae: Path) -> None:
    import numpy as np
    from PIL import Image

    print(f"Encoding a {SIZE[0]}x{SIZE[1]} picture on: {server.request('/system_stats')['devices'][0]['name']}")
    run(server, workflow(vae))  # ComfyUI keeps the latent, so the times below are the decodes'
    print(f"\n{'':34}{'seconds':>8}   {'path':10}worst pixel against ComfyUI's own")
    pictures = []
    for name, label, node, settings in DECODES:
        server.request("/settings/XPUSafe.Guard", settings.get("guard", "off"))
        since = time.time()
        outputs, seconds = run(server, workflow(vae, node, **settings))
        events = (event for event in server.request("/xpu_safe/state")["events"] if event["time"] > since)
        path = next((event["details"]["path"] for event in events if event["kind"] == "decode"), "ComfyUI's")
        shutil.copy(server.base / "output" / outputs["5"]["images"][0]["filename"], OUTPUT / f"{name}.png")
        pictures.append(np.asarray(Image.open(OUTPUT / f"{name}.png"), dtype=float))
        print(f"{label:34}{seconds:8.2f}   {path:10}{np.abs(pictures[-1] - pictures[0]).max():.0f} of 255")
    print("\nWhat differs is rounding. The first use includes the engine's check of itself.")
    print(f"The pictures are in {OUTPUT}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--serve", action="store_true", help="leave ComfyUI running afterwards")
    options = parser.parse_args()
    workbench.enter()
    import demo_picture
    import torch

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server never outlives the demo
    vae = workbench.sd_vae()
    OUTPUT.mkdir(exist_ok=True)
    demo_picture.draw(SIZE).save(OUTPUT / "original.png")
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        paths = Path(folder) / "model-paths.yaml"
        paths.write_text(json.dumps({"demo": {"vae": str(vae.parent)}}))
        on_cpu = [] if torch.xpu.is_available() or torch.cuda.is_available() else ["--cpu"]
        server = Server(Path(folder), [*on_cpu, "--extra-model-paths-config", str(paths)], {"XPU_SAFE_GUARD": ""})
        shutil.copy(OUTPUT / "original.png", server.base / "input")
        print("Starting ComfyUI")
        with server:
            compare(server, vae)
            if options.serve:
                print(f"\nComfyUI is at {server.url}. Drop xpu-safe.png on it to open the workflow. Ctrl+C stops it.")
                server.process.wait()


if __name__ == "__main__":
    main()
