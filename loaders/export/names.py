"""The names that each layout of a LoRA file has for a weight, or for some of its rows."""

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from ..common import WeightliftError, text
from ..families import unet
from ..families.links import Link, links
from ..families.table import module_shapes, split_suffix
from ..lora.encoders import encoder_layers
from ..lora.patch import Span
from ..model.component import Component

LoraLayout = Literal["comfy", "kohya", "diffusers"]
LORA_LAYOUTS: tuple[LoraLayout, ...] = ("comfy", "kohya", "diffusers")
IN_COMFY = "Save it in the layout comfy."

_CLIP_LINEAR = re.compile(r"text_model\.encoder\.layers\.[0-9]+\.(?:mlp\.fc[12]|self_attn\.(?:[qkv]|out)_proj)")


class Place(NamedTuple):
    stem: str
    """A layer's name in the file, before the endings of its tensors."""
    rows: list[Span]


@dataclass(frozen=True)
class Names:
    """For a diffusion model. Unless its family's names are known, it `is_diffusers` or has ComfyUI's."""

    model: Component
    layout: LoraLayout
    is_diffusers: bool = False

    def places(self, name: str) -> list[Place]:
        """A bias has those of its layer."""
        weight, whole = self._weight_of(name), [(0, 0, self.model.tensors[name].spec.rows)]
        if self.layout == "diffusers":
            return self._in_diffusers(weight, whole)
        if self.is_diffusers and weight not in self._unet:
            raise WeightliftError(
                f"{self.model.label} has diffusers' names, and ComfyUI's for {text.printable(name)} are not known. "
                "Save it in the layout diffusers, or give the model's file for ComfyUI."
            )
        module = (self._unet[weight] if self.is_diffusers else weight).removesuffix(".weight")
        if self.layout == "comfy" or not weight.endswith(".weight"):
            return [Place(f"diffusion_model.{module}", whole)]
        if self._unet and self.model.family and self.model.family.name == "sd15":  # kohya has diffusers' names there
            module = (weight if self.is_diffusers else self._unet.get(weight, weight)).removesuffix(".weight")
        return [Place(f"lora_unet_{module.replace('.', '_')}", whole)]

    def _weight_of(self, name: str) -> str:
        module, suffix = split_suffix(name)
        return f"{module}.weight" if suffix == ".bias" and f"{module}.weight" in self.model.tensors else name

    def _in_diffusers(self, weight: str, whole: list[Span]) -> list[Place]:
        family, module = self.model.family, split_suffix(weight)[0]
        if self.is_diffusers or weight in self._unet:
            own = module if self.is_diffusers else split_suffix(self._unet[weight])[0]
            return [Place(f"{'unet' if self._unet else 'transformer'}.{own}", whole)]
        if not family or module not in self._links:
            raise WeightliftError(
                f"{self.model.label}: diffusers' name for {text.printable(weight)} is not known. {IN_COMFY}"
            )
        beside = (f"{family.second_folder.name}.",) if family.second_folder else ()
        return [
            Place(target if target.startswith(beside) else f"transformer.{target}", rows)
            for target, rows in self._links[module].items()
        ]

    @cached_property
    def _unet(self) -> dict[str, str]:
        """A Stable Diffusion's names in the other of its two layouts."""
        if not (self.model.family and self.model.family.is_unet):
            return {}
        return (unet.comfy_names if self.is_diffusers else unet.diffusers_names)(self.model.tensors)

    @cached_property
    def _links(self) -> dict[str, dict[str, list[Span]]]:
        shapes, family = module_shapes(self.model.shapes), self.model.family
        found = defaultdict[str, dict[str, list[Span]]](lambda: defaultdict(list))
        for link in links(family.find_all(shapes, "comfy") if family else {}, "diffusers", shapes):
            found[link.source][link.target].append((link.source_row, link.target_row, link.length))
        return dict(found)


@dataclass(frozen=True)
class EncoderNames(Names):
    """For a CLIP's text encoders, or a full checkpoint's."""

    def places(self, name: str) -> list[Place]:
        module = split_suffix(name.replace(".in_proj_bias", ".in_proj_weight"))[0]
        if not name.endswith((".weight", ".bias", ".in_proj_weight", ".in_proj_bias")):
            raise WeightliftError(
                f"The text encoder's {text.printable(name)} is changed, and no LoRA file has a name for it that "
                "ComfyUI reads. Save the text encoder itself, or leave that LoRA out."
            )
        if module not in self._layers:  # a layer of the CLIP's own, beside its encoders
            return [self._place("", Link(module, 0, module, 0, self.model.tensors[name].spec.rows))]
        return [self._place(encoder, link) for encoder, link in self._layers[module]]

    def _place(self, encoder: str, link: Link) -> Place:
        rows, encoders = [(link.source_row, 0, link.length)], self._encoders
        is_usual = encoder in ("clip_l", "clip_g", "clip_h") and _CLIP_LINEAR.fullmatch(link.target)
        is_second = encoder == "clip_g" and "clip_l" in encoders
        if self.layout == "diffusers":
            if not is_usual:
                raise WeightliftError(
                    f"diffusers loads no LoRA into the text encoder's {text.printable(link.source)}. {IN_COMFY}"
                )
            return Place(f"text_encoder{'_2' * is_second}.{link.target}", rows)
        if self.layout == "kohya" and (is_usual or (encoder == "t5xxl" and "clip_l" in encoders)):
            number = "3" if encoder == "t5xxl" else "2" if is_second else "1" if len(encoders) > 1 else ""
            return Place(f"lora_te{number}_{link.target.replace('.', '_')}", rows)
        return Place(f"text_encoders.{f'{encoder}.transformer.' if encoder else ''}{link.target}", rows)

    @cached_property
    def _layers(self) -> dict[str, list[tuple[str, Link]]]:
        found = defaultdict(list)
        for holder, link in encoder_layers(module_shapes(self.model.shapes)):
            is_open_clip = link.source.startswith(f"{holder}.model.")
            encoder = holder.removeprefix("text_encoders.")
            if holder.startswith("cond"):  # Stable Diffusion's checkpoints do not name their encoders
                encoder = "clip_l" if not is_open_clip else "clip_h" if holder == "cond_stage_model" else "clip_g"
                target = f"text_model.{link.target.removeprefix('text_model.')}"
                link = Link(link.source, link.source_row, target, 0, link.length)
            found[link.source].append((encoder, link))
        return dict(found)

    @cached_property
    def _encoders(self) -> set[str]:
        return {encoder for own in self._layers.values() for encoder, _ in own}
