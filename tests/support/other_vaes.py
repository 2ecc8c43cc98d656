"""The image and video VAEs of ComfyUI 0.30 that the engine has no plan for: seeded, and as narrow as each allows."""

from functools import partial
from unittest import mock

import comfy.sd
import torch
from comfy import latent_formats
from comfy.ldm.cascade import stage_a, stage_c_coder
from comfy.ldm.cogvideo.vae import AutoencoderKLCogVideoX
from comfy.ldm.cosmos import vae as cosmos_vae
from comfy.ldm.genmo.vae import model as genmo
from comfy.ldm.mage_flow import vae as mage_flow
from comfy.ldm.minimax import vae as minimax_h3
from comfy.ldm.models.autoencoder import AutoencodingEngine
from comfy.ldm.seedvr import vae as seedvr
from comfy.pixel_space_convert import PixelspaceConversionVAE
from comfy.taesd.taehv import TAEHV
from comfy.taesd.taesd import TAESD

from support.seeded import fill
from support.vaes import LDM, engine, ldm_config, wrap


def narrowed(build, module, **replacements):
    """For a class that takes no width: builds it while `module` holds narrower parts."""

    def building(full):
        if full:
            return build()
        with mock.patch.multiple(module, **replacements):
            return build()

    return building


def with_settings(kind, **settings):
    """Like `partial`, but these settings win over the caller's."""
    return lambda *args, **kwargs: kind(*args, **{**kwargs, **settings})


def taesd(channels=4, **options):
    def build(_):
        model = TAESD(latent_channels=channels)
        model.metadata = {"tae_latent_channels": channels}  # as ComfyUI's VAE loader passes it
        return model

    return wrap(build, **options)


def taehv(channels, latent_format=None, stored_as=torch.float32, **options):
    """ComfyUI tells HunyuanVideo's from Wan 2.1's by the precision of the file."""
    return wrap(lambda _: TAEHV(channels, latent_format=latent_format).to(stored_as), **options)


def svd(**options):
    def build(full):
        config = ldm_config(full, 4)
        video = {**config, "video_kernel_size": [3, 1, 1], "alpha": 0.0}
        return AutoencodingEngine(
            regularizer_config={"target": "comfy.ldm.models.autoencoder.DiagonalGaussianRegularizer"},
            encoder_config={"target": f"{LDM}.Encoder", "params": config},
            decoder_config={"target": "comfy.ldm.modules.temporal_ae.VideoDecoder", "params": video},
        )

    return wrap(build, **options)


def cascade_a(**options):
    return wrap(lambda full: stage_a.StageA() if full else stage_a.StageA(bottleneck_blocks=2, c_hidden=16), **options)


def cascade_c(**options):
    previewer = partial(stage_c_coder.Previewer, c_hidden=32)
    vae = wrap(narrowed(stage_c_coder.StageC_coder, stage_c_coder, Previewer=previewer), **options)
    vae.first_stage_model.encoder.std.data.fill_(0.5)
    return vae


def seedvr2(**options):
    return wrap(
        narrowed(seedvr.VideoAutoencoderKLWrapper, seedvr, BYTEDANCE_BLOCK_OUT_CHANNELS=(32, 32, 32, 32)), **options
    )


def mage(**options):
    def build(full):
        model = mage_flow.MageVAE.__new__(mage_flow.MageVAE)
        torch.nn.Module.__init__(model)
        if full:  # under the names that the checkpoint uses
            model.student = torch.nn.ModuleDict({"dconv_encoder": mage_flow.DConvEncoder()})
            model.decoder_model = model.pipeline = mage_flow.DConvDenoiser()
        else:
            model.dconv_encoder = mage_flow.DConvEncoder(hidden_size=32, num_blocks=2, head_size=32)
            model.decoder_model = mage_flow.DConvDenoiser(hidden_size=32, num_blocks=3, num_cond_blocks=2)
        return model

    return wrap(build, **options)


