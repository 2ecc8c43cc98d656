"""Shorthands for the VAE tests."""

import contextlib
import functools
import math
from unittest import mock

import torch

from support import vaes
from support.stack import Trace
from xpu_safe.nodes.vae import XPUSafeVAEDecode, XPUSafeVAEEncode, planned
from xpu_safe.xpu import events
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.vae import recognise
from xpu_safe.xpu.vae.geometry import Shape, channels_last
from xpu_safe.xpu.vae.plan import Resources, least_budget, plan
from xpu_safe.xpu.vae.run import Job, run
from xpu_safe.xpu.vae.weights import Weights, plain_source

MiB = 2**20
ENCODERS = ("sd", "sd_x4", "flux", "flux2", "wan21", "wan22", "qwen21")
DECODERS = (*ENCODERS, "ltx_090", "ltx_091", "ltx", "ltx2", "hunyuan", "hunyuan15")


def shared(family, **options):
    """For tests that do not change it. A VAE keeps the attention that ComfyUI chose when it was built."""
    import comfy.model_management

    return _built(family, comfy.model_management.ENABLE_PYTORCH_ATTENTION, **options)


@functools.cache
def _built(family, fused, **options):
    return getattr(vaes, family)(**options)


@torch.inference_mode()
def safe_decode(vae, latent, budget_mb=0):
    torch.manual_seed(0)
    return XPUSafeVAEDecode.execute({"samples": latent}, vae, budget_mb)[0]


@torch.inference_mode()
def stock_decode(vae, latent):
    import nodes

    torch.manual_seed(0)
    return nodes.VAEDecode().decode(vae, {"samples": latent})[0]


@torch.inference_mode()
def safe_encode(vae, pixels, budget_mb=0):
    return XPUSafeVAEEncode.execute(pixels, vae, budget_mb)[0]["samples"]


def last(kind):
    return [event for event in events.recent() if event.kind == kind][-1]


def psnr(result, reference):
    return -10 * math.log10(float((result - reference).square().mean()))


def budget_between(vae, direction, x, share):
    """In MB: `share` 0 is the least that the job needs, and 1 all that it can use."""
    network = recognise.describe(vae.first_stage_model, direction).network
    room = Resources(2**40, 2**40, vae.vae_dtype.itemsize, Limits())
    least, most = least_budget(network, x, room._replace(budget=2**14)), plan(network, x, room).peak
    return 1.01 * least * max(1, most / least) ** share / planned.PLANNED / MiB


def shape_of(latent):
    return Shape(*channels_last(latent).shape)


def full(family):
    return shared(family, full=True, device="meta", dtype=torch.bfloat16)


@torch.inference_mode()
def trace(vae, direction, x, budget_mb, *, fused_rms=False):
    """Runs a job on `meta` tensors under a node's budget, and gives its plan and the `Trace` that watched."""
    model, room = vae.first_stage_model, int(budget_mb * MiB)
    network = recognise.describe(model, direction).network
    chosen = plan(network, x, Resources(int(room * planned.PLANNED), 2**40, vae.vae_dtype.itemsize, Limits()))
    job = Job(Weights(plain_source(model), torch.device("meta"), vae.vae_dtype), room=room)
    with Trace().as_device(fused_rms=fused_rms) as arc:
        run(chosen, job, torch.empty(x), torch.empty(network.shape(x)))  # their pages are never touched
    return chosen, arc


@torch.inference_mode()
def stock_trace(vae, direction, x):
    """Of the model's own code, on a 12 GB card. Its attention is taken to be one fused kernel, and left out."""
    source = torch.empty(x.batch, x.channels, *x[4 - vae.latent_dim : 4], dtype=vae.vae_dtype, device="meta")
    with contextlib.ExitStack() as stack:
        for module in vae.first_stage_model.modules():
            if hasattr(module, "optimized_attention"):
                stack.enter_context(mock.patch.object(module, "optimized_attention", lambda q, k, v: q))
        stack.enter_context(mock.patch("comfy.model_management.get_total_memory", lambda dev: 12 * 2**30))
        arc = stack.enter_context(Trace(capped=False))
        getattr(vae.first_stage_model, direction)(source)
    return arc
