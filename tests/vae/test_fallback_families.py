"""Every VAE that the engine has no plan for still gives stock's result, and says which path ran."""

import pytest
import torch

from support import other_vaes, vaes
from xpu_safe.nodes.vae.nodes import perform
from xpu_safe.xpu import events


@pytest.fixture(scope="module", params=other_vaes.FAMILIES)
def vae(request):
    return other_vaes.FAMILIES[request.param]()


@torch.inference_mode()
def assert_as_stock(kind, vae, given):
    untouched = given.clone()
    torch.manual_seed(0)  # some encoders sample their latent
    expected = getattr(vae, kind)(given.clone())
    assert expected.isfinite().all() and expected.std() > 0.02
    torch.manual_seed(0)
    torch.testing.assert_close(perform(vae, kind, given, 0)[0], expected, rtol=1e-4, atol=1e-4)
    assert torch.equal(given, untouched)
    planned = kind == "decode" and type(vae.first_stage_model).__name__ == "MiniMaxH3VideoVAE"
    assert [event.details["path"] for event in events.recent() if event.kind == kind] == [
        "planned" if planned else "fallback"
    ]


@pytest.mark.parametrize(("batch", "frames"), [(1, 1), (3, 3)])
def test_decode(vae, batch, frames):
    assert_as_stock("decode", vae, vaes.latent(vae, 3, 5, frames, batch))


@pytest.mark.parametrize("pictures", [1, 7])
def test_encode(vae, pictures):
    assert_as_stock("encode", vae, torch.rand(pictures, 67, 96, 3, generator=torch.Generator().manual_seed(0)))


@pytest.mark.parametrize(("family", "shape"), [("SeedVR2", (1, 32, 3, 5)), ("TAEW 2.1", (3, 16, 3, 5))])
def test_a_video_latent_of_four_axes_decodes_where_stock_takes_it(family, shape):
    latent = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    assert_as_stock("decode", other_vaes.FAMILIES[family](), latent)
