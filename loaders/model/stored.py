"""A component in a checkpoint: its prefix taken off, its quantized weights found, and its completeness checked."""

from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import safe_json
from ..checkpoint.discover import PIPELINE_FILES
from ..checkpoint.filters import KeyFilter
from ..checkpoint.gguf_tensor import gguf_kind, is_gguf_quantized, stored_pieces
from ..checkpoint.lazy import LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.provenance import recorded_recipe
from ..checkpoint.reading import QUANT_METADATA
from ..common import WeightliftError, text
from ..families import detect, modules_of
from ..families.blocks import block_of
from ..families.companions import COMFY_PREFIX, is_text_encoder
from ..families.completeness import missing_tensors, short_lists
from ..families.experts import HIGH_NOISE, expert_named
from ..families.names import is_adapter_key, unwrapped, weights_among
from ..families.table import Family, Layout, hidden_width, split_suffix
from ..families.wan import WAN
from ..families.wan_variants import WAN_ANIMATE_2
from ..quant.codec import SCALE
from ..quant.foreign import check_not_foreign
from ..quant.header_markers import with_header_markers
from ..quant.recognise import find_quantized, main_dtype
from ..quant.unmarked import check_unmarked
from ..quant.unscaled import bare_layers, check_scales_present, mapped_scales
from ..quant.weight import QuantizedWeight, stored_bytes
from .component import Component
from .convert import convert
from .gguf_encoder import as_in_transformers
from .row_order import ASSUMED, row_order

TEXT_ENCODER_PREFIXES = ("cond_stage_model.", "conditioner.embedders.", "text_encoders.", "text_encoder.")
_PREFIXES = (
    *("", "model.model.", "diffusion_model.", "transformer.", "unet.", "model.", "net.", "net_ema."),
    *("base_model.model.", "dit.", "pipe.dit.", "model.net."),
)
_STOCK_PREFIXES = ("model.model.", "model.", "net.")
_COMPANIONS = ("vae.", "first_stage_model.", "pretransform.", "text_encoders.", "conditioner.")
_FEWEST_SHARE = 8  # at least one in this many of a model's matrices has a side as wide as its attention
_ROLES = {"first_stage_model": "vae", "cond_stage_model": "text_encoder", "conditioner": "text_encoder"}
_VAE_PARTS = ("encoder", "decoder", "quant_conv", "post_quant_conv", "conv1", "conv2", "per_channel_statistics", "bn")


