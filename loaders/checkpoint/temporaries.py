"""The hidden files of an output that is being written, and clearing up after a writer that was killed."""

import os
import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from .grouping import REST_FILE
from .header import LENGTH_BYTES
from .leftovers import taken_over

STEM, DIFFUSERS_STEM = "model", "diffusion_pytorch_model"
INDEX_ENDING, CONFIG = ".safetensors.index.json", "config.json"
INDEXES = (STEM + INDEX_ENDING, DIFFUSERS_STEM + INDEX_ENDING)
SET_FILE = re.compile(
    rf"(({STEM}|{DIFFUSERS_STEM})-\d+-of-\d+|block_\d+|{REST_FILE})\.safetensors|{'|'.join(map(re.escape, INDEXES))}"
)
PARTIAL, REPLACED = "partial", "replaced"
_TEMPORARY = re.compile(
    rf"(?s)\.(?:(?P<name>.+)\.)?(?P<token>[0-9a-f]{{8}})\.(?P<kind>{PARTIAL}|{REPLACED}|weightlift-lock)"
)
_LONGEST_KEPT = 50  # of a name that fits the file system, its temporary one must too


def temporary(folder: Path, name: str, token: str, kind: str = PARTIAL) -> Path:
    return folder / f".{name[-_LONGEST_KEPT:]}.{token}.{kind}"


def recover(folder: Path) -> None:
    """Remove what killed writers left in a folder. A set that was being renamed ends up whole, old or new."""
    left: dict[str, dict[str, dict[str, Path]]] = defaultdict(lambda: defaultdict(dict))
    for entry in os.listdir(folder):
        parts = _TEMPORARY.fullmatch(entry)
        if parts and (not parts["name"] or parts["name"].lower().endswith((".safetensors", ".sft", *INDEXES, CONFIG))):
            left[parts["token"]][parts["kind"]][parts["name"]] = folder / entry
    for token, files in left.items():
        with taken_over(folder, token) as gone, suppress(OSError):
            if gone:
                _settle(folder, files[PARTIAL], files[REPLACED])


def _settle(folder: Path, partial: dict[str, Path], replaced: dict[str, Path]) -> None:
    """The new index is renamed after the old files have moved aside, and before the new ones take their names."""
    index_moved = partial.keys().isdisjoint(INDEXES) and any((folder / name).exists() for name in INDEXES)
    ready = (
        (SET_FILE.fullmatch(name) or name == CONFIG) and _is_sealed(partial[name]) and not (folder / name).exists()
        for name in partial
    )
    forwards = index_moved and all(ready)
    kept, dropped = (partial, replaced) if forwards else (replaced, partial)
    for name, path in kept.items():
        path.replace(folder / name)
    for name in sorted(dropped, key=lambda name: name in INDEXES):
        dropped[name].unlink()


def _is_sealed(path: Path) -> bool:
    with path.open("rb") as stream:
        return any(stream.read(LENGTH_BYTES))
