"""Writing a checkpoint as one file, shards or a file per block, so that a failure leaves nothing that looks whole."""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from ..common import WeightliftError, text
from ..families.blocks import block_of
from . import windows
from .grouping import REST_FILE, SAFETENSORS
from .leftovers import claimed
from .spec import Spec
from .temporaries import CONFIG, DIFFUSERS_STEM, INDEX_ENDING, REPLACED, SET_FILE, STEM, recover, temporary
from .writer import FileLayout, Writer, check_space, writing

_RENAMING = "00000000"  # the token that writers to one folder take in turn
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?)\s*(KB|MB|GB)", re.I)


def parse_size(size: str | int) -> int:
    """Bytes from a size such as "5GB"."""
    parsed = _SIZE.fullmatch(size.strip()) if isinstance(size, str) else None
    nbytes = int(float(parsed[1]) * text.UNITS[parsed[2].upper()]) if parsed else size
    if not isinstance(nbytes, int) or nbytes <= 0:
        raise WeightliftError(f"'{size}' is not a shard size. Give one in KB, MB or GB, such as 5GB.")
    return nbytes


class Output:
    """The files of one checkpoint. `begin`, `write` every tensor in order, `finish`, then `commit`; or `discard`.

    `token` makes the temporary names, and is the same in all processes that write together. A set with a `config`
    gets that as its config.json, and the names that its library looks for.
    """

    def __init__(
        self,
        path: Path,
        specs: Mapping[str, Spec],
        metadata: Mapping[str, str],
        token: str,
        max_shard_size: str | int | None = None,
        per_block: bool = False,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        if per_block and max_shard_size is not None:
            raise WeightliftError(f"{path}: a set is split by size or by block, not both. Choose one.")
        windows.check_name(path, path)
        self.path = path = windows.long_path(path)
        self.is_set = per_block or max_shard_size is not None
        self.folder = path if self.is_set else path.parent
        stem = DIFFUSERS_STEM if config and "_class_name" in config else STEM
        if per_block:
            groups = _by_block(specs, path)
        elif max_shard_size is not None:
            groups = _by_size(specs, parse_size(max_shard_size), stem)
        else:
            groups = {path.name: list(specs)}
        self.layouts = {file: FileLayout({n: specs[n] for n in names}, metadata) for file, names in groups.items()}
        self._file_of = {name: file for file, names in groups.items() for name in names}
        index = {"metadata": {"total_size": sum(spec.nbytes for spec in specs.values())}, "weight_map": self._file_of}
        self._json = {stem + INDEX_ENDING: index, **({CONFIG: config} if config else {})} if self.is_set else {}
        self._token = token
        self._made: list[Path] = []
        self._claim = ExitStack()
        self._writer = Writer(self.folder)

    @property
    def size(self) -> int:
        return sum(layout.size for layout in self.layouts.values())

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.layouts]

    def begin(self, inputs: Iterable[Path], overwrite: bool) -> None:
        with writing(self.path):
            if self.folder.is_dir():
                recover(self.folder)
            self._check_target(inputs, overwrite)
            self._made = [folder for folder in (self.folder, *self.folder.parents) if not folder.exists()]
            self.folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self.path.lstat()  # a name that is too long fails now, and not after all the work
            check_space(self.folder, self.size, "Free some space, or choose another folder.")
            self._claim.enter_context(claimed(self.folder, self._token))
            for name in self._json:
                self._temporary(name).touch()
            for name, layout in self.layouts.items():
                layout.begin(self._temporary(name))

    @property
    def _names(self) -> list[str]:
        return [*self._json, *self.layouts]

    def check_shared(self) -> None:
        if not all(self._temporary(name).exists() for name in self.layouts):
            raise WeightliftError(f"{self.folder} is not the same folder on every rank. Write to a shared disk.")

    def write(self, name: str, tensor: torch.Tensor) -> None:
        file = self._file_of[name]
        with writing(self.path):
            self._writer.write(self.layouts[file], self._temporary(file), name, tensor)

    def finish(self) -> None:
        """In every process that has written."""
        with writing(self.path):
            self._writer.finish()

    def commit(self, overwrite: bool) -> None:
        """Rename last. The index goes first and the file for the rest last, so any part of a set reads as a part."""
        with writing(self.path):
            for name, layout in self.layouts.items():
                layout.seal(self._temporary(name))
            for name, content in self._json.items():
                self._temporary(name).write_text(json.dumps(content, indent=1), encoding="utf-8")
            with claimed(self.folder, _RENAMING):
                recover(self.folder)
                self._check_target((), overwrite)
                # Old and new shards must never stand together under names that fit.
                existing = self._existing() if self.is_set else []
                old = {path: temporary(self.folder, path.name, self._token, REPLACED) for path in existing}
                _rename_all([*old.items(), *((self._temporary(name), self.folder / name) for name in self._names)])
            for aside in old.values():
                with suppress(OSError):  # mapped just now, on Windows; the next writer here removes it
                    aside.unlink()
        self._claim.close()

    def discard(self) -> None:
        self._writer.close()
        for name in reversed(self._names):
            with suppress(OSError):
                self._temporary(name).unlink()
        self._claim.close()
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()

    def _temporary(self, name: str) -> Path:
        return temporary(self.folder, name, self._token)

    def _existing(self) -> list[Path]:
        if not self.is_set:
            return [self.path] if os.path.lexists(self.path) else []
        # Where letter case does not count, a name in capitals answers to ours too.
        listed = map(str.lower, os.listdir(self.path) if self.path.is_dir() else [])
        names = [name for name in dict.fromkeys(listed) if os.path.lexists(self.path / name)]
        has_config = CONFIG in self._json or DIFFUSERS_STEM + INDEX_ENDING in names
        return [self.path / name for name in names if SET_FILE.fullmatch(name) or (has_config and name == CONFIG)]

    def _check_target(self, inputs: Iterable[Path], overwrite: bool) -> None:
        if self.path.is_file() if self.is_set else self.path.is_dir():
            needs = "a file, and a set needs a folder" if self.is_set else "a folder, and one file needs a file name"
            raise WeightliftError(f"{self.path} is {needs}. Choose another name.")
        if not self.is_set and not self.path.name.lower().endswith(SAFETENSORS):
            raise WeightliftError(f"{self.path} does not end in .safetensors, so loaders would misread it. Add that.")
        existing = [path for path in self._existing() if path.exists()]
        for source in inputs:
            if any(os.path.samefile(source, path) for path in existing) or (
                self.is_set and self.path.is_dir() and os.path.samefile(source.parent, self.path)
            ):
                raise WeightliftError(
                    f"{self.path} is, or holds, this job's own input ({source.name}). Choose another name."
                )
        if existing and not overwrite:
            raise WeightliftError(
                f"{existing[0]} already exists. Choose another name, or pass --overwrite (overwrite=True in Python)."
            )
        windows.check_replaceable(existing)


def _rename_all(moves: Sequence[tuple[Path, Path]]) -> None:
    """Make every move, or undo those that were made."""
    done: list[tuple[Path, Path]] = []
    try:
        for source, target in moves:
            source.replace(target)
            done.append((source, target))
    except BaseException:
        for source, target in reversed(done):
            target.replace(source)
        raise


def _by_size(specs: Mapping[str, Spec], limit: int, stem: str) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    used = 0
    for name, spec in specs.items():
        if not shards or used + spec.nbytes > limit:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += spec.nbytes
    return {f"{stem}-{number:05}-of-{len(shards):05}.safetensors": names for number, names in enumerate(shards, 1)}


def _by_block(specs: Mapping[str, Spec], path: Path) -> dict[str, list[str]]:
    blocks: dict[str, list[str]] = {}
    for name in specs:
        blocks.setdefault(block_of(name) or "", []).append(name)
    rest = blocks.pop("", [])
    if not blocks:
        raise WeightliftError(f"{path}: this model has no numbered blocks. Split it by size instead.")
    files = {
        f"block_{number}.safetensors": blocks[block] for number, block in enumerate(sorted(blocks, key=text.natural))
    }
    return files | {f"{REST_FILE}.safetensors": rest}
