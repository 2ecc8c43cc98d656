"""When the guard is on, what it changes, and that it leaves no trace."""

import functools
import json
import sys
from pathlib import Path

import comfy.model_management
import comfy.sd
import execution
import folder_paths
import latent_preview
import pytest
import server  # noqa: F401  (loads the modules that the guard's start would)
import torch
import torch.nn.functional as F
from comfy.ldm.modules.attention import attention_basic, attention_split, attention_sub_quad

import nodes
from support import other_vaes, vaes
from support.arc import SimulatedArc
from xpu_safe.nodes import guard as part
from xpu_safe.nodes.guard import switch
from xpu_safe.xpu import events
from xpu_safe.xpu.device import accelerator, measured


def host_state():
    """Every function of ComfyUI's modules and classes, and torch's attention."""
    modules = [module for name, module in sys.modules.items() if name.startswith(("comfy.", "execution"))]
    owners = [*modules, *(x for module in modules for x in vars(module).values() if isinstance(x, type))]
    functions = {(id(owner), name): x for owner in owners for name, x in vars(owner).items() if callable(x)}
    cells = [f.__closure__[0].cell_contents for f in (attention_basic, attention_split, attention_sub_quad)]
    return (
        functions,
        cells,
        F.scaled_dot_product_attention,
        torch._C._dispatch_dump("aten::scaled_dot_product_attention"),
    )


def save_setting(value):
    path = Path(folder_paths.get_user_directory()) / "default" / "comfy.settings.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"XPUSafe.Guard": value}))


def kinds():
    return [event.kind for event in events.recent()]


@pytest.mark.parametrize(
    ("intel", "saved", "variable", "why"),
    [
        (False, "auto", "", "no-intel-gpu"),
        (True, "auto", "", "intel-gpu"),
        (True, "off", "", "forced-off"),
        (False, "on", "", "forced-on"),
        (True, "on", "off", "forced-off"),
        (False, "off", "on", "forced-on"),
    ],
)
def test_it_patches_only_where_wanted_and_comes_off_cleanly(monkeypatch, intel, saved, variable, why):
    monkeypatch.setattr(comfy.model_management, "is_intel_xpu", lambda: intel)
    monkeypatch.setenv("XPU_SAFE_GUARD", variable)
    save_setting(saved)
    before = host_state()
    part.start()
    part.start()
    status = json.loads(json.dumps(part.status()))
    assert (status["why"], status["pending"]) == (why, False)
    assert status["on"] == (why in ("intel-gpu", "forced-on")) == (host_state() != before)
    switch.remove()
    assert host_state() == before


def test_settings_and_measured_rules_take_effect_at_the_next_job(monkeypatch):
    q = torch.ones(1, 1, 4, 40)
    monkeypatch.setattr(execution.PromptExecutor, "execute", lambda _: F.scaled_dot_product_attention(q, q, q))

    def job_is_rerouted():
        events.clear()
        execution.PromptExecutor.execute(None)
        return "reroute" in kinds()

    part.start()
    save_setting("on")
    assert (part.status()["on"], part.status()["pending"]) == (False, True)
    assert not job_is_rerouted() and part.enabled()
    measured.save(accelerator.fingerprint(q.device), measured.Measured(failed_attention=((40, "float32"),)))
    assert job_is_rerouted()
    save_setting("off")
    assert not job_is_rerouted() and not part.enabled()


def test_a_guard_that_cannot_start_says_so_and_leaves_nothing_behind(guard, monkeypatch):
    def unreachable(_):
        raise RuntimeError("UR error")

    monkeypatch.setattr(accelerator, "properties", unreachable)
    before = host_state()
    with pytest.raises(RuntimeError, match="UR error"):
        guard()
    assert host_state() == before and part.status()["why"] == "failed"


@torch.inference_mode()
def test_the_stock_vae_nodes_get_the_engines_budget(guard, monkeypatch):
    vae = vaes.sd()
    latent, memory = {"samples": vaes.latent(vae, 40, 40)}, 60 * 2**20
    (expected,) = nodes.VAEDecode().decode(vae, latent)
    monkeypatch.setattr(accelerator, "free_memory", lambda _: memory)
    with SimulatedArc(memory, when_full="lost"), pytest.raises(RuntimeError, match="DEVICE_LOST"):
        nodes.VAEDecode().decode(vae, latent)
    guard()
    nodes.VAEDecode().decode(vae, {"samples": vaes.latent(vae, 2, 2)})  # its first use proves the path, on the host
    with SimulatedArc(memory, when_full="lost"):
        (picture,) = nodes.VAEDecode().decode(vae, latent)
    torch.testing.assert_close(picture, expected, atol=1e-4, rtol=0)
    nodes.VAEEncode().encode(vae, picture[:, :32, :32])
    assert [event.details["path"] for event in events.recent() if event.kind in ("decode", "encode")] == ["planned"] * 3


@torch.inference_mode()
def test_a_samplers_video_preview_is_no_job(guard):
    vae = other_vaes.FAMILIES["TAEW 2.1"]()
    guard()
    assert latent_preview.TAEHVPreviewerImpl(vae).decode_latent_to_preview(vaes.latent(vae, 3, 4, 2)).size == (32, 24)
    assert "decode" not in kinds()


@pytest.mark.parametrize("guard_first", [False, True])
@torch.inference_mode()
def test_another_packs_change_to_vae_decode_is_kept(guard, guard_first):
    vae, stock = vaes.sd(), comfy.sd.VAE.decode
    latent = vaes.latent(vae, 4, 4)
    expected = 1 - vae.decode(latent)
    if guard_first:
        guard()
    inner = comfy.sd.VAE.decode
    comfy.sd.VAE.decode = functools.wraps(inner)(lambda *args, **kwargs: 1 - inner(*args, **kwargs))
    try:
        guard()
        torch.testing.assert_close(vae.decode(latent), expected, atol=1e-4, rtol=0)
        switch.remove()
        assert torch.equal(vae.decode(latent), expected) and kinds().count("decode") == 1
    finally:
        switch.remove()
        comfy.sd.VAE.decode = stock
