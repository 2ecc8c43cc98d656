"""Full-size jobs on `meta` tensors: a simulated Arc counts every tensor that the device would hold."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engine import MiB, budget_between, dry_run, shared
from xpu_safe.nodes.vae.planned import PLANNED
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.vae import activations, recognise
from xpu_safe.xpu.vae.geometry import Shape
from xpu_safe.xpu.vae.plan import Resources, plan

ROOMY = 60_000


def full(family):
    return shared(family, full=True, device="meta", dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("family", "direction", "size", "budget_mb"),
    [
        ("sd", "decode", (1, 1, 128, 128, 4), 877),
        ("sd", "decode", (1, 1, 128, 128, 4), 200),
        ("sd", "decode", (9, 1, 64, 64, 4), ROOMY),
        ("sd", "decode", (1, 1, 270, 480, 4), 2048),
        ("sd", "decode", (1, 1, 540, 960, 4), ROOMY),
        ("sd", "encode", (1, 1, 2160, 3840, 3), 2048),
        ("flux2", "decode", (1, 1, 128, 128, 128), 1500),
        ("wan21", "decode", (1, 1, 540, 960, 16), 4096),
        ("wan21", "decode", (1, 5, 90, 160, 16), 1536),
        ("wan21", "encode", (1, 17, 480, 832, 3), 1200),
        ("wan22", "decode", (1, 4, 44, 80, 48), 1792),
        ("wan22", "encode", (1, 13, 704, 1280, 3), 1792),
        ("ltx", "decode", (1, 16, 22, 40, 128), 3072),
        ("hunyuan", "decode", (1, 5, 90, 160, 16), 8192),
        ("hunyuan", "decode", (1, 6, 8, 158, 16), 280),
        ("hunyuan15", "decode", (1, 5, 45, 80, 32), 6000),
    ],
)
def test_the_budget_and_the_caps_hold_at_full_size(family, direction, size, budget_mb):
    chosen, arc = dry_run(full(family), direction, Shape(*size), budget_mb * MiB * PLANNED)
    assert 0.5 * chosen.peak < arc.peak <= chosen.peak <= budget_mb * MiB
    assert arc.largest < 4 * 2**30
    assert not any("scaled_dot_product" in name for name in arc.operations)


@pytest.mark.parametrize("family", ["sd", "flux2", "wan21", "wan22", "ltx_090", "hunyuan", "hunyuan15"])
@settings(max_examples=4)
@given(st.integers(2, 12), st.integers(8, 200), st.integers(1, 5), st.integers(1, 2), st.floats(0.25, 1))
def test_no_plan_takes_more_than_it_says(family, height, width, frames, batch, share):
    vae = full(family)
    x = Shape(batch, frames if vae.latent_dim == 3 else 1, height, width, vae.latent_channels)
    budget = budget_between(vae, "decode", x, share) * MiB * PLANNED
    chosen, arc = dry_run(vae, "decode", x, budget)
    assert arc.peak <= chosen.peak <= budget


def test_memory_does_not_grow_with_a_videos_length(monkeypatch):
    rested, write = [], activations.Store.write
    monkeypatch.setattr(
        activations.Store, "write", lambda self, block: (rested.append(block.data.shape), write(self, block))
    )
    peaks = [dry_run(full("wan21"), "decode", Shape(1, frames, 30, 52, 16), 900 * MiB)[1].peak for frames in (33, 99)]
    assert peaks[1] <= 1.01 * peaks[0]
    assert all(shape[3] == 52 for shape in rested)


@pytest.mark.parametrize(
    ("family", "size", "budget_mb"),
    [("wan21", (90, 160, 16), 1536), ("wan22", (44, 80, 48), 1792), ("ltx", (22, 40, 128), 3072)],
)
def test_a_video_of_any_length_fits_the_same_budget(family, size, budget_mb):
    network = recognise.describe(full(family).first_stage_model, "decode").network
    room = Resources(int(budget_mb * MiB * PLANNED), 2**40, 2, Limits())
    short, long = (plan(network, Shape(1, frames, *size), room) for frames in (31, 3100))
    assert long.seconds < 110 * short.seconds
