"""From a set of files to MODEL, CLIP and VAE."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ....loaders.checkpoint.discover import TEXT_ENCODERS, ShardSet
from ....loaders.checkpoint.filters import KeyFilter
from ....loaders.checkpoint.mapping import Checkpoint
from ....loaders.common import text
from ....loaders.model.for_comfy import for_comfy, whole_model
from ....loaders.model.mismatch import ModelMismatchError, explain, left_out
from ....loaders.model.pipeline import (
    pipeline_part,
    with_scheduler_settings,
)
from ....loaders.model.source import Source
from ....loaders.model.stored import StoredComponent
from .. import session
from ..model.source import remember
from . import encoders
from .build import build_model
from .checked import UnknownPartError


@dataclass
class Loaded:
    model: Any
    lines: list[str]
    parts: dict[str, Any] = field(default_factory=dict)
    """The CLIP and the VAE, under those names, where there are any."""


def load_checkpoint(found: ShardSet, dtype: torch.dtype | None, keys: KeyFilter, with_pipeline: bool = True) -> Loaded:
    weights = whole_model(Checkpoint(found, mmap=session.use_mmap()), session.use_mmap())
    converted = for_comfy(with_scheduler_settings(weights), keep_if_readable=True)
    try:
        built = build_model(converted, dtype, session.progress_bar())
    except ModelMismatchError as mismatch:
        raise explain(mismatch, converted) from None
    remember(built.patcher, Source.of(converted, keys))
    config = built.patcher.model.model_config
    used = (*(prefix for prefixes in _part_prefixes(config).values() for prefix in prefixes), *built.used_beside)
    unused = left_out(weights, built.unused, used, keys, type(config).__name__)
    loaded = Loaded(built.patcher, [weights.summary(), *built.notes, *converted.notes, *unused])
    loaders = _bundled(weights, config, keys)
    if found.pipeline and with_pipeline:
        loaders |= _from_pipeline(found, weights, keys)
    for name, load in loaders.items():
        try:
            loaded.parts[name] = load()
            loaded.lines.append(f"{name}: loaded, {text.size(loaded.parts[name].patcher.model_size())}")
        except UnknownPartError as error:
            loaded.lines.append(f"{name}: none. {error}")
    return loaded


def _part_prefixes(config: Any) -> dict[str, tuple[str, ...]]:
    return {
        "CLIP": (*config.text_encoder_key_prefix, "conditioner.", "cond_stage_model."),
        "VAE": tuple(config.vae_key_prefix),
    }


def _bundled(weights: StoredComponent, config: Any, keys: KeyFilter) -> dict[str, Callable[[], Any]]:
    others = weights.kept_others(keys)
    kept = {name: t for name, t in weights.checkpoint.lazy.items() if name not in weights.others} | others
    prefixes = _part_prefixes(config)
    present = (part for part in prefixes if any(name.startswith(prefixes[part]) for name in others))
    return {
        part: partial(encoders.load_bundled, kept, weights.metadata, weights.label, part.lower()) for part in present
    }


def _from_pipeline(found: ShardSet, weights: StoredComponent, keys: KeyFilter) -> dict[str, Callable[[], Any]]:
    opened, loaders = partial(pipeline_part, found, keys, session.use_mmap()), dict[str, Callable[[], Any]]()
    if texts := [checkpoint for name in TEXT_ENCODERS if (checkpoint := opened(name))]:
        loaders["CLIP"] = partial(_pipeline_clip, texts, weights)
    if vae := opened("vae"):
        loaders["VAE"] = partial(_pipeline_vae, vae, weights)
    return loaders


def _pipeline_vae(vae: Checkpoint, weights: StoredComponent) -> Any:
    if weights.family and not weights.family.reads_pipeline_vae:
        raise UnknownPartError("It has diffusers' names; use Load VAE with the file published for ComfyUI.")
    return encoders.load_vae(vae)


def _pipeline_clip(texts: list[Checkpoint], weights: StoredComponent) -> Any:
    family = weights.family
    if family is None or not family.clip_type:
        raise UnknownPartError("Its type is not known; use Load Sharded Text Encoder, and choose one.")
    if len(texts) < family.text_encoders:
        raise UnknownPartError(f"Only {texts[0].label} is here, and this family needs both text encoders.")
    return encoders.load_clip(texts, family.clip_type, session.progress_bar(), [])
