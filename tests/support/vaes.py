"""ComfyUI's own VAE objects with seeded weights: narrow for tests, `full=True` at the real width."""

import inspect
import json

import comfy.sd
import torch
from comfy.ldm.lightricks.vae.causal_video_autoencoder import VideoVAE
from comfy.ldm.models.autoencoder import AutoencoderKL, AutoencodingEngine
from comfy.ldm.wan import vae as wan_module
from comfy.ldm.wan import vae2_2 as wan22_module

from support.seeded import fill

LDM = "comfy.ldm.modules.diffusionmodules.model"


def wrap(build, full=False, dtype=torch.float32, device="cpu", seed=0, recognised=None):
    """ComfyUI recognises the real-width weights; the model that `build` makes then takes their place."""
    with torch.device("meta"):
        real = (recognised or build)(True)
        metadata = getattr(real, "metadata", None)
        vae = comfy.sd.VAE(sd=real.state_dict(), metadata=metadata, device=torch.device(device), dtype=dtype)
    with torch.device(device):
        model = build(full)
    vae.first_stage_model = (model if device == "meta" else fill(model, seed)).to(dtype).eval()
    vae.patcher = type(vae.patcher)(model, load_device=vae.device, offload_device=vae.patcher.offload_device)
    vae.size = None
    return vae


def ldm_config(full, channels, **more):
    config = {"double_z": True, "z_channels": channels, "resolution": 256, "in_channels": 3, "out_ch": 3}
    return {
        **config,
        "ch": 128 if full else 32,
        "ch_mult": [1, 2, 4, 4],
        "num_res_blocks": 2,
        "attn_resolutions": [],
        **more,
    }


def engine(module, config, regularizer="DiagonalGaussianRegularizer"):
    return AutoencodingEngine(
        regularizer_config={"target": f"comfy.ldm.models.autoencoder.{regularizer}"},
        encoder_config={"target": f"{module}.Encoder", "params": config},
        decoder_config={"target": f"{module}.Decoder", "params": config},
    )


def sd(**options):
    return wrap(lambda full: AutoencoderKL(ddconfig=ldm_config(full, 4), embed_dim=4), **options)


def sd_x4(**options):
    return wrap(lambda full: AutoencoderKL(ddconfig=ldm_config(full, 4, ch_mult=[1, 2, 4]), embed_dim=4), **options)


def flux(**options):
    return wrap(lambda full: engine(LDM, ldm_config(full, 16)), **options)


def flux2(**options):
    return wrap(
        lambda full: AutoencoderKL(ddconfig=ldm_config(full, 32, batch_norm_latent=True), embed_dim=32), **options
    )


def wan21(**options):
    return wrap(
        lambda full: wan_module.WanVAE(96 if full else 8, 16, temperal_downsample=[False, True, True]), **options
    )


def wan22(**options):
    def build(full):
        return wan22_module.WanVAE(*((160, 256) if full else (8, 8)), 48, temperal_downsample=[False, True, True])

    return wrap(build, **options)


class _PictureVAE(wan22_module.WanVAE):
    """Qwen-Image 2.1 from the blocks of a ComfyUI that is older than it, with the newer one's arguments and names."""

    def __init__(self, image_channels, patch_size, temporal_kernel, **config):
        super().__init__(**config)
        self.patch_size = patch_size
        for name, conv in list(self.named_modules()):
            if isinstance(conv, wan_module.CausalConv3d):
                channels = (image_channels if count == 12 else count for count in (conv.in_channels, conv.out_channels))
                size, padding = (temporal_kernel, *conv.kernel_size[1:]), (0, *conv.padding[1:])
                self.set_submodule(name, wan_module.CausalConv3d(*channels, size, padding=padding))

    def encode(self, x):
        return self.conv1(self.encoder(x.unsqueeze(2)))[:, : self.z_dim, 0]

    def decode(self, z):
        cache = [None] * wan22_module.count_conv3d(self.decoder)
        return self.decoder(self.conv2(z.unsqueeze(2)), cache, [0], first_chunk=True)[:, :, 0]


def qwen21(**options):
    known = "temporal_kernel" in inspect.signature(wan22_module.WanVAE).parameters
    config = {"z_dim": 64, "dim_mult": [1, 2, 4, 8, 8], "temperal_downsample": [False, True, True, True]}
    config |= {"image_channels": 4, "patch_size": 1, "temporal_kernel": 1}

    def build(full):
        kind = wan22_module.WanVAE if known else _PictureVAE
        return kind(dim=96 if full else 4, dec_dim=144 if full else 8, **config)

    if known:
        return wrap(build, **options)
    vae = wrap(build, recognised=lambda full: AutoencoderKL(ddconfig=ldm_config(full, 4), embed_dim=4), **options)
    vars(vae).update(upscale_ratio=16, downscale_ratio=16, latent_channels=64, output_channels=4, pad_channel_value=1.0)
    return vae


def hunyuan(**options):
    def build(full):
        return AutoencoderKL(ddconfig=ldm_config(full, 16, conv3d=True, time_compress=4), embed_dim=16)

    return wrap(build, **options)


def hunyuan15(**options):
    def build(full):
        widths = [128, 256, 512, 1024, 1024] if full else [8, 16, 32, 64, 64]
        config = {"block_out_channels": widths, "in_channels": 3, "out_channels": 3, "z_channels": 32}
        config |= {"num_res_blocks": 2, "ffactor_spatial": 16, "ffactor_temporal": 4}
        return engine("comfy.ldm.hunyuan_video.vae_refiner", config, "EmptyRegularizer")

    return wrap(build, **options)


def ltx(version=2, changes=None, **options):
    """Versions 0, 1 and 2 are ComfyUI's layouts of LTX-Video 0.9, 0.9.1 and 0.9.5."""

    def build(full):
        with torch.device("meta"):
            config = {**VideoVAE(version=version).config, **(changes or {})}
        model = VideoVAE(config=config if full else {**config, "decoder_base_channels": 8, "encoder_base_channels": 8})
        model.metadata = {"config": json.dumps({"vae": config})}
        return model

    return wrap(build, **options)


def ltx_090(**options):
    return ltx(0, **options)


def ltx_091(**options):
    return ltx(1, **options)


def ltx2(**options):
    """No timestep conditioning, and separate steps in time and space."""
    blocks = [
        *(["res_x", {"num_layers": 4}], ["compress_space", {"multiplier": 2}]),
        *(["res_x", {"num_layers": 6}], ["compress_time", {"multiplier": 2}]),
        *(["res_x", {"num_layers": 4}], ["compress_all", {"multiplier": 1}]),
        *(["res_x", {"num_layers": 2}], ["compress_all", {"multiplier": 2}]),
        ["res_x", {"num_layers": 2}],
    ]
    changes = {"decoder_blocks": blocks, "timestep_conditioning": False, "spatial_padding_mode": "zeros"}
    return ltx(changes=changes, **options)


def latent(vae, height, width, frames=1, batch=1, seed=0):
    shape = (batch, vae.latent_channels, *((frames,) if vae.latent_dim == 3 else ()), height, width)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
