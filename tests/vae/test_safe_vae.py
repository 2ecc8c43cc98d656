"""XPU Safe VAE sends other nodes' encodes and decodes through the engine."""

import comfy.sd
import pytest
import torch
from comfy_extras.nodes_wan import WanImageToVideo

import nodes
from support import vaes
from support.engine import last, safe_decode, shared, stock_decode
from xpu_safe.nodes.vae import XPUSafeVAE
from xpu_safe.xpu import events


@pytest.fixture(autouse=True)
def as_in_a_job():
    with torch.inference_mode():
        yield


def test_the_tiled_nodes_become_exact():
    vae = shared("sd")
    latent = vaes.latent(vae, 14, 12)
    expected, safe = stock_decode(vae, latent), XPUSafeVAE.execute(vae, 16)[0]
    blended, exact = (nodes.VAEDecodeTiled().decode(one, {"samples": latent}, 64)[0] for one in (vae, safe))
    assert (blended - expected).abs().max() > 0.05
    torch.testing.assert_close(exact, expected, rtol=0, atol=1e-4)
    assert last("decode").details["budget_mb"] == 16
    encoded = nodes.VAEEncodeTiled().encode(safe, expected, 64, 16)[0]["samples"]
    torch.testing.assert_close(encoded, vae.encode(expected), rtol=0, atol=1e-4)


def test_nodes_that_encode_inside():
    vae, start = shared("wan21"), torch.rand(1, 32, 48, 3)
    text = [[torch.zeros(1, 1, 1), {}]]
    stock, safe = (
        WanImageToVideo.execute(text, text, one, 48, 32, 9, 1, start)[0][0][1]["concat_latent_image"]
        for one in (vae, XPUSafeVAE.execute(vae)[0])
    )
    torch.testing.assert_close(safe, stock, rtol=0, atol=1e-4)
    assert last("encode").details["path"] == "planned"


def test_the_original_stays_as_it_was_and_shares_its_weights():
    vae = shared("sd")
    safe = XPUSafeVAE.execute(XPUSafeVAE.execute(vae, 64)[0], 32)[0]
    assert safe.first_stage_model is vae.first_stage_model and safe.patcher is vae.patcher
    stock_decode(vae, vaes.latent(vae, 2, 2))
    assert type(vae) is comfy.sd.VAE and not events.recent()
    safe_decode(safe, vaes.latent(vae, 2, 2))
    assert last("decode").details | {"path": "planned", "budget_mb": 32} == last("decode").details


def test_another_packs_subclass_keeps_its_decode():
    class Inverting(comfy.sd.VAE):
        def decode(self, samples_in):
            return 1 - super().decode(samples_in)

    vae = vaes.sd()
    vae.__class__ = Inverting
    latent = vaes.latent(vae, 3, 3)
    torch.testing.assert_close(XPUSafeVAE.execute(vae)[0].decode(latent), vae.decode(latent), rtol=0, atol=1e-4)
