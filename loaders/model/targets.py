"""A stored model and the text encoders in its checkpoint, as LoRAs see them."""

from collections.abc import Iterator

from ..checkpoint.filters import KeyFilter
from ..checkpoint.provenance import held_loras
from ..families import unet
from ..families.links import Link
from ..families.table import split_suffix
from ..lora.encoders import EncoderTarget
from ..lora.target import Target
from ..quant.recognise import find_quantized
from .component import Component
from .stored import TEXT_ENCODER_PREFIXES, StoredComponent, expert_of


def target_of(model: StoredComponent) -> Target:
    held, expert = held_loras(model.metadata, model.label), expert_of(model.checkpoint)
    return Target(model.shapes, _unet_aliases(model), model.layout, expert, held)


def bundled_encoders(model: StoredComponent, keys: KeyFilter) -> Component:
    """The text encoders of a full checkpoint, under their names in it."""
    tensors = {name: t for name, t in model.kept_others(keys).items() if name.startswith(TEXT_ENCODER_PREFIXES)}
    return Component(model.label, find_quantized(tensors))


def encoders_target(model: StoredComponent, keys: KeyFilter) -> Target | None:
    shapes = bundled_encoders(model, keys).shapes
    return EncoderTarget(shapes) if shapes else None


def _unet_aliases(model: StoredComponent) -> Iterator[Link]:
    """kohya has diffusers' names for Stable Diffusion 1 and 2, and ComfyUI's for XL."""
    if model.family and model.family.is_unet:
        shapes = model.shapes
        for name, other in (unet.comfy_names(shapes) | unet.diffusers_names(shapes)).items():
            if name.endswith(".weight") and shapes[name]:
                yield Link(split_suffix(name)[0], 0, f"unet.{split_suffix(other)[0]}", 0, shapes[name][0])
