"""A node pack for the server tests: seeded models, and a simulated Arc round one node of a job that asks for it."""

import contextlib
import os
import sys
import types

import torch
from server import PromptServer

import nodes

# The test helpers import the pack as `xpu_safe`, while ComfyUI loads it by its path.
sys.path.append(os.environ["XPU_SAFE_TESTS"])
sys.modules["xpu_safe"] = types.ModuleType("xpu_safe")
sys.modules["xpu_safe"].__path__ = [os.environ["XPU_SAFE_TESTS"] + "/.."]

from support import diffusion, vaes  # noqa: E402
from support.arc import SimulatedArc  # noqa: E402


class SeededModels:
    RETURN_TYPES = ("MODEL", "CLIP", "VAE")
    FUNCTION = "build"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {}}

    def build(self):
        with torch.inference_mode(False):
            return diffusion.unet(), diffusion.clip(), vaes.sd()


class NaNPrompt(SeededModels):
    RETURN_TYPES = ("CONDITIONING",)

    def build(self):
        return ([[torch.full((1, 8, diffusion.WIDTH), torch.nan), {}]],)


def put_on_arc(node):
    stock = getattr(node, node.FUNCTION)

    def run(*args, **kwargs):
        (job,) = PromptServer.instance.prompt_queue.currently_running.values()
        arc = job[3].get(node.__name__)
        with SimulatedArc(**arc) if arc else contextlib.nullcontext():
            return stock(*args, **kwargs)

    setattr(node, node.FUNCTION, run)


put_on_arc(nodes.KSampler)
NODE_CLASS_MAPPINGS = {"SeededModels": SeededModels, "NaNPrompt": NaNPrompt}
