"""The fallback's bounds, on ComfyUI's own VAE code."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from support import vaes
from support.arc import SimulatedArc
from support.engine import MetaArc, MiB, last, safe_decode, shared, stock_decode
from xpu_safe.nodes.vae import host
from xpu_safe.xpu.device.limits import Limits
from xpu_safe.xpu.kernels.bounded import Bounded


def unknown(family):
    vae = getattr(vaes, family)()
    vae.first_stage_model.register_forward_hook(lambda *_: None)
    return vae


@settings(max_examples=60)
@given(
    st.sampled_from([2, 3]),
    st.integers(7, 20),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(0, 2),
    st.integers(1, 2),
)
def test_a_split_convolution_equals_the_whole(axes, rows, kernel, stride, padding, dilation):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(2, 4, *[6] * (axes - 2), rows, 9, generator=generator)
    weight, bias = torch.randn(6, 2, *[kernel] * axes, generator=generator), torch.randn(6, generator=generator)
    convolve = F.conv2d if axes == 2 else F.conv3d
    with Bounded(x.device, Limits(tensor_elements=100), MiB) as mode:
        result = convolve(x, weight, bias, stride, padding=padding, dilation=dilation, groups=2)
    assert mode.spilled
    torch.testing.assert_close(result, convolve(x, weight, bias, stride, padding, dilation, 2))


@pytest.mark.parametrize("family", ["sd", "wan21", "hunyuan"])
def test_the_fallback_is_exact_in_a_small_budget_and_never_fuses_attention(family):
    vae = unknown(family)
    latent = vaes.latent(vae, 12, 9, 2)
    blocks = [module for module in vae.first_stage_model.modules() if hasattr(module, "optimized_attention")]
    own = [block.optimized_attention for block in blocks]
    with SimulatedArc() as arc:
        result = safe_decode(vae, latent, 8)
    torch.testing.assert_close(result, stock_decode(vae, latent), rtol=0, atol=1e-4)
    assert last("decode").details["path"] == "fallback" and arc.fused_calls == 0
    assert [block.optimized_attention for block in blocks] == own


@pytest.mark.parametrize("family", ["sd", "wan21", "hunyuan15"])
def test_tensors_past_the_cap_leave_the_device(family):
    vae = shared(family, device="meta")
    latent, model = vaes.latent(vae, 16, 12, 2).to("meta"), vae.first_stage_model
    with torch.inference_mode(), host.chunked_attention(model, 2**16):
        with MetaArc() as stock:
            expected = model.decode(latent)
        cap = stock.largest // 3
        with MetaArc() as arc, Bounded(latent.device, Limits(cap), cap):
            assert model.decode(latent).shape == expected.shape
    assert arc.largest <= cap


def test_running_out_of_memory_never_ends_in_blended_tiles(caplog):
    class FullOnce(SimulatedArc):
        def allocate(self, tensor):
            if tensor.nbytes > MiB and not self.largest:
                self.largest = 1
                raise torch.OutOfMemoryError("XPU out of memory.")

    vae = unknown("sd")
    latent = vaes.latent(vae, 12, 12)
    with FullOnce():
        result = safe_decode(vae, latent)
    torch.testing.assert_close(result, stock_decode(vae, latent), rtol=0, atol=1e-4)
    assert "ran out of memory" in last("vae-retry").message and "retrying with tiled" not in caplog.text
