"""Every test runs beside the real ComfyUI, with the pack imported as `xpu_safe`."""

import pytest
import workbench
from hypothesis import HealthCheck, settings

workbench.import_pack(cpu=True)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def fresh_state(tmp_path, monkeypatch):
    import folder_paths

    from xpu_safe.xpu import events

    monkeypatch.setattr(folder_paths, "input_directory", str(tmp_path / "input"))
    monkeypatch.setenv("XPU_SAFE_HOME", str(tmp_path / "state"))
    events.clear()
