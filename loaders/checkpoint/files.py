"""One weight file on disk: mapped, or read by offset, and never trusted to stay the same."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ..common import WeightliftError, memory, pages, warn
from . import handles
from .stamps import Stamp, sample, sample_of, stamp
from .windows import long_path

_STEP_BYTES = 1 << 20
_PROBES = 8
_COMMIT_SHARE = 4  # a set is mapped writable unasked only if that takes at most a quarter of the free commit


class WeightFile:
    """A file as it was when its header was read. Other permissions, links or names do not end its use.

    One that is `replaceable` is read on as it was, whatever takes its name.
    """

    def __init__(self, path: Path, label: str, use_mmap: bool, replaceable: bool = False) -> None:
        found = stamp(path := long_path(path))
        if found is None or not path.is_file():
            raise WeightliftError(f"{label} is missing, or is a link to a file that is gone. Download it again.")
        self.path = path.absolute()
        self.label = label
        self.stamp = found
        self.set_bytes = self.size
        """The size of all the files that are loaded with this one."""
        self.is_gguf = False
        """Known once its header has been read."""
        self.may_stay_open = replaceable or handles.can_spare_one()
        self._replaceable = replaceable
        self._mappable = dict.fromkeys((False, True), use_mmap)
        self._mappings: weakref.WeakValueDictionary[bool, pages.Mapping] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        self._checked: tuple[Stamp | None, Stamp] = found, found
        self._handle: handles.Handle | None = None
        # On Windows an open file cannot be deleted or replaced, which would only be in people's way.
        with self._named_errors():
            self._handle = handles.Handle(path) if self.may_stay_open and hasattr(os, "preadv") else None
        self._sample = sample_of(path)

    @property
    def size(self) -> int:
        return self.stamp.size

    @property
    def can_be_reopened(self) -> bool:
        """Whether another reader of safetensors may map it by its path."""
        is_at_path = (found := stamp(self.path)) is not None and found.inode == self.stamp.inode
        return is_at_path and self.may_stay_open and self._mappable[False] and not self.is_gguf

    @property
    def changed(self) -> bool:
        """Whether its content has changed, or is out of reach."""
        now = stamp(self.path)
        is_same_file = now is not None and now.inode == self.stamp.inode
        own = now if is_same_file else self._handle and self._handle.stamp
        if not own or (own.size, own.mtime) != (self.stamp.size, self.stamp.mtime):
            return True
        if (now, own) == self._checked:
            return False
        with self._named_errors(), self._stream() as stream:
            if sample(stream, 0, self.size) != self._sample:
                return True
        if now and not is_same_file and not self._replaceable and sample_of(self.path) != self._sample:
            return True
        self._checked = now, own
        return False

    def check(self) -> None:
        if self.changed:
            raise WeightliftError(f"{self.label} was changed or removed after it was opened. Load it again.")

    @contextmanager
    def open(self, buffered: bool = True) -> Iterator[BinaryIO]:
        self.check()
        with self._named_errors(), self._stream(buffered) as stream:
            yield stream
        self.check()

    def _stream(self, buffered: bool = True) -> BinaryIO:
        if self._handle is None:
            return self.path.open("rb", buffering=-1 if buffered else 0)
        with suppress(OSError):  # opened anew, each reader has its own read-ahead
            stream = self.path.open("rb", buffering=-1 if buffered else 0)
            if os.fstat(stream.fileno()).st_ino == self.stamp.inode:
                return stream
            stream.close()
        return self._handle.reader()

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise WeightliftError(
                f"{self.label} cannot be read ({error.strerror or error}). Check the file and its disk, then try again."
            ) from None

    def sample(self, offset: int, length: int) -> str:
        with self.open(buffered=False) as stream:
            return sample(stream, offset, length, places=3)

    def read_into(self, offset: int, buffer: memoryview, fresh_at: int = 0) -> None:
        """`fresh_at` is the buffer's address, if it has never been written to."""
        step, complete = _STEP_BYTES if fresh_at else max(len(buffer), 1), True
        if fresh_at:
            pages.prefer_huge(fresh_at, len(buffer))
        with self.open() as stream:
            stream.seek(offset)
            for start in range(0, len(buffer), step):
                part = buffer[start : start + step]
                if fresh_at:
                    pages.fault_in(fresh_at + start, len(part))  # in steps, so that the pages are still in cache
                complete &= stream.readinto(part) == len(part)  # type: ignore[attr-defined]
        self._require(complete)

    def read_through(self, offset: int, length: int, buffer: memoryview) -> Iterator[None]:
        """Read a range into the start of `buffer`, a part at a time, pausing after each."""
        complete = True
        with self.open() as stream:
            stream.seek(offset)
            for left in range(length, 0, -len(buffer)):
                complete &= stream.readinto(buffer[:left]) == min(left, len(buffer))  # type: ignore[attr-defined]
                yield
        self._require(complete)

    def _require(self, complete: bool) -> None:
        if not complete:
            raise WeightliftError(f"{self.label} ended early while it was read. Check the file and its disk.")

    def warm(self, offset: int, length: int) -> None:
        """Have the system fetch a range from the disk, ahead of the read that needs it."""
        with self.open() as stream:
            stream.seek(offset)
            for start in range(offset, offset + length, _STEP_BYTES):
                if hasattr(os, "posix_fadvise"):
                    os.posix_fadvise(stream.fileno(), start, _STEP_BYTES, os.POSIX_FADV_WILLNEED)
                else:
                    stream.read(_STEP_BYTES)

    def is_cached(self) -> bool:
        """Whether the page cache holds the file, judged by a few of its bytes. False where the system does not say."""
        if not hasattr(os, "RWF_NOWAIT"):
            return False
        places = range(self.size - 1, 0, -(self.size // _PROBES + 1))
        with self.open() as stream:
            try:
                return all(os.preadv(stream.fileno(), [bytearray(1)], place, os.RWF_NOWAIT) for place in places)
            except OSError:
                return False

    def affords_writable(self) -> bool:
        """Whether a copy-on-write mapping costs little. Windows charges all of one to its commit limit."""
        room = None if True in self._mappings else memory.free_commit()
        return room is None or _COMMIT_SHARE * self.set_bytes <= room

    def mapping(self, writable: bool) -> "pages.Mapping | None":
        """A copy-on-write or a read-only mapping, which lives as long as its views. None if there is to be none."""
        if not self._mappable[writable]:
            return None
        self.check()
        with self._lock:
            mapped = self._mappings.get(writable)
            if mapped is None:
                with self.open() as stream:
                    try:
                        if self.may_stay_open:
                            mapped = (pages.map_private if writable else pages.map_read_only)(stream.fileno())
                        else:
                            mapped = pages.map_detached(stream.fileno(), self.size, writable)
                        self._mappings[writable] = mapped
                    except (OSError, ValueError, OverflowError) as error:
                        how = "for writing" if writable else "for reading"
                        warn(f"{self.label} cannot be mapped {how} ({error}).")
                        self._mappable[writable] = False
            return mapped


class FileWatcher:
    """Files that are in use, for as long as something else holds them."""

    def __init__(self) -> None:
        self.files: weakref.WeakSet[WeightFile] = weakref.WeakSet()
        self._losses = 0

    def losses(self) -> int:
        """How many may have changed while in use, or are gone. The next job builds anew whatever was built on one."""
        for file in [file for file in self.files if stamp(file.path) != file.stamp]:
            self.files.discard(file)
            self._losses += 1
        return self._losses
