"""A DoRA over the columns of a weight that its trainer had fused, on a model that keeps the parts apart.

Each column's length runs through all the parts. So it is measured here, once, and each part can then be merged alone.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from .adapters import DoRA
from .merge import merge_whole
from .patch import Patches, WeightPatch

_Places = dict[DoRA, list[tuple[str, int, WeightPatch]]]


def normalise_fused_doras(patches: Mapping[str, Patches], read: Callable[[str], torch.Tensor]) -> Mapping[str, Patches]:
    """The same patches, with each such DoRA normalised. `read` gives a fresh fp32 copy of a weight before them."""
    places: _Places = defaultdict(list)
    for name, own in patches.items():
        for index, (patch, _) in enumerate(own):
            if not (isinstance(patch, WeightPatch) and isinstance(patch.adapter, DoRA)):
                continue
            if patch.needs_all_rows and patch.rows < patch.adapter.shape[0]:
                places[patch.adapter].append((name, index, patch))
    result = {name: list(own) for name, own in patches.items()}
    while places:
        _normalise(next(iter(places)), places, result, read)
    return result


def _normalise(dora: DoRA, places: _Places, result: dict[str, list[Any]], read: Callable[[str], torch.Tensor]) -> None:
    parts, exact = places.pop(dora), dora.upcast(torch.device("cpu"))
    squares = torch.zeros(exact.magnitude.numel(), device="cpu")
    for name, index, patch in parts:
        for earlier, _ in result[name][:index]:
            if isinstance(earlier, WeightPatch) and isinstance(earlier.adapter, DoRA) and earlier.adapter in places:
                _normalise(earlier.adapter, places, result, read)
        weight = merge_whole(read(name), result[name][:index]).flatten(1)
        for source, target, length in patch.spans:
            moved = exact.delta(source, source + length) + weight[target : target + length, : patch.columns]
            squares += moved.view(length, len(squares), -1).square().sum((0, 2))
    factors = exact.magnitude / squares.sqrt().clamp(min=1e-20).view_as(exact.magnitude)
    for name, index, patch in parts:
        result[name][index] = replace(patch, adapter=DoRA(dora.inner, factors, True)), result[name][index][1]
