"""The lazy checkpoint: a read-only mapping from names to tensors."""

import copy
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ..common import Meter, Progress, WeightliftError, arguments, text
from . import hub, safe_json
from .discover import ShardSet, find_set
from .filters import KeyFilter, Patterns
from .gguf_tensor import stored_size
from .lazy import FileTensor, LazyTensor, wrap
from .reading import Contents, read_set
from .spec import Spec

Source = str | os.PathLike[str] | ShardSet | Mapping[str, torch.Tensor]
"""A weight file, an index, a folder, a Hub id or a dict of tensors."""

_READERS = 8  # a disk needs several reads in flight, however few the cores


class Checkpoint(Mapping[str, torch.Tensor]):
    """The tensors of a checkpoint, exactly as stored. Opening one reads only its headers.

    Tensors are copy-on-write views of the files, or plain reads with `mmap=False`. Reading from a file
    that has changed since it was opened is refused. `subfolder`, `revision` and `variant` choose within
    a folder or a Hub repository. A GGUF's quantized tensors are decoded to fp32.
    """

    shard_set: ShardSet | None
    _contents: Contents

    def __init__(
        self,
        source: Source,
        include: Patterns = None,
        exclude: Patterns = None,
        *,
        mmap: bool = True,
        subfolder: str = "",
        revision: str = "",
        variant: str = "",
        progress: Progress | None = None,
    ) -> None:
        check_source("source", source)
        subfolder = os.fspath(subfolder) if isinstance(subfolder, os.PathLike) else subfolder or ""
        arguments.texts(subfolder=subfolder, revision=revision or "", variant=variant or "")
        arguments.switches(mmap=mmap)
        arguments.callback(progress)
        if isinstance(source, Checkpoint):
            self.shard_set, contents = source.shard_set, source._contents
        elif isinstance(source, Mapping):
            self.shard_set, contents = None, _from_dict(source)
        else:
            if isinstance(source, str) and hub.is_repo_id(source):
                source = hub.fetch(source, subfolder, revision, variant, progress)
            self.shard_set = source if isinstance(source, ShardSet) else find_set(Path(source, subfolder), variant)
            contents = read_set(self.shard_set, mmap)
        self._contents = contents
        if keys := KeyFilter(include, exclude):
            self._contents = self._only(filter(keys.keeps, self))._contents

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._contents.tensors[name].load(writable=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents.tensors)

    def __len__(self) -> int:
        return len(self._contents.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self._contents.tensors

    def __repr__(self) -> str:
        return f"<Checkpoint {self.label}: {text.count(len(self), 'tensor')}, {text.size(self.nbytes)}>"

    @property
    def label(self) -> str:
        return self.shard_set.label if self.shard_set else "the state dict"

    @property
    def name(self) -> str:
        """As `label`, but fit for a file that is shared: it names no folder."""
        return self.shard_set.name if self.shard_set else self.label

    @property
    def files(self) -> list[Path]:
        return [file.path for file in self._contents.files]

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._contents.metadata)

    @property
    def notes(self) -> list[str]:
        """Oddities of the files that did not stop them from loading."""
        return list(self._contents.notes)

    @property
    def nbytes(self) -> int:
        return sum(map(stored_size, self._contents.tensors.values()))

    @property
    def is_gguf(self) -> bool:
        return self._contents.is_gguf

    @property
    def lazy(self) -> Mapping[str, LazyTensor]:
        return self._contents.tensors

    @property
    def stored_names(self) -> Collection[str]:
        """Those of all the tensors in its files, whatever a filter has left."""
        return self._contents.stored_names or self._contents.tensors

    def spec(self, name: str) -> Spec:
        """A tensor's `shape` and `dtype`, without reading it."""
        return self._contents.tensors[name].spec

    def config(self, name: str = "config.json") -> dict[str, Any]:
        """The JSON file of this name that belongs to the set, or an empty dict."""
        path = self.shard_set.companion(name) if self.shard_set else None
        return safe_json.read_object(path) if path else {}

    def select(self, query: str | re.Pattern[str] | Iterable[str]) -> "Checkpoint":
        """The tensors with one exact name, a list of exact names, or names that fit a glob or a compiled regex."""
        if isinstance(query, re.Pattern):
            return self._only(filter(query.search, self))
        if isinstance(query, str) and query not in self and re.search(r"[*?\[]", query):
            return self._only(name for name in self if fnmatch.fnmatchcase(name, query))
        arguments.expect("query", query, isinstance(query, Iterable), "a name, a glob, a regex or a list of names")
        names = [query] if isinstance(query, str) else list(query)
        if absent := [name for name in names if name not in self]:
            raise WeightliftError(f"{self.label} has no tensor named {text.some(absent)}. Check the name.")
        return self._only(names)

    def read_all(self, progress: Progress | None = None) -> dict[str, torch.Tensor]:
        """Every tensor in memory of its own, read by several threads at once."""
        meter, tensors = Meter(progress, sum(lazy.spec.nbytes for lazy in self.lazy.values())), {}
        files = {lazy.file for lazy in self.lazy.values() if isinstance(lazy, FileTensor)}
        cached = all(file.is_cached() for file in files)  # then readers beyond the cores only slow each other
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _READERS) if cached else _READERS)
        try:
            for name, tensor in zip(self, pool.map(lambda lazy: lazy.read(), self.lazy.values()), strict=True):
                tensors[name] = tensor
                meter.advance(tensor.nbytes)
        finally:
            pool.shutdown(cancel_futures=True)
        return tensors

    def _only(self, names: Iterable[str]) -> "Checkpoint":
        part = copy.copy(self)
        part._contents = copy.copy(self._contents)
        part._contents.tensors = {name: self._contents.tensors[name] for name in names}
        return part


def check_source(name: str, source: object) -> None:
    fits = isinstance(source, (str, os.PathLike, ShardSet, Mapping))
    arguments.expect(name, source, fits, "one path, a Hub id, or a dict of tensors such as a module's state_dict()")


def _from_dict(tensors: Mapping[str, torch.Tensor]) -> Contents:
    if odd := [name for name in tensors if not isinstance(name, str)]:
        raise WeightliftError(f"The state dict has names that are not text ({text.some(odd)}). Rename them.")
    if odd := [name for name, value in tensors.items() if not isinstance(value, torch.Tensor)]:
        raise WeightliftError(f"The state dict has values that are not tensors ({text.some(odd)}). Leave them out.")
    return Contents({name: wrap(tensor, "the state dict") for name, tensor in tensors.items()})
