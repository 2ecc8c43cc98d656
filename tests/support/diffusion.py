"""ComfyUI's own small models, ControlNet and encoders with seeded weights. `networks.py` has today's families."""

import json

import comfy.cldm.cldm
import comfy.clip_vision
import comfy.controlnet
import comfy.model_patcher
import comfy.sd
import comfy.sd1_clip
import comfy.supported_models
import comfy.supported_models_base
import torch

from support.seeded import fill

WIDTH = 32  # of the tiny models' text embeddings


def unet_config(full):
    depths = [1, 1, 1, 1, 1, 1, 0, 0] if full else [1, 0]
    return {
        **{"image_size": 32, "in_channels": 4, "out_channels": 4, "use_spatial_transformer": True, "legacy": False},
        **{"model_channels": 320 if full else 32, "context_dim": 768 if full else WIDTH, "adm_in_channels": None},
        **{"num_res_blocks": [2, 2, 2, 2] if full else [1, 1], "channel_mult": [1, 2, 4, 4] if full else [1, 2]},
        **{"transformer_depth": depths, "transformer_depth_middle": 1},
        "transformer_depth_output": [1] * 9 + [0] * 3 if full else [1, 1, 0, 0],
    }


def flux_config(full):
    sizes = (3072, 24, 19, 38, 4096, 768) if full else (64, 2, 1, 1, WIDTH, WIDTH)
    names = ("hidden_size", "num_heads", "depth", "depth_single_blocks", "context_in_dim", "vec_in_dim")
    return {
        **dict(zip(names, sizes, strict=True)),
        **{"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "mlp_ratio": 4.0},
        **{"axes_dim": [16, 56, 56] if full else [8, 12, 12], "theta": 10000, "txt_ids_dims": []},
        **{"qkv_bias": True, "guidance_embed": True},
    }


def patcher(config, dtype, device):
    device = torch.device(device)
    config.set_inference_dtype(dtype, None)
    model = config.get_model({}, device=device)
    fill(model.diffusion_model)
    return comfy.model_patcher.ModelPatcher(model, load_device=device, offload_device=device)


def unet(full=False, dtype=torch.float32, device="cpu"):
    return patcher(comfy.supported_models.SD15(unet_config(full)), dtype, device)


def flux(full=False, dtype=torch.float32, device="cpu"):
    return patcher(comfy.supported_models.Flux(flux_config(full)), dtype, device)


def causal_wan():
    sizes = {"dim": 48, "ffn_dim": 64, "num_heads": 2, "num_layers": 1, "text_dim": WIDTH}
    config = {"image_model": "wan2.1", "model_type": "t2v", "causal_ar": True, **sizes}
    return patcher(comfy.supported_models.WAN21_CausalAR_T2V(config), torch.float32, "cpu")


def controlnet():
    config = {**unet_config(False), "hint_channels": 3, "num_heads": 8, "dtype": torch.float32}
    return comfy.controlnet.ControlNet(fill(comfy.cldm.cldm.ControlNet(**config)), load_device=torch.device("cpu"))


def clip():
    config = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    target = comfy.supported_models_base.ClipTarget(comfy.sd1_clip.SD1Tokenizer, comfy.sd1_clip.SD1ClipModel)
    encoder = comfy.sd.CLIP(target, model_options={"clip_l_model_config": config, "dtype": torch.float32})
    fill(encoder.cond_stage_model)
    return encoder


def conditioning(model, tokens=8, seed=0):
    config = model.model.model_config.unet_config
    generator = torch.Generator().manual_seed(seed)
    width = config.get("context_dim") or config.get("context_in_dim", WIDTH)
    text = torch.randn(1, tokens, width, generator=generator)
    return [[text, {"pooled_output": torch.randn(1, config.get("vec_in_dim", WIDTH), generator=generator)}]]


def clip_vision(folder):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = {"hidden_act": "gelu", "image_size": 28, "patch_size": 14, "num_channels": 3, "projection_dim": WIDTH}
    path = folder / "clip_vision.json"
    path.write_text(json.dumps({**sizes, **config, "model_type": "clip_vision_model"}))
    encoder = comfy.clip_vision.ClipVisionModel(str(path))
    fill(encoder.model)
    return encoder
