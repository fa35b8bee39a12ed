"""What a baked file's header says about its making."""

import json
from collections.abc import Mapping
from typing import Any

from . import safe_json

FORMAT_VERSION = 1
_KEY = "weightlift"
_HELD = "weightlift_loras"
SAMPLING = "weightlift_sampling"
"""In a folder, the names of the markers that a single file would have as tensors."""
_NEEDED = ("config", "model_version", SAMPLING)
_CARRIED = (*_NEEDED, "license", "modelspec.")
_NAMES_FILES = ("source", "loras")


def header_metadata(
    recipe: Mapping[str, Any], source: Mapping[str, str], loras: Mapping[str, str] | None = None, private: bool = False
) -> dict[str, str]:
    """The recipe under its format version, and what of the source's metadata still holds for the result.

    `loras` are the names of those that are merged in, by their digests. A `private` header has only what loaders need.
    """
    kept = _NEEDED if private else _CARRIED
    carried = {key: value for key, value in source.items() if key.startswith(kept) and "hash" not in key}
    held = held_loras(source, "The source") | dict(loras or {})
    if held and not private:  # a header that an earlier release wrote may name folders
        carried[_HELD] = json.dumps({key.rpartition("/")[2]: name.rpartition("/")[2] for key, name in held.items()})
    own = {key: value for key, value in recipe.items() if not (private and key in _NAMES_FILES)}
    return {"format": "pt", **carried, _KEY: json.dumps({"format_version": FORMAT_VERSION, **own})}


def recorded_recipe(metadata: Mapping[str, str], label: str) -> dict[str, Any] | None:
    """The record in a header, of any version: the tensors need none of it to be read."""
    return safe_json.parse_object(metadata[_KEY], f"{label}: its recipe") if _KEY in metadata else None


def held_loras(metadata: Mapping[str, str], label: str) -> dict[str, str]:
    """The names of the LoRAs that were ever merged into a file, by digest; by name where the header has no digests."""
    if _HELD in metadata:
        return {key: str(name) for key, name in safe_json.parse_object(metadata[_HELD], f"{label}: its LoRAs").items()}
    rows = (recorded_recipe(metadata, label) or {}).get("loras")
    rows = [row for row in rows if isinstance(row, dict) and row.get("strength")] if isinstance(rows, list) else []
    return {str(row.get("file")): str(row.get("file")) for row in rows}
