"""Weights with their pending patches merged once, in RAM or in a cache file, for blocks that will be streamed."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ....loaders.checkpoint import lazy
from ....loaders.checkpoint.spec import is_wide_float
from ....loaders.common import Progress
from ....loaders.execute.storage import Stored, store_plan
from ....loaders.model.component import Component
from ....loaders.offload.blocks import as_parameter, plain_tensors
from ....loaders.offload.storage import store_changed
from ....loaders.plan import Policy, plan
from .. import session
from ..contract import Patcher
from ..lora.stock import all_applied, from_host, identity
from ..model import dtypes, layers


class MergedWeights:
    """Keeps the latest result. Every clone of a patcher shares one, so that none merges the same patches again."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._weights: dict[str, torch.Tensor] = {}

    def of(self, patcher: Patcher, keys: list[str], *how: Any) -> dict[str, torch.Tensor]:
        """`how` is the rest of `merge`'s arguments."""
        if self._made_for != (patcher.patches_uuid, keys):
            self._made_for, self._weights = None, {}  # the old ones go before the new ones come
            self._weights, self._made_for = merge(patcher, keys, *how).tensors, (patcher.patches_uuid, keys)
        return self._weights


def merge(
    patcher: Patcher,
    keys: Sequence[str],
    device: torch.device,
    storage: str,
    progress: Progress | None,
    evict: bool = True,
) -> Stored:
    """On a GPU, the executor merges full-precision weights. Others take the host's arithmetic, as resident ones do."""
    tensors, pending, held, cache = {}, {}, {}, session.cache(patcher.is_dynamic())
    dtype_of = dtypes.declared_dtype if patcher.is_dynamic() else dtypes.held_dtype
    for key in keys if device.type == "cuda" else ():
        weight, dtype = getattr(*layers.owner(patcher, key)), dtype_of(*layers.owner(patcher, key))
        if type(weight) is torch.nn.Parameter and is_wide_float(dtype):
            tensors[key], held[key] = lazy.wrap(weight, "This model"), dtype
            pending[key] = from_host(key, patcher.patches[key], tuple(weight.shape))
    made = plan(Component("This model", tensors), pending, Policy(dtypes=held))
    _, ours = store_plan(made, storage, cache, session.executor(evict), progress)
    base = {key: comfy.utils.get_attr(patcher.model, key) for key in keys if key not in tensors}

    def key_parts() -> object:
        return device.type, [(key, plain_tensors(base[key]), identity(patcher.patches[key])) for key in base]

    by_host = store_changed(base, partial(_patched, patcher, device), key_parts, storage, cache, progress)
    weights = {key: as_parameter(tensor) for key, tensor in ours.tensors.items()} | by_host.tensors
    return replace(ours if len(tensors) > len(keys) / 2 else by_host, tensors=weights)


def _patched(patcher: Patcher, device: torch.device, key: str) -> Any:
    pending = patcher.patches[key]
    try:
        with all_applied(key, pending) as patcher.patches[key]:
            return ModelPatcher.patch_weight_to_device(patcher, key, device_to=device, return_weight=True)
    finally:
        patcher.patches[key] = pending
