"""The dtype that a weight has on the device, which the host notes on its layer and which need not be the file's."""

from typing import Any

import torch
from torch import nn

from ....loaders.checkpoint.spec import is_wide_float

_DECLARED = "{}_comfy_model_dtype"
UNPAGED_BYTES = 16 << 10  # dynamic VRAM loads a layer up to this size as it is
_EXACTNESS_SHARE = 0.04  # of stock's VRAM: what may go to keeping layers out of FP8


def is_cast_at_use(module: nn.Module, name: str) -> bool:
    return hasattr(module, "comfy_cast_weights") and name in ("weight", "bias")


def declared_dtype(module: nn.Module, name: str) -> torch.dtype:
    """What dynamic VRAM holds a layer's tensor in."""
    tensor: torch.Tensor = getattr(module, name)
    declared: torch.dtype | None = getattr(module, _DECLARED.format(name), None)
    if declared is None or hasattr(tensor, "__tensor_flatten__") or not tensor.dtype.is_floating_point:
        return tensor.dtype
    small = sum(own.nbytes for own in module.parameters(recurse=False)) <= UNPAGED_BYTES
    return tensor.dtype if declared.itemsize == 1 and small and is_cast_at_use(module, name) else declared


def held_dtype(module: nn.Module, name: str) -> torch.dtype:
    """What any other patcher of ours holds it in: the same, but never in more bytes than it is stored in."""
    stored, declared = getattr(module, name).dtype, declared_dtype(module, name)
    return declared if declared.itemsize <= stored.itemsize else stored


def declare(module: nn.Module, name: str, dtype: torch.dtype) -> None:
    vars(module)[_DECLARED.format(name)] = dtype


def leave_dynamic_vram(module: Any) -> None:
    """Do for a module's own tensors what a dynamic patcher would at load: its loader leaves them as stored."""
    for table in (module._parameters, module._buffers):
        for name, tensor in table.items():
            if tensor is not None and is_cast_at_use(module, name):
                module.comfy_cast_weights |= getattr(module, _DECLARED.format(name), None) != tensor.dtype
            elif tensor is not None and (dtype := declared_dtype(module, name)) != tensor.dtype:
                tensor.data = tensor.to(dtype)


def spare_wide_layers(model: nn.Module, compute: torch.dtype) -> int:
    """Keep 16-bit layers out of an FP8 model's dtype, the smallest first, and count those that are left in it.

    Stock rounds them all, and to keep a large one would take more VRAM than stock does.
    """
    rounded, total = [], 0
    for module in model.modules():
        for name, tensor in module.named_parameters(recurse=False):
            declared = declared_dtype(module, name)
            total += tensor.numel() * declared.itemsize
            if declared.itemsize == 1 and is_wide_float(tensor.dtype):
                rounded.append((tensor.numel() * (compute.itemsize - 1), module, name))
    allowance, left = total * _EXACTNESS_SHARE, 0
    for cost, module, name in sorted(rounded, key=lambda entry: entry[0]):
        allowance -= cost
        left += allowance < 0
        if allowance >= 0:
            declare(module, name, compute)
    return left
