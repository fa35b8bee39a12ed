"""Telling what a LoRA that does not fit was made for."""

from collections import defaultdict
from collections.abc import Iterable

from ..common import text
from ..families.blocks import block_of
from ..families.guess import guess_families
from ..families.table import Family, hidden_width
from .parse import LoraFile
from .target import Target


def made_for(lora: LoraFile, target: Target) -> str:
    """The remedy for a LoRA that does not fit: the family and size that it seems made for, beside the model's."""
    modules = [module for module in lora.modules if not module.for_text]
    families = guess_families((module.name for module in modules), target.family)
    width = hidden_width(adapter.shape for module in modules for _, adapter in module.changes)
    own_width = hidden_width(target.shapes.values())
    ours = _sized([target.family], own_width) if target.family else ""
    if not families:
        return (
            f"Its layers ({text.some((m.stem for m in lora.modules), 2)}) are of no known "
            f"family; pick one made for {ours or 'this model'}."
        )
    theirs = _sized(families, width)
    if theirs == ours:
        return f"It seems made for another variant of {ours}; pick one made for this model."
    ours = ours or f"of another family{f' (width {own_width})' if own_width else ''}"
    return f"It seems made for {theirs}, and this model is {ours}; pick a LoRA made for this model."


def shallower_base(changed: Iterable[str], target: Target) -> str:
    """A note if the weights that a LoRA changes are all the blocks of a published model, and this one has more.

    Models are deepened by putting blocks between the old ones. Which those are, no file says.
    """
    family, width = target.family, hidden_width(target.shapes.values())
    if family is None:
        return ""
    published = [family.published[width]] if width in family.published else family.published.values()
    trained, present = _block_numbers(changed), _block_numbers(target.shapes)
    for place, names in enumerate(family.block_lists.get(name, set()) for name in family.depths):
        for name in names & trained.keys():
            own, depth = len(trained[name]), len(present[name])
            if own < depth and max(trained[name]) == own - 1 and any(own in d[place : place + 1] for d in published):
                return (
                    f"it seems made for a model of {own} blocks, and this one has {depth}: it goes into the first "
                    f"{own}, which is wrong if the new blocks are between the old ones"
                )
    return ""


def _block_numbers(names: Iterable[str]) -> dict[str, set[int]]:
    numbers = defaultdict(set)
    for name, _, number in (block.rpartition(".") for block in map(block_of, names) if block):
        numbers[name].add(int(number))
    return numbers


def _sized(families: list[Family], width: int) -> str:
    name = " ".join(filter(None, (" or ".join(family.title for family in families), families[0].widths.get(width))))
    return f"{name} (width {width})" if width else name
