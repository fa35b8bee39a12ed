"""Stored weights that a GPU's kernels would throw on, in a form that they take. No weight's values change."""

from collections import Counter
from dataclasses import replace
from typing import TypeVar

import torch

from ..checkpoint.lazy import JoinedTensor, LazyTensor
from ..checkpoint.spec import Spec
from ..common import text
from ..quant import UNPACKED, kitchen
from ..quant.codec import DATA, EXACT_MATMUL, SCALE
from ..quant.grouped import ROW_SCALE, Grouped
from ..quant.weight import QuantizedWeight, refusing, runs_fast
from .component import Component

NO_KERNEL = "{} that a GPU's fast matmul would fail on: still quantized, but multiplied in full precision"

_C = TypeVar("_C", bound=Component)


def runnable(component: _C) -> tuple[_C, list[str]]:
    """The component as ComfyUI can run it on a GPU, and notes on what that took."""
    changes: set[tuple[str, str]] = set()

    def changed(tensor: LazyTensor) -> LazyTensor:
        if isinstance(tensor, JoinedTensor):
            parts = [(changed(part), first, length) for part, first, length in tensor.parts]
            return tensor if parts == list(tensor.parts) else JoinedTensor(parts)
        if not isinstance(tensor, QuantizedWeight):
            return tensor
        if isinstance(tensor.codec, Grouped) and not tensor.codec.runs_on_gpu:
            note = f"{{}} stored as {tensor.codec.title}, which a GPU cannot run: now int8_convrot, larger but as exact"
            changes.add((tensor.name, note))
            tensor = _as_int8_convrot(tensor, tensor.codec)
        if runs_fast(tensor) and not tensor.codec.has_kernel(tensor.spec.shape):
            changes.add((tensor.name, NO_KERNEL))
            options = {**tensor.options, EXACT_MATMUL: True}
            tensor = QuantizedWeight(tensor.name, tensor.codec, tensor.spec, tensor.parts, options)
        return tensor

    tensors = {name: changed(tensor) for name, tensor in component.tensors.items()}
    counts = sorted(Counter(note for _, note in changes).items())
    return replace(component, tensors=tensors), [note.format(text.count(layers, "layer")) for note, layers in counts]


def _as_int8_convrot(weight: QuantizedWeight, stored: Grouped) -> QuantizedWeight:
    codec = replace(UNPACKED, group=stored.rotation)
    parts = {DATA: _Int8Rows(weight, stored), SCALE: weight.parts[ROW_SCALE], **weight.extras}
    return QuantizedWeight(weight.name, codec, weight.spec, parts, codec.options(runs_fast(weight)))


class _Int8Rows(LazyTensor):
    """A 4- or 6-bit weight's codes, decoded as far as int8."""

    def __init__(self, weight: QuantizedWeight, codec: Grouped) -> None:
        self.spec, self.label = Spec(weight.spec.shape, torch.int8), weight.label
        self._weight, self._codec = weight, codec

    def read_rows(self, start: int, out: torch.Tensor) -> None:
        weight, stored = self._weight, self._weight.parts[DATA]
        data = Spec((len(out), stored.spec.columns), stored.spec.dtype).empty()
        stored.read_rows(start, data)
        parts = {DATA: data, **self._codec.rows(weight.unpacked(), slice(start, start + len(out)))}
        with refusing(self.label, weight.name):
            for rows in kitchen.row_slices(data, 2):
                out[rows] = self._codec.decode_to_int8(self._codec.rows(parts, rows))

    def warm(self, start: int, stop: int) -> None:
        self._weight.warm(start, stop)

    def identity(self) -> object:
        return "as int8", self._weight.identity()
