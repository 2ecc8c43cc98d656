"""RoPE, its table and RMS norm, against comfy-kitchen's and ComfyUI's own."""

import comfy_kitchen
import pytest
import torch
import torch.nn.functional as F
from comfy.ldm.flux import layers
from comfy_kitchen.backends import eager

from support.stack import Trace
from xpu_safe.nodes.sampling import fast

ROPES = [name for name in fast.BACKEND if "rope" in name]


def rotations(*shape):
    angle = torch.rand(shape) * 7
    return torch.stack([angle.cos(), -angle.sin(), angle.sin(), angle.cos()], -1).unflatten(-1, (2, 2))


def operands(name, layout):
    """`q` and `k` are views into one projection, as in a model."""
    q, k = torch.randn(2, 5, 3, 4, 16).bfloat16().unbind(2)[:2]
    matrices = rotations(1, 5, 1, 8)
    if layout == "dense":
        q, k = q.contiguous(), k[:, :, :2].contiguous()
    if layout == "heads first":
        q, k, matrices = (x.transpose(1, 2) for x in (q, k, matrices))
    tensors = [q] if "1" in name else [q, k]
    return tensors, matrices, [torch.randn(16).bfloat16() for _ in tensors if "rms" in name]


@pytest.mark.parametrize("layout", ["dense", "views", "heads first"])
@torch.inference_mode()
def test_all_sixteen_forms(guard, calls, layout):
    guard()
    for name in ROPES:
        tensors, matrices, gains = operands(name, layout)
        before = [x.clone() for x in tensors]
        expected = getattr(eager, name)(*(x.float() for x in tensors), matrices, *(x.float() for x in gains))
        calls.clear()
        results = getattr(comfy_kitchen, name)(*tensors, matrices, *gains)
        assert ("split rope" if "split" in name else "rope") in calls
        torch.testing.assert_close(results, expected, atol=0.04, rtol=0.02, check_dtype=False)
        for x, was, y in zip(tensors, before, [results] if "1" in name else results, strict=True):
            assert x.equal(y if name.endswith("_") else was)
            assert gains or name.endswith("_") or y.stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("name", ["rms_rope_split_half", "rms_rope_split_half_"])
@torch.inference_mode()
def test_a_part_of_each_head(guard, name):
    guard()
    (q, k), matrices, gains = operands(name, "views")
    options = (matrices[..., :6, :, :], gains[0], None, 1e-5, 12)
    expected = eager.rms_rope_split_half(q, k, *options)
    torch.testing.assert_close(getattr(comfy_kitchen, name)(q, k, *options), expected, atol=0.04, rtol=0.02)


@pytest.mark.parametrize("name", ["apply_rope1", "apply_rope_split_half1"])
@torch.inference_mode()
def test_a_slice_of_the_rows_gives_the_same_bits(guard, name):
    guard()
    (x,), matrices, _ = operands(name, "heads first")
    rotate = getattr(comfy_kitchen, name)
    parts = [rotate(x[:, :, rows], matrices[:, :, rows]) for rows in (slice(2), slice(2, 4), slice(4, 5))]
    assert torch.cat(parts, 2).equal(rotate(x, matrices))


@torch.inference_mode()
def test_what_it_does_not_know_goes_to_the_eager_back_end(guard, calls):
    guard()
    x = torch.randn(1, 4, 5, 16)
    for given, matrices in (
        (x, rotations(1, 1, 5, 8)),
        (x.half(), rotations(1, 1, 9, 8)),
        (x.half(), rotations(1, 4, 5, 8)),
    ):
        assert comfy_kitchen.apply_rope1(given, matrices).equal(eager.apply_rope1(given, matrices))
    with pytest.raises(TypeError, match=r"apply_rope1\(\) got .* 'later'"):
        fast.BACKEND["apply_rope1"](x=x.half(), freqs_cis=rotations(5, 8), later=1)
    assert not calls


@pytest.mark.parametrize("name", ["apply_rope", "apply_rope_split_half"])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
@torch.inference_mode()
def test_xpu_vectorises_all_but_the_tables_cast(guard, name, order):
    guard()
    x = torch.empty(1, 4096, 24, 128, dtype=torch.bfloat16, device="meta").permute(order)
    matrices = torch.empty(1, 4096, 1, 64, 2, 2, device="meta").permute(*order, 4, 5)
    with Trace() as ours:
        fast.BACKEND[name](xq=x, xk=x, freqs_cis=matrices)
    with Trace() as stock:
        getattr(eager, name)(x, x, matrices)
    assert ours.scalar.total() <= 1.5 * matrices.nbytes and stock.scalar_share > 0.7
    assert ours.peak < stock.peak


@pytest.mark.parametrize(("channels", "theta"), [(16, 10000), (56, 10000), (48, 256.0), (32, 2000)])
@torch.inference_mode()
def test_the_table_is_as_good_as_fp64s(guard, calls, channels, theta):
    positions = torch.stack([torch.arange(-50.0, 8000, 7), torch.arange(1150) / 2])
    expected = layers.rope(positions, channels, theta)
    guard()
    torch.testing.assert_close(layers.rope(positions, channels, theta), expected, atol=5e-6, rtol=0)
    assert calls == ["rope table"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.inference_mode()
def test_rms_norm_even_of_the_largest_and_smallest_values(guard, calls, dtype):
    x = (torch.randn(2, 4, 40).clamp(-2, 2) * torch.tensor([30000, 1, 1e-3, 0])[:, None]).to(dtype)
    options = [(torch.randn(40).to(dtype), 1e-6), (None, None)]
    expected = [F.rms_norm(x, [40], *given) for given in options]
    guard()
    results = [F.rms_norm(x, [40], *given) for given in options]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=2 * torch.finfo(dtype).eps)
    assert calls == ["rms norm"] * 2
