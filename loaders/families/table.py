"""How a family's names are declared, and what follows from the declaration."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

Layout = Literal["comfy", "original", "diffusers"]
LAYOUTS: tuple[Layout, ...] = ("comfy", "original", "diffusers")

Config = Mapping[str, Any]
"""What a config.json holds."""
Split = Callable[[int, int], tuple[int, ...]]
"""The rows of each part of a fused weight, from its rows and its columns."""

_SUFFIXES = ("weight", "bias", "scale")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


def equal_qkv(rows: int, columns: int) -> tuple[int, ...]:
    return (rows // 3,) * 3


def halves(rows: int, columns: int) -> tuple[int, ...]:
    return (rows // 2,) * 2


def grouped_qkv(rows: int, columns: int) -> tuple[int, ...]:
    """Grouped-query attention: q is as wide as the layer's input, and k and v share the rest."""
    return columns, (rows - columns) // 2, (rows - columns) // 2


def qkv_and_mlp(rows: int, columns: int) -> tuple[int, ...]:
    return columns, columns, columns, rows - 3 * columns


@dataclass(frozen=True, eq=False)
class KeyMapping:
    """One module under its names. `#` stands for a block's number, and a name left out is ComfyUI's.

    Several names mean that ComfyUI stacks their rows into one weight, which `split` takes apart. A later mapping with
    the same `comfy` name is another spelling of the same module.
    """

    comfy: str
    diffusers: str | tuple[str, ...] = ""
    original: str | tuple[str, ...] = ""
    swapped: bool = False
    """Whether diffusers has the two halves of the rows the other way round."""
    optional: bool = False
    """Whether some members of the family lack it."""
    precise: bool = False
    """Whether it stays in full precision although it is inside a block."""
    split: Split | None = None
    part: str = ""
    """Optional modules with the same part come all together or not at all."""
    per_head: tuple[str, ...] = ()
    """Where the original has q, k and v for each head in turn: the names of a sibling that is as wide as a head."""
    suffixes: tuple[str, str] = (".weight", ".weight")
    """How its weight's name ends in ComfyUI and in diffusers."""
    shapes: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    """Its shape in ComfyUI and in diffusers, where they differ."""
    computed: Callable[[Config], torch.Tensor] | None = None
    """Makes a buffer that ComfyUI reads from the file and diffusers does not save."""

    def __post_init__(self) -> None:
        if any(len(self.names(layout)) > 1 for layout in LAYOUTS) and self.split is None:
            raise ValueError(f"{self.comfy} is fused, and its table does not say how to split it")

    def names(self, layout: Layout) -> tuple[str, ...]:
        spelled = {"comfy": "", "original": self.original, "diffusers": self.diffusers}[layout] or self.comfy
        return (spelled,) if isinstance(spelled, str) else spelled


def within(comfy: str, diffusers: str, *mappings: KeyMapping, original: str = "") -> tuple[KeyMapping, ...]:
    """Mappings under a common prefix."""
    return tuple(
        replace(
            mapping,
            comfy=f"{comfy}.{mapping.comfy}",
            diffusers=tuple(f"{diffusers}.{name}" for name in mapping.names("diffusers")),
            original=tuple(f"{original or comfy}.{name}" for name in mapping.names("original")),
        )
        for mapping in mappings
    )


def same(*names: str) -> tuple[KeyMapping, ...]:
    """Modules that have one name in all layouts."""
    return tuple(map(KeyMapping, names))


def together(*mappings: KeyMapping) -> tuple[KeyMapping, ...]:
    """An optional part of a model."""
    return tuple(m if m.optional else replace(m, optional=True, part=mappings[0].comfy) for m in mappings)


def optional(*mappings: KeyMapping) -> tuple[KeyMapping, ...]:
    return tuple(replace(mapping, optional=True) for mapping in mappings)


def precise(*mappings: KeyMapping) -> tuple[KeyMapping, ...]:
    return tuple(replace(mapping, precise=True) for mapping in mappings)


@dataclass(frozen=True)
class Match:
    mapping: KeyMapping
    number: str
    """The block's number, or "" outside the blocks."""
    layout: Layout
    """The one in which the module was named."""

    def names(self, layout: Layout) -> list[str]:
        return [name.replace("#", self.number) for name in self.mapping.names(layout)]


