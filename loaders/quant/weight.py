"""A quantized weight: a codec, a logical shape and named parts."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from ..checkpoint.gguf_tensor import stored_size
from ..checkpoint.lazy import HeldTensor, JoinedTensor, LazyTensor, Stage
from ..checkpoint.spec import Spec, is_wide_float
from ..common import WeightliftError, text
from .codec import DATA, EXACT_MATMUL, OPTIONS, Codec, MismatchError, options_tensor


class QuantizedWeight(LazyTensor):
    """Reads as the weight that its parts stand for. `spec` has its logical shape, and the dtype to dequantize to."""

    is_marked = True
    """Whether its file says in which format it is. ComfyUI's own loader reads no other."""

    def __init__(
        self, name: str, codec: Codec, spec: Spec, parts: Mapping[str, LazyTensor], options: Mapping[str, Any]
    ) -> None:
        self.name, self.codec, self.spec, self.parts, self.options = name, codec, spec, parts, options
        self.label = parts[DATA].label
        self._unpacked: dict[str, torch.Tensor] | None = None
        self._on_device: dict[str, torch.Tensor] = {}

    @property
    def extras(self) -> dict[str, LazyTensor]:
        """The parts that are about the layer's input, and so outlast a change of the weight."""
        return {name: part for name, part in self.parts.items() if name not in self.codec.required}

    def for_host(self) -> dict[str, LazyTensor]:
        """Its parts and its `comfy_quant`, as ComfyUI takes them."""
        codec, parts, options = self.codec, dict(self.parts), self.options
        if codec.decodes:
            options = {**options, "format": codec.host_name} if options else codec.options(fast_matmul=False)
            if parts[DATA].spec.dtype != codec.dtype:
                parts[DATA] = HeldTensor(parts[DATA].load().view(codec.dtype), self.label)
            for name in codec.respelled:
                parts[name] = HeldTensor(self.unpacked()[name], self.label)
        return parts | {OPTIONS: HeldTensor(options_tensor(options), self.label)}

    def check_decodes(self) -> None:
        with refusing(self.label, self.name):
            if not self.codec.decodes:
                raise MismatchError(f"is stored as {self.codec.name}, which only ComfyUI can compute with")

        try:
            self.codec.check_available()
        except WeightliftError as error:
            raise WeightliftError(f"{self.label} is stored as {self.codec.name}, and reading that {error}") from None

    def unpacked(self) -> dict[str, torch.Tensor]:
        """The required parts but the data, as the codec decodes them."""
        if self._unpacked is not None:
            return self._unpacked
        stored = self._on_device or {name: self.parts[name].read() for name in self.codec.required if name != DATA}
        with refusing(self.label, self.name):
            return {name: self.codec.unpack(name, part, self.spec.shape) for name, part in stored.items()}

    def opened(self) -> "QuantizedWeight":
        twin = copy.copy(self)
        twin._unpacked = self.unpacked()
        return twin

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        self.check_decodes()
        stored = self.parts[DATA]
        data = Spec((len(out), stored.spec.columns), stored.spec.dtype).empty(out.device)
        stored.read_rows(start, data)
        others = self.codec.rows(self.unpacked(), slice(start, start + len(out)))
        parts = {DATA: data.view(self.codec.dtype)} | {name: part.to(out.device) for name, part in others.items()}
        values = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        out.copy_(self.codec.decode(parts, values))

    def warm(self, start: int, stop: int) -> None:
        self.parts[DATA].warm(start, stop)

    def staged(self, start: int, stop: int, stage: Stage) -> LazyTensor:
        self.check_decodes()
        twin = copy.copy(self)
        twin.parts = {**self.parts, DATA: self.parts[DATA].staged(start, stop, stage)}
        scales = {name: self.parts[name] for name in self.codec.required if name != DATA}
        twin._on_device = {name: stage(part, 0, part.spec.rows).view(part.spec.shape) for name, part in scales.items()}
        return twin

    def identity(self) -> object:
        return {name: part.identity() for name, part in self.parts.items()}, dict(self.options), self.spec


@contextmanager
def refusing(label: str, name: str) -> Iterator[None]:
    """Turn a codec's complaint into an error that names the file and the weight."""
    try:
        yield
    except MismatchError as error:
        raise WeightliftError(
            f"{label}: {text.printable(name)} {error}. Use the model's bf16 or fp16 version."
        ) from None


def stored_codec(tensor: LazyTensor) -> Codec | None:
    """The codec that a weight would stay in: its own, or the one that all the pieces of a fused weight have."""
    codecs = {piece.codec if isinstance(piece, QuantizedWeight) else None for piece in pieces(tensor)}
    codec = codecs.pop() if len(codecs) == 1 else None
    if codec is None or not codec.runs_in_host:
        return None
    return codec if isinstance(tensor, QuantizedWeight) or (codec.decodes and codec.fits(tensor.spec.shape)) else None


def is_quantized(tensor: LazyTensor) -> bool:
    """Whether a weight is in 8 bits or fewer and would stay so, with or without a scale."""
    return stored_codec(tensor) is not None if has_scales(tensor) else not is_wide_float(tensor.spec.dtype)


def has_scales(tensor: LazyTensor) -> bool:
    """Whether reading a tensor dequantizes a weight."""
    return any(isinstance(piece, QuantizedWeight) for piece in pieces(tensor))


def stored_bytes(tensor: LazyTensor) -> int:
    return sum(map(stored_size, tensor.parts.values() if isinstance(tensor, QuantizedWeight) else [tensor]))


def runs_fast(tensor: LazyTensor) -> bool:
    """Whether a stored weight lets ComfyUI quantize its layer's inputs."""
    first = pieces(tensor)[0]
    return isinstance(first, QuantizedWeight) and bool(first.options) and not first.options.get(EXACT_MATMUL)


def pieces(tensor: LazyTensor) -> list[LazyTensor]:
    """The stored tensors that a weight is read from."""
    return [part for part, _, _ in tensor.parts] if isinstance(tensor, JoinedTensor) else [tensor]
