"""ComfyUI's tiled nodes are exact where there is a plan, and as they are without the pack where there is none."""

import pytest
import torch

import nodes
from support import other_vaes, vaes
from support.engine import last, shared, stock_decode


@torch.inference_mode()
def through_tiles(vae, latent, pixels):
    decoded = nodes.VAEDecodeTiled().decode(vae, {"samples": latent}, 64, 16, 8, 4)[0]
    return decoded, nodes.VAEEncodeTiled().encode(vae, pixels, 64, 16, 8, 4)[0]["samples"]


@pytest.mark.parametrize(("family", "frames"), [("sd", 1), ("wan21", 10)])
@torch.inference_mode()
def test_a_planned_family_is_exact_and_of_the_same_shape(guard, family, frames):
    vae = shared(family)
    latent, pixels = vaes.latent(vae, 10, 4, 3), torch.rand(frames, 83, 32, 3)
    exact, blended = (stock_decode(vae, latent), vae.encode(pixels)), through_tiles(vae, latent, pixels)
    guard()
    for result, whole, tiled in zip(through_tiles(vae, latent, pixels), exact, blended, strict=True):
        assert result.shape == tiled.shape and (tiled - whole).abs().max() > 0.01
        torch.testing.assert_close(result, whole, rtol=0, atol=1e-4)


def test_any_other_vae_gets_the_tiles_that_were_asked_for_and_no_warning(guard, caplog):
    vae = other_vaes.taesd()
    given = vaes.latent(vae, 10, 4), torch.rand(1, 80, 32, 3)
    expected = through_tiles(vae, *given)
    guard()
    caplog.clear()
    assert all(map(torch.equal, through_tiles(vae, *given), expected))
    assert last("decode").details["path"] == "tiles"
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
