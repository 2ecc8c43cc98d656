"""Fetches and keeps what the tests, the demo and the benchmarks need, outside the checkout."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

PACK = Path(__file__).resolve().parent.parent
HOME = Path(os.environ.get("XPU_SAFE_WORKBENCH") or Path.home() / ".cache" / "xpu-safe")


def comfyui(version: str | None = None) -> Path:
    """The folder of a real ComfyUI: that version, or else COMFYUI_PATH, or else 0.30.0."""
    if version is None and (chosen := os.environ.get("COMFYUI_PATH")):
        return Path(chosen)
    return HOME / f"ComfyUI-{version or '0.30.0'}"


def sd_vae() -> Path:
    """The real Stable Diffusion VAE."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"))


def import_pack(*, cpu: bool) -> ModuleType:
    """Makes ComfyUI importable in this process, and the pack as `xpu_safe`."""
    sys.path[:] = [str(comfyui()), *(entry for entry in sys.path if Path(entry).resolve() != PACK)]
    from comfy.cli_args import args

    args.cpu = cpu
    spec = importlib.util.spec_from_file_location("xpu_safe", PACK / "__init__.py")
    assert spec is not None and spec.loader is not None
    sys.modules["xpu_safe"] = pack = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(pack)
    return pack
