"""A model as LoRAs see it: every name under which its modules, or some of their rows, may be addressed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property

from ..families import detect
from ..families.guess import flatten
from ..families.links import Link, links
from ..families.names import WRAPPERS
from ..families.table import LAYOUTS, KeyMapping, Layout, Match, module_shapes, split_suffix
from .dialects import as_written, parse_key

_XLABS_PARTS = 3
# What diffusers' `fuse_projections` makes of an attention's layers, and ComfyUI of Flux 3's.
_FUSIONS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
    "qkv": ("q_proj", "k_proj", "v_proj"),
}
# Trainers hold the model as an attribute of their own classes, and kohya's names have the wrappers with underscores.
_HOLDER = re.compile(r"_*(?:diffusion_model|velocity_model|base_model|model|transformer|net|core|unet|dit|pipe|lora)_+")
_FLAT_WRAPPER = re.compile(rf"(?:^|(?<=_))(?:{WRAPPERS.replace('|_', '|_?').replace('_orig', '_?orig')})_")


class Target:
    """`aliases` are further links, from a LoRA's whole stem; ComfyUI's maps for the families without a table.

    `layout` is needed where names do not show it, `expert` is which of Wan 2.2's the model is, and `held` has the LoRAs
    that are merged into it.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        aliases: Iterable[Link] = (),
        layout: Layout | None = None,
        expert: str = "",
        held: Mapping[str, str] | None = None,
    ) -> None:
        self.shapes, self.expert, self.held = shapes, expert, held or {}
        self.family = detect(shapes)
        self._modules = module_shapes(shapes)
        self._weights = {
            module: name for name in shapes for module, suffix in [split_suffix(name)] if suffix != ".bias"
        }
        self._stems = _grouped(aliases)
        self._exact = {name: [Link(name, 0, name, 0, (shape or (1,))[0])] for name, shape in self._modules.items()}
        self._matches: dict[str, Match] = {}
        self._links: dict[Layout, dict[str, list[Link]]] = {}
        if self.family and self.family.mappings:
            self._matches = self.family.find_all(self._modules, layout or self.family.layout_of(self._modules))
            for other in LAYOUTS:
                self._links[other] = _grouped(links(self._matches, other, self._modules))
                self._exact = self._links[other] | self._exact
            # Where two layouts have one name for two orders of rows, trainers mean ComfyUI's.
            self._exact |= {name: own for name, own in self._links["comfy"].items() if self._mapping(own).per_head}
            self._exact |= self._attention_rows()
        self._flat: dict[str, list[Link] | None] = {}
        for name, found in self._exact.items():
            known = self._flat.setdefault(flatten(name), found)
            if known is not None and _places(known) != _places(found):
                self._flat[flatten(name)] = None  # two modules that read the same with underscores

    @cached_property
    def _aliased(self) -> dict[str, list[Link]]:
        """Any dialect may use an alias's module name. Text encoders differ only by their prefix, so not theirs."""
        keys = ((parse_key(f"{stem}.alpha"), found) for stem, found in self._stems.items())
        return {flatten(key.module): found for key, found in keys if key and not key.for_text}

    def find(self, stem: str, module: str, shape: tuple[int, ...] = ()) -> list[Link] | None:
        """The rows that a LoRA's module stands for; `source` is the model's side of each link.

        `shape` is that of its change, for a target in which names alone do not decide.
        """
        flat, written = flatten(module), as_written(stem)
        # One trainer's name for a layer may be another layer's real name in some model.
        literal = self._exact.get(written) or self._flat.get(flatten(written))
        ours = literal or self._exact.get(module) or self._flat.get(flat) or self._exact.get(stem)
        theirs = ours or self._stems.get(stem) or self._aliased.get(flat)
        return theirs or self._fused(flat) or self._part(module) or self._unwrapped(flat)

    def is_transposed(self, name: str) -> bool:
        """Whether this weight is stored as [in, out], and its LoRAs are for [out, in]."""
        return False

    def in_trainers_order(self, found: list[Link], per_head: bool, gate_first: bool) -> list[Link]:
        """The same rows as a trainer has them that does not follow the layout whose names it uses."""
        match = self._matches.get(found[0].source)
        if match and per_head and match.mapping.per_head and found[0].target in match.names("original"):
            return self._links["original"][found[0].target]
        if match and gate_first and match.mapping.swapped:
            return self._links["comfy"][match.names("comfy")[0]]
        return found

    def _mapping(self, found: list[Link]) -> KeyMapping:
        return self._matches[found[0].source].mapping

    def _unwrapped(self, flat: str) -> list[Link] | None:
        name = _FLAT_WRAPPER.sub("", flat)
        while not (found := self._flat.get(name) or self._aliased.get(name) or self._fused(name)):
            if not (holder := _HOLDER.match(name)):
                return None
            name = name[holder.end() :]
        return found

    def tensor_name(self, module: str, suffix: str) -> str | None:
        """The name of a module's `weight` or `bias`, if it has one."""
        name = self._weights.get(module) if suffix == "weight" else f"{module}.{suffix}"
        return name if name in self.shapes else None

    def _fused(self, flat: str) -> list[Link] | None:
        """Layers that the trainer had fused, and that no layout does."""
        fusion = next((name for name in _FUSIONS if flat.endswith(f"_{name}")), "")
        stacked: list[Link] = []
        for part in _FUSIONS.get(fusion, ()):
            name, above = flat.removesuffix(fusion) + part, sum(link.length for link in stacked)
            if not (found := self._flat.get(name) or self._aliased.get(name)):
                return None
            stacked += [replace(link, target_row=above + link.target_row) for link in found]
        return stacked or None

    def _part(self, module: str) -> list[Link] | None:
        """OneTrainer numbers the parts of a fused weight, as in `qkv.0`."""
        whole, _, number = module.rpartition(".")
        family = self.family if number in ("0", "1", "2", "3") else None
        matches = (family.find(whole, layout) for layout in LAYOUTS) if family else ()
        parts = next((match.names("diffusers") for match in matches if match), [])
        return self._exact.get(parts[int(number)]) if len(parts) > 1 and len(parts) > int(number) else None

    def _attention_rows(self) -> dict[str, list[Link]]:
        """XLabs trains only the q, k and v rows of `linear1`."""
        found = {}
        for name, parts in self._exact.items():
            if name.endswith(".linear1"):
                width = self._modules[parts[0].source][-1]
                whole = [Link(parts[0].source, 0, name, 0, _XLABS_PARTS * width)]
                found[f"{name}.qkv"] = sorted(parts, key=lambda p: p.target_row)[:_XLABS_PARTS] if parts[1:] else whole
        return found


def _grouped(found: Iterable[Link]) -> dict[str, list[Link]]:
    groups: dict[str, list[Link]] = defaultdict(list)
    for link in found:
        groups[link.target].append(link)
    return dict(groups)


def _places(found: list[Link]) -> set[tuple[str, int, int, int]]:
    return {(link.source, link.source_row, link.target_row, link.length) for link in found}
