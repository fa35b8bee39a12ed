"""Tensors that are read when asked for, whole or by rows: in a file, in memory, or made of others."""

import math
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..common import pages
from .files import WeightFile
from .spec import Spec, as_buffer

_ORIGIN = "_weightlift_origin"
_READ_ONLY = "_weightlift_read_only"
_STAGING_BYTES = 4 << 20
_CACHED_BYTES = 1 << 20  # what is read stays in the processor's cache until it is converted
_SAMPLE_BYTES = 4096
_local = threading.local()

Stage = Callable[["LazyTensor", int, int], torch.Tensor]
"""Gives the matrix on a device that a stored tensor's rows, from and to these, will be uploaded into."""


class LazyTensor(ABC):
    spec: Spec
    label: str
    """The file that errors about this tensor name."""

    @abstractmethod
    def read_rows(self, start: int, out: torch.Tensor) -> None:
        """Fill the contiguous matrix `out`, of any dtype and on any device, with the rows from `start`."""

    @abstractmethod
    def identity(self) -> object:
        """Plain data and tensors that differ whenever the values do; they go into a cache key."""

    def load(self, writable: bool | None = None) -> torch.Tensor:
        """The whole tensor, without a copy where that is possible.

        With `writable` unset, a view is read-only where a writable one would strain the commit limit.
        """
        return self.read()

    def staged(self, start: int, stop: int, stage: Stage) -> "LazyTensor":
        """The same tensor, with these rows read from stored bytes that `stage` has on a device."""
        return _StagedRows(self, start, stage(self, start, stop))

    def opened(self) -> "LazyTensor":
        """The same tensor, ready for many reads of rows. It may hold memory, so it is not for keeping."""
        return self

    def read(self) -> torch.Tensor:
        """The whole tensor, in memory of its own."""
        out = self.spec.empty()
        self.read_rows(0, out.view(self.spec.rows, self.spec.columns))
        return out

    def warm(self, start: int, stop: int) -> None:  # noqa: B027 - only files have anything to do
        """Get ready for a read of these rows."""


class FileTensor(LazyTensor):
    def __init__(self, file: WeightFile, spec: Spec, offset: int) -> None:
        self.file = file
        self.spec = spec
        self.offset = offset
        self.label = file.label

    @property
    def is_aligned(self) -> bool:
        return self.offset % self.spec.dtype.itemsize == 0

    def load(self, writable: bool | None = None) -> torch.Tensor:
        if not (self.spec.nbytes and self.is_aligned):
            return self.read()
        wanted = self.file.affords_writable() if writable is None else writable
        view = self._view(writable=True) if wanted else None
        if view is None and not writable:
            view = self._view(writable=False)
        return self.read() if view is None else view

    def _view(self, writable: bool) -> torch.Tensor | None:
        mapped = self.file.mapping(writable)
        if mapped is None:
            return None
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            flat = torch.frombuffer(mapped, dtype=self.spec.dtype, count=math.prod(self.spec.shape), offset=self.offset)
        view = self.claim(flat.view(self.spec.shape))
        return view if writable else mark_read_only(view)

    def read(self) -> torch.Tensor:
        out = self.spec.empty()
        if out.numel():
            self.file.read_into(self.offset, as_buffer(out), fresh_at=out.data_ptr())
        return out

    def claim(self, view: torch.Tensor) -> torch.Tensor:
        """Record that `view` is a mapping of this tensor's bytes."""
        setattr(view.untyped_storage(), _ORIGIN, self)
        return view

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        if not out.numel():
            return
        position = self.offset + start * self.spec.columns * self.spec.dtype.itemsize
        if out.dtype == self.spec.dtype and out.device.type == "cpu":
            self.file.read_into(position, as_buffer(out))
            return
        if not hasattr(_local, "staging"):
            with torch.inference_mode(False):
                _local.staging = torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu")
        raw = _local.staging[:_CACHED_BYTES] if out.is_cpu else _local.staging
        staged = raw.view(self.spec.dtype)
        reads = self.file.read_through(position, out.numel() * staged.itemsize, as_buffer(raw))
        for _, part in zip(reads, out.view(-1).split(len(staged)), strict=True):
            part.copy_(staged[: part.numel()])

    def warm(self, start: int, stop: int) -> None:
        row = self.spec.columns * self.spec.dtype.itemsize
        self.file.warm(self.offset + start * row, (stop - start) * row)

    def identity(self) -> object:
        """With a sample, because on Windows a file can be replaced and keep its stamp."""
        return (
            str(self.file.path),
            self.file.stamp,
            self.offset,
            self.spec,
            self.file.sample(self.offset, self.spec.nbytes),
        )


class HeldTensor(LazyTensor):
    """A tensor that already exists."""

    def __init__(self, tensor: torch.Tensor, label: str) -> None:
        self.tensor = tensor.detach()
        self.spec = Spec.of(tensor)
        self.label = label

    def load(self, writable: bool | None = None) -> torch.Tensor:
        return self.tensor

    def staged(self, start: int, stop: int, stage: Stage) -> LazyTensor:
        return super().staged(start, stop, stage) if self.tensor.is_cpu else self

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        check(self.tensor)
        rows = self.tensor[start : start + len(out)] if self.spec.shape else self.tensor
        out.view(rows.shape).copy_(rows)
        release(rows)

    def identity(self) -> object:
        return identify(self.tensor)


