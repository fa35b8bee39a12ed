"""Results too large to hold, kept as files: written atomically, keyed by their inputs, limited in size."""

import dataclasses
import hashlib
import json
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import numpy
import torch

from ..checkpoint import lazy
from ..checkpoint.files import FileWatcher, WeightFile
from ..checkpoint.leftovers import claimed, taken_over
from ..checkpoint.reading import read_file
from ..checkpoint.spec import Spec, as_buffer
from ..checkpoint.stamps import sample_of, stamp
from ..checkpoint.windows import long_path
from ..checkpoint.writer import FileLayout, Writer, check_space, free_space, writing
from ..common import WeightliftError, text, warn

_VERSION = 7  # part of every key; raise it when the pass would give other bytes
_DEFAULT_GB = 64.0
_ELSEWHERE = "set WEIGHTLIFT_CACHE_DIR to another folder, or keep the result in RAM"
_REMEDY = "Free some space, set WEIGHTLIFT_CACHE_DIR to a larger disk, or keep the result in RAM."

IN_USE = FileWatcher()

View = Callable[[lazy.LazyTensor], torch.Tensor]
Entry = tuple[dict[str, torch.Tensor], dict[str, Any]]
"""Views of a cache file's tensors, and the metadata stored with them."""


class Cache:
    """A folder of cache files. WEIGHTLIFT_CACHE_DIR and WEIGHTLIFT_CACHE_GB override the defaults."""

    def __init__(self, default_folder: Path | None = None, mmap: bool = True, view: View | None = None) -> None:
        home = os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        folder = os.environ.get("WEIGHTLIFT_CACHE_DIR") or default_folder or Path(home, "weightlift")
        self.folder = long_path(Path(folder))
        self._mmap = mmap
        self.view: View = view or (lambda tensor: tensor.load())
        """Gives the views of its files, and of the other files that are loaded with them."""
        try:
            self.limit = int(float(os.environ.get("WEIGHTLIFT_CACHE_GB") or _DEFAULT_GB) * 1e9)
        except (ValueError, OverflowError):
            raise WeightliftError("WEIGHTLIFT_CACHE_GB is not a number. Set it to one such as 64.") from None

    def get(self, key: str) -> Entry | None:
        """The entry, unless there is none or its file has other content than was written."""
        path, record = self._paths(key)
        try:
            stored = json.loads(record.read_bytes())
            file = WeightFile(path, f"The cache file {path.name}", self._mmap, replaceable=True)
            held = read_file(file, self._mmap)[0]
            if stored["stamp"] != _signature(path):  # as after a chmod or a copy, or for damage
                if stored["checksum"] != sum(_checksum(name, tensor.read()) for name, tensor in held.items()):
                    return None
                with suppress(OSError):
                    record.write_text(json.dumps(stored | {"stamp": _signature(path)}))
            with suppress(OSError):  # a read-only cache serves too
                os.utime(record)  # the record's age decides what is evicted
            tensors = {name: self.view(tensor) for name, tensor in held.items()}
            metadata = dict(stored["metadata"])
        except (OSError, ValueError, KeyError, TypeError, WeightliftError):
            return None
        IN_USE.files.add(file)
        return tensors, metadata

    def thin_out(self, series: str, new_key: str) -> bool:
        """Remove a series' entries, but for the last one used and any in use. Returns whether it had another."""
        members, held = [], {file.path for file in IN_USE.files}
        for path in self._least_recent_first():
            with suppress(OSError, ValueError, AttributeError):
                members += [path] if json.loads(self._paths(path.stem)[1].read_bytes()).get("series") == series else []
        for path in members[:-1]:
            if path.absolute() not in held:
                self._remove(path)
        return any(path.stem != new_key for path in members)

    def put(
        self,
        key: str,
        specs: Mapping[str, Spec],
        tensors: Iterable[tuple[str, torch.Tensor]],
        metadata: dict[str, Any],
        series: str = "",
    ) -> Entry:
        """Stream tensors into a new entry. `metadata` is stored after the last one, so they may add to it."""
        layout = FileLayout(specs, {"format": "pt"})
        path, record = self._paths(key)
        token, checksum = uuid.uuid4().hex[:8], 0
        partial = self.folder / f"{key}.{token}.partial"
        with writing(self.folder, _ELSEWHERE), ExitStack() as stack:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._make_room(layout.size)
            stack.enter_context(claimed(self.folder, token))
            stack.callback(partial.unlink, missing_ok=True)
            writer = stack.enter_context(closing(Writer(self.folder)))
            layout.begin(partial)
            for name, tensor in tensors:
                writer.write(layout, partial, name, tensor)
                checksum += _checksum(name, tensor.cpu())
            writer.finish()
            layout.seal(partial)
            try:
                partial.replace(path)
            except PermissionError:  # on Windows, a damaged file that is still mapped
                key = partial.stem
                path, record = self._paths(key)
                partial.replace(path)
            record.write_text(
                json.dumps({"stamp": _signature(path), "checksum": checksum, "metadata": metadata, "series": series})
            )
        entry = self.get(key)
        if entry is None:
            raise WeightliftError(f"The cache file {path} changed just after it was written. {_REMEDY}")
        return entry

    def _paths(self, key: str) -> tuple[Path, Path]:
        # Not named .safetensors, so that no model list offers it and eviction can only meet our own files.
        return self.folder / f"{key}.weightlift", self.folder / f"{key}.weightlift-record"

    def _least_recent_first(self) -> list[Path]:
        return sorted(self.folder.glob("*.weightlift"), key=lambda p: (stamp(self._paths(p.stem)[1]) or (0, 0))[1])

    def _remove(self, path: Path) -> bool:
        with suppress(OSError):
            path.unlink()
            self._paths(path.stem)[1].unlink()
        return not path.exists()

    def _make_room(self, needed: int) -> None:
        """Evict the least recently used entries, but none that this process reads from, and none in vain."""
        total = 0
        for partial in self.folder.glob("?" * 32 + ".????????.partial"):
            with taken_over(self.folder, partial.suffixes[0][1:]) as gone, suppress(OSError):
                if gone:
                    partial.unlink()
                total += partial.stat().st_size
        sizes = {path: (stamp(path) or (0,))[0] for path in self._least_recent_first()}
        held, total = {file.path for file in IN_USE.files}, total + sum(sizes.values())
        spare = {path: size for path, size in sizes.items() if path.absolute() not in held}
        check_space(self.folder, needed, _REMEDY, to_be_freed=sum(spare.values()))
        room = self.limit - needed if needed <= self.limit else self.limit
        for path, size in spare.items():
            if total > room or free_space(self.folder) < needed:
                total -= size if self._remove(path) else 0
        check_space(self.folder, needed, _REMEDY)
        if total + needed > self.limit:
            why = "its new file alone is larger" if needed > self.limit else "all that is left in it is in use"
            grown, limit = text.size(total + needed), text.size(self.limit)
            warn(f"The cache in {self.folder} grows to {grown}, over its limit of {limit}, since {why}.")