def hunyuan_image(**options):
    def build(full):
        widths = [128, 256, 512, 512, 1024, 1024] if full else [32, 32, 32, 64, 128, 128]
        config = {"block_out_channels": widths, "in_channels": 3, "out_channels": 3, "z_channels": 64}
        return engine("comfy.ldm.hunyuan_video.vae", {**config, "num_res_blocks": 2, "ffactor_spatial": 32})

    return wrap(build, **options)


def hunyuan_image_refiner(**options):
    def build(full):
        widths = [128, 256, 512, 1024, 1024] if full else [32, 32, 32, 64, 64]
        config = {"block_out_channels": widths, "in_channels": 3, "out_channels": 3, "z_channels": 32}
        config |= {"num_res_blocks": 2, "ffactor_spatial": 16, "ffactor_temporal": 4, "refiner_vae": False}
        return engine("comfy.ldm.hunyuan_video.vae_refiner", config)

    return wrap(build, **options)


def mochi(**options):
    narrow = {"base_channels": 32, "channel_multipliers": [1, 2, 1, 2], "num_res_blocks": [1] * 5}
    parts = {"Encoder": with_settings(genmo.Encoder, **narrow), "Decoder": with_settings(genmo.Decoder, **narrow)}
    return wrap(narrowed(genmo.VideoVAE, genmo, **parts), **options)


def cogvideox(**options):
    narrow = {"block_out_channels": (8, 8, 16, 16), "layers_per_block": 1, "groups": 4}
    return wrap(lambda full: AutoencoderKLCogVideoX(**({} if full else narrow)), **options)


def cosmos(**options):
    """It cannot be built on `meta`, so ComfyUI builds the narrow one itself."""
    narrow = with_settings(
        cosmos_vae.CausalContinuousVideoTokenizer, **({} if options.pop("full", 0) else {"channels": 8})
    )
    with mock.patch.object(cosmos_vae, "CausalContinuousVideoTokenizer", narrow):
        vae = comfy.sd.VAE(sd={"decoder.unpatcher3d.wavelets": torch.ones(2)}, dtype=options.get("dtype"))
    model = vae.first_stage_model
    if options.get("device") == "meta":
        vae.device = vae.patcher.load_device = torch.device("meta")
        return vae
    constants = {name: buffer.clone() for name, buffer in model.named_buffers()}
    fill(model).load_state_dict({**constants, "latent_std": torch.ones_like(model.latent_std)}, strict=False)
    return vae


def minimax(**options):
    parts = {
        "EncoderFCN3D": with_settings(minimax_h3.EncoderFCN3D, ch=32, ch_mult=[1] * 6, num_res_blocks=1),
        "ViT3DDecoder": partial(minimax_h3.ViT3DDecoder, num_layers=2, heads=1),
    }
    vae = wrap(narrowed(minimax_h3.MiniMaxH3VideoVAE, minimax_h3, **parts), **options)
    vae.first_stage_model.latents_std.fill_(1.0)
    return vae


def pixel_space(**options):
    return wrap(lambda _: PixelspaceConversionVAE(), **options)


FAMILIES = {
    "TAESD": taesd,
    "TAEF1": partial(taesd, 16),
    "TAEF2": partial(taesd, 128),
    "TAEHV": partial(taehv, 16, latent_formats.HunyuanVideo, torch.float16),
    "TAEW 2.1": partial(taehv, 16),
    "TAEW 2.2": partial(taehv, 48),
    "TAEHV 1.5": partial(taehv, 32, latent_formats.HunyuanVideo15),
    "TAELTX": partial(taehv, 128),
    "SVD": svd,
    "Stable Cascade A": cascade_a,
    "Stable Cascade C": cascade_c,
    "SeedVR2": seedvr2,
    "Mage": mage,
    "Hunyuan Image 2.1": hunyuan_image,
    "Hunyuan Image 2.1 refiner": hunyuan_image_refiner,
    "Mochi": mochi,
    "CogVideoX": cogvideox,
    "Cosmos": cosmos,
    "MiniMax H3": minimax,
    "pixel space": pixel_space,
}
