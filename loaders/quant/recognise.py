"""Finding a file's quantized weights, in every spelling, and the codec of each."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint import safe_json
from ..checkpoint.lazy import LazyTensor
from ..checkpoint.spec import Spec, as_buffer, is_wide_float
from ..common import WeightliftError, text
from . import CODECS, READ_ONLY
from .bank import EXPERTS, Bank, one_expert
from .codec import DATA, EXACT_MATMUL, OPTIONS, SCALE, Codec, MismatchError
from .convrot import INT8_CONVROT
from .passthrough import Passthrough
from .scaled import Scaled, Tiled, tile_shape
from .weight import QuantizedWeight, refusing

_SPELLINGS = {"scale_weight": SCALE, "weight_scale_inv": SCALE, "fp8_scale": SCALE, "scale_input": "input_scale"}
_NOT_PARTS = ("bias", "k_scale", "v_scale", "kv_scale", "output_scale", "_extra_state")  # none changes the weight
_PART = re.compile(r"^weight_|^(?!input_).*(?:scale|zero)")
# Formats whose name only says what the data's dtype and the scale's shape show.
_BY_SCALE = re.compile(r"(?:int8|fp8|float8_e[45]m[23](?:fn)?)_(?:block|row|lode|channel)(?:wise|3d)|int8|fp8")
_OLD_MARKER = "scaled_fp8"
_HARMLESS = ("format", EXACT_MATMUL, EXPERTS, "orig_dtype", "orig_shape", "per_row", "per_channel")
# What converters note about their own work.
_REMARKS = re.compile(
    r"size|^(?:orig|source|convert|quantized|created|calib|learned|comment|note|tool)|version$|_error$"
)


def find_quantized(tensors: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """The same model with each quantized weight as one entry, in place of its parts and markers."""
    dtype, found = main_dtype(tensors), dict[str, LazyTensor]()
    layers: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    unmarked: dict[str, Any] = {}
    has_old_marker = False
    for name, tensor in tensors.items():
        layer, _, suffix = name.rpartition(".")
        if suffix == _OLD_MARKER:  # it asks for exact products only when it has two elements
            unmarked = {} if tensor.spec.shape == (2,) else {"format": None}
            has_old_marker = True
            continue
        found[name] = tensor
        if suffix not in _NOT_PARTS:
            layers[layer][suffix] = tensor
    for layer, own in layers.items():
        if not layer or DATA not in own:
            continue
        name, options = f"{layer}.{DATA}", read_options(layer, own.get(OPTIONS))
        parts = {_SPELLINGS.get(suffix, suffix): tensor for suffix, tensor in own.items() if suffix != OPTIONS}
        narrow = not is_wide_float(own[DATA].spec.dtype)
        has_parts = any(map(_PART.search, parts)) or f"{layer}.{DATA}" in layers
        marked = bool(options)
        assumed = "" if options.get("format") else _format_of(parts)
        options |= {"format": assumed} if assumed else {}
        if SCALE in parts or (narrow and (options or has_parts)):
            parts |= {f"{DATA}.{suffix}": tensor for suffix, tensor in layers.get(name, {}).items()}
            weight = quantized_weight(name, parts, options or unmarked, dtype)
            weight.is_marked = has_old_marker or marked
            found[name] = _checked(weight)
            for suffix in own.keys() - {DATA}:
                del found[f"{layer}.{suffix}"]
        found.pop(f"{layer}.{OPTIONS}", None)
    return found


def _format_of(parts: Mapping[str, LazyTensor]) -> str:
    """The host's format for a layer without a marker, where its parts can be no other."""
    stored = {suffix: part.spec for suffix, part in parts.items()}
    return next((c.host_name for c in CODECS.values() if c.claims(set(stored)) and c.is_evident(stored)), "")


def quantized_weight(
    name: str, parts: Mapping[str, LazyTensor], options: Mapping[str, Any], dtype: torch.dtype
) -> QuantizedWeight:
    stored = {suffix: part.spec for suffix, part in parts.items()}
    options = _respelled(options, stored[DATA])
    with refusing(parts[DATA].label, name):
        codec = codec_for(stored, options)
    spec = Spec(codec.logical_shape(stored), codec.dtype if is_wide_float(codec.dtype) else dtype)
    return QuantizedWeight(name, codec, spec, parts, options)