class _StagedRows(LazyTensor):
    def __init__(self, stored: LazyTensor, start: int, rows: torch.Tensor) -> None:
        self.spec, self.label = stored.spec, stored.label
        self._stored, self._start, self._rows = stored, start, rows

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        out.copy_(self._rows.narrow(0, start - self._start, len(out)))

    def identity(self) -> object:
        return self._stored.identity()


class JoinedTensor(LazyTensor):
    """Ranges of rows from other tensors, one under the other."""

    def __init__(self, parts: Sequence[tuple[LazyTensor, int, int]]) -> None:
        first = parts[0][0]
        dtypes = {part.spec.dtype for part, _, _ in parts}
        rows = sum(length for _, _, length in parts)
        self.parts = parts
        self.spec = Spec((rows, *first.spec.shape[1:]), first.spec.dtype if len(dtypes) == 1 else torch.float32)
        self.label = first.label

    def _overlaps(self, start: int, stop: int) -> list[tuple[LazyTensor, int, int, int]]:
        found, position = [], 0
        for part, first, length in self.parts:
            low, high = max(start, position), min(stop, position + length)
            if low < high:
                found.append((part, first + low - position, low - start, high - low))
            position += length
        return found

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        for part, source, target, length in self._overlaps(start, start + len(out)):
            part.read_rows(source, out[target : target + length])

    def warm(self, start: int, stop: int) -> None:
        for part, source, _, length in self._overlaps(start, stop):
            part.warm(source, source + length)

    def staged(self, start: int, stop: int, stage: Stage) -> LazyTensor:
        parts, position = [], 0
        for part, first, length in self.parts:
            low, high = max(start - position, 0), min(stop - position, length)
            parts.append((part.staged(first + low, first + high, stage) if low < high else part, first, length))
            position += length
        return JoinedTensor(parts)

    def opened(self) -> LazyTensor:
        return JoinedTensor([(part.opened(), first, length) for part, first, length in self.parts])

    def identity(self) -> object:
        return [(part.identity(), first, length) for part, first, length in self.parts]


def _noted(tensor: torch.Tensor, name: str) -> Any:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type != "cpu" or not tensor.numel():
        return None
    return getattr(tensor.untyped_storage(), name, None)


def origin(tensor: torch.Tensor) -> FileTensor | None:
    """The stored tensor that `tensor` is a view of, in whole or in part."""
    stored: FileTensor | None = _noted(tensor, _ORIGIN)
    return stored


def mark_read_only(view: torch.Tensor) -> torch.Tensor:
    """Record that `view` lies in a read-only mapping of a file, ours or another's."""
    setattr(view.untyped_storage(), _READ_ONLY, True)
    return view


def is_read_only(tensor: torch.Tensor) -> bool:
    """Whether writing to a tensor would end the process."""
    return bool(_noted(tensor, _READ_ONLY))


def remapped(tensor: torch.Tensor) -> torch.Tensor:
    """A writable view in place of a read-only one, if its file is known and the commit limit affords that."""
    stored = _whole_origin(tensor) if is_read_only(tensor) else None
    return stored.load() if stored and stored.file.affords_writable() else tensor


def _whole_origin(tensor: torch.Tensor) -> FileTensor | None:
    stored = origin(tensor)
    if stored is None or not tensor.is_contiguous() or tensor.nbytes != stored.spec.nbytes:
        return None
    return FileTensor(stored.file, Spec.of(tensor), stored.offset)


def written(tensor: torch.Tensor) -> bool | None:
    """Whether a view may have been changed in place. None where the system does not say."""
    return not is_read_only(tensor) and pages.written(tensor.data_ptr(), tensor.nbytes)


def is_file_backed(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a view of a file, and so takes no memory of its own."""
    return is_read_only(tensor) or (origin(tensor) is not None and not written(tensor))


def wrap(tensor: torch.Tensor, label: str) -> LazyTensor:
    """The safest way to read a tensor's present values.

    A read by offset takes no resident memory and survives a file that is cut short, but it would miss
    a change made in place, so it is used only where the system shows that there was none.
    """
    stored = _whole_origin(tensor)
    if stored is not None and written(tensor) is False:
        return stored
    return HeldTensor(tensor, stored.label if stored else label)


def identify(tensor: torch.Tensor) -> object:
    """A tensor's place in its file if that stands for its values, or else the tensor."""
    stored = _whole_origin(tensor)
    changed = written(tensor) if stored else True
    if stored is None or changed:
        return tensor
    stored.file.check()
    return stored.identity(), as_buffer(tensor)[:_SAMPLE_BYTES].hex() if changed is None else None


def check(tensor: torch.Tensor) -> None:
    """Refuse a view whose file has changed: reading it would give other values, or kill the process."""
    stored = origin(tensor)
    if stored is not None:
        stored.file.check()


def release(tensor: torch.Tensor) -> None:
    """Let go of the pages that reading a view made resident."""
    if (origin(tensor) is not None or is_read_only(tensor)) and tensor.is_contiguous():
        pages.release(tensor.data_ptr(), tensor.nbytes)
