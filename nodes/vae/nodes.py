"""The VAE nodes. The engine is imported when one first runs, to keep ComfyUI's start quick."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..compatibility import tolerated

keeping: Callable[[Any], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
with tolerated("rescue", "the latent of a failed decode is not kept"):
    from ..rescue.safety import keeping

CATEGORY = "XPU Safe"


def budget_input() -> io.Int.Input:
    return io.Int.Input(
        "memory_budget_mb",
        default=0,
        min=0,
        max=2**20,
        step=64,
        optional=True,
        tooltip="The most GPU memory to use beyond the VAE's weights. 0 is automatic. Any budget gives one result.",
    )


def reporting(node: type[io.ComfyNode], value: Any, summary: str) -> io.NodeOutput:
    """Shows `summary` on the node, and keeps it in the job's history."""
    if node.hidden and node.hidden.unique_id:
        from server import PromptServer

        if instance := getattr(PromptServer, "instance", None):
            instance.send_progress_text(summary, node.hidden.unique_id)
    return io.NodeOutput(value, ui=ui.PreviewText(summary))


class XPUSafeVAEDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="XPUSafeVAEDecode",
            display_name="XPU Safe VAE Decode",
            category=CATEGORY,
            description="VAE Decode within a memory budget: the same picture, with no tiles and no seams.",
            search_aliases=[
                "vae decode",
                "latent to image",
                "tiled decode",
                "intel arc",
                "out of memory",
                "device lost",
            ],
            inputs=[
                io.Latent.Input("samples", tooltip="The latent to decode."),
                io.Vae.Input("vae", tooltip="The VAE that belongs to the model which made the latent."),
                budget_input(),
            ],
            outputs=[io.Image.Output(tooltip="The pictures, or the frames of the video.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, samples: dict[str, Any], vae: Any, memory_budget_mb: int = 0) -> io.NodeOutput:
        from .safe_vae import perform

        latent = samples["samples"]
        with keeping(samples):
            images, summary = perform(
                vae, "decode", latent.unbind()[0] if latent.is_nested else latent, memory_budget_mb
            )
        return reporting(cls, images.flatten(0, 1) if images.ndim == 5 else images, summary)


class XPUSafeVAEEncode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="XPUSafeVAEEncode",
            display_name="XPU Safe VAE Encode",
            category=CATEGORY,
            description="VAE Encode within a memory budget: the same latent, with no tiles and no seams.",
            search_aliases=["vae encode", "image to latent", "tiled encode", "intel arc", "out of memory"],
            inputs=[
                io.Image.Input("pixels", tooltip="The pictures, or the frames of a video."),
                io.Vae.Input("vae", tooltip="The VAE that belongs to the model which will use the latent."),
                budget_input(),
            ],
            outputs=[io.Latent.Output(tooltip="The latent.")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(cls, pixels: Tensor, vae: Any, memory_budget_mb: int = 0) -> io.NodeOutput:
        from .safe_vae import perform

        with keeping({}):  # nothing to keep, but a dead device is still looked after
            latent, summary = perform(vae, "encode", pixels, memory_budget_mb)
        return reporting(cls, {"samples": latent}, summary)


class XPUSafeVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="XPUSafeVAE",
            display_name="XPU Safe VAE",
            category=CATEGORY,
            description="Every node that gets this VAE encodes and decodes within a memory budget, tiled nodes too.",
            search_aliases=["patch vae", "vae memory", "image to video", "inpaint", "intel arc"],
            inputs=[io.Vae.Input("vae", tooltip="The VAE. It stays as it is, and shares its weights."), budget_input()],
            outputs=[io.Vae.Output(tooltip="Connect this to nodes that encode or decode inside.")],
        )

    @classmethod
    def execute(cls, vae: Any, memory_budget_mb: int = 0) -> io.NodeOutput:
        from .safe_vae import make_safe

        return io.NodeOutput(make_safe(vae, memory_budget_mb))
