"""Deciding, from shapes and dtypes, which weights get quantized."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .. import text
from ..checkpoint.filters import KeyFilter
from ..checkpoint.lazy import LazyTensor
from ..checkpoint.spec import is_wide_float
from ..errors import WeightliftError
from .format import Format
from .layers import choose_layers
from .stored import QuantizedWeight, is_rescaled


@dataclass(frozen=True)
class Selection:
    names: frozenset[str]
    notes: tuple[str, ...]


def is_quantized(tensor: LazyTensor) -> bool:
    """Whether a weight is in 8 bits or fewer and would stay so, with or without a scale."""
    return tensor.native if isinstance(tensor, QuantizedWeight) else not is_wide_float(tensor.spec.dtype)


def select(
    tensors: Mapping[str, LazyTensor], linear: Collection[str] | None, format: Format, keys: KeyFilter, who: str
) -> Selection:
    """The weights to quantize among the `linear` ones, or among all matrices where there is no model to ask."""
    if linear is None:
        linear = [name for name, tensor in tensors.items() if name.endswith(".weight") and len(tensor.spec.shape) == 2]
    chosen = choose_layers((name for name in linear if name in tensors), keys)
    if not chosen:
        cause = "the key filters leave none" if keys else "it has none inside blocks"
        raise WeightliftError(
            f"{who}: there is no linear layer to quantize; {cause}. Name some, such as "
            f"{text.some(linear, 1) or 'attn'}, in the include filter."
        )
    already = [name for name in chosen if is_quantized(tensors[name])]
    fresh = [name for name in chosen if not is_quantized(tensors[name])]
    names = frozenset(name for name in fresh if format.fits(tensors[name].spec.shape))
    again = sum(is_rescaled(tensors[name]) for name in names)
    notes = [
        f"{text.count(number, 'layer')} {what}"
        for number, what in (
            (len(already), "already quantized: left as they are, since a second rounding only adds error"),
            (len(fresh) - len(names), f"left in full precision: their shapes do not fit {format.name}"),
            (again, "already quantized with scales that ComfyUI cannot run: rounded a second time"),
        )
        if number
    ]
    spellings = (
        spelling for name in linear for spelling in (f"diffusion_model.{name}", name, name.removesuffix(".weight"))
    )
    if unused := keys.unused(spellings):
        notes.append(f"no linear layer matches {text.some(unused)}")
    return Selection(names, tuple(notes))
