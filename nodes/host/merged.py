"""Patched weights for streamed blocks, by the host's own arithmetic, so that they equal resident ones to the bit."""

from collections.abc import Iterator
from typing import Any

import comfy.utils
import torch

from ...loaders.checkpoint import lazy
from ...loaders.checkpoint.spec import Spec
from ...loaders.offload.blocks import leaves, with_leaves
from ...loaders.progress import Meter, Progress
from ...loaders.storage import store
from . import patches, session


class MergedWeights:
    """Keeps the latest result. Every clone of a patcher shares one, so that none merges the same patches again."""

    def __init__(self) -> None:
        self._made_for: object = None
        self._weights: dict[str, torch.Tensor] = {}

    def of(
        self, patcher: Any, keys: list[str], device: torch.device, storage: str, progress: Progress | None
    ) -> dict[str, torch.Tensor]:
        if self._made_for != (patcher.patches_uuid, keys):
            self._made_for, self._weights = None, {}  # the old ones go before the new ones come
            self._weights = _merge(patcher, keys, device, storage, progress)
            self._made_for = patcher.patches_uuid, keys
        return self._weights


def _merge(
    patcher: Any, keys: list[str], device: torch.device, storage: str, progress: Progress | None
) -> dict[str, torch.Tensor]:
    base = {key: comfy.utils.get_attr(patcher.model, key) for key in keys}
    names = {key: [f"{key}/{number}" for number in range(len(leaves(base[key])))] for key in keys}
    specs = {name: Spec.of(leaf) for key in keys for name, leaf in zip(names[key], leaves(base[key]), strict=True)}
    meter = Meter(progress, len(keys))

    def make(_: dict[str, Any]) -> Iterator[tuple[str, torch.Tensor]]:
        for key in keys:
            for leaf in leaves(base[key]):
                lazy.check(leaf)
            patched = patcher.patch_weight_to_device(key, device_to=device, return_weight=True)
            for name, old, new in zip(names[key], leaves(base[key]), leaves(patched), strict=True):
                lazy.release(old)
                yield name, new.cpu().reshape(old.shape)
            meter.advance(1)

    def makings() -> object:
        return device.type, [(key, leaves(base[key]), patches.identity(patcher.patches[key])) for key in keys]

    stored = store(specs, make, makings, storage, session.cache()).tensors

    def rebuilt(key: str) -> torch.Tensor:
        made = iter(names[key])
        return with_leaves(base[key], lambda _: stored[next(made)])

    return {key: rebuilt(key) for key in keys}
