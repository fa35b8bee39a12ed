"""Which rows of a module are which rows of a module in another layout."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from .table import Family, Layout, Match

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Link:
    """`length` rows of the module `here`, from `here_row`, are those of `there` from `there_row`."""

    here: str
    here_row: int
    there: str
    there_row: int
    length: int


def links(family: Family, layout: Layout, other: Layout, shapes: Shapes) -> Iterator[Link]:
    """Links from the modules of a model in `layout`, given with their weights' shapes, to their names in `other`."""
    for module, shape in shapes.items():
        match = family.find(module, layout)
        if match is not None:
            yield from _links(module, shape or (1,), match, layout, other, shapes)


def _links(
    module: str, shape: tuple[int, ...], match: Match, layout: Layout, other: Layout, shapes: Shapes
) -> Iterator[Link]:
    here, there, rows = match.names(layout), match.names(other), shape[0]
    if len(here) < len(there):
        sizes = _part_sizes(shape, len(there))
        for name, start, length in zip(there, accumulate([0, *sizes]), sizes, strict=False):
            yield Link(module, start, name, 0, length)
    elif len(here) > len(there):
        if all(shapes.get(part) for part in here):
            yield Link(module, 0, there[0], sum(shapes[part][0] for part in here[: here.index(module)]), rows)
    elif match.row.swapped and (layout == "diffusers") != (other == "diffusers"):
        half = rows // 2
        yield Link(module, 0, there[0], rows - half, half)
        yield Link(module, half, there[0], 0, rows - half)
    else:
        yield Link(module, 0, there[here.index(module)], 0, rows)


def _part_sizes(shape: tuple[int, ...], parts: int) -> list[int]:
    """The rows of q, k, v and any MLP part. Attention is as wide as the layer's input, and the MLP has the rest."""
    rows, width = shape[0], shape[-1]
    with_mlp = parts > 3 and rows > 3 * width
    sizes = [width if with_mlp else rows // parts] * (parts - 1)
    return [*sizes, rows - sum(sizes)]
