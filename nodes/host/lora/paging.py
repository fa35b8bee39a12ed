"""The host does not page sidecars' factors, so they get the VRAM that a model's weights leave."""

from typing import Any

import comfy.model_management
import comfy.sampler_helpers

from ....loaders.offload.paging import Pager
from ..contract import Patcher
from . import sidecars

_NEED = "weightlift_need"
_IDLE_SHARE = 0.02  # of the card: what factors may keep between jobs under dynamic VRAM, which cannot evict them


def pager(patcher: Patcher) -> Pager:
    own: Pager = vars(patcher).setdefault("weightlift_pager", Pager())
    return own


def note_need(prepare: Any, patcher: Patcher, shape: Any, conds: Any, *arguments: Any, **options: Any) -> Any:
    """A wrapper around the load for a sampler."""
    need = comfy.sampler_helpers.estimate_memory(patcher, shape, conds)[1]
    vars(patcher)[_NEED] = need + comfy.model_management.extra_reserved_memory()
    return prepare(patcher, shape, conds, *arguments, **options)


def before_load(patcher: Patcher, extra_memory: float) -> int:
    """Set the factors' room, for a load that the host allows this much more VRAM. Returns the bytes that this frees."""
    management, device, own = comfy.model_management, patcher.load_device, pager(patcher)
    if device.type == "cpu" or not sidecars.patches_of(patcher):
        return 0
    # `extra_memory` tells what the sampler needs only if that much is free, and not in a load during its run.
    needs = vars(patcher).get(_NEED, 0), management.get_free_memory(device) - extra_memory
    for_sampling = max(*needs, management.minimum_inference_memory())
    held = min(patcher.model.model_loaded_weight_memory + own.resident_bytes, patcher.model_size())
    available = patcher.get_free_memory(device) + held - for_sampling  # with what dynamic VRAM can evict
    room = sum(sidecars.sizes(patcher).values()) - max(patcher.model_size() - available, 0)
    freed, own.room = own.evict(own.resident_bytes - room), room
    return freed


def after_job(patcher: Patcher) -> None:
    card = comfy.model_management.get_total_memory(patcher.load_device)
    if patcher.is_dynamic() and pager(patcher).resident_bytes > _IDLE_SHARE * card:
        pager(patcher).evict()
