"""CLIP and VAE objects, built by the host's loaders from our tensors and checked for completeness."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.model_management
import comfy.sd
import torch

from ....loaders.checkpoint.gguf_tensor import is_gguf_quantized
from ....loaders.checkpoint.lazy import LazyTensor
from ....loaders.checkpoint.mapping import Checkpoint
from ....loaders.common import Progress
from ....loaders.families.companions import saved_encoder_names, vae_names
from ....loaders.model.for_comfy import encoder_for_comfy
from ....loaders.model.tokenizer import tokenizer_tensors
from ....loaders.plan import Plan, Policy, plan
from ....loaders.quant.weight import QuantizedWeight, has_scales
from .. import session
from ..contract import Patcher
from ..model import gguf_originals, layers, views
from . import towers
from .build import read_tensors
from .checked import PlainLayersError, checked

# The host builds these with plain layers whatever the file says, and would take quantized data for the weights.
_NEVER_QUANTIZED = re.compile(r"(JINA_)?CLIP_.*|T5_(XL|BASE|GEMMA)|BYT5_.*")
_EMBEDDING = re.compile(r"(?:^|\.)(?:shared|embed_tokens|token_embedding)\.weight")


def load_clip(checkpoints: Sequence[Checkpoint], kind: str, progress: Progress, notes: list[str]) -> Any:
    """`notes` gets a line for each change that the stored weights needed."""
    wide: set[int] = set()
    while True:
        try:
            clip, lines = _built(checkpoints, kind, progress, wide)
        except PlainLayersError as error:
            if wide >= set(error.numbers):
                raise
            wide |= set(error.numbers)
            continue
        notes += lines
        notes += [
            f"{checkpoints[n].label} is in 16 bits: as type {kind}, ComfyUI cannot run it quantized" for n in wide
        ]
        notes += ["it has no vision tower, so it takes no pictures"] if towers.lacks_tower(clip.patcher.model) else []
        return clip


def _built(checkpoints: Sequence[Checkpoint], kind: str, progress: Progress, wide: set[int]) -> tuple[Any, list[str]]:
    """The CLIP and notes, with the encoders of these numbers dequantized."""
    label, notes = " + ".join(checkpoint.label for checkpoint in checkpoints), list[str]()
    dynamic = views.is_dynamic(comfy.model_management.text_encoder_device())
    planned = [_planned(checkpoint, number in wide, notes) for number, checkpoint in enumerate(checkpoints)]
    parts, quantized = [], []
    for made, tokenizer in planned:
        tensors, converted = read_tensors(made, dynamic, progress)
        parts.append(tensors | tokenizer)
        quantized.append({step.name: tensors[step.name] for step in made.steps if step.codec})
        notes += [*made.notes, *converted] if converted else []
    clip_type = getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    # The host writes into its options, so its default ones would carry one encoder's settings over to the next.
    clip = checked(
        lambda: comfy.sd.load_text_encoder_state_dicts(parts, _embeddings(), clip_type, model_options={}),
        (tensor for part in parts for tensor in part.values()),
        f"{label} (as type {kind})",
        quantized,
    )
    _remember_originals(clip.patcher, [made for made, _ in planned])
    return clip, notes


def load_vae(checkpoint: Checkpoint) -> Any:
    tensors = {ours: checkpoint.lazy[name].load() for name, ours in vae_names(checkpoint).items()}
    return checked(lambda: comfy.sd.VAE(sd=tensors, metadata=checkpoint.metadata), tensors.values(), checkpoint.label)


def load_bundled(stored: Mapping[str, LazyTensor], metadata: dict[str, str], label: str, part: str) -> Any:
    """The `clip` or the `vae` of a full checkpoint."""
    tensors = {name: tensor.load() for name, tensor in stored.items()}

    def load() -> Any:
        wanted = {"output_vae": part == "vae", "output_clip": part == "clip", "output_model": False}
        loaded = comfy.sd.load_state_dict_guess_config(
            tensors, embedding_directory=_embeddings(), te_model_options={}, metadata=dict(metadata), **wanted
        )
        return loaded[1 if part == "clip" else 2]

    return checked(load, tensors.values(), f"{label} (its {part.upper()})")


def to_dequantize(tensors: Mapping[str, LazyTensor], if_unknown: bool = False) -> dict[str, torch.dtype]:
    """The weights that the host cannot load as they are quantized, each with the dtype to give it in.

    `if_unknown` is the answer for an encoder that the host does not tell by its names.
    """
    quantized = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, QuantizedWeight)}
    kind = quantized and comfy.sd.detect_te_model({name: t.spec.empty("meta") for name, t in tensors.items()})
    none = bool(_NEVER_QUANTIZED.fullmatch(kind.name)) if kind else if_unknown
    return {
        name: weight.spec.dtype
        for name, weight in quantized.items()
        if none or (_EMBEDDING.search(name) and weight.codec.decodes and not weight.codec.host_looks_up_rows)
    }


def _embeddings() -> list[str]:
    return list(map(str, session.model_folders("embeddings")))


def _planned(checkpoint: Checkpoint, is_wide: bool, notes: list[str]) -> tuple[Plan, dict[str, torch.Tensor]]:
    """An encoder's plan, and its tokenizer. Whatever they refuse comes before any weight is read."""
    renamed, changes = encoder_for_comfy(checkpoint)
    notes += changes
    target = None if is_wide else session.described(comfy.model_management.text_encoder_device())
    dtypes = {name: t.spec.dtype for name, t in renamed.tensors.items() if is_wide and has_scales(t)}
    made = plan(
        renamed, {}, Policy(dtype=renamed.one_dtype, dtypes=dtypes | to_dequantize(renamed.tensors), gguf=target)
    )
    for codec in {step.codec for step in made.steps if step.codec}:
        session.require_codec(codec, checkpoint.label)
    return made, tokenizer_tensors(checkpoint, renamed.tensors)


def _remember_originals(patcher: Patcher, plans: Sequence[Plan]) -> None:
    """Two encoders may have the same names. Each came from the file that has the most of its shapes."""
    if not any(is_gguf_quantized(step.source) for made in plans for step in made.steps):
        return
    for encoder, _ in patcher.model.named_children():
        prefix = f"{encoder}.transformer."
        shapes = {
            k.removeprefix(prefix): tuple(t.shape) for k, *_, t in layers.owned(patcher.model) if k.startswith(prefix)
        }
        keys = {(stored, shapes[name]): prefix + name for name, stored in saved_encoder_names(shapes).items()}
        found = [
            {keys[own]: step.source for step in made.steps if (own := (step.name, step.spec.shape)) in keys}
            for made in plans
        ]
        sources = max(reversed(found), key=len)  # of two equals, the host has loaded the later over the earlier
        gguf_originals.remember(patcher, {key: own for key, own in sources.items() if is_gguf_quantized(own)})
