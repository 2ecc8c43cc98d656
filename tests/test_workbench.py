"""Which ComfyUI and which Python the scripts take."""

import sys

import pytest
import workbench


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """A folder that passes for a ComfyUI, with the pack in it."""
    root = tmp_path / "my ComfyUI"
    (root / "comfy").mkdir(parents=True)
    (root / "main.py").touch()
    monkeypatch.setattr(workbench, "PACK", root / "custom_nodes" / "xpu safe.v2")
    monkeypatch.delenv("COMFYUI_PATH", raising=False)
    return root


def test_the_comfyui_that_holds_the_pack_is_used_unless_another_is_named(installed, monkeypatch):
    assert workbench.comfyui() == installed
    fetched = workbench.comfyui("0.16.3")
    assert "0.16.3" in (fetched / "comfyui_version.py").read_text()
    monkeypatch.setenv("COMFYUI_PATH", str(fetched))
    assert workbench.comfyui() == fetched


def test_a_wrong_comfyui_path_is_named(installed, monkeypatch):
    monkeypatch.setenv("COMFYUI_PATH", str(installed / "comfy"))
    with pytest.raises(SystemExit, match="holds no ComfyUI"):
        workbench.comfyui()


def test_nothing_is_installed_into_a_chosen_python(monkeypatch):
    monkeypatch.setenv("XPU_SAFE_PYTHON", sys.executable)
    monkeypatch.delattr(workbench, "_pip")
    assert str(workbench.python()) == sys.executable
