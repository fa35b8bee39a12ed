"""The model and output folders. Every name from a workflow is confined to them here."""

import glob
import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from ..loaders.checkpoint.discover import COMPANIONS, LISTED_MODELS, TEXT_ENCODERS, ShardSet, find_set, list_sets
from ..loaders.checkpoint.files import FileWatcher, WeightFile
from ..loaders.checkpoint.index import stays_inside
from ..loaders.checkpoint.listing import Stamps
from ..loaders.checkpoint.stamps import sample_of, stamp
from ..loaders.checkpoint.temporaries import recover
from ..loaders.checkpoint.windows import check_name, long_path
from ..loaders.checkpoint.writer import writing
from ..loaders.common import WeightliftError, text
from . import saves
from .host import session

MODELS = ("diffusion_models", "checkpoints", "diffusers")
ENCODERS = ("text_encoders", "diffusers")
LORAS = ("loras",)
CALIBRATIONS = ("calibrations",)

INDIRECT = FileWatcher()
"""Files that a node found only when it ran, and that its fingerprint therefore cannot name."""

_PLACEHOLDER = "(nothing found: put files in "
_LOADERS = {
    "diffusion_models": ("Load Sharded Checkpoint", "Load Diffusion Model"),
    "text_encoders": ("Load Sharded Text Encoder", "Load CLIP"),
    "loras": ("Apply LoRA Stack", "Load LoRA"),
    "calibrations": ("Load Calibration", ""),
}
_LISTS: dict[object, tuple[Stamps, list[str]]] = {}


def list_models() -> list[str]:
    return _listed(MODELS, LISTED_MODELS)


def list_encoders() -> list[str]:
    return _listed(ENCODERS, TEXT_ENCODERS)


def list_calibrations() -> list[str]:
    return _listed(CALIBRATIONS, ())


def list_loras() -> list[str]:
    return [*session.lora_names(), *saves.entries(LORAS[0])]


def resolve(name: object, kinds: Sequence[str]) -> Path:
    """The file or folder that a workflow names, relative to one of these kinds of model folder."""
    if not isinstance(name, str) or name.startswith(_PLACEHOLDER):
        raise WeightliftError(f"No file is chosen. Put files in {_where(kinds)}, press R to refresh, and pick one.")
    relative = name.replace("\\", "/").removeprefix("./")
    roots = _roots(kinds)
    places = [(root.path, relative) for root in roots]
    for root in roots:
        leads = (lead for lead in (f"{root.title}/", f"{root.kind}/") if relative.startswith(lead) and relative != lead)
        places += [(root.path, relative.removeprefix(lead)) for lead in leads]
    if relative.startswith(saves.LEAD) and relative != saves.LEAD:
        places.append((session.output_folder(), relative.removeprefix(saves.LEAD)))
    if not all(stays_inside(part) for _, part in places):  # joining an absolute part would drop the root
        raise WeightliftError(f"'{text.printable(name)}' points outside the model folders. Put it in {_where(kinds)}.")
    candidates = [long_path(root / part) for root, part in places]
    found = next((path for path in candidates if os.path.lexists(path)), None)
    if found is None:
        raise WeightliftError(
            f"'{text.printable(name)}' is not in {_where(kinds)}. Put it there, or pick another file."
        )
    return found


def validate(name: object, kinds: Sequence[str]) -> bool | str:
    """For a node's `validate_inputs`. A linked input has no value yet."""
    try:
        return name is None or bool(resolve(name, kinds))
    except WeightliftError as error:
        return str(error)


def fingerprint(names: Sequence[object], kinds: Sequence[str]) -> str:
    """Changes when any file of these sets does, or of the pipelines that they are part of."""
    paths: list[Path] = []
    for name in names:
        try:
            found = find_set(resolve(name, kinds))
        except WeightliftError:
            continue  # running the node reports it, and a failure is never cached
        paths += watched(found)
    return repr([(str(path), stamp(path), sample_of(path)) for path in paths])


def watched(found: ShardSet) -> list[Path]:
    parts = [found.pipeline / name for name in (*COMPANIONS, "tokenizer")] if found.pipeline else []
    return [*found.watched, *(path for part in parts if part.is_dir() for path in sorted(part.iterdir()))]


def watch(paths: Sequence[Path]) -> list[WeightFile]:
    """Count a change to these files as a loss in `INDIRECT`, for as long as the result is kept."""
    files = [WeightFile(path, path.name, use_mmap=False) for path in paths if path.is_file()]
    INDIRECT.files.update(files)
    return files


