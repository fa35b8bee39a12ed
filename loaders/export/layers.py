"""The form that each changed layer takes in a file. Its tensors' shapes are known before any is computed."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..checkpoint.spec import Spec, is_wide_float
from ..common import WeightliftError, text
from ..lora.adapters import DoRA, LowRank
from ..lora.patch import Patches, weight_patches
from .change import Change
from .factors import Approximation, approximated, balanced, of_full_rank, squared_norm, truncated
from .kept import DOWN, MAGNITUDE, UP, Tensors, as_it_is, is_row_dora, row_dora, shaped
from .names import IN_COMFY, LoraLayout, Names

JOINED, SHRUNK, WHOLE, SMALL, TABLE = "joined", "shrunk", "whole", "small", "table"
"""A layer's form, unless it is an adapter's kind: exact factors, fewer ranks, a whole matrix, a small tensor, or a
block's own table, such as Wan's modulation."""

_EMBEDDING = re.compile(r"(?:embed_tokens|(?:token|position)_embedding|shared|\.embed)\.weight$")
_ENDINGS = {
    "comfy": {UP: "lora_B.weight", DOWN: "lora_A.weight"},
    "kohya": {UP: "lora_up.weight", DOWN: "lora_down.weight"},
    "diffusers": {
        UP: "lora_B.weight",
        DOWN: "lora_A.weight",
        MAGNITUDE: "lora_magnitude_vector",
        "diff_b": "lora_B.bias",
    },
}


class Made(NamedTuple):
    tensors: Tensors
    lost: float = 0.0
    total: float = 0.0
    """The squared norms of what they leave out, and of the change. Both are 0 where no rank is limited."""


class _Form(NamedTuple):
    kind: str
    specs: dict[str, Spec]
    make: Callable[[], Made]


@dataclass(frozen=True)
class Layer:
    stem: str
    kind: str
    specs: dict[str, Spec]
    """By their names in the file."""
    make: Callable[[], Made]


def layers_of(names: Names, patches: Mapping[str, Patches], max_rank: int) -> list[Layer]:
    """Whatever the layout cannot hold is refused here."""
    layout, changes = names.layout, dict[tuple[str, bool], tuple[str, Change]]()
    for name, tensor in names.model.tensors.items():
        own = [(patch, strength) for patch, strength in patches.get(name, ()) if strength]
        for stem, rows in names.places(name) if own else ():
            if (change := Change(tensor, own, rows)).patches:
                changes[stem, name.endswith("bias") and not stem.endswith("bias")] = name, change
    # PEFT makes every layer a DoRA, or none.
    all_doras = layout == "diffusers" and all(is_row_dora(c) and len(c.shape) == 2 for _, c in changes.values())
    all_doras = all_doras and all(_dora_rank(c) <= (max_rank or _dora_rank(c)) for _, c in changes.values())
    return [
        _named(stem, form, layout)
        for (stem, is_bias), (name, change) in changes.items()
        for form in _forms(name, change, layout, max_rank, is_bias, (stem, False) in changes, all_doras, names)
    ]


def _dora_rank(change: Change) -> int:
    return sum(own.adapter.rank or 0 for own, _ in weight_patches(change.patches))


def _forms(
    name: str,
    change: Change,
    layout: LoraLayout,
    max_rank: int,
    is_bias: bool,
    has_factors: bool,
    all_doras: bool,
    names: Names,
) -> Iterator[_Form]:
    is_matrix = len(change.shape) > 1 and name.endswith("weight")
    weight = names.model.tensors.get(name.removesuffix("bias") + "weight") if is_bias else None
    if layout == "diffusers" and (_EMBEDDING.search(name) or not (is_matrix or (weight and weight.spec.shape[1:]))):
        raise WeightliftError(
            f"{names.model.label}: {text.printable(name)} is changed, and diffusers loads LoRAs only into linear "
            f"layers and convolutions. {IN_COMFY}"
        )
    if layout == "diffusers" and weight and not has_factors:  # PEFT has a bias only beside factors
        shape = (change.shape[0], *weight.spec.shape[1:])
        zeros = {
            DOWN: Spec((1, *shape[1:]), torch.float16),
            UP: Spec((shape[0], 1, *[1] * len(shape[2:])), torch.float16),
        }
        yield _Form(SMALL, zeros, lambda: Made({ending: spec.empty().zero_() for ending, spec in zeros.items()}))
    if all_doras:
        yield _kept(
            change, DoRA.kind, lambda: (own := row_dora(change)) | {MAGNITUDE: own[MAGNITUDE].flatten()}, max_rank
        )
    elif is_matrix:
        yield _matrix(change, layout, max_rank)
    else:
        kind = SMALL if name.endswith(("weight", "bias", ".scale")) else TABLE
        yield _difference(change, kind, "diff_b" if is_bias else "diff", max_rank)


def _matrix(change: Change, layout: LoraLayout, max_rank: int) -> _Form:
    """Exact, unless that takes more than factors of `max_rank` would."""
    (rows, columns), holds_any = change.sides, layout != "diffusers"
    allowed = max_rank * (rows + columns) if max_rank else float("inf")
    if holds_any and not change.is_plain and (kept := as_it_is(change)):
        values = sum(t.numel() for ending, t in kept[1].items() if t.ndim and ending != MAGNITUDE)
        if values <= allowed:
            return _kept(change, kept[0], lambda: (as_it_is(change) or ("", {}))[1], max_rank, kept[1])
    rank, most = change.rank, min(max_rank or rows, rows, columns)
    if rank and (change.is_plain or rank * (rows + columns) <= rows * columns):
        if max_rank and rank > most:
            return _factors(change, SHRUNK, most, lambda: truncated(change.factors(), most), max_rank)
        return _factors(change, JOINED, rank, lambda: Approximation(change.factors(), 0), max_rank)
    if holds_any and rows * columns <= allowed and not change.is_widened:
        return _difference(change, WHOLE, "diff", max_rank)
    if most == min(rows, columns):
        return _factors(change, WHOLE, most, lambda: Approximation(of_full_rank(change.difference()), 0), max_rank)
    return _factors(change, SHRUNK, most, lambda: approximated(change.difference(), most), max_rank)


def _factors(change: Change, kind: str, rank: int, find: Callable[[], Approximation], max_rank: int) -> _Form:
    """Factors that are only put side by side keep their bits. Others are rounded once, to fp16 or fp32."""
    patches, shape = weight_patches(change.patches), change.shape
    is_copy = kind == JOINED and len(change.dtypes) == 1 and all(map(is_wide_float, change.dtypes))
    is_copy = is_copy and all(
        isinstance(own.adapter, LowRank) and own.adapter.core is None and own.adapter.scale * strength == 1
        for own, strength in patches
    )
    dtype = next(iter(change.dtypes)) if is_copy else torch.float32 if _is_fp32(change) else torch.float16
    specs = {DOWN: Spec((rank, *shape[1:]), dtype), UP: Spec((shape[0], rank, *[1] * len(shape[2:])), dtype)}
    widened = {"reshape_weight": torch.tensor(shape)} if change.is_widened else {}

    def make() -> Made:
        factors, lost = find()
        tensors = shaped(factors if is_copy else balanced(factors), shape)
        return Made(tensors | widened, lost, lost + squared_norm(factors) if max_rank else 0)

    return _Form(kind, specs | {ending: Spec.of(t) for ending, t in widened.items()}, make)


def _difference(change: Change, kind: str, ending: str, max_rank: int) -> _Form:
    """A small tensor is in fp32. A whole weight's change is in bf16, which has the range, unless all is in fp32."""
    is_fp32 = kind != WHOLE or (_is_fp32(change) and change.source.spec.dtype == torch.float32)

    def make() -> Made:
        difference = change.difference()
        return Made({ending: difference.reshape(change.shape)}, 0, float(difference.norm()) ** 2 if max_rank else 0)

    return _Form(kind, {ending: Spec(change.shape, torch.float32 if is_fp32 else torch.bfloat16)}, make)


