"""The host's pending patches, its own LoRAs among them, as patches for our pass."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import comfy.lora
import comfy.weight_adapter
import torch

from ....loaders.common import WeightliftError, text
from ....loaders.common.torch_modes import FirstError
from ....loaders.lora import adapters
from ....loaders.lora.patch import OpaquePatch, Patches, WeightPatch, patched_shape
from .merge import StackAdapter, is_plain_stack


@contextmanager
def all_applied(key: str, pending: Sequence[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """The same patches, for the host to apply once inside this block, which fails if one of them does.

    Stock's adapters log an exception and return the weight as it was.
    """
    waiting: set[object] = set()

    def tracked(patch: tuple[Any, ...]) -> tuple[Any, ...]:
        strength, value, model_strength, offset, function = patch
        if isinstance(value, list):  # another model's weight, and its patches
            return strength, [value[0], *map(tracked, value[1:])], model_strength, offset, function
        if not type(value).__module__.startswith("comfy.weight_adapter."):
            return patch

        def finished(change: torch.Tensor) -> Any:
            """Each of stock's adapters hands its change to this function just before adding it."""
            waiting.discard(finished)
            return function(change) if function else change

        waiting.add(finished)
        return strength, value, model_strength, offset, finished

    patches = list(map(tracked, pending))
    with FirstError() if waiting else nullcontext(FirstError()) as first:
        yield patches
    if isinstance(first.error, (torch.cuda.OutOfMemoryError, MemoryError)):
        raise first.error
    if first.error or waiting:
        cause = text.printable(" ".join(str(first.error).split())) if first.error else "its log has the cause"
        raise WeightliftError(
            f"ComfyUI could not apply a LoRA from its own loader to {key} ({cause}). If memory ran out, free some and "
            "queue again. Otherwise remove that LoRA, or apply it with Apply LoRA Stack, which says what is wrong."
        )


def from_host(key: str, pending: Sequence[tuple[Any, ...]], shape: tuple[int, ...]) -> Patches:
    """Our adapters and stock's plain LoRAs become weight patches, which the executor joins. Others stay opaque."""
    patches: list[tuple[WeightPatch | OpaquePatch, float]] = []
    for patch in pending:
        if is_plain_stack(patch):
            patches += patch[1].patches(patch[0])
        elif lora := _stock_lora(key, patch, patched_shape(shape, patches)):
            patches.append((lora, patch[0]))
        else:
            patches.append(opaque_patch(key, [patch], patched_shape(shape, patches)))
    return patches


def opaque_patch(key: str, pending: Sequence[tuple[Any, ...]], shape: tuple[int, ...]) -> tuple[OpaquePatch, float]:
    """Pending patches as one that the host applies."""

    def apply(weight: torch.Tensor, strength: float) -> Any:
        with all_applied(key, [(own * strength, *rest) for own, *rest in pending]) as patches:
            return comfy.lora.calculate_weight(patches, weight, key)

    after = comfy.lora.calculate_shape(pending, torch.empty(shape, device="meta"), key)
    return OpaquePatch(apply, identity(pending), tuple(after)), 1.0


def identity(value: Any) -> Any:
    """Patches as plain data and tensors, for a cache key."""
    if isinstance(value, comfy.weight_adapter.WeightAdapterBase):
        return type(value).__name__, value.weights if isinstance(value, StackAdapter) else identity(value.weights)
    return [identity(item) for item in value] if isinstance(value, (list, tuple)) else value


def _stock_lora(key: str, patch: tuple[Any, ...], shape: tuple[int, ...]) -> WeightPatch | None:
    _, value, model_strength, offset, function = patch
    if type(value) is not comfy.weight_adapter.LoRAAdapter or model_strength != 1 or function or (offset and offset[0]):
        return None
    up, down, alpha, *special = value.weights
    if any(part is not None for part in special):
        return None
    first, rows = offset[1:] if offset else (0, shape[0])
    columns = math.prod(shape[1:])
    if up[0].numel() != len(down) or len(up) * down[0].numel() != rows * columns:
        raise WeightliftError(
            f"A LoRA from a stock loader does not fit {key}: its factors are {text.dims(up.shape)} and "
            f"{text.dims(down.shape)}, and the weight is {text.dims(shape)}. Remove it, or use one made for this model."
        )
    if len(up) != rows:
        return None
    adapter = adapters.LowRank(up.flatten(1), down.flatten(1), None, 1.0 if alpha is None else alpha / len(down))
    return WeightPatch(adapter, ((0, first, rows),))
