import pytest
import torch

from xpu_safe.nodes.sampling import fast, fast_check
from xpu_safe.xpu.kernels import linear


@pytest.fixture(autouse=True)
def narrow_counts_as_large(monkeypatch):
    monkeypatch.setattr(linear, "LARGE", 1024)
    monkeypatch.setattr(fast, "LEAST_ROTATED", 1)
    monkeypatch.setattr(fast, "LEAST_POSITIONS", 1)
    monkeypatch.setattr(fast_check, "_verdicts", {})
    monkeypatch.delenv("XPU_SAFE_FAST_SAMPLING", raising=False)
    torch.manual_seed(0)


@pytest.fixture
def calls(monkeypatch):
    """The replacements that have run outside their own checks."""
    names, trusted = [], fast.trusted

    def watched(name, *args, **kwargs):
        if (answer := trusted(name, *args, **kwargs)) and fast_check._forced.get() is None:
            names.append(name)
        return answer

    monkeypatch.setattr(fast, "trusted", watched)
    return names
