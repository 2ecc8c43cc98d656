"""Turns a model of `networks.py` into what ComfyUI loads from a quantised file, and gives it LoRAs."""

import json
import re

import comfy.ops
import comfy.weight_adapter
import torch
from comfy.quant_ops import QUANT_ALGOS, QuantizedTensor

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
    (outputs, inputs), state, form = weight.shape, {} if bias is None else {"bias": bias}, FORMATS[kind]
    if form is None:
        layer = comfy.ops.manual_cast.Linear(inputs, outputs, bias is not None, weight.device, torch.float8_e4m3fn)
        layer.load_state_dict(state | {"weight": weight})
        return layer.requires_grad_(False)
    group = next(size for size in (256, 64, 16, 4) if inputs % size == 0)
    rotation = {"convrot": True, "convrot_groupsize": group}
    options = {
        "fp8": {"scale": "recalculate"},
        "int8 ConvRot": {"per_channel": True, **rotation},
        **dict.fromkeys(("int4 ConvRot", "w4a8"), {"convrot_groupsize": group}),  # noqa: RUF024
    }.get(kind, {})
    state |= QuantizedTensor.from_float(weight, QUANT_ALGOS[form]["comfy_tensor_layout"], **options).state_dict(
        "weight"
    )
    note = {"format": form} | (rotation if "convrot_groupsize" in options else {})
    state["comfy_quant"] = torch.tensor(list(json.dumps(note).encode()), dtype=torch.uint8)
    operations = comfy.ops.mixed_precision_ops({}, dtype, disabled=set(QUANT_ALGOS) if rebuilt else EMULATED)
    layer = operations.Linear(inputs, outputs, bias is not None, weight.device)
    layer.load_state_dict(state, strict=False)
    return layer.requires_grad_(False)


def quantise(model, kind, *, rebuilt=False):
    """In place, where the weights are, before the model is first loaded. It also takes `meta` weights."""
    network, dtype = model.model.diffusion_model, model.model.get_dtype_inference()
    for name, layer in block_linears(network):
        network.set_submodule(name, linear(layer.weight.data, layer.bias, kind, dtype, rebuilt=rebuilt))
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
