"""A model as LoRAs see it: every name under which its modules, or some of their rows, may be addressed."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ..families import detect
from ..families.convert import module_shapes
from ..families.guess import flatten
from ..families.links import Link, links
from ..families.table import LAYOUTS, split_leaf
from .dialects import parse_key

_XLABS_PARTS = 3


class Target:
    """`aliases` are further links, from a LoRA's whole stem; ComfyUI's maps for the families without a table."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], aliases: Iterable[Link] = ()) -> None:
        self.shapes = shapes
        self.family = detect(shapes)
        self._modules = module_shapes(shapes)
        self._weights = {module: name for name in shapes for module, leaf in [split_leaf(name)] if leaf != ".bias"}
        self._stems = _grouped(aliases)
        # Any dialect may use an alias's module name. Text encoders differ only by their prefix, so not theirs.
        keys = ((parse_key(f"{stem}.alpha"), found) for stem, found in self._stems.items())
        self._aliased = {flatten(key.module): found for key, found in keys if key and not key.for_text}
        self._exact = {name: [Link(name, 0, name, 0, (shape or (1,))[0])] for name, shape in self._modules.items()}
        if self.family and self.family.rows:
            layout = self.family.layout_of(self._modules)
            for other in LAYOUTS:
                self._exact = _grouped(links(self.family, layout, other, self._modules)) | self._exact
            self._exact |= self._attention_rows()
        self._flat: dict[str, list[Link] | None] = {}
        for name, found in self._exact.items():
            known = self._flat.setdefault(flatten(name), found)
            if known is not None and _places(known) != _places(found):
                self._flat[flatten(name)] = None  # two modules that read the same with underscores

    def find(self, stem: str, module: str) -> list[Link] | None:
        """The rows that a LoRA's module stands for; `here` is the model's side of each link."""
        flat = flatten(module)
        ours = self._exact.get(module) or self._flat.get(flat) or self._exact.get(stem)
        return ours or self._stems.get(stem) or self._aliased.get(flat) or self._stems.get(_text_stem(stem, flat))

    def tensor_name(self, module: str, leaf: str) -> str | None:
        """The name of a module's `weight` or `bias`, if it has one."""
        name = self._weights.get(module) if leaf == "weight" else f"{module}.{leaf}"
        return name if name in self.shapes else None

    def _attention_rows(self) -> dict[str, list[Link]]:
        """XLabs trains only the q, k and v rows of `linear1`."""
        found = {}
        for name, parts in self._exact.items():
            if name.endswith(".linear1"):
                width = self._modules[parts[0].here][-1]
                whole = [Link(parts[0].here, 0, name, 0, _XLABS_PARTS * width)]
                found[f"{name}.qkv"] = sorted(parts, key=lambda p: p.there_row)[:_XLABS_PARTS] if parts[1:] else whole
        return found


def _text_stem(stem: str, flat: str) -> str:
    """A text encoder's module in kohya's spelling, which ComfyUI has for every encoder, whatever the dialect."""
    found = re.match(r"lora_te([0-9]?)_|text_encoder(?:_([0-9]))?\.|te([0-9]?)\.", stem)
    number = next(filter(None, found.groups()), "1") if found else ""
    return f"lora_te{number}_{'text_model_' * flat.startswith('encoder_layers_')}{flat}" if found else ""


def _grouped(found: Iterable[Link]) -> dict[str, list[Link]]:
    groups: dict[str, list[Link]] = defaultdict(list)
    for link in found:
        groups[link.there].append(link)
    return dict(groups)


def _places(found: list[Link]) -> set[tuple[str, int, int, int]]:
    return {(link.here, link.here_row, link.there_row, link.length) for link in found}
