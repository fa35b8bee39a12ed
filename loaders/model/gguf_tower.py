"""A language model's vision tower, which llama.cpp keeps in a second file, the `mmproj`."""

import re
from collections.abc import Mapping

import torch

from ..checkpoint.lazy import HeldTensor, JoinedTensor, LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError, text
from ..families.llama_cpp import PROJECTOR, Tower

# What two files of one model differ in: the word mmproj, a quantization, a shard's number and punctuation.
_NOT_THE_MODELS = re.compile(
    r"mmproj|\bmodel\b|\bgguf$|(?<![a-z0-9])(?:ud-)?(?:i?q[0-9](?:_[a-z0-9]+)*|b?f16|fp16|f32|[0-9]+-of-[0-9]+)(?![a-z0-9])"
)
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
    named = [own for own in fitting if _model_of(own) == _model_of(model)] or fitting
    if len(set(map(_model_of, named))) > 1:
        raise WeightliftError(
            f"{model.label}: {text.some(own.label for own in named)} all fit it as its vision tower. Give the right "
            "one this model's name, with mmproj in front, or move the others to another folder."
        )
    if named:
        chosen = max(named, key=lambda own: own.nbytes)
        return chosen, [f"its vision tower is {chosen.label}"]
    if tower.is_needed:
        remedy = notes[0] if notes else "Download the mmproj file that is published with it, into the same folder."
        raise WeightliftError(f"{model.label} needs its vision tower, or ComfyUI takes it for another model. {remedy}")
    return None, notes


def _model_of(checkpoint: Checkpoint) -> str:
    return re.sub("[^a-z0-9]", "", _NOT_THE_MODELS.sub("", checkpoint.name.lower()))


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
