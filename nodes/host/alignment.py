"""Bit-for-bit results from views at odd addresses.

On the CPU, a matrix-vector product adds up in another order when the matrix is not aligned, and files align
their tensors to 8 bytes at most. A layer that is called with one row therefore gets an aligned copy for that call.
"""

from typing import Any

import torch
from torch import nn

from . import layers

_ALIGNMENT = 64
_VIEW = "weightlift_view"


def align_at_use(model: nn.Module, compute: torch.dtype) -> None:
    """A weight in another dtype needs nothing, since its cast is a copy already."""
    for layer in model.modules():
        if layers.is_linear(layer) and _is_odd(layer.weight, compute):
            layer.register_forward_pre_hook(_before)
            layer.register_forward_hook(_after, always_call=True)


def _is_odd(weight: Any, dtype: torch.dtype) -> bool:
    return (
        type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == dtype and weight.data_ptr() % _ALIGNMENT > 0
    )


def _before(layer: Any, inputs: tuple[torch.Tensor, ...]) -> None:
    vars(layer).pop(_VIEW, None)  # left by an interrupt, after which the weight may have been patched
    if inputs and inputs[0].numel() == layer.in_features and _is_odd(layer.weight, inputs[0].dtype):
        vars(layer)[_VIEW] = layer.weight
        layer._parameters["weight"] = nn.Parameter(layer.weight.clone(), requires_grad=False)


def _after(layer: Any, *_: Any) -> None:
    if _VIEW in vars(layer):
        layer._parameters["weight"] = vars(layer).pop(_VIEW)
