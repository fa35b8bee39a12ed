"""JSON from strangers, parsed within the limits."""

import json
from pathlib import Path
from typing import Any

from ..common import WeightliftError, text
from . import limits


def parse_object(raw: bytes | str, what: str) -> dict[str, Any]:
    """The JSON object in `raw`. `what` starts any error, as in "model.safetensors: its header"."""
    data = raw.encode("utf-8", "replace") if isinstance(raw, str) else raw
    if sum(map(data.count, b",[{")) > limits.JSON_VALUES:  # parsed, 100 MB of them would take gigabytes
        raise WeightliftError(f"{what} holds more values than the limit of {limits.JSON_VALUES:,}. Download it again.")
    try:
        value = json.loads(data.decode("utf-8-sig"), object_pairs_hook=_unique)
    except (ValueError, RecursionError) as error:
        raise WeightliftError(f"{what} is not valid JSON ({text.printable(error)}). Download it again.") from None
    if not isinstance(value, dict):
        raise WeightliftError(f"{what} is not a JSON object. Download it again.")
    return value


def read_object(path: Path) -> dict[str, Any]:
    try:
        length = path.stat().st_size
        if length > limits.HEADER_BYTES:
            raise WeightliftError(
                f"{path.name} is {text.size(length)}, over the limit of {text.size(limits.HEADER_BYTES)} "
                "for JSON. Download it again."
            )
        return parse_object(path.read_bytes(), path.name)
    except OSError as error:
        raise WeightliftError(f"{path.name} cannot be read ({error.strerror}). Check the file.") from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for key, item in pairs:
        if value.setdefault(key, item) is not item and value[key] != item:
            raise ValueError(f"{key} is given twice")
    return value
