"""Today's model families as ComfyUI builds them, narrow or at full width, with the inputs of a KSampler."""

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import comfy.supported_models
import torch
from comfy import nested_tensor

import nodes
from support import diffusion
from support.seeded import fill


def _sdxl(full, blocks):
    deep = blocks or (10 if full else 1)
    depths = (2, deep) if full else (1, deep)
    return diffusion.unet_config(False) | {
        **{"model_channels": 320 if full else 64, "context_dim": 2048 if full else 32, "adm_in_channels": 2816},
        **{"num_res_blocks": [2, 2, 2], "channel_mult": [1, 2, 4], "num_classes": "sequential"},
        **{"transformer_depth": [0, 0, *[depths[0]] * 2, deep, deep], "transformer_depth_middle": deep},
        **{"transformer_depth_output": [0, 0, 0, *[depths[0]] * 3, *[deep] * 3], "use_linear_in_transformer": True},
    }


def _flux(full, blocks):
    return diffusion.flux_config(full) | ({"depth": blocks, "depth_single_blocks": 2 * blocks} if blocks else {})


def _z_image(full, blocks):
    return {
        **{"image_model": "lumina2", "patch_size": 2, "in_channels": 16, "qk_norm": True, "pad_tokens_multiple": 32},
        **{
            "dim": 3840 if full else 256,
            "cap_feat_dim": 2560 if full else 32,
            "n_layers": blocks or (30 if full else 2),
        },
        **dict.fromkeys(("n_heads", "n_kv_heads"), 30 if full else 2),
        **{"axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512], "rope_theta": 256.0},
        **{"ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0},
    }


def _qwen_image(full, blocks):
    narrow = {
        "num_attention_heads": 4,
        "attention_head_dim": 16,
        "axes_dims_rope": (4, 6, 6),
        "joint_attention_dim": 32,
    }
    return {"image_model": "qwen_image", "num_layers": blocks or (60 if full else 2)} | ({} if full else narrow)


def _wan(full, blocks):
    sizes = (5120, 13824, 40, 4096, blocks or 40) if full else (96, 384, 4, 32, blocks or 2)
    names = ("dim", "ffn_dim", "num_heads", "text_dim", "num_layers")
    return {"image_model": "wan2.1", "model_type": "t2v", **dict(zip(names, sizes, strict=True))}


def _ltx2(full, blocks):
    narrow = {
        **{"cross_attention_dim": 96, "num_attention_heads": 4, "attention_head_dim": 24, "caption_channels": 32},
        **{"audio_cross_attention_dim": 48, "audio_num_attention_heads": 4, "audio_attention_head_dim": 12},
    }
    config = {"image_model": "ltxav", "num_layers": blocks or (48 if full else 2), "rope_type": "split"}
    return config | {"connector_num_layers": 0, "use_middle_indices_grid": True} | ({} if full else narrow)


def _hunyuan15(full, blocks):
    return {
        **{"image_model": "hunyuan_video", "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1]},
        **{"hidden_size": 2048 if full else 64, "num_heads": 16 if full else 4, "context_in_dim": 3584 if full else 32},
        **{"axes_dim": [16, 56, 56] if full else [4, 6, 6], "depth": blocks or (54 if full else 2)},
        **{"depth_single_blocks": 0, "vec_in_dim": None, "mlp_ratio": 4.0, "theta": 256, "qkv_bias": True},
        **{"byt5": False, "guidance_embed": False, "meanflow": False, "meanflow_sum": True},
        **{"use_cond_type_embedding": True, "vision_in_dim": 1152},
    }


def _minimax_h3(full, blocks):
    narrow = {"hidden_size": 128, "num_attention_heads": 2, "ffn_hidden_size": 384, "text_dim": 32}
    narrow |= {"time_embed_hidden_size": 32, "time_embed_dim": 32}
    config = {"image_model": "minimax_h3", "num_layers": blocks or (50 if full else 2), "token_refiner_num_layers": 1}
    return config | ({} if full else narrow)


# Name: ComfyUI's class, its settings, and the tokens and width of a full-size prompt.
FAMILIES = {
    "SD 1.5": ("SD15", lambda full, _: diffusion.unet_config(full), 77, 768),
    "SDXL": ("SDXL", _sdxl, 77, 2048),
    "Flux": ("Flux", _flux, 512, 4096),
    "Z-Image": ("ZImage", _z_image, 96, 2560),
    "Qwen-Image": ("QwenImage", _qwen_image, 96, 3584),
    "Wan": ("WAN21_T2V", _wan, 512, 4096),
    "LTX-2": ("LTXAV", _ltx2, 1024, 7680),
    "HunyuanVideo 1.5": ("HunyuanVideo15", _hunyuan15, 256, 3584),
    "MiniMax H3": ("MiniMaxH3", _minimax_h3, 256, 5120),
}
# Of the large ones: the format and GiB of the usual file, and a size at which stock ComfyUI fails on 12 GiB.
TOO_LARGE = {
    "Wan": ("fp8", 13.3, (1280, 720, 81)),
    "LTX-2": ("fp8", 17.6, (1920, 1088, 321)),
    "HunyuanVideo 1.5": ("fp8", 7.7, (1280, 720, 201)),
    "MiniMax H3": ("int8 ConvRot", 19.5, (1344, 768, 243)),
    "Flux": ("fp8", 11.1, (4096, 4096)),
    "Qwen-Image": ("fp8", 19.0, (5120, 5120)),
}


def build(family, full=False, blocks=None, dtype=torch.float32, device="cpu", load_device=None, weights=None, seed=0):
    """A ModelPatcher whose weights are seeded on `device`, and rest there. `blocks` cuts the depth.

    `weights` is the dtype in which they are kept, such as fp8, if that is not `dtype`. With no `seed` they stay empty.
    """
    name, settings, *_ = FAMILIES[family]
    config, device = getattr(comfy.supported_models, name)(settings(full, blocks)), torch.device(device)
    config.set_inference_dtype(weights or dtype, weights and dtype)
    model = config.get_model({}, device=device).eval()
    if device.type != "meta" and seed is not None:
        fill(model.diffusion_model.to(device), seed)  # MiniMax H3 makes a buffer on the default device
    model.family, model.full = family, full
    return comfy.model_patcher.ModelPatcher(model, torch.device(load_device or device), device)


def with_idle_weights(model, size):
    """Adds layers that never run until the model has `size` GiB, so that a few blocks load as the whole would."""
    count = max(0, round((size * 2**30 - comfy.model_management.module_size(model.model)) / 2**26))
    layers = (comfy.ops.manual_cast.Linear(8192, 8192, False, "cpu", torch.float8_e4m3fn) for _ in range(count))
    model.model.idle, model.size = torch.nn.ModuleList(layers), 0
    return model


def prompt(model, seed=0, tokens=None):
    *_, length, width = FAMILIES[model.model.family]
    if not model.model.full:
        length, width = 8, 64 if model.model.family == "LTX-2" else 32
    pooled = {"SDXL": 1280, "Flux": 768 if model.model.full else 32}.get(model.model.family)
    generator = torch.Generator().manual_seed(seed)
    text = torch.randn(1, tokens or length, width, generator=generator)
    return [[text, {"pooled_output": torch.randn(1, pooled, generator=generator) if pooled else None}]]


def latent(model, width, height, frames=1, batch=1):
    family, form = model.model.family, model.model.latent_format
    side, time = {"LTX-2": (32, 8), "HunyuanVideo 1.5": (16, 4), "MiniMax H3": (16, 3.4)}.get(family, (8, 4))
    length = [round((frames - 1) / time) + 1] if form.latent_dimensions == 3 else []
    video = torch.zeros(
        batch, 24 if family == "MiniMax H3" else form.latent_channels, *length, height // side, width // side
    )
    if audio := {"LTX-2": (8, frames, 16), "MiniMax H3": (32, 2, frames * 5 // 3)}.get(family):
        return {"samples": nested_tensor.NestedTensor([video, torch.zeros(batch, *audio)])}
    return {"samples": video}


def sample(model, *size, steps=2, cfg=1.0, seed=0, sampler="euler", prompts=None, **options):
    """Through the KSampler node. The sound that some models make is left out."""
    positive, negative = prompts or (prompt(model), prompt(model, 1))
    empty = latent(model, *size, **options)
    result = nodes.KSampler().sample(model, seed, steps, cfg, sampler, "simple", positive, negative, empty)[0][
        "samples"
    ]
    return result.unbind()[0] if result.is_nested else result
