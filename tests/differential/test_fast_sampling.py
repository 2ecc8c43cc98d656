"""Whole models through KSampler, with fast sampling and without: error against fp32, and memory."""

import comfy.ops
import pytest
import torch

from support import networks, quantised
from support.sampling_card import SamplingCard
from xpu_safe.nodes.sampling import fast, fast_check
from xpu_safe.xpu.kernels import linear


@pytest.mark.parametrize(
    ("family", "kind", "dtype", "loras"),
    [
        ("Flux", "fp8", torch.bfloat16, True),
        ("Flux", "int8 ConvRot", torch.bfloat16, False),
        ("Flux", "nvfp4", torch.bfloat16, False),
        ("Z-Image", "int8", torch.bfloat16, False),
        ("Qwen-Image", "plain fp8", torch.bfloat16, True),
        ("Qwen-Image", "int4 ConvRot", torch.bfloat16, False),
        ("Wan", "fp8", torch.float16, True),
        ("Wan", "int8 ConvRot", torch.float16, False),
        ("LTX-2", "mxfp8", torch.bfloat16, False),
        ("HunyuanVideo 1.5", "fp8", torch.float16, False),
        ("MiniMax H3", "int8 ConvRot", torch.bfloat16, True),
    ],
)
@torch.inference_mode()
def test_a_model_call_is_about_as_near_to_fp32_as_stocks(guard, monkeypatch, family, kind, dtype, loras):
    monkeypatch.setattr(linear, "LARGE", 1024)
    monkeypatch.setattr(fast, "LEAST_ROTATED", 1)
    monkeypatch.setattr(fast, "LEAST_POSITIONS", 1)
    model = quantised.quantise(networks.build(family, blocks=1, dtype=dtype), kind, rebuilt=True)
    model = quantised.with_loras(model, rank=4) if loras else model
    with quantised.offloaded():
        stock = quantised.model_output(model, 64, 64)
        guard()
        ours = quantised.model_output(model, 64, 64)
        assert all(fast_check._verdicts.values()) and ours.equal(quantised.model_output(model, 64, 64))
        guard("off")
        assert quantised.model_output(model, 64, 64).equal(stock) and not ours.equal(stock)
        exact = quantised.model_output(quantised.in_fp32(model), 64, 64)
    assert (ours - exact).norm() <= 1.25 * (stock - exact).norm() < 0.03 * exact.norm()


class Card(SamplingCard):
    most = 0

    def allocate(self, tensor):
        super().allocate(tensor)
        self.most = max(self.most, self.used)


def step_memory(monkeypatch, model, *size, **options):
    """Bytes at the peak of a network's call, beyond what was there before it."""
    figures = []

    def start(*_):
        figures.append(card.used)
        card.most = card.used

    network = model.model.diffusion_model
    monkeypatch.setattr(comfy.ops.disable_weight_init, "_zero_init_parameter", lambda *_: None)  # of `meta` weights
    hooks = (
        network.register_forward_pre_hook(start),
        network.register_forward_hook(lambda *_: figures.append(card.most)),
    )
    with Card(200).installed(monkeypatch) as card, hooks[0], hooks[1]:
        networks.sample(model, *size, steps=1, **options)
    return figures[-1] - figures[-2]


@pytest.mark.parametrize(
    ("family", "kind", "side"),
    [
        ("Flux", "fp8", 1024),
        ("Z-Image", "int8 ConvRot", 256),
        ("Qwen-Image", "plain fp8", 256),
        ("Wan", "int8", 256),
        ("MiniMax H3", "int8 ConvRot", 1024),
    ],
)
def test_a_step_at_full_width_takes_no_more_memory_than_stocks(guard, monkeypatch, fused, family, kind, side):
    with torch.inference_mode():
        model = quantised.quantise(networks.build(family, True, 1, torch.bfloat16, "meta"), kind)
    stock = step_memory(monkeypatch, model, side, side, frames=9)
    guard()
    assert step_memory(monkeypatch, model, side, side, frames=9) < stock
