"""Shorthands for the VAE tests."""

import functools
import math

import torch

from support import vaes
from support.arc import SimulatedArc
from xpu_safe.nodes.vae import XPUSafeVAEDecode, XPUSafeVAEEncode, planned
from xpu_safe.xpu import events
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.vae import recognise
from xpu_safe.xpu.vae.geometry import Shape, channels_last
from xpu_safe.xpu.vae.plan import Resources, least_budget, plan
from xpu_safe.xpu.vae.run import Job, run
from xpu_safe.xpu.vae.weights import Weights, plain_source

MiB = 2**20
ENCODERS = ("sd", "sd_x4", "flux", "flux2", "wan21", "wan22")
DECODERS = (*ENCODERS, "ltx_090", "ltx_091", "ltx", "ltx2", "hunyuan", "hunyuan15")


@functools.cache
def shared(family, **options):
    """For tests that do not change it."""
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


class MetaArc(SimulatedArc):
    """Like oneDNN and cuDNN, and unlike `meta` itself, it keeps a convolution's result channels-last."""

    def __init__(self):
        super().__init__(device="meta")

    def run(self, func, args, kwargs):
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros_like(args[0], **kwargs)
        result = super().run(func, args, kwargs)
        if func is torch.ops.aten.convolution.default and args[0].stride(1) == 1:
            return result.movedim(1, -1).contiguous().movedim(-1, 1)
        return result


@torch.inference_mode()
def dry_run(vae, direction, x, budget):
    """Runs a job on `meta` tensors, and gives its plan and the simulated Arc that watched."""
    model = vae.first_stage_model
    network = recognise.describe(model, direction).network
    chosen = plan(network, x, Resources(int(budget), 2**40, vae.vae_dtype.itemsize, Limits()))
    job = Job(Weights(plain_source(model), torch.device("meta"), vae.vae_dtype))
    with MetaArc() as arc:
        run(chosen, job, torch.empty(x), torch.empty(network.shape(x)))  # their pages are never touched
    return chosen, arc
