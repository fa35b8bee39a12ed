"""Text encoders as LoRAs see them, in a CLIP or inside a full checkpoint.

Trainers number the encoders each in their own way, and PEFT names none. So a layer is found by its name inside its
encoder, and by its shape.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from ..families.guess import flatten
from ..families.links import Link
from .parse import LoraFile
from .target import Target

_INSIDE = re.compile(r"(.*?)\.(?:transformer|model)\.(.+)")
_OPEN_CLIP = re.compile(r"transformer\.resblocks\.([0-9]+)\.(.+)")
_OPEN_CLIP_LAYERS = {"attn.out_proj": "self_attn.out_proj", "mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
_OPEN_CLIP_LAYERS |= {"ln_1": "layer_norm1", "ln_2": "layer_norm2"}
_OPEN_CLIP_ENDS = {"ln_final": "final_layer_norm", "token_embedding": "embeddings.token_embedding"}
_OPEN_CLIP_ENDS |= {"positional_embedding": "embeddings.position_embedding"}
_HOLDERS = re.compile(r"(?:(?:base_model|text_model|language_model|model|transformer)_)*")
_NUMBER = re.compile(r"(?:te|text_encoder_)([1-9])[._]")
# Some diffusion models are built from a language model, and have its names and shapes under one of these.
_NAMES_MODEL = re.compile(r"(?:lora_|model\.|pipe\.)?(?:diffusion_model|transformer|unet|dit)[._]")
_ENCODER_LAYER = re.compile(
    r"encoder[._](?:block|layers)[._][0-9]|(?:^|model[._])layers[._][0-9]+[._](?:self_attn|mlp)"
)


class EncoderTarget(Target):
    def find(self, stem: str, module: str, shape: tuple[int, ...] = ()) -> list[Link] | None:
        if found := super().find(stem, module):
            return found
        named = _INSIDE.fullmatch(module) if stem.startswith("text_encoders.") else None
        fitting = {
            encoder: links
            for encoder, links in self._layers.get(_inner(named[2] if named else module), {}).items()
            if self._fits(links, shape) and (not named or _is_called(encoder, named[1]))
        }
        in_order = sorted(fitting, key=lambda encoder: ("clip_g" in encoder, encoder))
        number = 2 if "clip_g" in stem else int(given[1]) if (given := _NUMBER.search(stem)) else 1
        return fitting[in_order[min(number, len(in_order)) - 1]] if fitting else None

    def is_transposed(self, name: str) -> bool:
        return name.endswith(".text_projection")

    def tensor_name(self, module: str, suffix: str) -> str | None:
        fused_bias = module.replace(".in_proj_weight", ".in_proj_bias")
        return fused_bias if suffix == "bias" and fused_bias != module else super().tensor_name(module, suffix)

    @cached_property
    def _layers(self) -> dict[str, dict[str, list[Link]]]:
        """For each of transformers' names, the rows that it stands for in each encoder."""
        layers: dict[str, dict[str, list[Link]]] = defaultdict(dict)
        for encoder, link in encoder_layers(self._modules):
            layers[_inner(link.target)][encoder] = [link]
        return layers

    def _fits(self, links: list[Link], shape: tuple[int, ...]) -> bool:
        own = (links[0].length, *self._modules[links[0].source][1:])
        own = own[::-1] if self.is_transposed(links[0].source) else own
        return all(ours == theirs for ours, theirs in zip(own, shape, strict=False))


def encoder_layers(modules: Mapping[str, tuple[int, ...]]) -> Iterator[tuple[str, Link]]:
    """Each layer's encoder, and a link from its rows to transformers' name for it."""
    for module, shape in modules.items():
        if shape and (inside := _INSIDE.fullmatch(module)):
            parts = list(_transformers_names(inside[2]))
            rows = shape[0] // len(parts)
            yield from ((inside[1], Link(module, number * rows, name, 0, rows)) for number, name in enumerate(parts))


def is_for_encoder(file: LoraFile) -> bool:
    """Whether its names are a text encoder's."""
    return all(module.for_text for module in file.modules) or all(
        (_ENCODER_LAYER.search(module.name) or "decoder.block." in module.name) and not _NAMES_MODEL.match(module.stem)
        for module in file.modules
    )


def for_encoders(file: LoraFile, model: Target, encoders: Target | None) -> LoraFile:
    """A LoRA that was trained on a text encoder alone has no prefix that says so. It gets that mark here."""
    unmarked = [module for module in file.modules if not module.for_text]
    if encoders is None or any(model.find(module.stem, module.name) for module in unmarked):
        return file
    if any(_NAMES_MODEL.match(m.stem) for m in unmarked) or not any(encoders.find(m.stem, m.name) for m in unmarked):
        return file
    notes = [*file.notes, "its layers have a text encoder's names, so it is applied to that"]
    return replace(file, modules=[replace(module, for_text=True) for module in file.modules], notes=notes)


def _inner(name: str) -> str:
    flat = flatten(name)
    holders = _HOLDERS.match(flat)
    return flat[holders.end() if holders else 0 :]


def _is_called(encoder: str, name: str) -> bool:
    """Stable Diffusion's checkpoints do not name their encoders."""
    return encoder.endswith(name) or (name.startswith("clip_") and encoder.startswith("cond"))


def _transformers_names(name: str) -> Iterator[str]:
    """The layers that a module holds, in the order of its rows. Stable Diffusion 2 and XL have OpenCLIP's names."""
    if not (block := _OPEN_CLIP.fullmatch(name)):
        yield _OPEN_CLIP_ENDS.get(name, name)
    elif block[2] == "attn.in_proj_weight":
        yield from (f"encoder.layers.{block[1]}.self_attn.{part}_proj" for part in "qkv")
    else:
        yield f"encoder.layers.{block[1]}.{_OPEN_CLIP_LAYERS.get(block[2], block[2])}"
