"""The host's models as LoRA targets, with its own aliases for the families that have no table."""

from collections.abc import Iterator, Mapping
from typing import Any

import comfy.lora
import torch

from ....loaders.checkpoint.provenance import held_loras
from ....loaders.families.links import Link
from ....loaders.families.table import split_suffix
from ....loaders.lora.encoders import EncoderTarget
from ....loaders.lora.target import Target
from ..contract import Patcher
from ..model import layers
from ..model.source import source_of


def model_target(patcher: Patcher) -> Target:
    shapes, source = layers.component(patcher, layers.PREFIX).shapes, source_of(patcher)
    aliases = _links(comfy.lora.model_lora_keys_unet(patcher.model, {}), shapes, layers.PREFIX)
    return Target(shapes, aliases, expert=source.expert, held=held_loras(source.metadata, source.name or "This model"))


def clip_target(patcher: Patcher) -> Target:
    shapes = layers.component(patcher, "").shapes
    return EncoderTarget(shapes, _links(comfy.lora.model_lora_keys_clip(patcher.model, {}), shapes, ""))


def _links(aliases: Mapping[str, Any], shapes: Mapping[str, tuple[int, ...]], prefix: str) -> Iterator[Link]:
    for alias, place in aliases.items():
        key, offset, function = (place, None, None) if isinstance(place, str) else (*place, None)[:3]
        name = str(key).removeprefix(prefix)
        if not shapes.get(name) or name.endswith(".bias") or (offset and offset[0]):
            continue
        first, rows = offset[1:] if offset else (0, shapes[name][0])
        # The host's functions only reorder rows, so running one on row numbers shows how.
        order = function(torch.arange(rows)).tolist() if function else None
        starts = [0] if order is None else [i for i in range(rows) if i == 0 or order[i] != order[i - 1] + 1]
        for start, stop in zip(starts, [*starts[1:], rows], strict=True):
            yield Link(split_suffix(name)[0], first + start, alias, order[start] if order else 0, stop - start)
