"""Write a stack of LoRAs as one LoRA file, from the model's headers."""

import os
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..checkpoint.filters import KeyFilter
from ..checkpoint.mapping import Source
from ..common import Progress, WeightliftError, arguments
from ..execute.files import Destination
from ..export.file import About, check_options, write_lora
from ..export.layers import layers_of
from ..export.names import EncoderNames, LoraLayout, Names
from ..families import modules_of
from ..lora.stack import Lora
from ..model.pipeline import with_second_folder
from ..model.stored import StoredComponent
from ..model.targets import bundled_encoders
from .bake import Baked
from .recipe import Recipe


def merge_loras(
    model: Source,
    loras: Sequence[Lora | Source | tuple[Source, float]],
    out: str | os.PathLike[str],
    *,
    max_rank: int = 0,
    layout: LoraLayout = "comfy",
    strict: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Baked:
    """Join LoRAs for a model into one file, at their strengths; for one LoRA that is a conversion.

    With `max_rank`, each layer gets its best approximation of that rank. The model's weights are read only for adapters
    that depend on them, such as a DoRA that is mixed with another. With `strict`, a LoRA must apply in full.
    """
    check_options(max_rank, layout)
    arguments.callback(progress)
    recipe, destination = Recipe(model, loras, strict=strict), Destination.of(out, None, False, overwrite)
    stored = with_second_folder(recipe.open(), mmap=True)
    stored.check_is_model()
    stored = stored.in_layout("comfy")
    stack = recipe.stack(stored)
    with torch.no_grad():
        layers = layers_of(Names(stored, layout, _has_diffusers_names(stored)), stack.model, max_rank)
        layers += layers_of(EncoderNames(bundled_encoders(stored, KeyFilter()), layout), stack.text, max_rank)
        if not layers:
            raise WeightliftError(f"No LoRA changes {stored.label}, so there is nothing to write. Give one that does.")
        about = About(stack.header(), stack.trigger_words(), stack.record(), stack.settings)
        inputs = [*stored.files, *(path for seen in stack.coverage for path in seen.file.paths)]
        lines = write_lora(layers, about, layout, replace(destination, inputs=inputs), progress)
    return Baked([destination.path], "\n".join([*stack.lines(), *lines]))


def _has_diffusers_names(model: StoredComponent) -> bool:
    """Those of a family with a table are ComfyUI's by now."""
    if model.has_table:
        return False
    return (
        not modules_of(model.tensors).issuperset(model.family.markers[0])
        if model.family
        else "_class_name" in model.config
    )
