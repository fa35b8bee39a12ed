"""FP8 weights whose scales are kept elsewhere, or are lost."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch

from ..checkpoint.lazy import LazyTensor
from ..checkpoint.spec import is_wide_float, values_per_element
from ..common import WeightliftError, text
from ..families.blocks import block_of
from ..families.names import unwrapped
from .codec import DATA, SCALE
from .weight import has_scales

_SAMPLED_WEIGHTS, _SAMPLED_ROWS = 3, 4
# A trained weight's root mean square is under 3. One that was stretched to FP8's range has about 15 or more.
_STRETCHED = 6.0
_ENDING = re.compile(r"\.(?:weight|weight_scale|scale_weight|fp8_scale)$")
_DEEPEST_PREFIX = 2


def bare_layers(tensors: Mapping[str, LazyTensor]) -> list[str]:
    """The layers with an FP8 weight and no scale beside it."""
    layers = (name.removesuffix(f".{DATA}") for name, tensor in tensors.items() if _is_fp8_weight(name, tensor))
    return [layer for layer in layers if not any(f"{layer}.{suffix}" in tensors for suffix in (SCALE, "scale_weight"))]


def mapped_scales(layers: Iterable[str], entries: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The scales that a map has for these layers, under the usual name. Either side may have a prefix of its own."""
    scales = {
        _ENDING.sub("", unwrapped(name)): tensor
        for name, tensor in entries.items()
        if is_wide_float(tensor.spec.dtype) and tensor.spec.columns == 1 and not name.endswith(".bias")
    }
    endings = {layer: [layer.split(".", cut)[-1] for cut in range(_DEEPEST_PREFIX + 1)] for layer in layers}
    found = {layer: next((scales[name] for name in own if name in scales), None) for layer, own in endings.items()}
    return {f"{layer}.{SCALE}": scale for layer, scale in found.items() if scale is not None}


def check_scales_present(tensors: Mapping[str, LazyTensor], label: str) -> None:
    """Refuse FP8 weights that fill their range and have no scale: they would be hundreds of times too large."""
    kinds = defaultdict(list)
    for name, tensor in tensors.items():
        if _is_fp8_weight(name, tensor) and not has_scales(tensor):
            kinds[name.removeprefix(block) if (block := block_of(name)) else ""].append(name)
    for names in kinds.values():
        sampled = names[:: -(-len(names) // _SAMPLED_WEIGHTS)]
        if statistics.median(_root_mean_square(tensors[name]) for name in sampled) > _STRETCHED:
            raise WeightliftError(
                f"{label}: its FP8 weights ({text.some(names, 1)}) were scaled to fill FP8's range, and their scales "
                "are missing. If it was published with a file that ends in _map.pt, put that beside it. "
                "Otherwise use the model's bf16 version."
            )


def _root_mean_square(tensor: LazyTensor) -> float:
    rows = torch.empty(min(tensor.spec.rows, _SAMPLED_ROWS), tensor.spec.columns, dtype=torch.float32, device="cpu")
    tensor.read_rows(0, rows)
    return float(rows.square().mean().sqrt())


def _is_fp8_weight(name: str, tensor: LazyTensor) -> bool:
    spec = tensor.spec
    is_matrix = len(spec.shape) == 2 and name.endswith(f".{DATA}")
    is_narrow = spec.dtype.is_floating_point and not is_wide_float(spec.dtype)
    return is_matrix and is_narrow and values_per_element(spec.dtype) == 1
