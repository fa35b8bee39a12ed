"""The LoRAs on a MODEL and on a CLIP, ours and stock's, as the layers of one LoRA file."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import comfy.utils
import torch

from ....loaders.common import WeightliftError, text
from ....loaders.execute.files import Destination
from ....loaders.export.file import About, write_lora
from ....loaders.export.layers import Layer, layers_of
from ....loaders.export.names import EncoderNames, LoraLayout, Names
from ....loaders.lora import adapters
from ....loaders.lora.patch import OpaquePatch, Patches, WeightPatch, patched_shape
from ....loaders.lora.triggers import trigger_words
from .. import session
from ..contract import Patcher
from ..model import layers
from ..model.save import check_savable
from ..model.source import LORA_SETTINGS, LORAS, MERGED_BY, TEXT_PARTS, TRIGGER_WORDS, headers_of
from .merge import is_plain_stack
from .sidecars import patches_of
from .stock import from_host

_NODE = "Save LoRA"
_WITH_CLIP = "to save it, connect the clip that comes out of the LoRAs' nodes"
_ROTATION = ("OFT", "oft_blocks rescale alpha dora_scale")
# For each of stock's adapters, its kind, and how a file's names end for what it holds.
_STOCKS = {
    "lora": ("DoRA", "lora_up.weight lora_down.weight alpha lora_mid.weight dora_scale reshape_weight"),
    "lokr": ("LoKr", "lokr_w1 lokr_w2 alpha lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2 dora_scale"),
    "loha": ("LoHa", "hada_w1_a hada_w1_b alpha hada_w2_a hada_w2_b hada_t1 hada_t2 dora_scale"),
    "oft": _ROTATION,
    "boft": _ROTATION,
}


def save_lora(model: Patcher, clip: Any, max_rank: int, layout: LoraLayout, destination: Destination) -> list[str]:
    found = _layers(model, layers.PREFIX, Names, layout, max_rank)
    of_clip = [] if clip is None else _layers(clip.patcher, "", EncoderNames, layout, max_rank)
    found += of_clip
    if not found:
        raise WeightliftError(f"{_NODE}: this model has no LoRA on it. Connect it after Apply LoRA Stack or Load LoRA.")
    patchers = [model, *([] if clip is None else [clip.patcher])]
    attached = [patcher.attachments for patcher in patchers]
    header = {key: value for own in reversed(patchers) for key, value in headers_of(own).items()}
    words = dict.fromkeys([*(word for own in attached for word in own.get(TRIGGER_WORDS, ())), *trigger_words(header)])
    rows = None if session.keeps_metadata_out() else attached[0].get(LORAS, ())
    about = About(header, list(words), rows, attached[0].get(LORA_SETTINGS, {}))
    lines = write_lora(found, about, layout, destination, session.progress_bar())
    saved = {row["file"] for row in attached[-1].get(LORAS, ())} if of_clip else set()
    if left := [name for name in dict.fromkeys(attached[0].get(TEXT_PARTS, ())) if name not in saved]:
        lines.append(f"the text-encoder part of {text.some(left)} is left out: {_WITH_CLIP}")
    elif not of_clip and not all(is_plain_stack(patch) for own in model.patches.values() for patch in own):
        lines.append(f"any text-encoder part of another loader's LoRAs is left out: {_WITH_CLIP}")
    return lines


def _layers(patcher: Patcher, prefix: str, names: type[Names], layout: LoraLayout, max_rank: int) -> list[Layer]:
    if merged := patcher.attachments.get(MERGED_BY):
        node, loras = merged
        raise WeightliftError(
            f"{_NODE}: {node} has merged {text.some(loras) or 'a LoRA'} into the weights, where it cannot be told from "
            f"them. Connect {_NODE} before that node."
        )
    if patcher.forced_hooks:
        raise WeightliftError(
            f"{_NODE}: the clip has hook LoRAs, which a file cannot hold. Connect it before Set CLIP Hooks."
        )
    check_savable(patcher, prefix)
    component, sidecars, patches = layers.component(patcher, prefix), patches_of(patcher), dict[str, Patches]()
    for name, shape in component.shapes.items():
        patches[name] = [
            *_pending(prefix + name, patcher.patches.get(prefix + name, []), shape),
            *sidecars.get(prefix + name, ()),
        ]
    return layers_of(names(replace(component, label=_NODE), layout), patches, max_rank)


def _pending(key: str, pending: Sequence[tuple[Any, ...]], shape: tuple[int, ...]) -> Patches:
    patches: list[tuple[WeightPatch | OpaquePatch, float]] = []
    for patch in pending:
        if patch[0] or patch[2] != 1:
            now = patched_shape(shape, patches)
            for own, strength in from_host(key, [patch], now):
                patches.append(_opened(own, patch, now) if isinstance(own, OpaquePatch) else (own, strength))
    return patches


def _opened(
    opaque: OpaquePatch, patch: tuple[Any, ...], shape: tuple[int, ...]
) -> tuple[WeightPatch | OpaquePatch, float]:
    """One of stock's that is added, as our own kind; or any other, with the tensors that stock reads it from."""
    strength, value, model_strength, offset, function = patch
    if function is comfy.utils.swap_scale_shift and not offset:  # for diffusers' name of a last modulation layer
        ((own, _),), half = from_host("", [(*patch[:4], None)], shape), shape[0] // 2
        if isinstance(own, WeightPatch):
            return replace(own, spans=((0, half, half), (half, 0, half))), strength
    if model_strength != 1 or function or (offset and offset[0]) or opaque.shape != shape:
        return opaque, 1.0
    first, rows = offset[1:] if offset else (0, (shape or (1,))[0])
    if isinstance(value, tuple) and value[0] == "diff" and value[1][0].shape == (rows, *shape[1:]):
        return WeightPatch(adapters.Diff(value[1][0]), ((0, first, rows),)), strength
    if getattr(value, "name", None) not in _STOCKS:
        return opaque, 1.0
    kind, endings = _STOCKS[value.name]
    held = zip(endings.split(), value.weights, strict=False)
    stored = {ending: torch.as_tensor(own) for ending, own in held if own is not None}
    if kind in ("LoKr", "LoHa") and "dora_scale" not in stored:
        alpha = float(stored.get("alpha", "nan"))
        ((_, adapter),) = adapters.build(
            stored,
            lambda rank: alpha / rank if rank and "alpha" in stored else 1.0,
            adapters.Conventions(False, None, False),
        )
        if (adapter.shape[0], torch.Size(adapter.shape[1:]).numel()) == (rows, torch.Size(shape[1:]).numel()):
            return WeightPatch(adapter, ((0, first, rows),)), strength
    elif strength == 1 and not offset and (kind != "DoRA" or "dora_scale" in stored):
        return replace(opaque, kind=kind, stored=stored), 1.0
    return opaque, 1.0
