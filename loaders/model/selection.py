"""Which of a component's weights to quantize, and the codec that each one gets."""

from collections import Counter
from collections.abc import Mapping

from ..checkpoint.filters import KeyFilter
from ..checkpoint.lazy import LazyTensor
from ..common import WeightliftError, text
from ..families.precision import is_measured_by_host
from ..quant import UNPACKED
from ..quant.codec import Codec
from ..quant.weight import QuantizedWeight, has_scales, is_quantized, stored_codec
from .component import Component, layer_spellings

NO_MATCH = "no linear layer matches"
SECOND_ROUNDING = "already quantized: this is their second rounding, and the 16-bit model would give less error"
_OR_MORE = " or more bits"
_CERTAIN = ("left", "already quantized: left", "to ")


def nearest_fitting(codec: Codec | None, shape: tuple[int, ...]) -> Codec | None:
    while codec is not None and not codec.suits(shape):
        codec = codec.fallback()
    return codec


def select_layers(
    component: Component, shapes: Mapping[str, tuple[int, ...]], codec: Codec, keys: KeyFilter, final: bool = True
) -> tuple[dict[str, Codec], list[str]]:
    """The codec of each weight to quantize, and notes. `shapes` are the weights' once their LoRAs are merged.

    The choice is not `final` where a limit on the error or the size may yet change it.
    """
    tensors, linear, wanted = component.tensors, component.linear_weights(), component.layers_to_quantize(keys)
    if not wanted:
        cause = "the key filters leave none" if keys else "it has none inside blocks"
        raise WeightliftError(
            f"{component.label}: there is no linear layer to quantize; {cause}. Name some, such as "
            f"{text.some(linear, 1) or 'attn'}, in the include filter."
        )
    if all(name in component.never_quantized for name in wanted):
        raise WeightliftError(
            f"{component.label}: there is no layer that a single file can have quantized, since "
            f"{component.never_quantized[wanted[0]]}. Bake it without a format; or into a folder, with "
            "--max-shard-size, for this pack's loaders."
        )
    chosen, counts = {}, Counter[str]()
    for name in wanted:
        if name in component.never_quantized:
            counts[f"left in full precision: {component.never_quantized[name]}"] += 1
            continue
        tensor, measured = tensors[name], codec.bits < 8 and is_measured_by_host(name)
        own = nearest_fitting(UNPACKED if measured else codec, shapes[name])
        if is_quantized(tensor) and not _gains(tensor, own):
            counts["already quantized: left as they are, since a second rounding only adds error"] += 1
            continue
        if own is None:
            counts[f"left in full precision: their shapes do not fit {codec.name}"] += 1
            continue
        chosen[name] = own
        if own != codec:
            cause = (
                "ComfyUI may tell the model by their widths" if measured else f"their shapes do not fit {codec.name}"
            )
            counts[f"to {own.title}{'' if final else _OR_MORE}: {cause}"] += 1
        if is_quantized(tensor):
            counts[SECOND_ROUNDING] += 1
        elif has_scales(tensor):
            counts["already quantized with scales that ComfyUI cannot run: rounded a second time"] += 1
    notes = [
        f"{'' if final or note.startswith(_CERTAIN) else 'up to '}{text.count(layers, 'layer')} {note}"
        for note, layers in counts.items()
    ]
    if unused := keys.unused(spelling for name in linear for spelling in layer_spellings(name)):
        notes.append(f"{NO_MATCH} {text.some(unused)}")
    return chosen, notes


def _gains(tensor: LazyTensor, codec: Codec | None) -> bool:
    """Whether to round a quantized weight again: into another kind of format, or as it is fused and must be anyway."""
    stored = stored_codec(tensor)
    if codec is None or (stored and not stored.decodes):
        return False
    is_fused = stored is not None and not isinstance(tensor, QuantizedWeight)
    return is_conversion(tensor, codec) or (is_fused and codec.bits == (stored.bits if stored else 8))


def is_conversion(tensor: LazyTensor, codec: Codec) -> bool:
    """Whether a quantized weight gains by this codec: it shrinks, or goes from FP8 to int8, which more cards run."""
    stored = stored_codec(tensor)
    bits, dtype = (stored.bits, stored.dtype) if stored else (8, tensor.spec.dtype)
    return codec.bits < bits or (codec.bits == bits == 8 and dtype.is_floating_point > codec.dtype.is_floating_point)