def _signature(path: Path) -> list[object]:
    return [*(stamp(path) or ()), sample_of(path)]


def _checksum(name: str, tensor: torch.Tensor) -> int:
    """The sum of a tensor's bytes as 64-bit words: it finds damage at the speed of memory, which no hash does."""
    data = as_buffer(tensor)
    whole = len(data) // 8 * 8
    total = int(numpy.frombuffer(data[:whole], numpy.uint64).sum())
    return zlib.crc32(f"{name} {total} {data[whole:].hex()}".encode())


def key_of(*key_parts: object) -> str:
    """A key for plain data, dataclasses and tensors. Anything else gets a key that never comes again."""
    digest = hashlib.sha256()

    def add(value: object) -> None:
        if isinstance(value, torch.Tensor) and type(value) in (torch.Tensor, torch.nn.Parameter):
            known = lazy.identify(value)
            if known is not value:
                return add(known)
            add(Spec.of(value))
            for rows in value.split(max(len(value) // 16, 1)) if value.ndim else [value]:
                digest.update(as_buffer(rows.cpu()))
                lazy.release(rows)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            fields = (field.name for field in dataclasses.fields(value) if field.compare)
            add([type(value).__name__, *(getattr(value, name) for name in fields)])
        elif isinstance(value, (list, tuple, dict)):
            digest.update(b"[%d" % len(value))
            for item in value.items() if isinstance(value, dict) else value:
                add(item)
        else:
            plain = value is None or isinstance(value, (str, int, float, torch.dtype))
            digest.update(f"{value if plain else uuid.uuid4()!a};".encode())
        return None

    add([_VERSION, *key_parts])
    return digest.hexdigest()[:32]
