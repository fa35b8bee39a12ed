"""Weights with their pending patches merged once, in RAM or in a cache file, for blocks that will be streamed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher

from ...loaders.checkpoint import lazy
from ...loaders.checkpoint.spec import Spec, is_wide_float
from ...loaders.common import Meter, Progress
from ...loaders.execute.storage import Stored, store, store_plan
from ...loaders.model.component import Component
from ...loaders.offload.blocks import as_parameter, leaves, with_leaves
from ...loaders.plan import Policy, plan
from . import dtypes, layers, patches, session, views
from .contract import Patcher
from .failures import all_applied


class MergedWeights:
    """Keeps the latest result. Every clone of a patcher shares one, so that none merges the same patches again."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._weights: dict[str, torch.Tensor] = {}

    def of(
        self,
        patcher: Patcher,
        keys: list[str],
        device: torch.device,
        storage: str,
        progress: Progress | None,
        evict: bool,
    ) -> dict[str, torch.Tensor]:
        if self._made_for != (patcher.patches_uuid, keys):
            self._made_for, self._weights = None, {}  # the old ones go before the new ones come
            self._weights = merge(patcher, keys, device, storage, progress, evict).tensors
            self._made_for = patcher.patches_uuid, keys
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
    tensors, pending, held = {}, {}, {}
    for key in keys if device.type == "cuda" else ():
        module, name = layers.owner(patcher, key)
        weight, dtype = (
            getattr(module, name),
            (dtypes.declared_dtype if patcher.is_dynamic() else dtypes.held_dtype)(module, name),
        )
        if type(weight) is torch.nn.Parameter and is_wide_float(dtype):
            tensors[key], held[key] = lazy.wrap(weight, "This model"), dtype
            pending[key] = patches.from_host(key, patcher.patches[key], tuple(weight.shape))
    made = plan(Component("This model", tensors), pending, Policy(dtypes=held))
    _, ours = store_plan(made, storage, session.cache(patcher.is_dynamic()), session.executor(evict), progress)
    by_host = _by_host(patcher, [key for key in keys if key not in tensors], device, storage, progress)
    results = views.reopened_by_host(ours.tensors) if patcher.is_dynamic() else ours.tensors
    weights = {key: as_parameter(tensor) for key, tensor in results.items()} | by_host.tensors
    return replace(ours if len(tensors) > len(keys) / 2 else by_host, tensors=weights)


def _patched(patcher: Patcher, key: str, device: torch.device) -> Any:
    pending = patcher.patches[key]
    try:
        with all_applied(key, pending) as patcher.patches[key]:
            return ModelPatcher.patch_weight_to_device(patcher, key, device_to=device, return_weight=True)
    finally:
        patcher.patches[key] = pending


def _by_host(
    patcher: Patcher, keys: list[str], device: torch.device, storage: str, progress: Progress | None
) -> Stored:
    base = {key: comfy.utils.get_attr(patcher.model, key) for key in keys}
    names = {key: [f"{key}/{number}" for number in range(len(leaves(base[key])))] for key in keys}
    specs = {
        name: Spec.of(layers.storable(leaf))
        for key in keys
        for name, leaf in zip(names[key], leaves(base[key]), strict=True)
    }
    meter = Meter(progress, len(keys))

    def make(_: object) -> Iterator[tuple[str, torch.Tensor]]:
        for key in keys:
            for leaf in leaves(base[key]):
                lazy.check(leaf)
            patched = _patched(patcher, key, device)
            for name, old, new in zip(names[key], leaves(base[key]), leaves(patched), strict=True):
                lazy.release(old)
                yield name, layers.storable(new.cpu().to(old.dtype).reshape(old.shape))
            meter.advance(1)

    def key_parts() -> object:
        return device.type, [(key, leaves(base[key]), patches.identity(patcher.patches[key])) for key in keys]

    stored = store(specs, make, key_parts, storage, session.cache(patcher.is_dynamic()))
    tensors = views.reopened_by_host(stored.tensors) if patcher.is_dynamic() else stored.tensors

    def rebuilt(key: str) -> torch.Tensor:
        made = iter(names[key])
        return with_leaves(base[key], lambda leaf: tensors[next(made)].view(leaf.dtype))

    return replace(stored, tensors={key: rebuilt(key) for key in keys})
