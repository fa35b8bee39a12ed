"""A safetensors writer that streams: the header is laid out first, and each tensor is written as it arrives."""

import errno
import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import safetensors
import torch

from ..common import WeightliftError, text
from .header import LENGTH_BYTES
from .spec import DTYPE_CODES, Spec, as_buffer, values_per_element
from .windows import SHARING_ERRORS

_ALIGNMENT = 64
_HEADROOM = 1 << 20
_WORTH_FLUSHING = 1 << 20
_MOST_HELD = 4 << 20
_BAD_NAME_ON_WINDOWS = (123, 206)


class FileLayout:
    """Where each tensor of one file goes."""

    def __init__(self, specs: Mapping[str, Spec], metadata: Mapping[str, str]) -> None:
        self.specs = dict(specs)
        entries: dict[str, object] = {"__metadata__": dict(metadata)}
        starts, position = {}, 0
        # The format allows no padding, so sizes that would spoil the alignment of what follows go last.
        for name in sorted(specs, key=lambda n: -math.gcd(specs[n].nbytes, _ALIGNMENT)):
            spec = specs[name]
            if spec.dtype not in DTYPE_CODES:
                raise WeightliftError(f"{name} is {spec.dtype}, which safetensors cannot hold. Leave it out.")
            span = [position, position + spec.nbytes]
            shape = [*spec.shape[:-1], *(last * values_per_element(spec.dtype) for last in spec.shape[-1:])]
            entries[name] = {"dtype": DTYPE_CODES[spec.dtype], "shape": shape, "data_offsets": span}
            starts[name], position = span
        body = json.dumps(entries, separators=(",", ":")).encode()
        body += b" " * (-(LENGTH_BYTES + len(body)) % _ALIGNMENT)
        self.header = len(body).to_bytes(LENGTH_BYTES, "little") + body
        self.offsets = {name: len(self.header) + start for name, start in starts.items()}
        self.size = len(self.header) + position

    def begin(self, path: Path) -> None:
        """Make the file, with all of its header but the length, without which it does not open."""
        path.write_bytes(bytes(LENGTH_BYTES) + self.header[LENGTH_BYTES:])

    def seal(self, path: Path) -> None:
        """Write the header's length, flush the file, and have safetensors open it."""
        with path.open("r+b") as stream:
            stream.write(self.header[:LENGTH_BYTES])
            stream.flush()
            os.fsync(stream.fileno())
        try:
            # As numpy, because for torch it would map the file writable, which counts against the commit limit.
            with safetensors.safe_open(path, "numpy"):
                pass
        except safetensors.SafetensorError as error:
            raise WeightliftError(
                f"{path.name} was not kept, because safetensors {safetensors.__version__} cannot open it "
                f"({text.printable(error)}). Update safetensors, and check the disk."
            ) from None


class Writer:
    """Fills files that were begun. Several processes may fill the same ones.

    Tensors that arrive in the order of their specs are written from front to back, and so once: NTFS fills the gap
    before a write with zeros. Those that go last wait for `finish`, in memory or else in a nameless file in `folder`.
    """

    def __init__(self, folder: Path) -> None:
        self._held = tempfile.SpooledTemporaryFile(_MOST_HELD, dir=str(folder))  # noqa: SIM115 - until `close`
        self._waiting: list[tuple[Path, int, int, int]] = []
        self._stream: BinaryIO | None = None

    def write(self, layout: FileLayout, path: Path, name: str, tensor: torch.Tensor) -> None:
        if Spec.of(tensor) != layout.specs[name]:
            raise WeightliftError(f"{name} came as {Spec.of(tensor)}, not {layout.specs[name]}. Nothing was written.")
        data, offset = as_buffer(tensor.cpu()), layout.offsets[name]
        if len(data) % _ALIGNMENT:
            self._waiting.append((path, offset, self._held.tell(), len(data)))
            if self._held.tell() + len(data) > _MOST_HELD:
                self._held.rollover()  # by itself, it would copy them into memory first
            self._held.write(data)
        else:
            self._put(path, offset, data)

    def finish(self) -> None:
        for path, offset, start, nbytes in sorted(self._waiting):
            self._held.seek(start)
            for done in range(0, nbytes, _MOST_HELD):
                self._put(path, offset + done, self._held.read(min(nbytes - done, _MOST_HELD)))
        self._let_go()
        self.close()

    def close(self) -> None:
        """Let go of the files, whatever is left unwritten."""
        for step in (self._let_go, self._held.close):
            with suppress(OSError):
                step()

    def _put(self, path: Path, offset: int, data: memoryview | bytes) -> None:
        if self._stream is None or self._stream.name != str(path):
            self._let_go()
            self._stream = path.open("r+b")
        self._stream.seek(offset)
        self._stream.write(data)
        if len(data) >= _WORTH_FLUSHING and hasattr(os, "posix_fadvise"):
            # This starts the disk's write now, beside the next weight's arithmetic, and not all at once in `seal`.
            os.posix_fadvise(self._stream.fileno(), offset, len(data), os.POSIX_FADV_DONTNEED)

    def _let_go(self) -> None:
        stream, self._stream = self._stream, None
        if stream:
            stream.close()


def free_space(folder: Path) -> int:
    return max(shutil.disk_usage(folder).free - _HEADROOM, 0)


def check_space(folder: Path, needed: int, remedy: str, to_be_freed: int = 0) -> None:
    free = free_space(folder) + to_be_freed
    if needed > free:
        raise WeightliftError(
            f"{folder} has {text.size(free)} of free space, and {text.size(needed)} is needed. {remedy}"
        )


@contextmanager
def writing(target: Path, elsewhere: str = "choose another folder") -> Iterator[None]:
    """Name the target when the system refuses a write."""
    try:
        yield
    except OSError as error:
        remedy = f"Check that you may write there, or {elsewhere}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            remedy = f"Free some space, or {elsewhere}."
        elif error.errno == errno.ENAMETOOLONG or getattr(error, "winerror", None) in _BAD_NAME_ON_WINDOWS:
            remedy = "Choose a shorter or plainer name."
        elif getattr(error, "winerror", None) in SHARING_ERRORS:
            remedy = f"Close the program that has it open, or {elsewhere}."
        raise WeightliftError(f"{target} cannot be written ({error.strerror or error}). {remedy}") from None