class SecondFolder(NamedTuple):
    """A part of ComfyUI's model that a diffusers pipeline keeps in a folder of its own."""

    name: str
    """The folder's, which is also the prefix of the part's diffusers names in the table."""
    title: str


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    title: str
    markers: tuple[tuple[str, ...], ...]
    """A checkpoint is of this family if it has all the modules of any one group."""
    mappings: tuple[KeyMapping, ...] = ()
    lora_marker: str = ""
    """For a family without mappings, a regex that finds its LoRAs' module names, dots written as underscores."""
    widths: dict[int, str] = field(default_factory=dict)
    """The published sizes, by hidden width."""
    expandable: tuple[str, ...] = ()
    """Input layers to which a control LoRA may add channels."""
    depths: dict[str, str] = field(default_factory=dict)
    """For each block list, the key of config.json that gives its length."""
    published: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The lengths of those lists in the published models, by hidden width."""
    settings: Callable[[Config], dict[str, Any]] | None = None
    """From config.json, what shapes do not show and ComfyUI takes from the header."""
    needs_settings: bool = False
    """Whether ComfyUI's defaults for those are wrong for the published models."""
    flags: dict[str, str] = field(default_factory=dict)
    """Switches in config.json that ComfyUI reads from the presence of an empty tensor."""
    runs_in_comfy: bool = True
    clip_type: str = ""
    """ComfyUI's type for its text encoders."""
    text_encoders: int = 1
    """How many of them it needs."""
    variant_layers: tuple[str, str, str] | None = None
    """A regex for the layers that only a variant has, what such a layer is called, and that variant."""
    precise_layers: str = ""
    """A regex for layers inside blocks that stay in full precision, where no mapping can say so."""
    base: "Family | None" = None
    """An older family with much the same names. A LoRA that fits both is taken for that one's."""
    second_folder: SecondFolder | None = None
    other_pipelines: str = ""
    """How the classes of diffusers' pipelines start that have its transformer in a model of another family."""
    is_relative: Callable[[Mapping[str, tuple[int, ...]]], bool] | None = None
    """Tells by its tensors' shapes another model that has the same names."""
    original_class: str = ""
    """The `_class_name` in its makers' config.json, where names do not tell their layout from ComfyUI's."""
    host_version: str = ""
    """The first ComfyUI that is known to have it, if that is not among the oldest."""
    host_layouts: tuple[Layout, ...] = ("comfy",)
    """Those that ComfyUI takes as they are."""
    reads_pipeline_vae: bool = True
    """Whether its VAE can be loaded from diffusers' names."""
    is_unet: bool = False
    """Whether `unet.py` has its names."""

    @cached_property
    def block_lists(self) -> dict[str, set[str]]:
        """Each block list by ComfyUI's name, with its names in all layouts."""
        lists: dict[str, set[str]] = {}
        for mapping in (mapping for mapping in self.mappings if "#" in mapping.comfy):
            names = [mapping.names(layout)[0].partition(".#")[0] for layout in LAYOUTS]
            lists.setdefault(names[0], set()).update(names)
        return lists

    @cached_property
    def _by_name(self) -> dict[Layout, dict[str, KeyMapping]]:
        first_wins = self.mappings[::-1]
        return {layout: {name: m for m in first_wins for name in m.names(layout)} for layout in LAYOUTS}

    def find(self, module: str, layout: Layout) -> Match | None:
        table = self._by_name[layout]
        return next((Match(table[t], number, layout) for t, number in _templates(module) if t in table), None)

    def find_all(self, modules: Iterable[str], layout: Layout) -> dict[str, Match]:
        """The modules that the table knows. Converters leave some under another layout's names."""
        matches: dict[str, Match] = {}
        rest = list(modules)
        for own in dict.fromkeys((layout, *LAYOUTS)):
            taken = {(match.mapping.comfy, match.number) for match in matches.values()} if rest else ()
            for module in rest:
                match = self.find(module, own)
                if match and (match.mapping.comfy, match.number) not in taken:
                    matches[module] = match
            rest = [module for module in rest if module not in matches]
        return matches

    def layout_of(self, modules: Iterable[str]) -> Layout:
        """The layout that explains most of these modules; ComfyUI's where several do equally."""
        listed = list(modules)
        return max(LAYOUTS, key=lambda layout: sum(self.find(module, layout) is not None for module in listed))


def has_columns(shapes: Mapping[str, tuple[int, ...]], ending: str, *columns: int) -> bool:
    """Whether the first tensor whose name ends so has one of these widths."""
    return next((shape[-1] in columns for name, shape in shapes.items() if shape and name.endswith(ending)), False)


def copied(*keys: str, **renamed: str) -> Callable[[Config], dict[str, Any]]:
    """Settings that are numbers in config.json, under the same key or under the one given for ComfyUI's."""
    names = [*renamed.items(), *zip(keys, keys, strict=True)]
    return lambda config: {ours: config[key] for ours, key in names if type(config.get(key)) in (int, float)}


def split_suffix(name: str) -> tuple[str, str]:
    """A tensor's name as module and suffix. A bare parameter, such as a modulation table, is its own module."""
    module, _, suffix = name.rpartition(".")
    return (module, f".{suffix}") if module and suffix in _SUFFIXES else (name, "")


def module_shapes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """The shape of each module's weight, given the shapes of all tensors."""
    split = ((*split_suffix(name), shape) for name, shape in shapes.items())
    return {module: shape for module, suffix, shape in split if suffix != ".bias"}


def hidden_width(shapes: Iterable[tuple[int, ...]]) -> int:
    widths = Counter(min(shape) for shape in shapes if len(shape) == 2)
    return widths.most_common(1)[0][0] if widths else 0


def _templates(module: str) -> Iterator[tuple[str, str]]:
    yield module, ""
    for number in _NUMBER.finditer(module):
        yield f"{module[: number.start()]}#{module[number.end() :]}", number[0]
