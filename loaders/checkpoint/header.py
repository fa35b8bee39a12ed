"""The safetensors header: offsets, and a diagnosis where it is wrong."""

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO, TypeGuard

from ..common import WeightliftError, text
from . import limits, safe_json
from .spec import DTYPES, Spec, values_per_element

LENGTH_BYTES = 8


@dataclass(frozen=True)
class Header:
    tensors: dict[str, tuple[Spec, int]]
    """Each tensor's spec and its offset from the start of the file, in the order of the data."""
    metadata: dict[str, str]


def read_header(stream: BinaryIO, file_size: int, label: str) -> Header:
    """Parse and check the header of a file of `file_size` bytes. `label` names the file in errors."""
    start, raw = _raw(stream, file_size, label)
    metadata = _metadata(raw.pop("__metadata__", None), label)
    check_count(len(raw), label)
    entries = sorted((_entry(name, entry, label) for name, entry in raw.items()), key=lambda e: (e[2], e[1].nbytes))
    position = 0
    for name, spec, offset in entries:
        if offset != position:
            raise damaged(label, f"{name} {'leaves a hole before it' if offset > position else 'overlaps another'}")
        position += spec.nbytes
    missing = start + position - file_size
    if missing > 0:
        exact = f" ({missing:,} bytes)" if missing >= 1000 else ""
        raise WeightliftError(f"{label} is cut short by {text.size(missing)}{exact}. Download it again.")
    if missing < 0:
        raise damaged(label, f"it has {text.count(-missing, 'byte')} after its last tensor")
    return Header({name: (spec, start + offset) for name, spec, offset in entries}, metadata)


def read_shapes(stream: BinaryIO, file_size: int, label: str) -> tuple[dict[str, list[int]], int, dict[str, str]]:
    """The tensors' shapes and bytes, and the metadata, several times faster, to list many files.

    Only a file whose size or shapes are wrong gets the whole check.
    """
    start, raw = _raw(stream, file_size, label)
    metadata = _metadata(raw.pop("__metadata__", None), label)
    check_count(len(raw), label)
    with suppress(LookupError, TypeError, ValueError):
        shapes = {name: entry["shape"] for name, entry in raw.items()}
        is_whole = max(entry["data_offsets"][1] for entry in raw.values()) == file_size - start
        is_plain = set(map(type, shapes.values())) == {list} and set(map(type, chain(*shapes.values()))) <= {int}
        if is_whole and is_plain and max(map(len, raw)) <= limits.NAME_LENGTH:
            return shapes, file_size - start, metadata
    tensors = read_header(stream, file_size, label).tensors
    return {name: list(spec.shape) for name, (spec, _) in tensors.items()}, file_size - start, metadata


def _raw(stream: BinaryIO, file_size: int, label: str) -> tuple[int, dict[str, Any]]:
    """Where the tensors start, and the header's JSON."""
    if file_size < LENGTH_BYTES:
        raise WeightliftError(f"{label} is cut short: it has only {text.size(file_size)}. Download it again.")
    stream.seek(0)
    length = int.from_bytes(stream.read(LENGTH_BYTES), "little")
    if length > limits.HEADER_BYTES:
        raise WeightliftError(
            f"{label} is not a safetensors file: it claims a header of {length:,} bytes, "
            f"over the limit of {limits.HEADER_BYTES:,}. Download it again."
        )
    start = LENGTH_BYTES + length
    if start > file_size:
        raise WeightliftError(
            f"{label} is cut short inside its header, by at least {start - file_size:,} bytes. Download it again."
        )
    return start, safe_json.parse_object(stream.read(length), f"{label}: its header")


def check_count(tensors: int, label: str) -> None:
    if tensors > limits.TENSORS:
        raise WeightliftError(
            f"{label} lists {tensors:,} tensors, over the limit of {limits.TENSORS:,}. Check that it is a model."
        )


def _metadata(value: Any, label: str) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(item, str) for item in value.values()):
        raise damaged(label, "its metadata is not text")
    return value


def _entry(name: str, entry: Any, label: str) -> tuple[str, Spec, int]:
    if len(name) > limits.NAME_LENGTH:
        raise damaged(label, f"a name is over the limit of {limits.NAME_LENGTH:,} characters")
    if not isinstance(entry, dict):
        raise damaged(label, f"{name} is not described as a tensor")
    code, shape, offsets = entry.get("dtype"), entry.get("shape"), entry.get("data_offsets")
    if not isinstance(code, str) or code not in DTYPES:
        raise WeightliftError(
            f"{label}: {text.printable(name)} has the dtype {text.printable(code)}, which cannot be read. "
            "Download the bf16, fp16 or FP8 version."
        )
    if not _counts(shape) or len(shape) > limits.DIMENSIONS or math.prod(n or 1 for n in shape) >= limits.EXTENT:
        raise damaged(label, f"{name} has no valid shape")
    if (packed := values_per_element(DTYPES[code])) > 1:
        if not shape or shape[-1] % packed:
            raise WeightliftError(
                f"{label}: {text.printable(name)} has rows of 4-bit values that do not fill whole bytes, which torch "
                "cannot hold. Use the bf16, fp16 or FP8 version."
            )
        shape = [*shape[:-1], shape[-1] // packed]
    spec = Spec(tuple(shape), DTYPES[code])
    if not _counts(offsets) or len(offsets) != 2 or offsets[1] - offsets[0] != spec.nbytes:
        raise damaged(label, f"the offsets of {name} do not fit its shape")
    return name, spec, offsets[0]


def _counts(value: Any) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < limits.EXTENT for n in value)


def damaged(label: str, cause: str) -> WeightliftError:
    return WeightliftError(f"{label} is damaged: {text.printable(cause)}. Download it again.")
