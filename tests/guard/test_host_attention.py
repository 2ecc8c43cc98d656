"""ComfyUI's unfused attention, which never calls torch's, is bounded too."""

import comfy.model_management
import pytest
import torch
from comfy.ldm.modules.attention import attention_basic, attention_pytorch, attention_split, attention_sub_quad
from comfy.ldm.modules.diffusionmodules.model import normal_attention

from support.arc import SimulatedArc
from xpu_safe.xpu import events
from xpu_safe.xpu.guard.intercept import safely

MiB = 2**20
UNFUSED = [attention_sub_quad, attention_split, attention_basic]


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(autouse=True)
def blind_to_other_programs(monkeypatch):
    """ComfyUI's figure for free memory on Intel."""
    free = 12 * 2**30
    monkeypatch.setattr(comfy.model_management, "get_free_memory", lambda _, both=False: (free, 0) if both else free)


CALLS = {
    **{function.__name__: lambda x, function=function: function(x, x, x, 2) for function in UNFUSED},
    "vae": lambda x: normal_attention(*[x.view(2, 4, 71, 100)] * 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_large_call_loses_the_device_only_without_the_guard(guard, name):
    x = randn(1, 7100, 8)
    expected = CALLS[name](x)
    with SimulatedArc(300 * MiB, when_full="lost"), pytest.raises(RuntimeError, match="DEVICE_LOST"):
        CALLS[name](x)
    guard()
    with SimulatedArc(300 * MiB, when_full="lost"):
        result = CALLS[name](x)
    torch.testing.assert_close(result, expected, atol=1e-4, rtol=0)
    assert events.recent()[-1].details["rule"] == "unfused"


@pytest.mark.parametrize("function", UNFUSED)
def test_a_small_call_passes_through_bit_for_bit(guard, function):
    x = randn(2, 50, 16).bfloat16()
    expected = function(x, x, x, heads=2)
    guard()
    assert torch.equal(function(x, x, x, heads=2), expected)
    assert [event.kind for event in events.recent()] == ["guard"]


@pytest.mark.parametrize("function", UNFUSED)
@pytest.mark.parametrize("skip_reshape", [False, True])
@pytest.mark.parametrize(
    "options",
    [{"skip_output_reshape": True}, {"mask": randn(5, 7)}, {"mask": randn(2, 1, 7)}, {"mask": randn(2, 4, 5, 7)}],
)
def test_safe_attention_reads_comfyuis_arguments_as_comfyui_does(guard, function, skip_reshape, options):
    q, k = (randn(2, 4, 5, 8), randn(2, 4, 7, 8)) if skip_reshape else (randn(2, 5, 32), randn(2, 7, 32))
    options = {**options, "skip_reshape": skip_reshape}
    expected = function(q, k, -k, 4, **options)
    guard()
    with SimulatedArc() as arc:
        torch.testing.assert_close(safely(lambda: function(q, k, -k, 4, **options)), expected)
    assert "baddbmm_" in arc.operations


def test_grouped_queries_scale_keywords_and_the_key_mask_of_attention_basic(guard):
    q, k, visible = randn(2, 5, 32), randn(2, 7, 32), randn(2, 7) > 0
    calls = [
        lambda: attention_sub_quad(query=q, key=k[..., :16], value=k[..., 16:], heads=4, enable_gqa=True, scale=0.7),
        lambda: attention_basic(q, k, v=k, heads=4, mask=visible),
    ]
    expected = [call() for call in calls]
    guard()
    torch.testing.assert_close([safely(call) for call in calls], expected)


def test_a_compiled_model_is_bounded_without_a_break_in_its_graph(guard):
    x = randn(1, 4200, 8)
    expected = attention_pytorch(x, x, x, 2)
    guard()
    torch.compiler.reset()
    compiled = torch.compile(lambda x: attention_sub_quad(x, x, x, 2), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(x), expected, atol=1e-4, rtol=0)
    assert events.recent()[-1].details["rule"] == "unfused"