def _kept(change: Change, kind: str, find: Callable[[], Tensors], max_rank: int, found: Tensors | None = None) -> _Form:
    """A tensor that 16 bits hold exactly is stored so, and one that has taken a strength in fp32."""
    narrow = [dtype for dtype in (torch.bfloat16, torch.float16) if dtype in change.dtypes]
    specs = {
        ending: Spec(
            tuple(t.shape), next((d for d in narrow if t.ndim and torch.equal(t.to(d).to(t), t)), torch.float32)
        )
        for ending, t in (found or find()).items()
    }

    def make() -> Made:
        sizes = (strength * own.norm() for own, strength in weight_patches(change.patches) if max_rank)
        return Made(find(), 0, sum(size**2 for size in sizes))

    return _Form(kind, specs, make)


def _is_fp32(change: Change) -> bool:
    return any(dtype.itemsize > 2 for dtype in change.dtypes)


def _named(stem: str, form: _Form, layout: LoraLayout) -> Layer:
    """kohya's readers want an alpha. One that equals the rank is a scale of 1 for all."""
    alpha = {"alpha": torch.tensor(float(form.specs[DOWN].rows))} if layout == "kohya" and DOWN in form.specs else {}
    specs = form.specs | {ending: Spec.of(t) for ending, t in alpha.items()}
    if layout == "diffusers":  # it widens an input layer by the factors' shape
        specs.pop("reshape_weight", None)
    names = {ending: f"{stem}.{_ENDINGS[layout].get(ending, ending)}" for ending in specs}
    if layout == "diffusers" and MAGNITUDE in names and stem.startswith("text_encoder"):  # transformers loads those
        names[MAGNITUDE] += ".weight"

    def make() -> Made:
        made = form.make()
        tensors = {names[ending]: (made.tensors | alpha)[ending].to(spec.dtype) for ending, spec in specs.items()}
        if not all(bool(tensor.isfinite().all()) for tensor in tensors.values()):
            raise WeightliftError(
                f"The LoRAs give {text.printable(stem)} NaN or infinite values. Lower their strengths, or remove the "
                "one that is damaged."
            )
        return made._replace(tensors=tensors)

    return Layer(stem, form.kind, {names[ending]: spec for ending, spec in specs.items()}, make)