@dataclass(frozen=True, kw_only=True)
class StoredComponent(Component):
    checkpoint: Checkpoint
    others: dict[str, LazyTensor]
    """The rest of a full checkpoint, such as its text encoders and VAE, as stored."""
    prefix: str
    metadata: dict[str, str]
    config: dict[str, Any]
    """Its config.json."""
    stored_layout: Layout
    layout_is_assumed: bool
    files: tuple[Path, ...]
    notes: tuple[str, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint, unwrap: bool | None = None) -> "StoredComponent":
        """`unwrap` takes training wrappers out of the names; by default only for a family that is known."""
        label, found, metadata = checkpoint.label, checkpoint.shard_set, checkpoint.metadata
        lazy, tower, about_tower = as_in_transformers(checkpoint) if checkpoint.is_gguf else (checkpoint.lazy, None, [])
        stored = with_header_markers(lazy, checkpoint.stored_names, metadata, label)
        metadata.pop(QUANT_METADATA, None)
        plain = {unwrapped(name): tensor for name, tensor in stored.items()}
        if unwrap is None and plain.keys() != stored.keys():
            unwrap = _find_family(list(plain))[1] is not None
        if unwrap and len(plain) == len(stored):
            stored = plain
        check_not_foreign(stored, label)
        # In a folder of freely named files, the map is read as one of them.
        stored |= {f"{layer}.{SCALE}": stored.pop(layer) for layer in bare_layers(stored) if layer in stored}
        bare = bare_layers(stored)
        scales = Checkpoint(found.scales_file) if bare and found and found.scales_file else None
        mapped = mapped_scales(bare, scales.lazy) if scales else {}
        stored, prefix = stored | mapped, _find_family(list(stored))[0]
        inside = {name: tensor for name, tensor in stored.items() if name.startswith(prefix)}
        tensors = {name.removeprefix(prefix): t for name, t in find_quantized(inside).items()}
        check_scales_present(tensors, label)
        others = {name: tensor for name, tensor in stored.items() if name not in inside}
        model = Component.detected(label, tensors)
        if model.family and model.family.other_pipelines and found and (index := found.beside(PIPELINE_FILES[0])):
            is_other = str(safe_json.read_object(index).get("_class_name")).startswith(model.family.other_pipelines)
            model = replace(model, family=None) if is_other else model
        if model.family is WAN and _header_settings(metadata).get("model_type") == "animate2":  # nothing else shows it
            model = replace(model, family=WAN_ANIMATE_2)
        config, notes = _config(checkpoint, model)
        layout = row_order(model, checkpoint, config)
        model, notes = replace(model, layout=layout or model.layout), notes + ([] if layout else [ASSUMED])
        by_modelopt = "quantization_config" in (*config, *metadata) or bool(found and found.modelopt_config)
        notes += check_unmarked(tensors, label, [label, *metadata, *metadata.values()], by_modelopt)
        notes += [f"the scales are those of {scales.label}"] if scales and mapped else []
        return cls(
            **vars(model),
            checkpoint=checkpoint,
            others=others,
            prefix=prefix,
            metadata=metadata,
            config=config,
            stored_layout=model.layout,
            layout_is_assumed=layout is None,
            files=(*checkpoint.files, *(path for part in (scales, tower) if part for path in part.files)),
            notes=(*checkpoint.notes, *about_tower, *notes),
        )

    @property
    def has_table(self) -> bool:
        return self.family is not None and bool(self.family.mappings)

    @property
    def is_gguf_quantized(self) -> bool:
        return any(map(is_gguf_quantized, self.tensors.values()))

    @property
    def one_dtype(self) -> torch.dtype | None:
        """For a GGUF, whose norms are in fp32: the dtype for all its floats, where they must have one.

        A torch module needs that, and ComfyUI builds a whole text encoder in the dtype of a norm.
        """
        if not (self.checkpoint.is_gguf and (self.linear is not None or is_text_encoder(self.tensors))):
            return None
        return torch.bfloat16 if self.is_gguf_quantized else main_dtype(self.tensors)

    @property
    def stock_prefix(self) -> str:
        """One under which ComfyUI's own loaders find it among a file's other tensors: its own, if they know that."""
        return self.prefix if self.prefix in _STOCK_PREFIXES else COMFY_PREFIX

    @property
    def is_relative(self) -> bool:
        """Whether it is another model than the family whose names it has."""
        family = self.family
        return bool(family and ((family.is_relative and family.is_relative(self.shapes)) or self.unknown_weights()))

    def facts(self) -> dict[str, str]:
        """For a new file's header, what its tensors do not show: the order of H3's rows, and which expert Wan is."""
        family, expert = self.family, expert_of(self.checkpoint)
        # An order that is only assumed stays so, unless the rows have been moved by it.
        has_order = family and family.original_class and (self.layout != "comfy" or not self.layout_is_assumed)
        return ({"layout": self.layout} if has_order else {}) | ({"expert": expert} if expert and family is WAN else {})

    def with_notes(self, *notes: str) -> "StoredComponent":
        return replace(self, notes=(*self.notes, *notes))

    def unknown_weights(self, keys: KeyFilter | None = None) -> list[str]:
        """The weights that its family's table does not account for. With any, it is a relative of that family."""
        if self.family is None or not self.has_table:
            return []
        known = self.family.find_all(modules_of(self.tensors), self.layout)
        rest = {name: shape for name, shape in self.shapes.items() if split_suffix(name)[0] not in known}
        return [name for name in weights_among(rest) if not keys or keys.keeps(self.prefix + name, name)]

    def kept_others(self, keys: KeyFilter) -> dict[str, LazyTensor]:
        """The `others` that a filter keeps. `vae` and `text_encoder` also mean Stable Diffusion's names for those."""
        roles = {name: f"{_ROLES.get(name.partition('.')[0], name)}." for name in self.others}
        return {name: tensor for name, tensor in self.others.items() if keys.keeps(name, roles[name])}

    def in_layout(self, layout: Layout) -> "StoredComponent":
        """The same model under another layout's names, if its family has a table."""
        if self.family is None or not self.has_table:
            return self
        tensors = convert(self.tensors, self.family, self.layout, layout, self.header_settings() | self.config)
        regrouped = self.family.original_class and self.layout == "original" != layout
        notes = ["its q, k and v rows were stored for each head in turn, and are regrouped"] if regrouped else []
        return replace(self, tensors=tensors, layout=layout).with_notes(*notes)

    def header_settings(self) -> dict[str, Any]:
        return _header_settings(self.metadata)

    def missing(self) -> list[str]:
        """The tensors that the family's table shows to be missing."""
        if self.family is None:
            return []
        config, found = self.config, self.checkpoint.shard_set
        if found and found.open_ended:  # without its last files, it would pass for a shallower model
            config = self._published_depths(self.family) | config
        return missing_tensors(self.tensors, self.family, self.layout, config) or self._lost_scales()

    def _published_depths(self, family: Family) -> dict[str, int]:
        depths = family.published.get(hidden_width(self.shapes.values()), ())
        return dict(zip(family.depths.values(), depths, strict=False))

    def _shallowness(self) -> str:
        """Pruned models are loaded, but one that was merged by hand without its last shard looks the same."""
        if self.family is None or self.is_relative:
            return ""
        config, blocks = self.config, {block for name in self.tensors if (block := block_of(name))}
        depths = {key: depth for key, depth in self._published_depths(self.family).items() if key not in config}
        short = short_lists(blocks, self.family, self.layout, depths)
        return f"; only {' and '.join(short)} (pruned, or merged without a shard?)" if short else ""

    def _lost_scales(self) -> list[str]:
        """The scales of FP8 weights that have none, where the same layer of another block has one."""

        def kind(name: str) -> str:
            return name.removeprefix(block_of(name) or "")

        scaled = {kind(name) for name, tensor in self.tensors.items() if isinstance(tensor, QuantizedWeight)}
        return [
            f"{name}_scale" for name, t in self.tensors.items() if t.spec.dtype.itemsize == 1 and kind(name) in scaled
        ]

    def check_complete(self, keys: KeyFilter | None = None) -> None:
        """Refuse a model that lacks a tensor, unless the filter leaves that one out."""
        if missing := [name for name in self.missing() if not keys or keys.keeps(name)]:
            if self.family and (unknown := self.unknown_weights(keys)):
                raise WeightliftError(
                    f"{self.label} is like {self.family.title}, but has {text.some(unknown, 2)}, and lacks "
                    f"{text.some(missing, 2)}. It is a relative or a layout that Weightlift does not know: use the "
                    "single file that is published for ComfyUI, with ComfyUI's own loader."
                )
            if self.config and not replace(self, config={}).missing():
                raise WeightliftError(
                    f"{self.label} is incomplete, or its config.json is another model's: that has more blocks "
                    f"({text.some(missing, 1)}). Put the right config.json beside it, or download all its files again."
                )
            raise missing_error(self.label, missing)

    def check_is_model(self) -> None:
        """Refuse a LoRA or a VAE, saying what it is."""
        names = list(self.checkpoint)
        if 3 * sum(map(is_adapter_key, names)) > len(names):
            raise WeightliftError(f"{self.label} is a LoRA, not a model. Load its base model, and apply it to that.")
        parts = {name.removeprefix("vae.").removeprefix("first_stage_model.").partition(".")[0] for name in names}
        convolutional = any(len(shape) >= 4 for shape in self.shapes.values())
        if "decoder" in parts and convolutional and parts <= {*_VAE_PARTS, "latents_mean", "latents_std", "loss"}:
            raise WeightliftError(f"{self.label} is a VAE, not a diffusion model. Load it with a VAE loader.")

    def census(self) -> dict[str, int]:
        """Bytes by dtype or quantized format, the largest first."""
        sizes: Counter[str] = Counter()
        for tensor in self.tensors.values():
            scaled = isinstance(tensor, QuantizedWeight) and f"scaled {tensor.codec.name}"
            kind = gguf_kind(next(stored_pieces(tensor)))
            sizes[scaled or (kind and kind.name) or text.dtype_name(tensor.spec.dtype)] += stored_bytes(tensor)
        return dict(sizes.most_common())

    def summary(self) -> str:
        """As in "Wan2.2/high_noise: Wan, diffusers layout, 6 files, 28.6 GB bfloat16"."""
        family = (
            [f"a relative of {self.family.title}" if self.is_relative else self.family.title] if self.family else []
        )
        layout = [f"{self.stored_layout.replace('comfy', 'ComfyUI')} layout"] if self.has_table else []
        sizes = " + ".join(f"{text.size(nbytes)} {kind}" for kind, nbytes in self.census().items())
        details = [*family, *layout, text.count(len(self.files), "file"), sizes]
        return f"{self.label}: {', '.join(details)}{self._shallowness()}"


