"""What a family's table says is missing from a checkpoint, with no model built."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ..common import text
from .table import Family, KeyMapping, Layout, Match, split_suffix

_MOST_GAPS = 64


def missing_tensors(names: Collection[str], family: Family, layout: Layout, config: Mapping[str, Any]) -> list[str]:
    """Modules that every such model has, blocks that are skipped, and tensors that one block lacks and others have."""
    suffixes: dict[str, set[str]] = defaultdict(set)
    for module, suffix in map(split_suffix, names):
        suffixes[module].add(suffix)
    usual: dict[KeyMapping, set[str]] = defaultdict(set)
    numbers: dict[str, set[int]] = defaultdict(set)
    layouts: dict[KeyMapping, Layout] = {}
    for module, match in family.find_all(suffixes, layout).items():
        usual[match.mapping] |= suffixes[module]
        layouts[match.mapping] = match.layout
        if match.number:
            numbers[_block_list(match.mapping)].add(int(match.number))
    parts = {mapping.part for mapping in layouts if mapping.part}

    missing = [
        f"{_named(family, name, layout)}.*"
        for name in family.depths
        if not numbers[name] and _blocks(family, name, numbers, config)
    ]
    for mapping in family.mappings:
        # Variants replace a module in all their blocks; one that only some blocks lack is a loss.
        if mapping not in layouts and "#" in mapping.comfy:
            continue
        expected = usual[mapping]
        if not expected - {".bias"} and not (expected and mapping.shapes):
            expected = expected | {".weight" if expected else ""}
        blocks = _blocks(family, _block_list(mapping), numbers, config) if "#" in mapping.comfy else [""]
        needed = not mapping.optional or mapping.part in parts
        for number in blocks:
            modules = Match(mapping, number, layout).names(layouts.get(mapping, layout))
            if needed or any(module in suffixes for module in modules):
                missing += [module + suffix for module in modules for suffix in expected - suffixes.get(module, set())]
    return sorted(set(missing), key=text.natural)


def short_lists(blocks: Collection[str], family: Family, layout: Layout, depths: Mapping[str, Any]) -> list[str]:
    """As in "28 of the published model's 30 blocks", for each list with fewer than `depths` gives it."""
    counts = Counter(block.rpartition(".")[0] for block in blocks)
    wanted = {_named(family, name, layout): depths[key] for name, key in family.depths.items() if key in depths}
    return [
        f"{counts[name]} of the published model's {depth} {name}"
        for name, depth in wanted.items()
        if 0 < counts[name] < depth
    ]


def _block_list(mapping: KeyMapping) -> str:
    return mapping.comfy.partition(".#")[0]


def _named(family: Family, block_list: str, layout: Layout) -> str:
    return next(
        mapping.names(layout)[0] for mapping in family.mappings if _block_list(mapping) == block_list
    ).partition(".#")[0]


def _blocks(family: Family, name: str, numbers: Mapping[str, set[int]], config: Mapping[str, Any]) -> list[str]:
    present = numbers.get(name, set())
    declared = config.get(family.depths.get(name, ""))
    length = max(max(present, default=-1) + 1, declared if type(declared) is int else 0)
    return [str(number) for number in sorted(present.union(range(min(length, len(present) + _MOST_GAPS))))]
