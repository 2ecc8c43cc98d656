"""A second node pack for the browser tests: a small VAE, failures on demand, and the simulated GPU's allocator."""

import os
import sys
import time
from types import SimpleNamespace

import comfy.model_management
import psutil
import torch
from server import PromptServer

sys.path.append(os.environ["XPU_SAFE_TESTS"])


class SeededVAE:
    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        from support import vaes

        return (vaes.sd(),)


class BreakOnce:
    """Hands on a VAE whose next decode raises `message`, at the point where a job asks for its weights."""

    RETURN_TYPES, FUNCTION = ("VAE",), "run"
    seen = set()  # noqa: RUF012

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"vae": ("VAE",), "message": ("STRING", {})}}

    def run(self, vae, message):
        load = comfy.model_management.load_models_gpu

        def fail(*_, **__):
            comfy.model_management.load_models_gpu = load
            raise RuntimeError(message)

        if message not in self.seen:
            self.seen.add(message)
            comfy.model_management.load_models_gpu = fail
        return (vae,)


class Raise:
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"message": ("STRING", {})}}

    def run(self, message):
        raise RuntimeError(message)


class Wait:
    """Keeps the queue busy until it is interrupted."""

    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "run", True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        while True:
            comfy.model_management.throw_exception_if_processing_interrupted()
            time.sleep(0.02)


class WanVideoDecode:
    """The inputs of WanVideoWrapper's node, for the swap to find."""

    RETURN_TYPES, FUNCTION = ("IMAGE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        tiles = dict.fromkeys(("tile_x", "tile_y", "tile_stride_x", "tile_stride_y"), ("INT", {"default": 272}))
        required = {"vae": ("WANVAE",), "samples": ("LATENT",), "enable_vae_tiling": ("BOOLEAN", {}), **tiles}
        return {"required": required, "optional": {"normalization": (["default", "minmax", "none"],)}}


async def pose_as_allocator(_):
    """ComfyUI computes on the CPU here, so to the sidebar half its RAM stands for its share of the simulated GPU."""
    for name, module in list(sys.modules.items()):
        if name.endswith(".nodes.panel.state"):
            module.get_torch_device = lambda: torch.device("xpu")
    torch.xpu.memory_reserved = lambda _: psutil.Process().memory_info().rss // 2
    torch.xpu.get_device_properties = lambda _: SimpleNamespace(total_memory=12 * 2**30)


if "RIG_GPUS" in os.environ:
    PromptServer.instance.app.on_startup.append(pose_as_allocator)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (SeededVAE, BreakOnce, Raise, Wait, WanVideoDecode)}
