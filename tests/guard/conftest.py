import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import comfy.model_management
import folder_paths
import pytest

from xpu_safe.nodes.compatibility import failures
from xpu_safe.nodes.guard import switch


@pytest.fixture(autouse=True)
def unguarded(monkeypatch, tmp_path):
    monkeypatch.delenv("XPU_SAFE_GUARD", raising=False)
    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path / "user"))
    failures.clear()
    switch.remove()  # a test elsewhere that asked for the status may have left it waiting for a job
    yield
    switch.remove()
    assert not failures


@pytest.fixture
def guard(monkeypatch):
    """Call it to switch the guard on."""

    def switch_on():
        monkeypatch.setenv("XPU_SAFE_GUARD", "on")
        switch.refresh()

    return switch_on


@pytest.fixture
def fused(monkeypatch):
    """ComfyUI chooses its attention at import. This makes the choice that it makes on an Intel GPU."""
    monkeypatch.setattr(comfy.model_management, "ENABLE_PYTORCH_ATTENTION", True)
    for module in (comfy.ldm.modules.attention, comfy.ldm.flux.math):
        monkeypatch.setattr(module, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch)
