"""The rows of Apply LoRA Stack: their widgets, and reading them from the UI, the API or another pack."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from comfy_api.latest import io

from ..loaders.common import WeightliftError, text
from ..loaders.lora.blocks import parse_entries
from ..loaders.lora.schedule import FADES, Schedule
from . import folders

MOST_ROWS = 16
OFF = "None"
_STRONGEST = 100.0
_FIELDS = ("lora", "strength", "clip_strength", "blocks", "enabled", "start", "end", "fade")
_TIPS = {
    "lora": "A file in models/loras. None turns the row off.",
    "strength": "How strongly it changes the model. May be negative.",
    "clip_strength": "How strongly it changes a connected CLIP.",
    "blocks": "Multipliers by block or layer, such as 0-9:0, single_blocks.30-:2, *audio*:0, other:0. Others keep 1.",
    "enabled": "A row that is off is not opened.",
    "start": "When it begins, from 0 (pure noise) to 1 (the finished picture).",
    "end": "When it stops, from 0 (pure noise) to 1 (the finished picture).",
    "fade": "in raises it from nothing between start and end, and out lowers it to nothing.",
}


class Row(NamedTuple):
    name: str
    strength: float
    clip_strength: float
    blocks: str = ""
    enabled: bool = True
    schedule: Schedule | None = None
    where: str = ""
    """As in "Row 2 (style.safetensors)"."""

    def is_on(self, has_clip: bool) -> bool:
        return self.enabled and bool(self.strength or (has_clip and self.clip_strength))


def rows_input(files: list[str]) -> io.Input:
    """Each count declares its rows anew, so only the first has the files and the tooltips. The page copies them."""

    def inputs(count: int) -> list[io.Input]:
        def made(kind: Any, field: str, n: int, **rest: Any) -> io.Input:
            return kind.Input(f"{field}_{n}", tooltip=_TIPS[field] if count == 1 else None, **rest)

        strength, share = (
            {"default": 1.0, "min": -_STRONGEST, "max": _STRONGEST},
            {"optional": True, "min": 0, "max": 1},
        )
        released, added = [], []
        for n in range(1, count + 1):
            released += [
                made(io.Combo, "lora", n, options=[OFF, *(files if count == 1 else ())]),
                made(io.Float, "strength", n, **strength),
                made(io.Float, "clip_strength", n, optional=True, **strength),
                made(io.String, "blocks", n, optional=True, default=""),
            ]
            added += [
                made(io.Boolean, "enabled", n, optional=True, default=True),
                made(io.Float, "start", n, default=0, **share),
                made(io.Float, "end", n, default=1, **share),
                made(io.Combo, "fade", n, optional=True, default=FADES[0], options=list(FADES)),
            ]
        return released + added

    options = [io.DynamicCombo.Option(str(count), inputs(count)) for count in (*range(1, MOST_ROWS + 1), 0)]
    return io.DynamicCombo.Input("loras", options=options, tooltip="How many LoRAs. Chain another stack for more.")


def _flat(loras: Any, undeclared: Mapping[str, Any]) -> dict[str, Any]:
    """The host nests the rows that the count declares; with a count that is not text, it declares none."""
    values = dict(loras) if isinstance(loras, Mapping) else {"loras": loras}
    return values | {key.removeprefix("loras."): value for key, value in undeclared.items()}


def check_rows(loras: Any, undeclared: Mapping[str, Any], has_clip: bool) -> None:
    """What can be refused as a job is queued, before any model loads.

    A linked input has no value yet, and looks like one that is left out. Such a row may be off, so it waits.
    """
    values = _flat(loras, undeclared)
    if values["loras"] is None:
        return
    for n in range(1, MOST_ROWS + 1):
        if any(values.get(f"{field}_{n}") is None for field in ("lora", "strength", "enabled")):
            values |= {f"lora_{n}": OFF, f"strength_{n}": 0}
    for row in read_rows(values, {}):
        if max(abs(row.strength), abs(row.clip_strength)) > _STRONGEST:
            raise WeightliftError(f"{row.where} has a strength beyond {_STRONGEST:g}. Give one such as 0.8.")
        if row.is_on(has_clip):
            if (fault := folders.validate(row.name, folders.LORAS)) is not True:
                raise WeightliftError(f"{row.where.partition(' (')[0]} needs a file: {fault}")
            parse_entries(row.blocks, row.where)


def read_rows(loras: Any, undeclared: Mapping[str, Any]) -> list[Row]:
    values = _flat(loras, undeclared)
    if str(values["loras"]) not in map(str, range(MOST_ROWS + 1)):
        raise WeightliftError(
            f'loras is \'{text.printable(values["loras"])}\'. Give the number of rows, from "0" to "{MOST_ROWS}".'
        )
    count = int(values.pop("loras"))
    for key, value in values.items():
        known = re.fullmatch(rf"({'|'.join(_FIELDS)})_([1-9][0-9]{{0,5}})", key)
        if not known:
            raise WeightliftError(f"Apply LoRA Stack has no input '{text.printable(key)}'. Check its spelling.")
        if (
            known[1] == "lora"
            and int(known[2]) > count
            and value != OFF
            and values.get(f"enabled_{known[2]}") is not False
        ):
            raise WeightliftError(
                f"{text.printable(value)} is in row {known[2]}, past the count of {count}, and would be dropped. "
                "Raise loras, or remove the row."
            )
    rows = [_row(f"Row {n}", *(values.get(f"{field}_{n}") for field in _FIELDS)) for n in range(1, count + 1)]
    return [row for row in rows if row.name != OFF]


def read_stack(stack: Any) -> list[Row]:
    """Other packs' LORA_STACK: a list of name, model strength and clip strength."""
    entries = stack or []
    if not isinstance(entries, Sequence) or not all(isinstance(e, (list, tuple)) and len(e) in (2, 3) for e in entries):
        raise WeightliftError(
            "lora_stack is not a list of name, model strength and clip strength. Connect a LORA_STACK."
        )
    rows = [_row(f"Entry {n} of lora_stack", *entry) for n, entry in enumerate(entries, 1)]
    return [row for row in rows if row.name != OFF]


def _row(
    where: str,
    name: Any,
    strength: Any,
    clip_strength: Any = None,
    blocks: Any = None,
    enabled: Any = None,
    *timing: Any,
) -> Row:
    where, on = f"{where} ({text.printable(name)})", enabled is None or bool(enabled)
    try:
        if not (isinstance(name, str) and isinstance(blocks or "", str)):
            raise TypeError
        row = Row(name, float(strength), float(strength if clip_strength is None else clip_strength), blocks or "", on)
    except (TypeError, ValueError):
        raise WeightliftError(f"{where} needs a file name and a number for its strength. Give both.") from None
    is_timed = timing and name != OFF and row.is_on(False)
    return row._replace(schedule=_schedule(where, *timing) if is_timed else None, where=where)


def _schedule(where: str, start: Any, end: Any, fade: Any) -> Schedule | None:
    start, end, fade = 0 if start is None else start, 1 if end is None else end, fade or FADES[0]
    if fade not in FADES:
        raise WeightliftError(f"{where} has the fade '{text.printable(fade)}'. Choose one of {', '.join(FADES)}.")
    if not (all(isinstance(share, (int, float)) for share in (start, end)) and 0 <= start < end <= 1):
        raise WeightliftError(
            f"{where} would run from {text.printable(start)} to {text.printable(end)}. Give a start below its end, "
            "both from 0 to 1."
        )
    return None if (start, end, fade) == (0, 1, FADES[0]) else Schedule(start, end, fade)
