"""LoRAs as the host's pending patches: one for each weight, which it merges as it loads that weight."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import comfy.lora
import comfy.patcher_extension
import comfy.utils
import comfy.weight_adapter
import torch

from ....loaders.common import WeightliftError, text
from ....loaders.lora import adapters
from ....loaders.lora.merge import merge_in_place, merge_whole
from ....loaders.lora.patch import WeightPatch, WeightPatches, needs_whole, patched_shape
from ..contract import Patcher
from ..model.tree import Originals

_CALLBACK = "weightlift_skipped_patches"


class StackAdapter(comfy.weight_adapter.WeightAdapterBase):
    """All of a stack's LoRAs for one weight.

    `weights` is nested tuples of tensors and plain values, because the dynamic patcher walks it to move the
    tensors, and then builds the adapter again from it.
    """

    name = "weightlift"

    def __init__(self, loaded_keys: set[str], weights: tuple[Any, ...]) -> None:
        self.loaded_keys = loaded_keys
        self.weights = weights

    @classmethod
    def of(cls, patches: WeightPatches, shape: tuple[int, ...], after: "StackAdapter | None" = None) -> "StackAdapter":
        earlier, widened = after.weights if after else ((), None)
        expanded = patched_shape(widened or shape, patches)
        encoded = tuple((_encode(patch.adapter), patch.spans, strength) for patch, strength in patches)
        return cls(set(), (earlier + encoded, None if expanded == shape else expanded))

    def patches(self, strength: float = 1.0) -> WeightPatches:
        return [(WeightPatch(_decode(code), spans), own * strength) for code, spans, own in self.weights[0] if strength]

    def calculate_shape(self, key: str) -> torch.Size | None:
        """The weight's new shape, where a control LoRA expands it."""
        return self.weights[1] and torch.Size(self.weights[1])

    def calculate_weight(self, weight: torch.Tensor, key: str, strength: float, *_: Any, **__: Any) -> torch.Tensor:
        """In fp32 whatever the host's dtype, which on a GPU is half precision."""
        patches = self.patches(strength)
        if weight.is_contiguous() and not needs_whole(tuple(weight.shape), patches):
            return merge_in_place(weight, patches)
        merged = merge_whole(weight.float().contiguous(), patches)
        if merged.shape != weight.shape:
            return merged.to(weight.dtype)
        return weight if merged is weight else weight.copy_(merged)


def _encode(value: Any) -> Any:
    if not isinstance(value, adapters.Adapter):
        return value
    return (type(value).__name__, *(_encode(getattr(value, field.name)) for field in dataclasses.fields(value)))


def _decode(value: Any) -> Any:
    return getattr(adapters, value[0])(*map(_decode, value[1:])) if isinstance(value, tuple) else value


def add_pending(patcher: Patcher, weights: Mapping[str, tuple[WeightPatches, tuple[int, ...]]]) -> None:
    """Add one pending patch for each weight, given with its shape. A stack straight after another joins its patch."""
    patches = {}
    for key, (own, shape) in weights.items():
        pending = patcher.patches.get(key, [])
        earlier = pending.pop()[1] if pending and is_plain_stack(pending[-1]) and pending[-1][0] == 1 else None
        patches[key] = StackAdapter.of(own, shape, earlier)
    accepted = patcher.add_patches(patches)
    if dropped := patches.keys() - set(accepted):
        raise WeightliftError(
            f"This model's patcher will not take patches for {text.some(dropped)}. Use a stock loader."
        )
    if not patcher.get_callbacks(comfy.patcher_extension.CallbacksMP.ON_LOAD, _CALLBACK):
        patcher.add_callback_with_key(comfy.patcher_extension.CallbacksMP.ON_LOAD, _CALLBACK, _patch_skipped)


def _patch_skipped(patcher: Patcher, device: torch.device, *unused: Any) -> None:
    """Apply the patches that the host skips.

    Those are on buffers, on modules that have children, such as Wan's modulation tables, and under dynamic VRAM on
    any layer that is not the host's own.
    """
    for key in patcher.patches:
        path, _, name = key.rpartition(".")
        owner = patcher.model.get_submodule(path)
        if name in owner._buffers and patcher.is_dynamic():  # the host puts its own back when it next loads
            buffer = owner._buffers[name]
            original = Originals.of(patcher).tensor(key, buffer).to(buffer.device, torch.float32, copy=True)
            owner._buffers[name] = comfy.lora.calculate_weight(patcher.patches[key], original, key).to(buffer.dtype)
        elif key not in patcher.backup:
            if name in owner._buffers or any(next(child.parameters(), None) is not None for child in owner.children()):
                patcher.patch_weight_to_device(key, device_to=device)
        elif patcher.is_dynamic() and not hasattr(owner, "comfy_cast_weights"):
            # From the original, in case a later host has patched it after all.
            comfy.utils.set_attr_param(owner, name, patcher.backup[key].weight.to(getattr(owner, name).dtype))
            patcher.patch_weight_to_device(key, device_to=device)


def is_plain_stack(patch: tuple[Any, ...]) -> bool:
    return isinstance(patch[1], StackAdapter) and patch[2:] == (1.0, None, None)
