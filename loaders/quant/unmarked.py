"""Quantized weights without markers. Their parts may stand for either of two things, so other evidence decides."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import torch

from ..checkpoint.lazy import HeldTensor, LazyTensor
from ..common import WeightliftError, text
from . import kitchen
from .codec import SCALE
from .convrot import INT8_CONVROT
from .int8 import INT8
from .weight import QuantizedWeight, pieces

_ROTATION = re.compile(r"(?i)(?<!no[-_ ])(?<!non[-_ ])(?<!no)(?:conv[-_ ]?rot|quarot|hadamard)")
_SAMPLED_WEIGHTS, _SAMPLED_ROWS = 16, 128
_CLEAR = 0.15  # five times what chance gives either measure
_MOST_FROM_ONE = 0.5


def check_unmarked(tensors: Mapping[str, LazyTensor], label: str, said: Iterable[str], by_modelopt: bool) -> list[str]:
    """Refuse where anything speaks against the plain reading, and otherwise give notes.

    `said` are the texts that describe the file, and `by_modelopt` is whether it has a config of that tool or its kind.
    """
    weights = [tensor for tensor in tensors.values() if isinstance(tensor, QuantizedWeight)]
    unmarked = [weight for weight in weights if not weight.is_marked]
    packed, integers = assumed_packing(tensors), [w for w in unmarked if w.codec == INT8]
    swizzled = [weight for weight in unmarked if SCALE in weight.codec.swizzled]
    name = packed or next((weight.codec.name for weight in swizzled), "")
    if name and (by_modelopt or _pooled(_gain_of_scales_by_row, swizzled) > _CLEAR):
        sign = "its quantization config" if by_modelopt else "the order of its scales"
        raise WeightliftError(
            f"{label} is quantized to {name} by a tool such as ModelOpt, as {sign} shows, which packs it in another "
            f"order than ComfyUI. Use the {name} file that is published for ComfyUI, or the bf16 one."
        )
    # In a file that marks its rotated layers, the others are plain.
    if integers and not any(weight.is_marked and weight.codec.dtype == INT8.dtype for weight in weights):
        gain = _pooled(_gain_of_rotating_back, integers)
        if gain > _CLEAR or (gain > -_CLEAR and any(map(_ROTATION.search, said))):
            sign = "values show" if gain > _CLEAR else "name or header says"
            raise WeightliftError(
                f"{label} is int8 convrot, as its {sign}, and has lost the markers that say which layers are rotated "
                "and how. Use the file as it was published, or the model's bf16 version."
            )
    if packed:
        return [f"its {packed} layers have no markers, and are taken to be packed in ComfyUI's order"]
    return ["its scales have no markers, and are applied; ComfyUI's own loader leaves them out"] if unmarked else []


def assumed_packing(tensors: Mapping[str, LazyTensor]) -> str:
    """The format of weights under 8 bits that have no marker, if any. No value shows the order within a byte."""
    weights = (piece for tensor in tensors.values() for piece in pieces(tensor) if isinstance(piece, QuantizedWeight))
    return next((weight.codec.name for weight in weights if not weight.is_marked and weight.codec.bits < 8), "")


def check_not_assumed(format: str, label: str) -> None:
    if format:
        raise WeightliftError(
            f"{label} has {text.printable(format)} layers without markers, so their packing is only assumed, and a "
            "new file would state it as a fact. Use the file that is published for ComfyUI, or the bf16 one."
        )


def _pooled(measure: Callable[[QuantizedWeight], float | None], weights: list[QuantizedWeight]) -> float:
    """A sample's measures, added up so that chance gives the same however many they are."""
    with suppress(WeightliftError):  # without comfy-kitchen, values show nothing
        measured = map(measure, weights[:: len(weights) // _SAMPLED_WEIGHTS + 1])
        values = [max(min(value, _MOST_FROM_ONE), -_MOST_FROM_ONE) for value in measured if value is not None]
        return sum(values) / math.sqrt(len(values) or 1)
    return 0.0


def _first_rows(weight: QuantizedWeight) -> torch.Tensor:
    rows = torch.empty(min(weight.spec.rows, _SAMPLED_ROWS), weight.spec.columns, dtype=torch.float32, device="cpu")
    weight.read_rows(0, rows)
    return rows


def _gain_of_rotating_back(weight: QuantizedWeight) -> float | None:
    """A rotation makes any values Gaussian. Those further from that, as stored or rotated back, are the real ones."""
    if not INT8_CONVROT.fits(weight.spec.shape) or weight.spec.rows < _SAMPLED_ROWS:
        return None
    rows = _first_rows(weight)
    rows = rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
    stored, back = (abs(float(own.pow(4).mean()) - 3) for own in (rows, kitchen.rotated(rows, INT8_CONVROT.group)))
    return back - stored


def _gain_of_scales_by_row(weight: QuantizedWeight) -> float | None:
    """Each with its own scale, a weight's groups are much alike in size. With one another's, they are less so."""
    codec, stored = weight.codec, weight.parts[SCALE].read()
    shape = codec.parts(weight.spec.shape)[SCALE].shape
    if stored.numel() != torch.Size(shape).numel():  # only ComfyUI's order is padded
        return None
    parts = {**weight.parts, SCALE: HeldTensor(codec.pack(SCALE, stored.view(shape)), weight.label)}
    readings = weight, QuantizedWeight(weight.name, codec, weight.spec, parts, weight.options)
    sizes = (_first_rows(own).unflatten(1, (shape[1], -1)).abs().mean(2).clamp(min=1e-30) for own in readings)
    comfy, by_row = (float(own.log().var()) for own in sizes)
    return 1 - by_row / comfy if comfy else None
