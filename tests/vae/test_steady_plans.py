"""A size keeps its plan while free memory moves a little."""

import math

import pytest
import torch

from support import vaes
from support.engine import MiB, budget_between, safe_decode, shape_of, shared
from xpu_safe.nodes.host import memory
from xpu_safe.nodes.vae import planned
from xpu_safe.xpu.device import accelerator


@pytest.fixture
def decode(monkeypatch):
    """Gives a job's plan and pictures. Free memory is a multiple of one at which the automatic budget steps down."""
    vae, plans, run = shared("wan21"), [], planned.run
    latent = vaes.latent(vae, 24, 4, 2)
    tight = budget_between(vae, "decode", shape_of(latent), 0.3) * MiB
    step = 2 ** (math.ceil(4 * math.log2(tight)) / 4) / planned.HEADROOM
    monkeypatch.setattr(planned, "run", lambda chosen, *rest: (plans.append(chosen), run(chosen, *rest))[1])
    monkeypatch.setattr(planned, "_last_plans", {})
    monkeypatch.setattr(memory, "reserved", lambda device: 0)

    def with_free(share, budget_mb=0):
        monkeypatch.setattr(accelerator, "free_memory", lambda device: int(share * step))
        pictures = safe_decode(vae, latent, budget_mb)
        return plans[-1], pictures

    return with_free


def test_a_little_more_or_less_free_memory_changes_no_bit(decode):
    other = decode(0.98)[0]
    planned._last_plans.clear()
    first, pictures = decode(1.02)
    assert first != other
    for share in (0.98, 1.1, 0.95):
        chosen, again = decode(share)
        assert chosen is first and torch.equal(again, pictures)


def test_a_plan_gives_way_where_it_does_not_fit_or_is_far_slower(decode):
    roomy, tight, again = (decode(share)[0] for share in (100, 1.02, 100))
    assert tight.peak < roomy.peak and again == roomy


def test_a_job_with_a_budget_leaves_automatic_jobs_their_plan(decode):
    before = decode(100)[0]
    assert decode(100, budget_mb=0.9 * before.peak / MiB)[0] != before
    assert decode(100)[0] is before
