"""The guard on torch's XPU dispatch key, which no tensor here has: calls enter the dispatcher by that key."""

import pytest
import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.nn.attention import SDPBackend

from xpu_safe.xpu import events
from xpu_safe.xpu.guard import intercept, rules


@pytest.fixture
def on_xpu():
    in_force = [rule for rule in rules.RULES if rule.id in ("masked-head-64", "math-fallback")]
    interceptor = intercept.Interceptor(torch.device("xpu"), in_force)
    yield
    interceptor.remove()
    assert not intercept.SDPA.has_kernel_for_dispatch_key(DispatchKey.XPU)


def attend(key, *args):
    return intercept.SDPA.redispatch(DispatchKeySet(key), *args)


def reroutes():
    return [event.details["rule"] for event in events.recent()]


@pytest.mark.parametrize("key", [DispatchKey.XPU, DispatchKey.AutogradXPU])
def test_a_fragile_call_is_rerouted_there_and_on_no_other_device(on_xpu, key):
    q, mask = torch.randn(1, 1, 130, 64, generator=torch.Generator().manual_seed(0)), torch.zeros(1, 1, 130, 130)
    expected = intercept.SDPA(q, q, q, mask)
    assert torch.equal(attend(key, q, q, q), intercept.SDPA(q, q, q)) and not reroutes()
    torch.testing.assert_close(attend(key, q, q, q, mask), expected)
    assert reroutes() == ["masked-head-64"]


@pytest.mark.parametrize(
    ("choice", "rerouted"),
    [(SDPBackend.OVERRIDEABLE, False), (SDPBackend.MATH, True), (SDPBackend.EFFICIENT_ATTENTION, True)],
)
def test_the_devices_own_chooser_is_asked_and_on_xpu_memory_efficient_means_math(on_xpu, choice, rerouted):
    q = torch.ones(1, 1, 5800, 2)
    with torch.library._scoped_library("aten", "IMPL") as chooser:
        chooser.impl(intercept.CHOICE, lambda *_, **__: int(choice), "XPU")
        torch.testing.assert_close(attend(DispatchKey.XPU, q, q, q), q, rtol=1e-3, atol=0)
    assert reroutes() == ["math-fallback"] * rerouted
