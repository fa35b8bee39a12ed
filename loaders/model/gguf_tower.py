"""A language model's vision tower, which llama.cpp keeps in a second file, the `mmproj`."""

import re
from collections.abc import Mapping

import torch

from ..checkpoint.lazy import HeldTensor, JoinedTensor, LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.tower_names import towers_named_for
from ..common import WeightliftError, text
from ..families.llama_cpp import PROJECTOR, Tower

_FRAMES = ("v.patch_embd.weight", "v.patch_embd.weight.1")


def find_tower(model: Checkpoint, tower: Tower) -> tuple[Checkpoint | None, list[str]]:
    """The mmproj beside a language model that fits it by its header, and among those by its name; and notes."""
    words, fitting, notes = model.lazy.get("token_embd.weight"), [], []
    wanted = tower.projector, str(words.spec.columns if words else 0)
    for path in model.shard_set.towers if model.shard_set else ():
        try:
            found = Checkpoint(path)
        except WeightliftError as error:  # it may be another model's
            notes.append(str(error))
            continue
        if (found.metadata.get(PROJECTOR), found.metadata.get("clip.vision.projection_dim")) == wanted:
            fitting.append(found)
    by_name = {own.files[0].name: own for own in fitting}
    if named := towers_named_for(model.files[0].name, by_name):
        chosen = max((by_name[name] for name in named), key=lambda own: own.nbytes)
        return chosen, [f"its vision tower is {chosen.label}"]
    if fitting:
        other = (
            f"{text.some(own.label for own in fitting)} is named for another model, and is not used. If it is this "
            f"one's vision tower too, give a copy the name mmproj-{model.files[0].name}."
        )
        notes.insert(0, other)
    if tower.is_needed:
        remedy = notes[0] if notes else "Download the mmproj file that is published with it, into the same folder."
        raise WeightliftError(f"{model.label} needs its vision tower, or ComfyUI takes it for another model. {remedy}")
    return None, notes


def joined_as_in_transformers(stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Still under llama.cpp's names. It takes Qwen's patch embedding apart by frame, and its q, k and v."""
    tensors = dict(stored)
    if all(name in tensors for name in _FRAMES) and len({tensors[name].spec for name in _FRAMES}) == 1:
        label, frames = tensors[_FRAMES[0]].label, [tensors.pop(name).read() for name in _FRAMES]
        tensors[_FRAMES[0]] = HeldTensor(torch.stack(frames, min(2, frames[0].ndim)), label)
        for name in [name for name in tensors if ".attn_q." in name]:
            names = [name.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
            if all(own in tensors and tensors[own].spec.shape == tensors[name].spec.shape for own in names):
                parts = [tensors.pop(own) for own in names]
                tensors[name.replace(".attn_q.", ".attn_qkv.")] = JoinedTensor([(t, 0, t.spec.rows) for t in parts])
    up = tensors.get("v.blk.0.ffn_up.weight")
    if up and up.spec.rows < up.spec.columns:  # early converters had the two names the other way round
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        return {re.sub("ffn_up|ffn_down", lambda own: swap[own[0]], name): t for name, t in tensors.items()}
    return tensors
