"""Seeded weights for ComfyUI's own classes."""

import torch


def fill(module, seed=0):
    """Matrices are normal over the root of fan-in, norm gains near 1, and biases small but not zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if not tensor.is_floating_point() or tensor.ndim == 0:
                continue
            noise = torch.randn(tensor.shape, generator=generator)
            is_gain = name.endswith(("gamma", "running_var", "std-of-means", "norm.scale"))
            if is_gain or (name.endswith("weight") and tensor.ndim == 1):
                tensor.copy_(1 + 0.1 * noise)
            elif tensor.ndim == 1:
                tensor.copy_(0.05 * noise)
            else:
                tensor.copy_(noise / tensor[0].numel() ** 0.5)
    return module.eval()
