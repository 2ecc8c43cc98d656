"""What only a discrete card runs: whole decodes through pinned memory, on a stream that completes late."""

from dataclasses import replace

import pytest
import torch

from support import vaes
from support.discrete import CARD, LateCard
from support.engine import shape_of, shared
from xpu_safe.xpu.device import accelerator
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.vae import recognise, transfer
from xpu_safe.xpu.vae.geometry import channels_last
from xpu_safe.xpu.vae.plan import Resources, plan
from xpu_safe.xpu.vae.run import Job, run
from xpu_safe.xpu.vae.weights import Weights, plain_source

PIECE, IN_FLIGHT = 2**15, 4


@torch.inference_mode()
def decodes(monkeypatch, family, frames, lag):
    """The result on the late card, the CPU's by the same plan, and the card. All that can rest in RAM does."""
    vae = shared(family)
    latent, model = vaes.latent(vae, 2, 2, frames), vae.first_stage_model
    network, x = recognise.describe(model, "decode").network, shape_of(latent)
    thin = plan(network, x, Resources(2**40, 2**40, 4, Limits(), thin=True))
    in_ram = [
        replace(route, parks=True, stages=tuple(replace(stage, to_ram=True) for stage in route.stages))
        for route in thin.routes
    ]

    def decode(device):
        torch.manual_seed(0)
        result = torch.full(network.shape(x), torch.nan)
        job = Job(Weights(plain_source(model), device, torch.float32))
        run(replace(thin, routes=tuple(in_ram)), job, channels_last(latent), result)
        return result

    expected, card = decode(torch.device("cpu")), LateCard(lag)
    monkeypatch.setattr(accelerator, "backend", lambda device: card)
    monkeypatch.setattr(accelerator, "shares_ram", lambda device: False)
    monkeypatch.setattr(transfer, "PIECE", PIECE)
    monkeypatch.setattr(transfer, "IN_FLIGHT", IN_FLIGHT)
    with card:
        return decode(CARD), expected, card


@pytest.mark.parametrize(
    ("family", "frames", "lag"), [("sd", 1, 10**6), ("sd", 1, 3), ("wan21", 2, 10**6), ("hunyuan", 3, 10**6)]
)
def test_a_late_stream_changes_no_pixel(monkeypatch, family, frames, lag):
    result, expected, card = decodes(monkeypatch, family, frames, lag)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)
    assert min(card.copies.values()) > 2 and not card.pending
    assert card.most_pinned <= 2 * (IN_FLIGHT + 1) * PIECE


def test_the_late_stream_shows_a_missing_wait(monkeypatch):
    monkeypatch.setattr("support.discrete._Event.synchronize", lambda self: None)
    assert decodes(monkeypatch, "wan21", 1, 10**6)[0].isnan().all()
