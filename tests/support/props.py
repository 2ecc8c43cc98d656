"""A second node pack for the browser tests: a small VAE, failures on demand, and the simulated GPU's allocator."""

import importlib
import os
import sys
import time
from types import SimpleNamespace

import comfy.model_management
import comfy.sd
import psutil
import torch
from comfy.ldm.models.autoencoder import AutoencoderKL
from server import PromptServer


class SeededVAE:
    RETURN_TYPES, FUNCTION = ("VAE",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def run(self):
        layers = {"ch": 32, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "resolution": 256}
        config = {
            "embed_dim": 4,
            "ddconfig": {"double_z": True, "z_channels": 4, "in_channels": 3, "out_ch": 3, **layers},
        }
        generator = torch.Generator().manual_seed(0)
        weights = {
            name: torch.randn(weight.shape, generator=generator) / weight[0].numel() ** 0.5
            for name, weight in AutoencoderKL(**config).state_dict().items()
        }
        return (comfy.sd.VAE(sd=weights, config={"params": config}),)


class BreakOnce:
    """Hands on a latent, and makes its decode raise `message` when it asks for the VAE's weights."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",), "message": ("STRING", {})}}

    def run(self, samples, message):
        load, job = comfy.model_management.load_models_gpu, PromptServer.instance.last_prompt_id

        def fail(*args, **kwargs):
            if PromptServer.instance.last_prompt_id == job:
                raise RuntimeError(message)
            return load(*args, **kwargs)

        comfy.model_management.load_models_gpu = fail
        return (samples,)


class SpoilSecond:
    """A batch of three whose second item is NaN."""

    RETURN_TYPES, FUNCTION = ("LATENT",), "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples):
        return ({"samples": torch.cat([samples["samples"] * factor for factor in (1, torch.nan, 1)])},)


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
    (panel,) = (name for name in sys.modules if name.endswith(".nodes.panel"))
    importlib.import_module(f"{panel}.state").memory = SimpleNamespace(device=lambda: torch.device("xpu"))
    torch.xpu.memory_reserved = lambda _: psutil.Process().memory_info().rss // 2
    torch.xpu.get_device_properties = lambda _: SimpleNamespace(total_memory=12 * 2**30)


if "RIG_GPUS" in os.environ:
    PromptServer.instance.app.on_startup.append(pose_as_allocator)


NODE_CLASS_MAPPINGS = {node.__name__: node for node in (SeededVAE, BreakOnce, SpoilSecond, Raise, Wait, WanVideoDecode)}
