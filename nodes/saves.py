"""Saves that are in no model folder. A list in the output folder names them, so that our loaders can offer them."""

import os
from pathlib import Path

from ..loaders.checkpoint.index import stays_inside
from ..loaders.checkpoint.windows import long_path
from ..loaders.checkpoint.writer import writing
from .host import session

LEAD = "output/"


def entry_of(path: Path) -> str:
    return LEAD + Path(os.path.relpath(path, session.output_folder())).as_posix()


def note(path: Path, kind: str) -> None:
    with writing(_list_of(kind)), _list_of(kind).open("a", encoding="utf-8") as file:
        file.write(f"{entry_of(path)}\n")


def entries(kind: str) -> list[str]:
    """Those that are still there."""
    try:
        lines = _list_of(kind).read_text("utf-8", "replace").splitlines()
    except OSError:
        return []
    names = (line.removeprefix(LEAD) for line in dict.fromkeys(lines) if line.startswith(LEAD))
    output = session.output_folder()
    return [LEAD + name for name in names if stays_inside(name) and os.path.exists(long_path(output / name))]


def _list_of(kind: str) -> Path:
    return session.output_folder() / f".weightlift_{kind}.txt"
