"""GGUF as one more container: a file's tensors and metadata, and what only a whole set shows."""

import json
import math
from collections.abc import Mapping

import torch

from ..common import WeightliftError, text
from ..families.gguf_shapes import unfolded
from . import limits
from .files import WeightFile
from .gguf_header import Entry, read_header
from .gguf_tensor import GgufTensor, reshaped
from .header import damaged
from .lazy import FileTensor, LazyTensor
from .spec import DTYPES, Spec

TOKENIZER = "tokenizer."
"""How the fields start that are left out of a file's metadata, being large."""
_ORIGINAL_SHAPE = "comfy.gguf.orig_shape."


def read_gguf(file: WeightFile, mmap: bool) -> tuple[dict[str, LazyTensor], dict[str, str], list[str]]:
    """A field that is no string is in the metadata as JSON."""
    header, file.is_gguf = read_header(file), True
    metadata = {
        name: _as_text(value) if isinstance(value, bytes) else json.dumps(value, default=_as_text)
        for name, value in header.fields.items()
        if not name.startswith(TOKENIZER)
    }
    return {name: _tensor(file, entry) for name, entry in header.tensors.items()}, metadata, []


def _as_text(value: bytes) -> str:
    return value.decode(errors="replace")


def _tensor(file: WeightFile, entry: Entry) -> LazyTensor:
    if entry.kind.name in DTYPES:
        return FileTensor(file, Spec(entry.shape, DTYPES[entry.kind.name]), entry.offset)
    return GgufTensor(file, entry.kind, entry.offset, Spec(entry.shape, torch.float32))


def whole_set(
    tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], files: int, label: str
) -> dict[str, LazyTensor]:
    """A set's tensors in the shapes that they had before they were converted. One that lacks a file is refused."""
    parts, total = metadata.get("split.count", "0"), metadata.get("split.tensors.count", str(len(tensors)))
    if parts not in ("0", str(files)):
        raise WeightliftError(
            f"{label} is a part of a GGUF that is split into {text.printable(parts)} files. Put them all in one "
            "folder, with the names that they were published under, such as model-00001-of-00003.gguf."
        )
    if total != str(len(tensors)):
        raise WeightliftError(
            f"{label} has {text.count(len(tensors), 'tensor')}, and its header says {text.printable(total)}. "
            "Download all its files again, from one quantization."
        )
    shapes = {name: _recorded_shape(name, tensor, metadata) for name, tensor in tensors.items()}
    return {name: reshaped(tensors[name], shape) for name, shape in unfolded(shapes).items()}


def _recorded_shape(name: str, tensor: LazyTensor, metadata: Mapping[str, str]) -> tuple[int, ...]:
    """city96's converter gives a tensor rows that the K types can hold, and notes its real shape."""
    if _ORIGINAL_SHAPE + name not in metadata:
        return tensor.spec.shape
    sides = metadata[_ORIGINAL_SHAPE + name].strip("[]").split(", ", limits.DIMENSIONS)
    shape = tuple(int(side) for side in sides if side.isdecimal() and len(side) < 20)
    if len(shape) != len(sides) or math.prod(shape) != math.prod(tensor.spec.shape):
        raise damaged(tensor.label, f"the original shape of {name} does not fit its values")
    return shape
