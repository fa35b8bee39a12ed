"""Layers' formats that a file lists in its header, as the `comfy_quant` tensors that other files have."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from ..checkpoint.lazy import HeldTensor, LazyTensor
from ..checkpoint.reading import QUANT_METADATA, quantized_layers
from ..common import WeightliftError, text
from ..families.names import unwrapped
from .codec import DATA, OPTIONS, options_tensor
from .recognise import read_options

_DEEPEST_PREFIX = 4


def with_header_markers(
    tensors: Mapping[str, LazyTensor], all_names: Collection[str], metadata: Mapping[str, str], label: str
) -> dict[str, LazyTensor]:
    """The tensors with a marker for each listed layer. `all_names` are the file's, whatever a filter has left."""
    result = dict(tensors)
    if QUANT_METADATA not in metadata:
        return result
    listed = quantized_layers(metadata[QUANT_METADATA], label)
    for entry, layer in _layers_of(listed, all_names, label).items():
        options: dict[str, Any] = listed[entry] if isinstance(listed[entry], dict) else {"format": listed[entry]}
        own = read_options(layer, tensors.get(f"{layer}.{OPTIONS}"))
        # As in ComfyUI, the header wins. But a rotation that only the layer's own marker has is still there.
        agree = own.get("format") in (None, options.get("format"))
        if f"{layer}.{DATA}" in tensors:
            result[f"{layer}.{OPTIONS}"] = HeldTensor(options_tensor(own | options if agree else options), label)
    return result


def _layers_of(entries: Collection[str], names: Collection[str], label: str) -> dict[str, str]:
    """Each entry's layer. Converters add or drop a prefix such as `net.`, and leave the list as it was."""
    layers = {name.removesuffix(f".{DATA}") for name in names if name.endswith(f".{DATA}")}
    found = {entry: entry for entry in entries if entry in layers}
    rest = {entry: unwrapped(entry) for entry in entries if entry not in found}
    if not rest:
        return found
    under: dict[str, dict[str, str]] = defaultdict(dict)
    for layer in sorted(layers - found.keys()):
        for prefix, ending in _splits(unwrapped(layer)):
            under[prefix][ending] = layer
    lacking = list(rest)
    for dropped, _ in _splits(next(iter(rest.values()))):
        for prefix in sorted(under, key=len):
            matched = {entry: under[prefix].get(name.removeprefix(dropped)) for entry, name in rest.items()}
            lacking = min(lacking, [entry for entry in rest if not matched[entry]], key=len)
            if not lacking:
                return found | {entry: str(layer) for entry, layer in matched.items()}
    raise WeightliftError(
        f"{label}: its {QUANT_METADATA} lists {text.some(lacking, 2)}, and it has no such layer. A part of it is "
        "missing, or its tensors were renamed. Use the file as it was published, or the model's bf16 version."
    )


def _splits(name: str) -> list[tuple[str, str]]:
    """A name as prefix and ending, in each way that leaves it a block's number."""
    parts = name.split(".")
    first_number = next((place for place, part in enumerate(parts) if part.isdigit()), len(parts))
    cuts = range(min(max(first_number, 1), _DEEPEST_PREFIX + 1))
    return [("".join(f"{part}." for part in parts[:cut]), ".".join(parts[cut:])) for cut in cuts]
