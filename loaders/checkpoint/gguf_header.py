"""A GGUF file's header: parsed by the gguf library, held to our limits, and diagnosed where it is wrong."""

import importlib
import math
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy

from ..common import WeightliftError, text
from . import limits
from .files import WeightFile
from .header import check_count, damaged

_START = struct.Struct("<4sIQQ")
_ARRAY = struct.Struct("<IQ")
_LENGTH = struct.Struct("<Q")
_VERSIONS = (2, 3)
_UPDATE = "pip install --upgrade gguf"


class Kind(NamedTuple):
    """One of ggml's types: blocks of so many values in so many bytes."""

    name: str
    values: int
    nbytes: int


class Entry(NamedTuple):
    shape: tuple[int, ...]
    kind: Kind
    offset: int


@dataclass(frozen=True)
class Header:
    tensors: dict[str, Entry]
    fields: dict[str, Any]
    """Numbers, strings as bytes, and lists of either."""


def library(label: str) -> Any:
    try:
        return importlib.import_module("gguf")
    except ImportError:
        raise WeightliftError(
            f"{label} is a GGUF file, and reading that needs the gguf library. In the Python that runs this, run: "
            "pip install gguf"
        ) from None


def read_header(file: WeightFile) -> Header:
    with file.open() as stream:
        _check_start(stream.read(_START.size), file.label)
        try:
            reader = _reader(library(file.label))(stream)
            return Header(_entries(reader, file), reader.values())
        except _PastEndError as error:
            if file.size > limits.HEADER_BYTES or error.args[0] > limits.HEADER_BYTES:
                cause = f"its header would be over the limit of {limits.HEADER_BYTES:,} bytes"
            else:
                raise WeightliftError(f"{file.label} is cut short inside its header. Download it again.") from None
        except (ValueError, LookupError, ArithmeticError) as error:
            cause = f"its header cannot be read ({error})"
    raise damaged(file.label, cause)


def _check_start(start: bytes, label: str) -> None:
    if len(start) < _START.size:
        raise WeightliftError(f"{label} is cut short: it has only {text.size(len(start))}. Download it again.")
    _, version, tensors, fields = _START.unpack(start)
    if int.from_bytes(start[4:8], "big") in _VERSIONS:
        raise WeightliftError(f"{label} is a GGUF file for big-endian machines. Download the usual one.")
    if version not in _VERSIONS:
        remedy = "Update this pack" if version > max(_VERSIONS) else "Download a newer conversion of the model"
        raise WeightliftError(f"{label} is in version {version} of GGUF, and only 2 and 3 are read. {remedy}.")
    check_count(tensors, label)
    if fields > limits.TENSORS:
        raise damaged(label, f"its header lists {fields:,} fields, over the limit of {limits.TENSORS:,}")


class _PastEndError(Exception):
    """Its argument is the length that the header would have at least."""


@cache
def _reader(gguf: Any) -> Any:
    class Reader(gguf.GGUFReader):
        """The library's reader, which by itself reads on past a file's end, and makes two arrays of each token."""

        def __init__(self, stream: Any) -> None:
            self.entries: list[Any] = []
            self._lists: dict[int, list[Any]] = {}
            self._room = limits.JSON_VALUES
            super().__init__(stream)

        def values(self) -> dict[str, Any]:
            def value(field: Any) -> Any:
                if field.types[0] == gguf.GGUFValueType.ARRAY:
                    return self._lists[int(field.parts[-1][0])]
                is_text = field.types[0] == gguf.GGUFValueType.STRING
                return field.parts[-1].tobytes() if is_text else field.parts[-1].item()

            return {name: value(field) for name, field in self.fields.items() if not name.startswith("GGUF.")}

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            end = int(offset) + numpy.dtype(dtype).itemsize * int(count)
            if end > min(len(self.data), limits.HEADER_BYTES):
                raise _PastEndError(end)
            return numpy.frombuffer(self.data, dtype, int(count), int(offset))

        def _get_field_parts(self, start: int, raw_type: int) -> Any:
            if raw_type != gguf.GGUFValueType.ARRAY:
                return super()._get_field_parts(start, raw_type)
            kind, count = _ARRAY.unpack(self._get(start, numpy.uint8, _ARRAY.size))
            end, self._room = start + _ARRAY.size, self._room - count
            if self._room < 0:
                raise ValueError(f"its lists have more than the limit of {limits.JSON_VALUES:,} values")
            if kind == gguf.GGUFValueType.STRING:
                self._lists[start], end = _strings(memoryview(self.data)[: limits.HEADER_BYTES], end, count)
            elif kind in self.gguf_scalar_to_np:
                numbers = self._get(end, self.gguf_scalar_to_np[kind], count)
                self._lists[start], end = numbers.tolist(), end + numbers.nbytes
            else:
                raise ValueError(f"it has a list of the type {kind}")
            return end - start, [numpy.array([start])], [0], [gguf.GGUFValueType.ARRAY]

        def _build_tensors(self, start: int, fields: list[Any]) -> None:
            self.entries = fields  # the library's own would stop at a fault without naming the tensor

    return Reader


def _strings(data: memoryview, position: int, count: int) -> tuple[list[bytes], int]:
    found = []
    for _ in range(count):
        start = position + _LENGTH.size
        position = start + (_LENGTH.unpack_from(data, position)[0] if start <= len(data) else 0)
        if position > len(data):
            raise _PastEndError(position)
        found.append(data[start:position].tobytes())
    return found, position


def _entries(reader: Any, file: WeightFile) -> dict[str, Entry]:
    entries, label = dict[str, Entry](), file.label
    for field in reader.entries:
        name, (dimensions, code, offset) = field.name, field.parts[3:]
        if len(name) > limits.NAME_LENGTH:
            raise damaged(label, f"a name is over the limit of {limits.NAME_LENGTH:,} characters")
        if name in entries:
            raise damaged(label, f"{name} is in it twice")
        shape, kind = tuple(dimensions[: limits.DIMENSIONS + 1].tolist()[::-1]), _kind(int(code[0]), name, label)
        is_huge = len(shape) > limits.DIMENSIONS or math.prod(side or 1 for side in shape) >= limits.EXTENT
        if is_huge or math.prod(shape[-1:]) % kind.values:
            raise damaged(label, f"{name} has no valid shape")
        entries[name] = Entry(shape, kind, int(reader.data_offset) + int(offset[0]))
    end = 0
    for name, (shape, kind, offset) in sorted(entries.items(), key=lambda item: (item[1].offset, all(item[1].shape))):
        if offset < end:
            raise damaged(label, f"{name} overlaps another")
        end = offset + math.prod(shape) // kind.values * kind.nbytes
    if end > file.size:
        raise WeightliftError(f"{label} is cut short by {text.size(end - file.size)}. Download it again.")
    return entries


def _kind(code: int, name: str, label: str) -> Kind:
    gguf = library(label)
    if kind := _readable(gguf, code):
        return kind
    called = next((own.name for own in gguf.GGMLQuantizationType if own == code), f"number {code}")
    raise WeightliftError(
        f"{label}: {text.printable(name)} has the GGUF type {called}, which the gguf library cannot decode. "
        f"Download another quantization of the model, such as Q4_K_M, or run: {_UPDATE}"
    )


@cache
def _readable(gguf: Any, code: int) -> Kind | None:
    try:
        known = gguf.GGMLQuantizationType(code)
        kind = Kind(known.name, *gguf.GGML_QUANT_SIZES[known])
        if kind.values > 1:
            gguf.dequantize(numpy.zeros((1, kind.nbytes), numpy.uint8), known)
    except (ValueError, NotImplementedError):
        return None
    return kind
