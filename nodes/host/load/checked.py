"""Holding what the host's loaders build against the tensors that they were given. By themselves they only log."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ....loaders.checkpoint.tracker import LoadTracker
from ....loaders.common import WeightliftError, text
from ....loaders.model.stored import missing_error
from ....loaders.quant.codec import DATA
from ..model import layers
from ..model.patcher import over_views
from . import towers
from .fill import fits

# Parameters that many encoders' files lack, and that encoding does not need.
_OPTIONAL = re.compile(r"logit_scale|text_projection\.weight|lm_head")
_REMEDY = "Check its type, or use the file that is published for ComfyUI."


class UnknownPartError(WeightliftError):
    """The files are whole, but the host has no model that they fit."""


class PlainLayersError(UnknownPartError):
    """The host has built plain layers for quantized weights, and would take their data for their values."""

    def __init__(self, label: str, numbers: list[int]) -> None:
        super().__init__(f"{label} is quantized, and this ComfyUI runs it only in 16 bits. Use its bf16 version.")
        self.numbers = numbers


def checked(
    load: Callable[[], Any],
    sources: Iterable[torch.Tensor],
    label: str,
    quantized: Sequence[Mapping[str, torch.Tensor]] = (),
) -> Any:
    """`quantized` has, for each file, the data of its quantized weights."""
    tracker, codes = LoadTracker(sources), [LoadTracker(own.values()) for own in quantized]
    try:
        with ExitStack() as stack:
            for own in (tracker, *(own for own, data in zip(codes, quantized, strict=True) if data)):
                stack.enter_context(own)
            part = load()
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the host's loaders fail in many ways on a model that they do not know
        too_narrow = set(re.findall(r"size mismatch for (\S+):", str(error)))  # only a plain layer checks that
        if plain := [number for number, own in enumerate(quantized) if too_narrow and too_narrow <= own.keys()]:
            raise PlainLayersError(label, plain) from None
        cause = text.printable(" ".join(str(error).split()))
        raise UnknownPartError(f"{label} is not one that this ComfyUI can build ({cause}). {_REMEDY}") from None
    patcher = getattr(part, "patcher", None)
    model = patcher.model if patcher else nn.Module()
    unbuilt = [f"{path}.weight" for path, module in model.named_modules() if layers.unbuilt(module, torch.float32)]
    missing = [name for name in (*tracker.unfilled(model), *unbuilt) if not _OPTIONAL.search(name)]
    missing = towers.take_out_missing(model, missing, label)
    if patcher is None or 2 * len(missing) > len(list(model.parameters())):
        lacking = f" (it would need {text.some(missing, 1)})" if missing else ""
        raise UnknownPartError(f"{label} is not one that this ComfyUI knows{lacking}. {_REMEDY}")
    _check_shapes(model, label)
    if missing:
        raise missing_error(label, missing)
    if plain := [number for number, own in enumerate(codes) if own.filled(model)]:
        raise PlainLayersError(label, plain)
    part.patcher = over_views(patcher)
    return part


def _check_shapes(model: nn.Module, label: str) -> None:
    """The host's layers for quantized models take a weight of any shape, as does its lazy one under dynamic VRAM."""
    for path, module in model.named_modules():
        weight = getattr(module, DATA, None)
        if weight is None or not (layers.is_linear(module) or isinstance(module, nn.Embedding)):
            continue
        is_table = isinstance(module, nn.Embedding)
        sides = ("num_embeddings", "embedding_dim") if is_table else ("out_features", "in_features")
        needed = tuple(getattr(module, side) for side in sides)
        stored = layers.as_stored(f"{path}.{DATA}", module, weight) if layers.holds_quantized(module, weight) else None
        if not fits(shape := stored.spec.shape if stored else tuple(weight.shape), needed, stored):
            raise UnknownPartError(
                f"{label} is not one that this ComfyUI knows: its {path} is {text.dims(shape)}, and that of the "
                f"nearest model {text.dims(needed)}. {_REMEDY}"
            )