def expert_of(checkpoint: Checkpoint) -> str:
    """Which of Wan 2.2's two experts a model's names, header or pipeline say that it is, if any."""
    found, recipe = checkpoint.shard_set, recorded_recipe(checkpoint.metadata, checkpoint.label) or {}
    source = recipe.get("expert") or recipe.get("source")
    if found and found.folder.name.lower() == "transformer" and found.beside("transformer_2"):
        return HIGH_NOISE
    title = checkpoint.metadata.get("modelspec.title", "")
    return expert_named(checkpoint.label, str(source or ""), title, found.folder.name if found else "")


def missing_error(label: str, names: list[str]) -> WeightliftError:
    return WeightliftError(
        f"{label} is incomplete: {text.count(len(names), 'tensor')} that the model needs "
        f"{'is' if len(names) == 1 else 'are'} missing ({text.some(names)}). Download all of its files again."
    )


def _find_family(names: list[str]) -> tuple[str, Family | None]:
    """The prefix of the diffusion model's names, and its family."""
    has_comfy_prefix = any(name.startswith(COMFY_PREFIX) for name in names)
    for prefix in (COMFY_PREFIX,) if has_comfy_prefix else _PREFIXES:
        if family := detect(name.removeprefix(prefix) for name in names if name.startswith(prefix)):
            return prefix, family
    if has_comfy_prefix or not any(name.startswith(_COMPANIONS) for name in names):
        return COMFY_PREFIX if has_comfy_prefix else "", None
    # A full checkpoint with a prefix of its own, as Stable Audio's and AuraFlow's are.
    return next((p for p in _STOCK_PREFIXES if any(name.startswith(p) for name in names)), ""), None


