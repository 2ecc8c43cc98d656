"""The automatic budget. What torch.xpu would report is made up here; the arithmetic on it is the pack's."""

from types import SimpleNamespace

import comfy.model_management
import pytest
import torch

from support import vaes
from support.engine import last, safe_decode, shared, stock_decode
from xpu_safe.nodes.host import memory
from xpu_safe.nodes.vae.planned import allowance
from xpu_safe.nodes.vae.task import UNLIMITED
from xpu_safe.xpu.device import accelerator

GiB = 2**30
B580, LUNAR_LAKE = 0x500400400, 0x501000400
ON_XPU = SimpleNamespace(device=torch.device("xpu", 0))


@pytest.fixture
def gpu(monkeypatch):
    def install(architecture=B580, free=None, share=1.0, ram=32):
        def mem_get_info(device):
            if free is None:
                raise RuntimeError("The device doesn't support querying the available free memory.")
            return free * GiB, 12 * GiB

        figures = {"allocated_bytes": {"all": {"current": GiB}}, "reserved_bytes": {"all": {"current": 2 * GiB}}}
        properties = SimpleNamespace(total_memory=12 * GiB, architecture=architecture)
        monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
        monkeypatch.setattr(torch.xpu, "mem_get_info", mem_get_info)
        monkeypatch.setattr(torch.xpu, "memory_stats_as_nested_dict", lambda device: figures)
        monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda device: share, raising=False)
        monkeypatch.setattr(accelerator, "free_ram", lambda: ram * GiB)

    return install


@pytest.mark.parametrize(
    ("machine", "free"),
    [
        ({"free": 3}, 4),  # other programs hold 7 GiB; torch's cache is free to us
        ({"free": None}, 9.2),  # the driver will not say
        ({"free": 0}, 9.2),  # as on Windows without the counter
        ({"free": 99}, 9.2),
        ({"free": 10, "share": 0.5}, 5),
        ({"free": None, "architecture": LUNAR_LAKE, "ram": 2}, 3),
    ],
)
def test_free_memory(gpu, machine, free):
    gpu(**machine)
    assert accelerator.free_memory(ON_XPU.device) == pytest.approx(free * GiB)
    assert 0.2 * free * GiB < allowance(ON_XPU.device, UNLIMITED, 0).budget < 0.85 * free * GiB


def test_reserve_vram_and_free_memory_bound_even_a_given_budget(gpu, monkeypatch):
    gpu(free=7)
    monkeypatch.setattr(comfy.model_management, "EXTRA_RESERVED_VRAM", 6 * GiB)
    assert GiB < allowance(ON_XPU.device, 8 * GiB, 0).budget < 2 * GiB
    assert allowance(ON_XPU.device, GiB, 0).budget == GiB


def test_an_integrated_gpu_shares_ram_with_the_output(gpu):
    gpu(architecture=LUNAR_LAKE, ram=10)
    allowed = allowance(ON_XPU.device, UNLIMITED, output=6 * GiB)
    assert GiB < allowed.budget and allowed.budget + allowed.ram < 4 * GiB


def test_comfyui_is_asked_for_what_the_plan_needs(monkeypatch):
    asked, load = [], comfy.model_management.load_models_gpu

    def spy(models, memory_required, **options):
        asked.append(memory_required)
        load(models, memory_required, **options)

    vae = shared("sd")
    latent = vaes.latent(vae, 16, 16)
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", spy)
    monkeypatch.setattr(accelerator, "free_memory", lambda device: 8 * GiB)
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda *_, **__: 8 * GiB)
    safe_decode(vae, latent, 12)
    assert 6 * 2**20 < asked[-1] < 15 * 2**20 < vae.memory_used_decode(latent.shape, torch.float32)


@pytest.mark.parametrize(("budget_mb", "place"), [(200, "meta"), (10, "cpu")])
def test_under_gpu_only_an_output_that_breaks_the_budget_stays_on_the_host(budget_mb, place):
    vae = vaes.wan21()
    vae.output_device = torch.device("meta")
    assert safe_decode(vae, vaes.latent(vae, 8, 8, 30), budget_mb).device.type == place
    assert last("decode").details["path"] == "planned"


def test_under_dynamic_vram_the_weights_come_through_comfyuis_cast(monkeypatch):
    vae = vaes.ltx()
    latent = vaes.latent(vae, 2, 2, 2)
    last_layer = vae.first_stage_model.decoder.conv_out.conv
    last_layer.comfy_cast_weights, last_layer.weight_function = True, [torch.neg]
    expected = stock_decode(vae, latent)
    monkeypatch.setattr(vae.patcher, "is_dynamic", lambda: True)
    monkeypatch.setattr(memory, "load", lambda *_: None)
    monkeypatch.setattr("comfy.memory_management.aimdo_enabled", True)  # linear layers are then built without weights
    torch.testing.assert_close(safe_decode(vae, latent), expected, rtol=0, atol=1e-4)
    assert last("decode").details["path"] == "planned"
