"""A stored model as ComfyUI takes it, or as `bake` writes it."""

import json
from dataclasses import replace

import torch

from ..checkpoint.filters import KeyFilter
from ..checkpoint.lazy import HeldTensor
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError, text
from ..families.companions import text_encoder_names
from ..families.table import Layout, hidden_width
from .gguf_encoder import describe
from .pipeline import check_second_folder, with_markers, with_scheduler_settings, with_second_folder
from .runnable import runnable
from .stored import StoredComponent


def for_comfy(model: StoredComponent, keep_if_readable: bool = False) -> StoredComponent:
    """The model in ComfyUI's layout, with what its config.json says moved into the tensors and the metadata.

    With `keep_if_readable` it stays in any layout that ComfyUI takes, which spares the copies that fusing makes.
    """
    family = model.family
    if family is None or not family.runs_in_comfy:
        return model
    model = with_settings(model)
    if family.needs_settings and "config" not in model.metadata:
        if model.layout == "diffusers":
            raise WeightliftError(
                f"{model.label} has no config.json, and {family.title} has settings that its weights do not show. "
                "Put the transformer's config.json beside it."
            )
        if hidden_width(model.shapes.values()) in family.published:
            raise WeightliftError(
                f"{model.label} has lost the config in its header, and without it ComfyUI computes {family.title} "
                "with other settings than it was trained with. Use the file as it was published, or put a config.json "
                'beside it that has the published header\'s "transformer" entry.'
            )
        model = model.with_notes(
            f"its header has no config, so ComfyUI assumes settings that are not those of the published {family.title}"
        )
    converted = model.in_layout(model.layout if keep_if_readable and model.layout in family.host_layouts else "comfy")
    flags = {
        name: HeldTensor(torch.empty(0), model.label) for key, name in family.flags.items() if model.config.get(key)
    }
    return replace(converted, tensors={**converted.tensors, **flags})


def whole_model(checkpoint: Checkpoint, mmap: bool) -> StoredComponent:
    """A checkpoint's diffusion model, unless it is incomplete or ComfyUI has none like it."""
    if what := describe(checkpoint):
        raise WeightliftError(
            f"{checkpoint.label} is {what}, not a diffusion model. A text encoder goes into Load Sharded Text Encoder."
        )
    model = StoredComponent.of(checkpoint, unwrap=True)
    model.check_is_model()
    if model.family and not model.family.runs_in_comfy:
        raise WeightliftError(
            f"{model.label} is a {model.family.title} model, and ComfyUI has no {model.family.title} model to "
            "load it into. Use `weightlift bake`, or the library's load_into with diffusers' class."
        )
    model = with_second_folder(model, mmap)
    if model.layout == "diffusers" or not model.unknown_weights():  # or ComfyUI may know this relative
        model.check_complete()
    if model.layout == "diffusers":
        check_second_folder(model)
    return model


def encoder_for_comfy(checkpoint: Checkpoint) -> tuple[StoredComponent, list[str]]:
    """A text encoder under ComfyUI's names, and a note for each change that its weights needed."""
    encoder = StoredComponent.of(checkpoint, unwrap=True)
    encoder.check_is_model()
    if encoder.family:
        raise WeightliftError(
            f"{checkpoint.label} is a {encoder.family.title} model, not a text encoder. Use Load Sharded Checkpoint."
        )
    encoder, changes = runnable(encoder)
    names = text_encoder_names(encoder.tensors)
    tensors = {names[name]: tensor for name, tensor in encoder.tensors.items()}
    if checkpoint.is_gguf:  # or T5's decoder would be converted for nothing
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("decoder.")}
        changes += [note for note in encoder.notes if note not in checkpoint.notes]
    return replace(encoder, tensors=tensors), changes


def with_settings(model: StoredComponent) -> StoredComponent:
    """The model with the settings of its config.json in its metadata, unless that has its own."""
    if model.family is None or model.family.settings is None:
        return model
    own = model.config.get("transformer")
    settings = own if isinstance(own, dict) else model.family.settings(model.config)
    metadata = {"config": json.dumps({"transformer": settings})} if settings else {}
    return replace(model, metadata=metadata | model.metadata)


def is_foreign_layout(model: StoredComponent) -> bool:
    """Whether it was saved by diffusers, and no table converts it."""
    return model.family is None and bool(model.config.keys() & {"_diffusers_version", "_class_name"})


def for_bake(
    model: StoredComponent, layout: Layout | None, is_set: bool, keys: KeyFilter, mmap: bool
) -> StoredComponent:
    """The model as it is baked. Unless a layout is asked for, it is ComfyUI's."""
    family, whole = model.family, with_second_folder(model, mmap)
    if family is None or not model.has_table:
        if is_foreign_layout(model) and layout != "diffusers":
            model = model.with_notes(
                f"{text.printable(model.config.get('_class_name', 'its class'))} has no table here, so it keeps "
                "diffusers' names: ComfyUI will not read the result, unless it uses those names too"
            )
        return with_markers(model, in_header=True) if is_set else with_scheduler_settings(model)
    in_diffusers = model.layout == "diffusers"
    if layout is None and not family.runs_in_comfy:
        return model
    if layout == "diffusers":
        return with_settings(whole).in_layout(layout) if in_diffusers else _converted(whole, layout, keys)
    if in_diffusers:
        check_second_folder(whole)
    whole.check_complete(keys)
    return _converted(whole, layout or "comfy", keys)


def _converted(model: StoredComponent, layout: Layout, keys: KeyFilter) -> StoredComponent:
    """A relative's own layers would keep their names, and a loader would build the older model without them."""
    assert model.family is not None
    if unknown := model.unknown_weights(keys):
        if model.layout == "diffusers":
            raise WeightliftError(
                f"{model.label} is a relative of {model.family.title} that Weightlift cannot convert: it also has "
                f"{text.some(unknown)}. Use the single file that is published for ComfyUI, or keep its names with "
                "the layout `diffusers`."
            )
        model = model.with_notes(f"not in the table of {model.family.title}, and kept as named: {text.some(unknown)}")
    return for_comfy(model) if layout == "comfy" else with_settings(model).in_layout(layout)