def codec_for(stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec:
    """The codec that decodes these parts, or else one that hands them on."""
    data, format = stored[DATA], options.get("format")
    if is_wide_float(data.dtype) and SCALE in stored:
        return Tiled(text.dtype_name(data.dtype), "", data.dtype, tile=tile_shape(data, stored[SCALE]))
    if EXPERTS in options and len(data.shape) == 3:
        expert = codec_for(one_expert(stored), {key: value for key, value in options.items() if key != EXPERTS})
        stacked = all(spec.rows == data.rows or spec.rows * spec.columns == 1 for spec in stored.values())
        if expert.decodes and expert.runs_in_host and stacked:
            return Bank.of(expert, stored)
        return Passthrough.of(stored, options)
    switches = {key for key, value in options.items() if value and key not in _HARMLESS and not _REMARKS.search(key)}
    declared = [codec for codec in (*CODECS.values(), *READ_ONLY) if codec.host_name == format]
    # Converters mislabel a dtype, so the others are tried too; but not for a format that they would misread.
    others = CODECS.values() if not format or (declared and isinstance(declared[0], Scaled)) else ()
    for codec in (*declared, *others):
        understands = codec.claims(set(stored)) and switches <= set(codec.known_options)
        if understands and (found := codec.recognise(stored, options)):
            return found
    return Passthrough.of(stored, options)


def _checked(weight: QuantizedWeight) -> LazyTensor:
    """Refuse a layer with a part too many or too few."""
    codec, data, layer = weight.codec, weight.parts[DATA], weight.name.removesuffix(DATA)
    # Converters leave a scale of one beside the layers that they skip.
    skipped = is_wide_float(data.spec.dtype) and bool((weight.parts[SCALE].read().float() == 1).all())
    with refusing(weight.label, weight.name):
        if unclaimed := [suffix for suffix in weight.parts if suffix not in (*codec.required, *codec.optional)]:
            raise MismatchError(f"is quantized with a part that no known format has ({text.some(unclaimed)})")
        if not codec.host_name and not codec.decodes and weight.parts.keys() == {DATA, SCALE} and not weight.options:
            raise MismatchError(f"is {text.dtype_name(codec.dtype)} with a scale, in no format that is known")
    if missing := [suffix for suffix in codec.required if suffix not in weight.parts]:
        raise WeightliftError(
            f"{weight.label}: {text.printable(weight.name)} is quantized, and {text.printable(layer + missing[0])} "
            "is missing. Use a file that is published for ComfyUI, or the model's bf16 version."
        )
    return data if skipped else weight


def main_dtype(tensors: Mapping[str, LazyTensor]) -> torch.dtype:
    """The full-precision dtype that most of a model's values have."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in tensors.items():
        suffix = name.rpartition(".")[2]
        if is_wide_float(tensor.spec.dtype) and not _SPELLINGS.get(suffix, suffix).startswith(
            ("weight_", "input_scale")
        ):
            counts[tensor.spec.dtype] += tensor.spec.rows * tensor.spec.columns
    return counts.most_common(1)[0][0] if counts else torch.bfloat16


def read_options(layer: str, marker: LazyTensor | None) -> dict[str, Any]:
    raw = bytes(as_buffer(marker.read())) if marker else b""
    return (
        safe_json.parse_object(raw, f"{marker.label}: {text.printable(layer)}.{OPTIONS}") if marker and any(raw) else {}
    )


def _respelled(options: Mapping[str, Any], data: Spec) -> dict[str, Any]:
    """Other converters' markers in ComfyUI's words."""
    nested = options.get("params")  # ComfyUI reads options from there too
    own = (nested if isinstance(nested, dict) else {}) | {
        key: value for key, value in options.items() if key != "params"
    }
    own = {key.replace("quarot", "convrot"): value for key, value in own.items()}
    if isinstance(own.get("format"), str) and _BY_SCALE.fullmatch(own["format"]):
        own["format"] = None
    if not own.get("format") and own.get("convrot") and data.dtype == INT8_CONVROT.dtype:
        own["format"] = INT8_CONVROT.host_name
    return own
