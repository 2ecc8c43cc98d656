"""Turns a model of `networks.py` into what ComfyUI loads from a quantised file, and gives it LoRAs."""

import functools
import re
from unittest import mock

import comfy.model_management
import comfy.weight_adapter
import torch

from support import networks
from xpu_safe.nodes.host import operations

# Name: ComfyUI's format. A plain fp8 file has no scales, and gets no mixed-precision layers.
FORMATS = {
    "fp8": "float8_e4m3fn",
    "plain fp8": None,
    "int8": "int8_tensorwise",
    "int8 ConvRot": "int8_tensorwise",
    "mxfp8": "mxfp8",
    "nvfp4": "nvfp4",
    "int4 ConvRot": "convrot_w4a4",
    "w4a8": "asym_w4a8_int8",  # from ComfyUI 0.33
}
EMULATED = {"float8_e4m3fn", "float8_e5m2", "mxfp8", "nvfp4"}  # on Intel


def block_linears(network):
    """Name and layer, of each linear layer in a numbered block."""
    return [
        (name, layer)
        for name, layer in network.named_modules()
        if type(layer).__name__ == "Linear" and re.search(r"(blocks?|layers|refiner)\.\d", name)
    ]


def linear(weight, bias, kind, dtype, *, rebuilt=False):
    """One layer, through ComfyUI's own loader. `rebuilt` is late core on Intel, which emulates int8 as it does fp8."""
    if (form := FORMATS[kind]) is None:
        return operations.linear_layer(None, weight.to(torch.float8_e4m3fn), bias)
    group = {"convrot_groupsize": next(size for size in (256, 64, 16, 4) if weight.shape[1] % size == 0)}
    options = {
        "fp8": {"scale": "recalculate"},
        "int8 ConvRot": {"per_channel": True, "convrot": True, **group},
        "int4 ConvRot": group,
        "w4a8": group,
    }
    return operations.linear_layer(_family(dtype, rebuilt), weight, bias, form, **options.get(kind, {}))


@functools.cache
def _family(dtype, rebuilt):
    family = operations.mixed_layers(dtype, set(FORMATS.values()) if rebuilt else EMULATED)
    if rebuilt:
        family.Linear._forward = _rebuilt
    return family


def _rebuilt(layer, x, weight, bias):
    return torch.nn.functional.linear(x, weight.dequantize() if hasattr(weight, "_qdata") else weight, bias)


def quantise_network(network, kind, dtype, *, rebuilt=False):
    for name, layer in block_linears(network):
        network.set_submodule(name, linear(layer.weight.data, layer.bias, kind, dtype, rebuilt=rebuilt))


def quantise(model, kind, *, rebuilt=False):
    """In place, where the weights are, before the model is first loaded. It also takes `meta` weights."""
    dtype = model.model.get_dtype_inference()
    quantise_network(model.model.diffusion_model, kind, dtype, rebuilt=rebuilt)
    model.model.manual_cast_dtype, model.size = dtype, 0
    return model


def with_loras(model, count=2, rank=32, strength=0.8, dtype=torch.bfloat16):
    """A clone with seeded LoRAs on every block's linear layers. They rest in RAM, as ComfyUI's loader leaves them."""
    model, generator = model.clone(), torch.Generator().manual_seed(count)
    for _ in range(count):
        patches = {}
        for name, layer in block_linears(model.model.diffusion_model):
            up = torch.randn(layer.out_features, rank, generator=generator) * 0.4 / rank**0.5
            down = torch.randn(rank, layer.in_features, generator=generator) / layer.in_features**0.5
            weights = (up.to(dtype), down.to(dtype), rank / 2, None, None, None)
            patches[f"diffusion_model.{name}.weight"] = comfy.weight_adapter.LoRAAdapter(set(), weights)
        assert len(model.add_patches(patches, strength)) == len(patches)
    return model


def offloaded():
    """Meanwhile ComfyUI keeps no weight of a model on the device, and so applies its LoRAs on each call."""
    load = comfy.model_management.LoadedModel.model_load
    return mock.patch.object(
        comfy.model_management.LoadedModel, "model_load", lambda self, *_, **more: load(self, 0.1, **more)
    )


def in_fp32(model):
    """In place. ComfyUI then rebuilds each weight in fp32, and multiplies in fp32."""
    for layer in model.model.diffusion_model.modules():
        if hasattr(layer, "comfy_cast_weights"):
            layer.comfy_cast_weights = layer._full_precision_mm = True
    model.model.manual_cast_dtype = torch.float32
    return model


def model_output(model, *size, **options):
    """What the network itself gives, in a run of one step."""
    outputs = []
    ((text, extras),) = networks.prompt(model)
    prompt = [[text, extras | {"guidance": 1.0}]]  # a thousand times the usual one is not exact in bf16
    with model.model.diffusion_model.register_forward_hook(lambda _, __, output: outputs.append(output)):
        networks.sample(model, *size, steps=1, prompts=(prompt, prompt), **options)
    output = outputs[-1]
    return (output if isinstance(output, torch.Tensor) else output[0]).float()
