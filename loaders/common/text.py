"""Wording shared by errors and reports."""

import re
from collections.abc import Iterable

UNITS = {"GB": 10**9, "MB": 10**6, "KB": 10**3}
_LONGEST_NAME = 200


def size(nbytes: float) -> str:
    """A byte count in decimal units, as download pages give it."""
    for unit, factor in UNITS.items():
        if nbytes >= factor:
            return f"{nbytes / factor:.1f} {unit}"
    return count(int(nbytes), "byte")


def gb_to_type(nbytes: int) -> str:
    """A size in GB for the user to give: never below `nbytes`, and with no more decimals than a node's field takes."""
    step = 10**6 if nbytes < 10**9 else 10**7
    return f"{-(-nbytes // step) * step / 1e9:g}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def printable(value: object) -> str:
    """Text from a file, made short and safe for one line of a terminal."""
    raw = str(value)
    shown = "".join(c if c.isprintable() else "?" for c in raw[:_LONGEST_NAME])
    return shown + ("..." if len(raw) > _LONGEST_NAME else "")


def some(names: Iterable[object], limit: int = 3) -> str:
    """The first few names, and how many are left out."""
    listed = list(names)
    shown = ", ".join(printable(name) for name in listed[:limit])
    return shown if len(listed) <= limit else f"{shown} and {len(listed) - limit:,} more"


def dims(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key that puts block 2 before block 10."""
    return [(len(part) if i % 2 else 0, part) for i, part in enumerate(re.split(r"([0-9]+)", name))]
