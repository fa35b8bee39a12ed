"""How a family's names are declared, and what follows from the declaration."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

Layout = Literal["comfy", "original", "diffusers"]
LAYOUTS: tuple[Layout, ...] = ("comfy", "original", "diffusers")

_LEAVES = ("weight", "bias", "scale")
_NUMBER = re.compile(r"(?<=\.)[0-9]{1,9}(?=\.)")


@dataclass(frozen=True)
class Row:
    """One module under its names. `#` stands for a block's number, and a name left out is ComfyUI's.

    Several `diffusers` names mean that ComfyUI stacks their rows into one weight.
    """

    comfy: str
    diffusers: str | tuple[str, ...] = ""
    original: str = ""
    swapped: bool = False
    """Whether diffusers has the two halves of the rows the other way round."""
    optional: bool = False
    """Whether some members of the family lack it."""

    def names(self, layout: Layout) -> tuple[str, ...]:
        spelled = {"comfy": "", "original": self.original, "diffusers": self.diffusers}[layout] or self.comfy
        return (spelled,) if isinstance(spelled, str) else spelled


def within(comfy: str, diffusers: str, *rows: Row) -> tuple[Row, ...]:
    """Rows under a common prefix."""
    return tuple(
        replace(
            row,
            comfy=f"{comfy}.{row.comfy}",
            diffusers=tuple(f"{diffusers}.{name}" for name in row.names("diffusers")),
            original=f"{comfy}.{row.names('original')[0]}",
        )
        for row in rows
    )


def optional(*rows: Row) -> tuple[Row, ...]:
    return tuple(replace(row, optional=True) for row in rows)


@dataclass(frozen=True)
class Match:
    row: Row
    number: str
    """The block's number, or "" outside the blocks."""

    def names(self, layout: Layout) -> list[str]:
        return [name.replace("#", self.number) for name in self.row.names(layout)]


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    title: str
    markers: tuple[tuple[str, ...], ...]
    """A checkpoint is of this family if it has all the modules of any one group."""
    rows: tuple[Row, ...] = ()
    lora_marker: str = ""
    """For a family without rows, a regex that finds its LoRAs' module names, dots written as underscores."""
    widths: dict[int, str] = field(default_factory=dict)
    """The published sizes, by hidden width."""
    widenable: tuple[str, ...] = ()
    """Input layers to which a control LoRA may add channels."""
    depths: dict[str, str] = field(default_factory=dict)
    """For each block list, the key of config.json that gives its length."""
    published: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The lengths of those lists in the published models, by hidden width."""
    settings: dict[str, str] = field(default_factory=dict)
    """Keys of config.json that shapes do not show and ComfyUI takes from the header, with its names for them."""
    flags: dict[str, str] = field(default_factory=dict)
    """Switches in config.json that ComfyUI reads from the presence of an empty tensor."""
    runs_in_comfy: bool = True

    @cached_property
    def _rows_by_name(self) -> dict[Layout, dict[str, Row]]:
        return {layout: {name: row for row in self.rows for name in row.names(layout)} for layout in LAYOUTS}

    def find(self, module: str, layout: Layout) -> Match | None:
        table = self._rows_by_name[layout]
        return next((Match(table[name], number) for name, number in _templates(module) if name in table), None)

    def layout_of(self, modules: Iterable[str]) -> Layout:
        """The layout that explains most of these modules; ComfyUI's where several do equally."""
        listed = list(modules)
        return max(LAYOUTS, key=lambda layout: sum(self.find(module, layout) is not None for module in listed))


def split_leaf(name: str) -> tuple[str, str]:
    """A tensor's name as module and leaf. A bare parameter, such as a modulation table, is its own module."""
    module, _, leaf = name.rpartition(".")
    return (module, f".{leaf}") if module and leaf in _LEAVES else (name, "")


def hidden_width(shapes: Iterable[tuple[int, ...]]) -> int:
    widths = Counter(min(shape) for shape in shapes if len(shape) == 2)
    return widths.most_common(1)[0][0] if widths else 0


def _templates(module: str) -> Iterator[tuple[str, str]]:
    yield module, ""
    for number in _NUMBER.finditer(module):
        yield f"{module[: number.start()]}#{module[number.end() :]}", number[0]