def output_stem(prefix: str, kinds: Sequence[str]) -> Path:
    """A name in the output folder, numbered as stock's save nodes do, that these kinds of folder lack too."""
    if not stays_inside(prefix):
        raise WeightliftError(
            f"'{text.printable(prefix)}' points outside the output folder. Use one such as diffusion_models/baked."
        )
    check_name(Path(f"{prefix}_"), f"'{prefix}'", "Choose another filename_prefix.")
    with writing(Path("output", text.printable(prefix))):
        folder, name, counter = session.numbered_output(prefix)
        # Each set gets a new folder, so no later one would meet what a killed save left in its own.
        for earlier in long_path(Path(folder)).glob(f"{glob.escape(name)}_*_"):
            if earlier.is_dir():
                recover(earlier)
    roots, own = [root.path.absolute() for root in _roots(kinds)], Path(folder).absolute()
    # Earlier saves may have been moved there, with their subfolder or without.
    subfolders = [Path(), *(own.relative_to(root) for root in roots if own.is_relative_to(root))]
    stems = (f"{name}_{number:05}_" for number in count(counter))
    places = [long_path(root / subfolder, len(name)) for root in roots for subfolder in subfolders]
    free = (s for s in stems if not any(os.path.lexists(p / f"{s}{e}") for p in places for e in ("", ".safetensors")))
    return Path(folder, next(free))


def offer(path: Path, kinds: Sequence[str]) -> str:
    """Have the loaders of these kinds of model list a saved file or folder, and say which of them do."""
    is_among_models = any(root.path.absolute() in path.absolute().parents for root in _roots(kinds))
    if not is_among_models:
        saves.note(path, kinds[0])
    ours, stock = _LOADERS[kinds[0]]
    said = f"it is {saves.entry_of(path)}; press R, and {ours}"
    if not stock:
        return f"{said} lists it"
    if long_path(path).is_dir():
        return f"{said} lists it. {stock} needs a single file"
    if is_among_models:
        return f"{said} and {stock} list it"
    return f"{said} lists it. For {stock}, move it to models/{kinds[0]}"


class _Root(NamedTuple):
    kind: str
    path: Path
    title: str
    """What an entry starts with if an earlier folder has its name too."""


def _roots(kinds: Sequence[str]) -> list[_Root]:
    output, roots = session.output_folder(), []
    for kind in kinds:
        for number, path in enumerate(session.model_folders(kind), 1):
            title = kind if number == 1 else f"output/{path.name}" if path.parent == output else f"{kind} ({number})"
            roots.append(_Root(kind, path, title))
    return roots


def _listed(kinds: Sequence[str], components: tuple[str, ...]) -> list[str]:
    """As in stock, a job only checks that no folder has changed. Refresh looks at the files again."""
    key = (components, *_roots(kinds))
    if session.is_refreshing() or key not in _LISTS or not _LISTS[key][0].hold():
        visited = Stamps()
        _LISTS[key] = visited, _entries(kinds, components, visited)
    return [*_LISTS[key][1], *saves.entries(kinds[0])] or [f"{_PLACEHOLDER}models/{kinds[0]})"]


def _entries(kinds: Sequence[str], components: tuple[str, ...], visited: Stamps) -> list[str]:
    """One entry for each set. Where an earlier folder has the same name, the entry starts with its own folder's."""
    entries, firsts = set[str](), dict[str, Path]()
    for kind, root, title in _roots(kinds):
        for name in list_sets(root, components, visited):
            wanted = kind != "diffusers" or components is LISTED_MODELS or Path(name).parent.name in components
            if not wanted:
                continue
            first = firsts.setdefault(os.path.normcase(name), root)  # on Windows, `resolve` finds either spelling there
            if first == root:
                entries.add(name)
            elif (first / name).resolve() != (root / name).resolve():
                entries.add(f"{title}/{name}")
    return sorted(entries, key=lambda name: (text.natural(name.lower()), name))


def _where(kinds: Sequence[str]) -> str:
    return " or ".join(f"models/{kind}" for kind in kinds)


def cache_losses() -> int:
    """For a fingerprint: it changes when a cache file is damaged under a model that the host has kept."""
    from ..loaders.execute.cache import IN_USE

    return IN_USE.losses()
