"""A tensor in a GGUF file, which the gguf library decodes as its rows are read."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy
import torch

from .files import WeightFile
from .gguf_header import Kind, library
from .lazy import FileTensor, JoinedTensor, LazyTensor, Stage
from .spec import Spec

_SLICE_VALUES = 1 << 18  # the decoder's many temporaries then stay in the processor's cache


@dataclass(eq=False)
class GgufTensor(LazyTensor):
    """Rows that are read into fp32 have the file's exact values, whatever the dtype of `spec`."""

    file: WeightFile
    kind: Kind
    offset: int
    spec: Spec
    head_rows: int = 0
    """If set, the file has the two halves of each head of so many rows interleaved, and reading undoes that."""

    def __post_init__(self) -> None:
        self.label = self.file.label

    @property
    def stored_bytes(self) -> int:
        return self._bytes_of(math.prod(self.spec.shape))

    def as_dtype(self, dtype: torch.dtype) -> "GgufTensor":
        return replace(self, spec=Spec(self.spec.shape, dtype))

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        if not self.head_rows:
            return self._decode(start * self.spec.columns, out.view(-1))
        size, columns = self.head_rows, self.spec.columns
        for head in range(start // size * size, start + len(out), size):
            pairs = torch.empty(size // 2, 2, columns, dtype=torch.float32, device="cpu")
            self._decode(head * columns, pairs.view(-1))
            low, high = max(start, head), min(start + len(out), head + size)
            out[low - start : high - start] = pairs.transpose(0, 1).flatten(0, 1)[low - head : high - head]
        return None

    def warm(self, start: int, stop: int) -> None:
        first, last = (self._bytes_of(row * self.spec.columns) for row in (start, stop))
        self.file.warm(self.offset + first, last - first)

    def staged(self, start: int, stop: int, stage: Stage) -> LazyTensor:
        return LazyTensor.staged(self.as_dtype(torch.float32), start, stop, stage)

    def identity(self) -> object:
        place = str(self.file.path), self.file.stamp, self.offset, self.file.sample(self.offset, self.stored_bytes)
        return place, self.kind, self.spec, self.head_rows

    def _bytes_of(self, values: int) -> int:
        return values // self.kind.values * self.kind.nbytes

    def _decode(self, first: int, out: torch.Tensor) -> None:
        """Fill `out` with the values from `first`. In a reshaped tensor, a row may start inside a block."""
        if not len(out):
            return
        gguf, skipped = library(self.label), first % self.kind.values
        kind, values = gguf.GGMLQuantizationType[self.kind.name], skipped + len(out)
        left = self._bytes_of(values + -values % self.kind.values)
        raw, done = numpy.empty(min(left, self._bytes_of(_SLICE_VALUES)), numpy.uint8), 0
        for _ in self.file.read_through(self.offset + self._bytes_of(first), left, raw.data):
            with numpy.errstate(all="ignore"):  # the pass refuses NaN by name
                decoded = torch.from_numpy(gguf.dequantize(raw[None, :left], kind))[0, skipped:][: len(out) - done]
            out[done : done + len(decoded)] = decoded
            done, left, skipped = done + len(decoded), left - len(raw), 0


def reshaped(tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """A tensor of a GGUF file in another shape of as many values."""
    spec = Spec(shape, tensor.spec.dtype)
    if isinstance(tensor, GgufTensor):
        return replace(tensor, spec=spec)
    return FileTensor(tensor.file, spec, tensor.offset) if isinstance(tensor, FileTensor) else tensor


def stored_pieces(tensor: LazyTensor) -> Iterator[LazyTensor]:
    if isinstance(tensor, JoinedTensor):
        for part, _, _ in tensor.parts:
            yield from stored_pieces(part)
    else:
        yield tensor


def gguf_kind(tensor: LazyTensor) -> Kind | None:
    """The quantized type that a stored tensor has in a GGUF file, if any."""
    return tensor.kind if isinstance(tensor, GgufTensor) and tensor.kind.values > 1 else None


def is_gguf_quantized(tensor: LazyTensor) -> bool:
    return any(map(gguf_kind, stored_pieces(tensor)))


def stored_size(tensor: LazyTensor) -> int:
    """The bytes that a tensor takes in its files."""
    if isinstance(tensor, JoinedTensor) and is_gguf_quantized(tensor):
        return sum(stored_size(part) * rows // part.spec.rows for part, _, rows in tensor.parts)
    return tensor.stored_bytes if isinstance(tensor, GgufTensor) else tensor.spec.nbytes
