"""MiniMax H3 and LTX-2.5 as ComfyUI's VAE objects, with seeded weights.

The test host has no LTX-2.5, so diffusers' independent copy stands in, under the names that ComfyUI gives its parts.
"""

import functools
import json
import math
from types import SimpleNamespace
from unittest import mock

import comfy.ops
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import processor
from comfy.ldm.minimax import vae as h3

from support import vaes


def minimax(heads=2, **options):
    """The narrow one has two blocks, and tiles of 64 pixels."""
    narrow = functools.partial(h3.ViT3DDecoder, num_layers=2, heads=heads)

    def build(full):
        if full:
            return h3.MiniMaxH3VideoVAE()
        with mock.patch.object(h3, "ViT3DDecoder", narrow):
            return h3.MiniMaxH3VideoVAE(ch=32, ch_mult=[1] * 6, tile_size=64, tile_overlap_min=16)

    vae = vaes.wrap(build, **options)
    vae.first_stage_model.latents_std.copy_(torch.tensor(h3.LATENTS_STD))
    return vae


def quantise(vae):
    """Gives H3's blocks ComfyUI's int8 ConvRot layers, as the official int8 file does. Needs 4 heads or more."""
    kind = comfy.ops.mixed_precision_ops({"mixed_ops": True}, vae.vae_dtype).Linear
    note = torch.tensor(list(json.dumps({"format": "int8_tensorwise", "convrot": True}).encode()), dtype=torch.uint8)
    for block in vae.first_stage_model.decoder.transformer_blocks:
        for owner, name in ((block.attn, "to_qkv"), (block.attn, "to_out"), (block.ff, "w1"), (block.ff, "w2")):
            plain = getattr(owner, name)
            scale = plain.weight.abs().amax(1, keepdim=True).float() / 127
            weights = {"weight": (plain.weight / scale).round().char(), "weight_scale": scale, "bias": plain.bias}
            setattr(owner, name, kind(plain.in_features, plain.out_features, device=scale.device))
            getattr(owner, name).load_state_dict({**weights, "comfy_quant": note})
    return vae


def ltx25(config=None, **options):
    """`config` changes the decoder's arguments."""
    vae, decoder = vaes.ltx(**{**options, "full": False}), _diffusers_decoder()
    with torch.device(options.get("device", "cpu")):
        model = DiffusionVAE(decoder(**(config or {})))
    model = model if vae.device.type == "meta" else vaes.fill(model)
    vae.first_stage_model, vae.size = model.to(vae.vae_dtype).eval(), None
    vae.patcher = type(vae.patcher)(model, load_device=vae.device, offload_device=vae.patcher.offload_device)
    return vae


class DiffusionVAE(torch.nn.Module):
    def __init__(self, decoder):
        super().__init__()
        self.decoder, self.per_channel_statistics = decoder, processor()

    def decode(self, z):
        return self.decoder(self.per_channel_statistics.un_normalize(z), torch.Generator(z.device).manual_seed(0))


@functools.cache
def _diffusers_decoder():
    """Importing diffusers takes seconds."""
    from diffusers.models.autoencoders import ltx2_diffusion_decoder as theirs

    def dense_mask(sees, Q_LEN, **_):
        return sees(0, 0, torch.arange(Q_LEN, dtype=torch.int16)[:, None], torch.arange(Q_LEN, dtype=torch.int16))

    class Processor(theirs.LTX2VideoVaeNeighborhoodAttnProcessor):
        _attention_backend, _SUPPORTED_BACKENDS = "native", ("native",)  # flex attention would need a compiler

    class Attention(theirs.LTX2VideoVaeNeighborhoodAttention):
        proj = property(lambda self: self.to_out[0])
        q_norm, k_norm = property(lambda self: self.norm_q), property(lambda self: self.norm_k)
        rope_base, rope_split = property(lambda self: self.rope.base), property(lambda self: self.rope.rope_dim_split)

        @property
        def qkv(self):
            parts = self.to_q, self.to_k, self.to_v
            return SimpleNamespace(**{key: torch.cat([getattr(x, key) for x in parts]) for key in ("weight", "bias")})

        def build_block_mask(self, x):
            with mock.patch("torch.nn.attention.flex_attention.create_block_mask", dense_mask):
                return super().build_block_mask(x)

        def forward(self, x, mask):
            """ComfyUI takes a clip that is smaller than the kernel, and so does diffusers' mask."""
            return Processor()(self, x, mask)

    class Timestep(theirs.PixArtAlphaCombinedTimestepSizeEmbeddings):
        def forward(self, time, dtype=None, hidden_dtype=None, **_):
            return super().forward(time, None, None, len(time), dtype or hidden_dtype)

    class Decoder(theirs.LTX2VideoDiffusionDecoder3d):
        def __init__(self, upsamples=(((1, 2, 2), 2), ((2, 1, 1), 2), ((2, 2, 2), 1), ((2, 2, 2), 2)), **config):
            strides, reductions = zip(*upsamples, strict=True)
            self.temporal_upscale = math.prod(stride[0] for stride in strides)
            super().__init__(
                upsample_strides=strides,
                upsample_channel_reductions=reductions,
                temporal_compression_ratio=self.temporal_upscale,
                **config,
            )
            self.default_inference_timesteps = torch.ones(self.default_num_inference_steps, device="cpu")
            self.t_embedder.__class__ = Timestep
            for module in self.modules():
                if isinstance(module, theirs.LTX2VideoVaeNeighborhoodAttention):
                    module.__class__ = Attention

    return Decoder
