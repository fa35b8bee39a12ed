"""The LoRAs that a patcher computes at run time. They are an attachment, which its clones share."""

import inspect
import uuid
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from ....loaders.common import WeightliftError, text
from ....loaders.lora.patch import WeightPatches
from ....loaders.lora.sidecar import Sidecar, factor_sizes
from ....loaders.offload.buffer import ALIGNMENT
from ....loaders.quant.codec import INPUT_SMOOTHING
from ..contract import Patcher
from ..model import layers
from .merge import add_pending

SCHEDULES = "weightlift_schedules"
"""An attachment: the names of the LoRAs that follow the steps, by their schedules."""
_SIDECARS = "weightlift_sidecars"


@dataclass(frozen=True)
class _Sidecars:
    """By weight key. Nothing is cast or joined until a model runs, so a chain of stacks does that once."""

    patches: Mapping[str, WeightPatches] = field(default_factory=dict)
    sizes: dict[torch.dtype, dict[str, int]] = field(default_factory=dict)
    built: dict[torch.dtype, dict[str, Sidecar]] = field(default_factory=dict)


def _attached(patcher: Patcher) -> _Sidecars:
    return patcher.attachments.get(_SIDECARS) or _Sidecars()


def _attach(patcher: Patcher, sidecars: _Sidecars) -> None:
    patcher.set_attachments(_SIDECARS, sidecars)
    patcher.patches_uuid, patcher.size = uuid.uuid4(), 0


def _sizes(patches: Mapping[str, WeightPatches], dtype: torch.dtype) -> dict[str, int]:
    return {key: sum(n + -n % ALIGNMENT for n in factor_sizes(own, dtype)) for key, own in patches.items()}


def patches_of(patcher: Patcher) -> Mapping[str, WeightPatches]:
    return _attached(patcher).patches


def constant(patcher: Patcher, key: str) -> WeightPatches:
    """Those of a weight that do not follow the steps, and so can be merged."""
    return [own for own in patches_of(patcher).get(key, ()) if not own[0].schedule]


def sizes(patcher: Patcher) -> dict[str, int]:
    """The most bytes that each weight's factors take."""
    own, dtype = _attached(patcher), layers.compute_dtype(patcher)
    if dtype not in own.sizes:
        own.sizes[dtype] = _sizes(own.patches, dtype)
    return own.sizes[dtype]


def built(patcher: Patcher) -> dict[str, Sidecar]:
    own, dtype = _attached(patcher), layers.compute_dtype(patcher)
    if dtype not in own.built:
        own.built[dtype] = {key: Sidecar(patches, dtype) for key, patches in own.patches.items()}
    return own.built[dtype]


def add(clone: Patcher, patches: Mapping[str, WeightPatches]) -> None:
    earlier, before, dtype = patches_of(clone), sizes(clone), layers.compute_dtype(clone)
    both = {**earlier, **{key: [*earlier.get(key, ()), *own] for key, own in patches.items()}}
    after = before | {key: before.get(key, 0) + nbytes for key, nbytes in _sizes(patches, dtype).items()}
    _attach(clone, _Sidecars(both, {dtype: after}))


def replace(patcher: Patcher, patches: Mapping[str, WeightPatches]) -> None:
    """Give these weights other sidecars, or none."""
    if patches:
        _attach(patcher, _Sidecars({key: own for key, own in {**patches_of(patcher), **patches}.items() if own}))


def remove_constant(patcher: Patcher, keys: Collection[str]) -> None:
    """For LoRAs that have been merged into these weights."""
    patches = patches_of(patcher)
    replace(patcher, {key: [own for own in patches[key] if own[0].schedule] for key in keys if key in patches})


def merge(patcher: Patcher, keys: Collection[str]) -> int:
    """Turn these weights' constant sidecars into pending patches, and count the weights."""
    found = {key: own for key in keys if (own := constant(patcher, key))}
    if found:
        remove_constant(patcher, found)
        add_pending(patcher, {key: (own, layers.shape(patcher, key)) for key, own in found.items()})
    return len(found)


def merge_under_foreign_code(patcher: Patcher) -> int:
    """Another pack's `forward` may read a layer's weight in place of calling it, and would find no sidecar there.

    Under dynamic VRAM it would find no merged LoRA there either, so merging would only lose precision.
    """
    keys, objects = () if patcher.is_dynamic() else patches_of(patcher), patcher.object_patches
    owners = {
        name.rpartition(".")[0] for name, new in objects.items() if callable(new) and not isinstance(new, nn.Module)
    }
    for path in {key.rsplit(".", up)[0] for key in keys for up in range(2, key.count(".") + 1)}:
        holder = objects.get(path)
        forward = holder.forward if holder is not None else patcher.get_model_object(f"{path}.forward")
        if not str(getattr(inspect.unwrap(forward), "__module__", "")).startswith(("comfy.", "torch.")):
            owners.add(path)
    inside = [key for key in keys if key.rpartition(".")[0].startswith(tuple(f"{path}." for path in owners))]
    # The host would merge into a smoothed weight as if it were not.
    return merge(patcher, [k for k in inside if getattr(layers.owner(patcher, k)[0], INPUT_SMOOTHING, None) is None])


def check_constant(patcher: Patcher) -> None:
    """Refuse to save or merge a model whose weights change with the steps."""
    if schedules := patcher.attachments.get(SCHEDULES):
        raise WeightliftError(
            f"{text.some(schedules.values())} follows the steps, which saved or merged weights cannot do. "
            "Set start to 0, end to 1 and fade to none, or apply it after this node."
        )