def _header_settings(metadata: dict[str, str]) -> dict[str, Any]:
    try:
        settings = safe_json.parse_object(metadata.get("config", "{}"), "").get("transformer")
    except WeightliftError:  # other tools keep other things there
        return {}
    return settings if isinstance(settings, dict) else {}


def _config(checkpoint: Checkpoint, model: Component) -> tuple[dict[str, Any], list[str]]:
    """Its config.json, unless the weights show that it is another size's; and notes."""
    try:
        config = checkpoint.config()
    except WeightliftError:
        if model.family:
            raise
        return {}, []
    heads, head = config.get("num_attention_heads"), config.get("attention_head_dim")
    width = heads * head if type(heads) is int and type(head) is int else config.get("hidden_size", config.get("dim"))
    if not (model.family and model.family.mappings and type(width) is int):
        return config, []
    sides = Counter(side for shape in model.shapes.values() if len(shape) == 2 for side in set(shape))
    if not sides or _FEWEST_SHARE * sides[width] >= max(sides.values()):
        return config, []
    cause = f"its config.json is for another size of the model, {width} wide"
    if model.family.needs_settings and "config" not in checkpoint.metadata:
        raise WeightliftError(f"{model.label}: {cause}. Put this model's own config.json beside it.")
    return {key: config[key] for key in config.keys() & {"_class_name"}}, [f"{cause}, and is left aside"]
