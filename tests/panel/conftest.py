import pytest
import rig

from support import browser


@pytest.fixture(scope="session")
def b580(tmp_path_factory):
    """A healthy simulated B580 beside an integrated GPU. ComfyUI itself computes on the CPU."""
    env = rig.environment("uhd770", "b580", xpu_torch=True)
    with browser.server_with_props(tmp_path_factory.mktemp("b580"), (), env) as server:
        yield server


@pytest.fixture(scope="module")
def ui(b580):
    with browser.frontend(b580) as opened:
        yield opened
