"""Quantised layers and LoRAs, against ComfyUI's own use of the same weights in fp32."""

import copy

import comfy.model_patcher
import comfy.ops
import comfy.weight_adapter
import comfy_kitchen
import pytest
import torch
from comfy_kitchen.backends.eager.quantization import E2M1_LUT

from support import quantised
from support.arc import SimulatedArc
from xpu_safe.nodes.host import operations
from xpu_safe.xpu.kernels import linear

KINDS = [kind for kind in quantised.FORMATS if kind != "w4a8"]
ERROR = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-6}


def layer_of(kind, dtype, outputs=96, inputs=64, bias=True, size=0.1):
    weight, bias = (torch.randn(outputs, inputs) * size).to(dtype), torch.randn(outputs).to(dtype) if bias else None
    return (
        operations.linear_layer(None, weight, bias) if kind == "float" else quantised.linear(weight, bias, kind, dtype)
    )


def exactly(layer, x):
    layer = copy.copy(layer)
    layer.weight_function = [*layer.weight_function, lambda weight: weight]
    return layer(x.float())


def error(y, expected):
    return ((y.double() - expected).norm() / expected.double().norm()).item()


def lora(outputs=96, inputs=64, strength=0.7, kept=1.0, offset=None, dora=None):
    weights = (torch.randn(outputs, 4).half(), torch.randn(4, inputs).half() * 0.1, 2.0, None, dora, None)
    return strength, comfy.weight_adapter.LoRAAdapter(set(), weights), kept, offset, None


def patch(layer, *patches):
    layer.weight_function = [comfy.model_patcher.LowVramPatch("key", {"key": list(patches)})]
    return layer


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_each_format_wherever_its_scale_rotation_and_loras_go(guard, calls, kind, dtype):
    guard()
    for outputs, inputs, bias in ((96, 64, True), (32, 128, False)):
        layer = layer_of(kind, dtype, outputs, inputs, bias)
        for patches in ((), (lora(outputs, inputs), lora(outputs, inputs, -0.3))):
            if patches:
                patch(layer, *patches)
            for shape in ((), (2, 1), (1, 12), (48,), (2, 3, 40)):
                x = torch.randn(inputs, *shape).movedim(0, -1).to(dtype)
                calls.clear()
                y = layer(x)
                assert calls and (y.shape, y.dtype) == ((*shape, outputs), dtype)
                assert error(y, exactly(layer, x)) < ERROR[dtype], (shape, bool(patches))


def test_every_byte_of_the_4_bit_formats():
    packed = torch.arange(256, dtype=torch.uint8).view(4, 64)
    low, high = (packed & 15).long(), (packed >> 4).long()
    assert linear.unpack_int4(packed).long().equal((torch.stack([low, high], -1).flatten(1) + 8) % 16 - 8)
    assert (linear.unpack_fp4(packed).float() * 64).equal(E2M1_LUT[torch.stack([high, low], -1)].flatten(1))


@pytest.mark.parametrize("kind", ["fp8", "plain fp8", "int8", "int8 ConvRot"])
@torch.inference_mode()
def test_few_rows_copy_no_weight_and_each_keeps_its_own_precision(guard, kind):
    guard()
    layer, x = layer_of(kind, torch.float32, 2048, 256), torch.randn(5, 256)
    x *= torch.tensor([1e-12, 1, 1e12, 0, 1])[:, None]
    x[1, 7], x[4, 0] = 300, torch.nan
    layer.bias.zero_()
    y, expected = layer(x), exactly(layer, x)
    assert all(error(y[row], expected[row]) < 2e-6 for row in range(3))
    assert not y[3].any() and y[4].isnan().all()
    with SimulatedArc() as arc:
        assert error(layer(x[1:2]), y[1:2]) < 2e-6
    assert arc.largest < 2048 * 256


@pytest.mark.parametrize("kind", KINDS)
@torch.inference_mode()
def test_an_encoders_fp32_makes_no_fp32_copy_of_a_weight(guard, kind):
    guard()
    layer, x = layer_of(kind, torch.bfloat16, 256, 256), torch.randn(1, 12, 256)
    layer(x)
    with SimulatedArc() as arc:
        layer(x)
    assert arc.largest <= 2 * 256 * 256


@pytest.mark.parametrize("rows", [2, 20, 200])
@pytest.mark.parametrize("kind", ["float", *KINDS])
@torch.inference_mode()
def test_fp16_overflows_nowhere_on_the_way_to_a_result_that_fits(guard, calls, kind, rows):
    guard()
    layer = layer_of(kind, torch.float16, size=4e-3)
    x = linear._hadamard(64, 1, torch.float32, torch.device("cpu"))[torch.arange(rows) % 64].sign().half() * 60000
    big_down = lora(strength=1e-4)
    big_down[1].weights[1].mul_(100)
    patch(layer, big_down)
    assert error(layer(x), exactly(layer, x)) < 5e-3 and "lora" in calls


@torch.inference_mode()
def test_loras_on_a_part_of_a_layer_and_on_its_bias(guard, calls):
    guard()
    layer, x = layer_of("float", torch.float32), torch.randn(12, 64)
    patch(layer, lora(32, offset=(0, 32, 32)), lora(inputs=16, offset=(1, 8, 16)), lora())
    layer.bias_function = [comfy.model_patcher.LowVramPatch("b", {"b": [(0.5, (torch.randn(96),), 1.0, None, None)]})]
    before = [parameter.clone() for parameter in layer.parameters()]
    for given in (x, x.repeat(20, 1)):
        assert error(layer(given), exactly(layer, given)) < 2e-6
    assert calls == ["lora"] * 2 and all(map(torch.equal, before, layer.parameters()))
    with SimulatedArc() as arc:
        layer(x)
    assert arc.peak < layer.weight.nbytes


@pytest.mark.parametrize(
    "other",
    [
        lambda: lora(dora=torch.ones(96, 1)),
        lambda: lora(kept=0.5),
        lambda: (*lora()[:4], torch.tanh),
        lambda: lora(outputs=95),
        lambda: (1.0, (torch.randn(96, 64),), 1.0, None, None),
    ],
)
@torch.inference_mode()
def test_any_other_patch_is_left_to_comfyui(guard, calls, other):
    layer, x = patch(layer_of("fp8", torch.bfloat16), lora(), other()), torch.randn(12, 64).bfloat16()
    stock = layer(x)
    guard()
    assert layer(x).equal(stock) and not calls


@pytest.mark.parametrize(("activation", "width"), [("gelu_tanh", 64), ("swiglu", 128)])
@torch.inference_mode()
def test_an_activation_that_comfyui_folds_into_an_int8_layer(guard, calls, activation, width):
    guard()
    layer, x = layer_of("int8 ConvRot", torch.float32), torch.randn(12, width)
    activated, weight = comfy.ops.INPUT_ACT_EAGER[activation](x), layer.weight
    y = comfy_kitchen.int8_linear(x, weight._qdata, weight._params.scale, layer.bias, x.dtype, True, 64, activation)
    assert error(y, exactly(layer, activated)) < 2e-6
    y = comfy.ops.linear_input_act(patch(layer, lora()), x, activation)
    assert error(y, exactly(layer, activated)) < 2e-6 and "lora" in calls
