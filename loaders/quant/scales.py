"""Finding the scales of quantized weights in a file, in every spelling."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch

from .. import text
from ..checkpoint import safe_json
from ..checkpoint.lazy import JoinedTensor, LazyTensor
from ..checkpoint.reading import QUANT_METADATA, quantized_layers
from ..checkpoint.spec import as_buffer, is_wide_float
from ..errors import WeightliftError
from .stored import OPTIONS, QuantizedWeight

_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")
_EXTRAS = {
    "input_scale": "input_scale",
    "scale_input": "input_scale",
    "weight_scale_2": "weight_scale_2",
    "pre_quant_scale": "pre_quant_scale",
}
_MARKER = "scaled_fp8"


def attach_scales(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str], who: str) -> dict[str, LazyTensor]:
    """The same model with each quantized weight as one entry, and its scales and markers folded into it."""
    listed = quantized_layers(metadata[QUANT_METADATA], who) if QUANT_METADATA in metadata else {}
    dtype = main_dtype(tensors, only_wide=True)
    marker = next((t for name, t in tensors.items() if name.rpartition(".")[2] == _MARKER), None)
    rest = {name: tensor for name, tensor in tensors.items() if name.rpartition(".")[2] != _MARKER}
    for name in [name for name in rest if name.endswith(".weight")]:
        layer, data = name.removesuffix("weight"), rest[name]
        scales = [rest.pop(layer + leaf) for leaf in _SCALES if layer + leaf in rest]
        options = _options(layer, rest, listed)
        if not scales:
            if options and not is_wide_float(data.spec.dtype):
                raise WeightliftError(
                    f"{data.who}: {text.printable(name)} is quantized, and {layer}weight_scale is missing. "
                    "Download the file again."
                )
            continue
        extras = {ours: rest.pop(layer + leaf) for leaf, ours in _EXTRAS.items() if layer + leaf in rest}
        if is_wide_float(data.spec.dtype):
            # Converters leave a scale of one beside the layers that they skip.
            if not bool((scales[0].read().float() == 1).all()):
                rest[name] = _scaled_copy(data, scales[0])
            continue
        if marker is not None and marker.spec.shape != (2,) and not options:
            options = {"format": None}  # the old marker asks for exact products only when it has two elements
        rest[name] = QuantizedWeight(name, data, scales[0], options, extras, dtype)
    return rest


def main_dtype(tensors: Mapping[str, LazyTensor], only_wide: bool = False) -> torch.dtype:
    """The floating-point dtype that most of a model's values have."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        spec = tensor.spec
        wanted = is_wide_float(spec.dtype) if only_wide else spec.dtype.is_floating_point
        if wanted and name.rpartition(".")[2] not in (*_SCALES, *_EXTRAS):
            counts[spec.dtype] += spec.rows * spec.columns
    return counts.most_common(1)[0][0] if counts else torch.bfloat16


def _options(layer: str, rest: dict[str, LazyTensor], listed: dict[str, Any]) -> dict[str, Any]:
    stored = rest.pop(layer + OPTIONS, None)
    if stored is not None:
        raw = bytes(as_buffer(stored.read()))
        return safe_json.parse_object(raw, f"{stored.who}: {text.printable(layer)}{OPTIONS}") if any(raw) else {}
    names = (layer[:-1], layer[:-1].removeprefix("model.diffusion_model."))
    options: Any = next((listed[name] for name in names if name in listed), {})
    return options if isinstance(options, dict) else {"format": options}


def _scaled_copy(data: LazyTensor, scale: LazyTensor) -> LazyTensor:
    """A full-precision weight times its scale. Any format applies a scale alike, and the join hides which it was."""
    weight = QuantizedWeight("a weight", data, scale, {"format": "float8_e4m3fn"}, {}, data.spec.dtype)
    return JoinedTensor([(weight, 0, data.spec.rows)])
