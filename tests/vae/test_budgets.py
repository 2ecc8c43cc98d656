"""Full-size jobs on `meta` tensors: what they reserve on the device, and what they ask of Intel's stack."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.engine import MiB, budget_between, full, stock_trace, trace
from support.stack import CachingAllocator, is_vectorised
from xpu_safe.nodes.vae.planned import PLANNED
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.vae import activations, recognise
from xpu_safe.xpu.vae.geometry import Shape
from xpu_safe.xpu.vae.plan import Resources, plan

ROOMY = 60_000
# torch's allocator takes 20 MiB for any tensor of 1 to 10 MiB, and 2 MiB for smaller ones.
GRANULE = 24 * MiB
CASES = [
    ("sd", "decode", (1, 1, 128, 128, 4), ROOMY),
    ("sd", "decode", (1, 1, 128, 128, 4), 200),
    ("sd", "decode", (1, 1, 180, 320, 4), 1500),
    ("sd", "decode", (6, 1, 64, 64, 4), 4000),
    ("sd", "decode", (1, 1, 270, 480, 4), 2048),
    ("sd", "decode", (1, 1, 540, 960, 4), ROOMY),
    ("sd", "encode", (1, 1, 2160, 3840, 3), 2048),
    ("flux2", "decode", (1, 1, 128, 128, 128), 1500),
    ("qwen21", "decode", (1, 1, 128, 128, 64), 2048),
    ("qwen21", "encode", (1, 1, 2048, 2048, 4), 1024),
    ("wan21", "decode", (1, 1, 540, 960, 16), 4096),
    ("wan21", "decode", (1, 2, 59, 95, 16), 321),
    ("wan21", "encode", (1, 17, 480, 832, 3), 1200),
    ("wan22", "decode", (1, 4, 44, 80, 48), 3072),
    ("wan22", "encode", (1, 13, 704, 1280, 3), 1792),
    ("ltx", "decode", (1, 16, 22, 40, 128), 3072),
    ("hunyuan", "decode", (1, 5, 90, 160, 16), 8192),
    ("hunyuan15", "decode", (1, 5, 45, 80, 32), 6000),
]


@functools.cache
def traced(family, direction, size, budget_mb):
    """As on torch before 2.12, which has no fused RMS norm."""
    return trace(full(family), direction, Shape(*size), budget_mb)[1]


@pytest.mark.parametrize(("family", "direction", "size", "budget_mb"), CASES)
def test_the_budget_and_the_caps_hold_at_full_size(family, direction, size, budget_mb):
    arc = traced(family, direction, size, budget_mb)
    assert arc.allocator.peak <= 1.1 * budget_mb * MiB
    assert arc.largest < 4 * 2**30
    assert not any("scaled_dot_product" in name for name in arc.operations)


@pytest.mark.parametrize(("family", "direction", "size", "budget_mb"), CASES)
def test_nearly_all_elementwise_bytes_are_vectorised(family, direction, size, budget_mb):
    assert traced(family, direction, size, budget_mb).scalar_share < 0.1


@pytest.mark.parametrize(("family", "direction", "size", "budget_mb"), CASES)
def test_there_are_about_as_few_kernels_to_build_as_stocks(family, direction, size, budget_mb):
    stock = stock_trace(
        full(family), direction, Shape(*size).part(6 if direction == "decode" else 9, 16)._replace(columns=16)
    )
    assert len(traced(family, direction, size, budget_mb).convolutions) <= 1.5 * len(stock.convolutions)


@pytest.mark.parametrize("budget_mb", [8192, 2048])
def test_wan_at_720p_builds_few_kernels(budget_mb):
    chosen, arc = trace(full("wan21"), "decode", Shape(1, 21, 90, 160, 16), budget_mb, fused_rms=True)
    assert len(arc.convolutions) <= len(set().union(*(stage.sweep.builds for stage in chosen.stages))) <= 45
    assert arc.allocator.peak <= 1.1 * budget_mb * MiB and arc.scalar_share < 0.1


@pytest.mark.parametrize(("family", "size"), [("sd", (1, 1, 128, 128, 4)), ("wan21", (1, 1, 166, 166, 16))])
def test_upsampling_takes_four_ninths_of_the_arithmetic(family, size):
    ours, stock = traced(family, "decode", size, ROOMY), stock_trace(full(family), "decode", Shape(*size))
    assert not any(line.startswith("deconv") for line in ours.convolutions)
    assert ours.upsampling / stock.upsampling == pytest.approx(4 / 9, rel=0.02)


@pytest.mark.parametrize("family", ["sd", "flux2", "qwen21", "wan21", "wan22", "ltx_090", "hunyuan", "hunyuan15"])
@settings(max_examples=3)
@given(st.integers(2, 12), st.integers(8, 200), st.integers(1, 5), st.integers(1, 2), st.floats(0.3, 1), st.booleans())
def test_no_job_reserves_more_than_its_budget(family, height, width, frames, batch, share, fused_rms):
    vae = full(family)
    x = Shape(batch, frames if vae.latent_dim == 3 else 1, height, width, vae.latent_channels)
    budget_mb = budget_between(vae, "decode", x, share)
    reserved = trace(vae, "decode", x, budget_mb, fused_rms=fused_rms)[1].allocator.peak
    assert reserved <= max(1.1 * budget_mb * MiB, budget_mb * MiB + GRANULE)


def test_a_roomy_job_leaves_the_cache_alone_and_stays_near_its_plan():
    chosen, arc = trace(full("sd"), "decode", Shape(1, 1, 128, 128, 4), ROOMY)
    assert arc.allocator.releases == 0
    assert 0.5 * chosen.peak < arc.peak <= chosen.peak and arc.allocator.peak < 2 * chosen.peak


def test_memory_does_not_grow_with_a_videos_length(monkeypatch):
    rested, write = [], activations.Store.write
    monkeypatch.setattr(
        activations.Store, "write", lambda self, block: (rested.append(block.data.shape), write(self, block))
    )
    arc = trace(full("wan21"), "decode", Shape(1, 33, 30, 52, 16), 900)[1]
    assert arc.allocator.peak <= 1.1 * 900 * MiB
    assert {shape[3:] for shape in rested if shape[3] != 52} == {(416, 3)}


@pytest.mark.parametrize(
    ("family", "size", "budget_mb"),
    [("wan21", (90, 160, 16), 1536), ("wan22", (44, 80, 48), 1792), ("ltx", (22, 40, 128), 3072)],
)
def test_a_video_of_any_length_fits_the_same_budget(family, size, budget_mb):
    network = recognise.describe(full(family).first_stage_model, "decode").network
    room = Resources(int(budget_mb * MiB * PLANNED), 2**40, 2, Limits())
    short, long = (plan(network, Shape(1, frames, *size), room) for frames in (31, 3100))
    assert long.seconds < 110 * short.seconds


def test_the_model_of_the_allocator_splits_and_joins_blocks_but_not_segments():
    allocator = CachingAllocator()
    for block in [allocator.allocate(30 * MiB) for _ in range(2)]:
        allocator.release(block)
    allocator.release(allocator.allocate(40 * MiB))
    assert allocator.reserved == 100 * MiB
    held = allocator.allocate(35 * MiB)
    allocator.empty_cache()
    assert allocator.reserved == 40 * MiB
    allocator.release(held)
    allocator.allocate(40 * MiB)
    assert allocator.reserved == 40 * MiB


def test_the_model_of_vectorisation():
    x, wider = torch.empty(4, 6, 8), torch.empty(4, 8, 8)
    assert is_vectorised(x, [x, wider[:, 1:-1], torch.empty(8)])
    assert is_vectorised(x.mT, [x.mT])
    assert not is_vectorised(wider[:, 1:-1], [x])
    assert not is_vectorised(x, [x, torch.empty(4, 6, 1)])
    assert not is_vectorised(x, [x.half()])
    assert not is_vectorised(x, [torch.empty(4, 8, 6).mT])
