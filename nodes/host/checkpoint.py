"""From a set of files to MODEL, CLIP and VAE."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ...loaders.checkpoint.discover import TEXT_ENCODERS, ShardSet, find_set
from ...loaders.checkpoint.filters import KeyFilter
from ...loaders.checkpoint.grouping import is_index, is_weights
from ...loaders.checkpoint.mapping import Checkpoint
from ...loaders.common import WeightliftError, text
from ...loaders.families.names import weights_among
from ...loaders.model.for_comfy import for_comfy
from ...loaders.model.pipeline import (
    check_second_folder,
    with_scheduler_settings,
    with_second_folder,
)
from ...loaders.model.stored import StoredComponent
from . import encoders, session
from .build import Built, build_model
from .misfit import HostMisfitError, explain, unused_weights_error
from .source import Source, remember


@dataclass
class Loaded:
    model: Any
    lines: list[str]
    parts: dict[str, Any] = field(default_factory=dict)
    """The CLIP and the VAE, under those names, where there are any."""


def load_checkpoint(found: ShardSet, dtype: torch.dtype | None, keys: KeyFilter, with_pipeline: bool = True) -> Loaded:
    weights = StoredComponent.of(Checkpoint(found, mmap=session.use_mmap()), unwrap=True)
    weights.check_is_model()
    if weights.family and not weights.family.runs_in_comfy:
        raise WeightliftError(
            f"{weights.label} is a {weights.family.title} model, and ComfyUI has no {weights.family.title} model to "
            "load it into. Use `weightlift bake`, or the library's load_into with diffusers' class."
        )
    weights = with_second_folder(weights, session.use_mmap())
    if weights.layout == "diffusers" or not weights.unknown_weights():  # or ComfyUI may know this relative
        weights.check_complete()
    if weights.layout == "diffusers":
        check_second_folder(weights)
    converted = for_comfy(with_scheduler_settings(weights), keep_if_readable=True)
    try:
        built = build_model(converted, dtype, session.progress_bar())
    except HostMisfitError as misfit:
        raise explain(misfit, converted) from None
    remember(built.patcher, Source.of(converted, keys))
    loaded = Loaded(
        built.patcher, [weights.summary(), *built.notes, *converted.notes, *_left_out(weights, built, keys)]
    )
    loaders = _bundled(weights, built.patcher.model.model_config, keys)
    if found.pipeline and with_pipeline:
        loaders |= _from_pipeline(found, weights, keys)
    for name, load in loaders.items():
        try:
            loaded.parts[name] = load()
            loaded.lines.append(f"{name}: loaded, {text.size(loaded.parts[name].patcher.model_size())}")
        except encoders.UnknownPartError as error:
            loaded.lines.append(f"{name}: none. {error}")
    return loaded


def _left_out(weights: StoredComponent, built: Built, keys: KeyFilter) -> list[str]:
    """Name what the model does not use, and refuse to go without anything that would change its output."""
    dropped = [name for name in weights.tensors if not keys.keeps(weights.prefix + name)]
    if needed := [name for name in dropped if name not in built.unused]:
        raise WeightliftError(
            f"{weights.label}: the key filters leave out {text.count(len(needed), 'weight')} that the model needs "
            f"({text.some(needed)}). Change include_keys or exclude_keys."
        )
    config = built.patcher.model.model_config
    unused = {name: shape for name, shape in built.unused.items() if keys.keeps(weights.prefix + name)}
    if names := weights_among(unused):
        raise unused_weights_error(names, type(config).__name__, weights)
    loaded = (*(prefix for prefixes in _part_prefixes(config).values() for prefix in prefixes), *built.used_beside)
    rest = sorted({name.partition(".")[0] for name in weights.kept_others(keys) if not name.startswith(loaded)})
    lines = (
        [f"{text.count(len(unused), 'tensor')} that ComfyUI's model does not use: {text.some(unused)}"]
        if unused
        else []
    )
    return lines + ([f"also in the file, and no part of these outputs: {text.some(rest, 8)}"] if rest else [])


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
    """A part's keys start with its folder's name, so `exclude_keys` can leave it out."""

    def opened(name: str) -> Checkpoint | None:
        assert found.pipeline is not None
        folder = found.pipeline / name
        has_weights = folder.is_dir() and any(is_weights(p.name) or is_index(p.name) for p in folder.iterdir())
        if not has_weights or not keys.keeps(f"{name}."):
            return None
        return Checkpoint(find_set(folder, found.variant, strict=False), mmap=session.use_mmap())

    loaders: dict[str, Callable[[], Any]] = {}
    if texts := [checkpoint for name in TEXT_ENCODERS if (checkpoint := opened(name))]:
        loaders["CLIP"] = partial(_pipeline_clip, texts, weights)
    if vae := opened("vae"):
        loaders["VAE"] = partial(_pipeline_vae, vae, weights)
    return loaders


def _pipeline_vae(vae: Checkpoint, weights: StoredComponent) -> Any:
    if weights.family and not weights.family.reads_pipeline_vae:
        raise encoders.UnknownPartError("It has diffusers' names; use Load VAE with the file published for ComfyUI.")
    return encoders.load_vae(vae)


def _pipeline_clip(texts: list[Checkpoint], weights: StoredComponent) -> Any:
    family = weights.family
    if family is None or not family.clip_type:
        raise encoders.UnknownPartError("Its type is not known; use Load Sharded Text Encoder, and choose one.")
    if len(texts) < family.text_encoders:
        raise encoders.UnknownPartError(f"Only {texts[0].label} is here, and this family needs both text encoders.")
    return encoders.load_clip(texts, family.clip_type, session.progress_bar())
