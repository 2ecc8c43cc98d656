"""What other packs do to a VAE, with and without the pack, on narrow models whose values count."""

import functools
from concurrent.futures import ThreadPoolExecutor

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.ldm.audio.autoencoder import AudioOobleckVAE

from support import other_vaes, vaes
from support.engine import last, safe_decode, shared, stock_decode
from xpu_safe.nodes.vae import XPUSafeVAE
from xpu_safe.xpu.vae import check


def sound_vae():
    narrow = {"channels": 4, "c_mults": [1, 1], "strides": [2, 2]}
    return vaes.wrap(lambda full: AudioOobleckVAE(**({} if full else narrow)))


def plainly(inner):
    return lambda vae, latent: 1 - inner(vae, latent)


def with_wraps(inner):
    return functools.wraps(inner)(lambda *args, **kwargs: 1 - inner(*args, **kwargs))


def in_chunks(inner):
    def decode(vae, latent):
        return inner(vae, latent) if len(latent) == 1 else torch.cat([vae.decode(one) for one in latent.split(1)])

    return decode


@pytest.fixture
def wrap_decode(guard):
    stock = comfy.sd.VAE.decode
    yield lambda wrap: setattr(comfy.sd.VAE, "decode", wrap(comfy.sd.VAE.decode))
    guard("off")
    comfy.sd.VAE.decode = stock


@pytest.mark.parametrize("wrap", [plainly, with_wraps, in_chunks])
@pytest.mark.parametrize("order", ["before the guard", "after the guard", "guard off"])
@pytest.mark.parametrize(
    "build", [functools.partial(shared, "sd"), other_vaes.taesd, sound_vae], ids=["sd", "tae", "sound"]
)
@torch.inference_mode()
def test_a_pack_that_wraps_decode(guard, wrap_decode, build, order, wrap):
    vae = build()
    latent = vaes.latent(vae, 3, 3, batch=2) if vae.latent_dim == 2 else torch.randn(2, 64, 5)
    expected = vae.decode(latent) if wrap is in_chunks else 1 - vae.decode(latent)
    guard("on" if order == "after the guard" else "off")
    wrap_decode(wrap)
    guard("off" if order == "guard off" else "on")
    results = [vae.decode(latent), safe_decode(vae, latent), XPUSafeVAE.execute(vae)[0].decode(latent)]
    guard("off")
    for result in (*results, vae.decode(latent)):
        torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("choice", ["on", "off"])
def test_a_pack_that_changes_one_vaes_decode(guard, choice):
    vae = vaes.sd()
    latent = vaes.latent(vae, 3, 3)
    guard(choice)
    expected, inner = 1 - stock_decode(vae, latent), vae.decode
    vae.decode = lambda latent: 1 - inner(latent)
    torch.testing.assert_close(safe_decode(vae, latent), expected, rtol=0, atol=1e-4)


def test_a_later_wrapper_keeps_the_planned_path_also_after_the_guard_was_off(guard, wrap_decode):
    guard()
    wrap_decode(plainly)
    guard("off")
    guard()
    stock_decode(shared("sd"), vaes.latent(shared("sd"), 2, 2))
    assert last("decode").details["path"] == "planned"


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_decoder_stays_compiled(guard, fused, fullgraph):
    vae, runs = vaes.sd_x4(), []
    latent, model = vaes.latent(vae, 4, 4), vae.first_stage_model
    expected = stock_decode(vae, latent)
    torch.compiler.reset()
    model.decoder = torch.compile(
        model.decoder, backend=lambda graph, _: lambda *x: runs.append(1) or graph(*x), fullgraph=fullgraph
    )
    guard()
    for decode in (stock_decode, safe_decode):
        runs.clear()
        torch.testing.assert_close(decode(vae, latent), expected, rtol=0, atol=1e-4)
        assert runs and last("decode").details["path"] == "fallback"


def test_a_first_decode_under_autocast_is_planned_and_exact(guard, monkeypatch):
    vae = shared("sd")
    latent = vaes.latent(vae, 3, 3)
    expected = stock_decode(vae, latent)
    monkeypatch.setattr(check, "_found", {})
    guard()
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(stock_decode(vae, latent), expected, rtol=0, atol=1e-4)
    assert last("decode").details["path"] == "planned"


@pytest.mark.parametrize("build", [functools.partial(shared, "wan21"), other_vaes.taesd], ids=["wan", "tae"])
@pytest.mark.parametrize("decode", [stock_decode, safe_decode])
def test_a_decode_on_a_preview_thread_leaves_cancel_to_the_job(guard, monkeypatch, build, decode):
    vae = build()
    guard()
    monkeypatch.setattr(comfy.model_management, "interrupt_processing", False)
    with ThreadPoolExecutor(1) as preview:
        assert preview.submit(decode, vae, vaes.latent(vae, 2, 2)).result().shape == (1, 16, 16, 3)
        comfy.model_management.interrupt_current_processing()
        preview.submit(decode, vae, vaes.latent(vae, 2, 2))
    assert comfy.model_management.processing_interrupted()


@torch.inference_mode()
def test_keywords_and_options_reach_the_vae(guard):
    vae = vaes.sd()
    latent, decode = vaes.latent(vae, 3, 3), vae.first_stage_model.decode
    expected = vae.decode(samples_in=latent)
    guard()
    torch.testing.assert_close(vae.decode(samples_in=latent, vae_options={}), expected, rtol=0, atol=1e-4)
    assert last("decode").details["path"] == "planned"
    vae.first_stage_model.decode = lambda z, gain: gain * decode(z)
    torch.testing.assert_close(vae.decode(latent, {"gain": -1}), 1 - expected)
