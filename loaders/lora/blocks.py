"""Strengths by block or layer, for all families: `0-9:0, 20:0.5, single_blocks.30-:2, *audio*:0, other:0`."""

import math
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from ..common import WeightliftError, text
from ..families.blocks import block_of
from ..families.table import Family, split_suffix

_ENTRY = re.compile(
    r"(?:(?P<list>[A-Za-z_][\w.]*?)\.?)??(?:(?P<first>[0-9]{1,6})(?:(?P<dash>-)(?P<last>[0-9]{1,6})?)?|\*)?"
)
_PATTERN = re.compile(r"[\w.*?]{1,200}")
_OTHER = "other"
_SYNTAX = "Write entries such as 0-9:0, 20:0.5, single_blocks.30-:2, *audio*:0, other:0."


def parse_entries(spec: str, label: str) -> list[tuple[str, str, float]]:
    """Each entry as it was typed, what it names, and its multiplier."""
    entries = []
    for entry in filter(None, map(str.strip, re.split(r"[,;\n]", spec))):
        where, _, value = (part.strip() for part in entry.replace("=", ":").rpartition(":"))
        if not (where and (_ENTRY.fullmatch(where) or _is_pattern(where))) or (factor := _factor(value)) is None:
            remedy = _only(f"{entry}:1") + "." if _ENTRY.fullmatch(entry) else _SYNTAX
            remedy = (
                "Write a fraction with a point, as in 0.5."
                if re.search(rf":\s*-?[0-9]+,{re.escape(entry)}\b", spec)
                else remedy
            )
            raise WeightliftError(f"{label}: '{text.printable(entry)}' is not a block strength. {remedy}")
        entries.append((entry, where, factor))
    return entries


def remarks(spec: str) -> list[str]:
    """For a report. People write `4-7:1` for only those blocks."""
    entries = parse_entries(spec, "A LoRA")
    if entries and all(factor == 1 for _, _, factor in entries):
        return [f"its blocks change nothing, since the others keep 1. {_only(spec.strip())}"]
    return []


def _only(entries: str) -> str:
    return f"For only those, write *:0, other:0, {text.printable(entries)}"


def _is_pattern(where: str) -> bool:
    return _PATTERN.fullmatch(where) is not None and ("*" in where or "?" in where)


class BlockStrengths:
    """Multipliers of a LoRA's strength. Later entries win, and a block that none names keeps 1."""

    def __init__(self, spec: str, names: Iterable[str], family: Family | None, label: str) -> None:
        self._factors: dict[str, float] = {}
        entries = parse_entries(spec, label)
        block_at = {name: block_of(name) for name in names} if entries else {}
        blocks = {block for block in block_at.values() if block}
        for entry, where, factor in entries:
            parsed, is_pattern = _ENTRY.fullmatch(where), _is_pattern(where)
            named = {None} if where == _OTHER else {b for b in blocks if parsed and _names(parsed, b, family)}
            chosen = [name for name, block in block_at.items() if block in named]
            if not named and is_pattern:
                chosen = [
                    name for name in block_at if any(fnmatchcase(own, where) for own in _layer_names(name, family))
                ]
                if not chosen:
                    raise WeightliftError(
                        f"{label}: '{text.printable(entry)}' names no layer. This model has names such as "
                        f"{text.some((name for name in block_at if block_at[name]), 2)}."
                    )
            elif not named:
                raise WeightliftError(
                    f"{label}: '{text.printable(entry)}' names no block. This model has {_lists(blocks)}."
                )
            self._factors.update(dict.fromkeys(chosen, factor))

    def of(self, name: str) -> float:
        return self._factors.get(name, 1.0)


def _layer_names(name: str, family: Family | None) -> list[str]:
    """A tensor's name and its layer's, with ComfyUI's name for that, so that a pattern serves any file of the model."""
    module = split_suffix(name)[0]
    match = family and family.find_all([module], "comfy").get(module)
    return [name, module, *(match.names("comfy") if match else ())]


def _factor(value: str) -> float | None:
    try:
        return float(value) if math.isfinite(float(value)) else None
    except ValueError:
        return None


def _names(entry: re.Match[str], block: str, family: Family | None) -> bool:
    name, _, number = block.rpartition(".")
    if entry["list"] and not _spellings(name, family) & {entry["list"], entry["list"] + "_blocks"}:
        return False
    if entry["first"] is None:
        return True
    last = entry["last"] or (number if entry["dash"] else entry["first"])
    return int(entry["first"]) <= int(number) <= int(last)


def _spellings(name: str, family: Family | None) -> set[str]:
    """A block list's names in every layout, so that one text serves any file of the model."""
    return next((names for names in (family.block_lists.values() if family else ()) if name in names), {name})


def _lists(blocks: set[str]) -> str:
    lengths: dict[str, int] = {}
    for name, _, number in (block.rpartition(".") for block in sorted(blocks)):
        lengths[name] = max(lengths.get(name, 0), int(number))
    return text.some((f"{name}.0-{last}" for name, last in lengths.items()), 6) or "no blocks"
