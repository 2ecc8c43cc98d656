"""Fast sampling: the pack's kernels in the calling conventions of ComfyUI and comfy-kitchen.

Each function hands what it does not know to the one that it stands in for.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...xpu.kernels import linear, norm, rope
from ...xpu.kernels.constants import constant
from ..host import operations, patches
from .fast_check import suits, trusted

HALF = (torch.bfloat16, torch.float16)
LEAST_ROTATED = 2**20  # elements; with fewer, launches cost more than bytes
LEAST_POSITIONS = 256  # the CPU makes a smaller table in no time
LAYER_OPTIONS = {"compute_dtype", "want_requant", "weight_only_quant"}
FEW_ROWS = {torch.int8: "int8 rows", torch.float8_e4m3fn: "fp8 rows"}


def linear_layer(original: Callable[..., Tensor], layer: Any, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    name = suits(input) and len(args) < 2 and kwargs.keys() <= LAYER_OPTIONS and operations.format_of(layer)
    if name and input.shape[-1] == layer.in_features and (loras := operations.loras_of(layer)) is not None:
        data = operations.stored(layer)
        direct = name in ("int8", "fp8") and _direct(input, data)
        gains = bool(loras) or data.numel() >= linear.LARGE or data is not layer.weight  # plain fp8 gains only a cast
        ours = direct or (bool(loras) if name == "float" else trusted(name, input, worthwhile=gains))
        if ours and (not loras or trusted("lora", input)):
            return operations.call(layer, name, input, loras, direct)
    return original(layer, input, *args, **kwargs)


def _direct(x: Tensor, data: Tensor) -> bool:
    return linear.has_few_rows(x, data) and trusted(FEW_ROWS[data.dtype], x, worthwhile=data.numel() >= linear.LARGE)


def new_layers(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """ComfyUI makes the classes of each quantised model as it loads it."""
    family = original(*args, **kwargs)
    patches.apply("fast-linear")
    return family


def linear_after_activation(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """ComfyUI's goes round the layer's own call, and would rebuild its LoRAs or its weight."""
    if len(args) == 3 and not kwargs:
        layer, x, activation = args
        ours = suits(x) and hasattr(layer, "weight_function") and operations.format_of(layer) == "int8"
        if ours and trusted("int8", x) and (x := operations.activated(x, activation)) is not None:
            return layer(x)
    return original(*args, **kwargs)


def rope_table(original: Callable[..., Tensor], pos: Tensor, dim: int, theta: float, *args: Any, **more: Any) -> Tensor:
    """On Intel, ComfyUI waits for the GPU, works the table out in fp64 on the CPU, and uploads it, in each step."""
    known = not (args or more) and isinstance(theta, (int, float)) and suits(pos) and pos.ndim == 2 and dim % 2 == 0
    if known and dim and trusted("rope table", pos, torch.float32, worthwhile=pos.numel() >= LEAST_POSITIONS):
        return rope.matrices(pos, dim, theta)
    return original(pos, dim, theta, *args, **more)


def rms_norm(
    original: Callable[..., Tensor],
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Where torch has no kernel for it, and makes several fp32 copies of the input."""
    known = suits(input) and input.dtype in HALF and tuple(normalized_shape) == input.shape[-1:]
    plain = weight is None or (suits(weight) and (weight.dtype, weight.shape) == (input.dtype, input.shape[-1:]))
    if known and plain and trusted("rms norm", input):
        return norm.root_mean_square(input, weight, None, _default_eps(input.dtype) if eps is None else eps)
    return original(input, normalized_shape, weight, eps)


@constant
def _default_eps(dtype: torch.dtype) -> float:
    """That of fp32 or of the input, by torch's version."""
    is_tiny = torch.rms_norm(torch.full((1,), 1e-3, dtype=dtype, device="cpu"), (1,)).item() > 0.5
    return torch.finfo(torch.float32 if is_tiny else dtype).eps


def _int8_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    convrot: bool,
    convrot_groupsize: int,
    input_act: str | None = None,
) -> Tensor | None:
    known = suits(x) and out_dtype == x.dtype and weight.device == x.device and weight_scale.numel() in (1, len(weight))
    if not (known and trusted("int8", x)) or (given := operations.activated(x, input_act)) is None:
        return None
    stored = linear.Weight(weight, weight_scale.to(x.device, torch.float32), convrot_groupsize * convrot)
    return linear.linear(given, stored, None if bias is None else bias.to(x), direct=_direct(given, weight))


def _rope(
    name: str,
    freqs_cis: Tensor,
    x: Tensor | None = None,
    xq: Tensor | None = None,
    xk: Tensor | None = None,
    q: Tensor | None = None,
    k: Tensor | None = None,
    scale: Tensor | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    epsilon: float = 1e-6,
    rot_dim: int = 0,
) -> Any:
    """All sixteen: of one tensor or two, in either layout, after an RMS norm or not, and in place or not."""
    given = [tensor for tensor in (x, xq, xk, q, k) if tensor is not None]
    gains = [scale] if x is not None else [q_scale, q_scale if k_scale is None else k_scale]
    first, split = given[0], "split_half" in name
    channels = rot_dim or first.shape[-1]
    known = all(
        suits(tensor)
        and (tensor.dtype, tensor.shape[-1]) == (first.dtype, first.shape[-1])
        and rope.fits(tensor, freqs_cis, channels)
        for tensor in given
    )
    # With a table for each head, laying the interleaved one out would cost what it saves.
    worthwhile = first.numel() >= (LEAST_ROTATED if split else max(LEAST_ROTATED, freqs_cis.numel()))
    replacement = "split rope" if split else "half rope" if freqs_cis.dtype == first.dtype else "rope"
    if not (known and first.dtype in HALF and trusted(replacement, first, worthwhile=worthwhile)):
        return None
    rotate = (rope.split_half if split else rope.interleaved)(freqs_cis, first.dtype)

    def apply(tensor: Tensor, gain: Tensor | None) -> Tensor:
        y = tensor if gain is None else F.rms_norm(tensor, tensor.shape[-1:], gain, epsilon)
        if channels == y.shape[-1]:
            y = rotate(y)
        else:
            y[..., :channels] = rotate(y[..., :channels])
        return tensor.copy_(y) if name.endswith("_") else y

    results = tuple(map(apply, given, gains))
    return results if x is None else results[0]


def _or_eager(name: str, ours: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(ours).parameters.keys()

    def call(*args: Any, **kwargs: Any) -> Any:
        result = None if args or kwargs.keys() - parameters or _in_compiled_graph() else ours(**kwargs)
        return operations.eager(name)(*args, **kwargs) if result is None else result  # type: ignore[misc]

    return call


def _in_compiled_graph() -> bool:
    """A graph calls comfy-kitchen's operations when it runs, and not while it is traced."""
    frame = None if torch.compiler.is_compiling() else inspect.currentframe()
    while frame and not frame.f_code.co_filename.endswith("runtime_wrappers.py"):
        if frame.f_code.co_filename.startswith("<eval_with_key>"):
            return True
        frame = frame.f_back
    return frame is not None or torch.compiler.is_compiling()


_ROPES = [
    f"{kind}_rope{layout}{count}{place}"
    for kind in ("apply", "rms")
    for layout in ("", "_split_half")
    for count in ("", "1")
    for place in ("", "_")
]
_KITCHEN: dict[str, Callable[..., Any]] = {
    "int8_linear": _int8_linear,
    **{name: functools.partial(_rope, name) for name in _ROPES},
}
BACKEND = {name: _or_eager(name, ours) for name, ours in _KITCHEN.items()}
