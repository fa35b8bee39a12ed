"""Small tensors, which models read straight from their layers. For a sampler's run they get their LoRAs as values."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import comfy.model_management
import torch
from torch import nn

from ....loaders.checkpoint.spec import is_wide_float
from ..contract import Patcher
from ..model import layers
from ..model.dtypes import UNPAGED_BYTES, is_cast_at_use
from . import paging, sidecars

_MOST_BYTES = 1 << 20


def can_rewrite(layer: nn.Module, name: str, most_bytes: int = _MOST_BYTES) -> bool:
    tensor: Any = getattr(layer, name, None)
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.nbytes <= most_bytes


def takes_function(layer: nn.Module, name: str) -> bool:
    """Whether a tensor is sure to be used through the host's cast. Wan S2V reads a small embedding by itself."""
    if not (layers.is_hosts(layer) and is_cast_at_use(layer, name)):
        return False
    if isinstance(layer, nn.Embedding):
        return not can_rewrite(layer, name)
    is_matrix = layers.is_linear(layer) and name == "weight"
    return is_matrix or hasattr(layer, "_v") or not can_rewrite(layer, name, UNPAGED_BYTES)


def override(module: nn.Module, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute until `undo` closes. The table of parameters, which is what gets saved and moved, stays."""
    state = vars(module)
    undo.callback(state.update, {name: state[name]} if name in state else {})
    undo.callback(state.pop, name, None)
    state[name] = value


def rewrite(patcher: Patcher, key: str, undo: ExitStack) -> list[Callable[[], None]]:
    """Apply a tensor's sidecar, and the patches that the host leaves to its cast. The result does so again."""
    (layer, name), sidecar = layers.owner(patcher, key), sidecars.built(patcher).get(key)
    functions = getattr(layer, f"{name}_function", [])
    paged: list[Any] = [getattr(layer, f"{name}_lowvram_function", None)] if hasattr(layer, "_v") else []
    left = [function for function in (*paged, *functions) if getattr(function, "is_lowvram_patch", False)]
    wanted = sidecar or (left and not hasattr(layer, "in_features"))
    if not wanted or takes_function(layer, name) or not can_rewrite(layer, name):
        return []
    stored, factors = getattr(layer, name), paging.pager(patcher).factors
    dtype = stored.dtype if is_wide_float(stored.dtype) else layers.compute_dtype(patcher)
    # Rounded as the host rounds a pending patch, so that a schedule at its full level gives the same values.
    base = stored.to(patcher.load_device, comfy.model_management.lora_compute_dtype(patcher.load_device), copy=True)
    for function in left:
        base = function(base)

    def values() -> torch.Tensor:
        return (sidecar.added_to_weight(factors(sidecar), base) if sidecar else base).to(dtype)

    override(layer, name, values(), undo)
    override(layer, f"{name}_function", [function for function in functions if function not in left], undo)
    if paged:  # the host then takes it from the layer, and not from its pages
        undo.callback(setattr, layer, "_v", vars(layer).pop("_v"))
    return [lambda: vars(layer).update({name: values()})] if sidecar else []
