"""Adapter kinds, and building one from a module's tensors."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from .base import Adapter, MalformedError, Tensors, require
from .dense import Diff, Replacement
from .dora import DoRA
from .low_rank import LowRank
from .lycoris import LoHa, LoKr
from .transforms import ColumnRotation, GLoRA, RowRotation, Transform, cayley_rotation, packed_rotation

__all__ = [
    "RANKED",
    "Adapter",
    "ColumnRotation",
    "Conventions",
    "Diff",
    "DoRA",
    "GLoRA",
    "LoHa",
    "LoKr",
    "LowRank",
    "MalformedError",
    "Replacement",
    "RowRotation",
    "Transform",
    "build",
    "has_factors",
    "rank_of",
]

Scale = Callable[[int | None], float]
"""The trainer's multiplier for a module, given the rank that its tensors show."""


class Conventions(NamedTuple):
    """What a module's tensors leave to their trainer."""

    transposed: bool
    """Whether its layer stores the weight as [in, out]."""
    neumann_terms: int | None
    """For PEFT's OFT."""
    lycoris_oft: bool
    """Whether `oft_blocks` are kohya's or LyCORIS's, and not those of ComfyUI's own trainer."""


def build(tensors: Tensors, scale: Scale, conventions: Conventions) -> list[tuple[str, Adapter]]:
    """A module's adapters in the order of applying, each with what it changes: `weight`, `bias` or `modulation`."""
    main = _rotation(tensors, conventions) or _main(tensors, scale, conventions.transposed)
    # PEFT's magnitude always goes by row, although for a convolution it is shaped like kohya's by column.
    magnitude = tensors["magnitude"].flatten() if "magnitude" in tensors else tensors.get("dora_scale")
    if (multipliers := _row_multipliers(tensors)) is not None:
        if not isinstance(main, ColumnRotation):
            raise MalformedError("has the DoRA multipliers of OneTrainer's OFT, and no oft_R that goes with them")
        main = replace(main, multipliers=multipliers)
    elif magnitude is not None:
        if isinstance(main, Transform):
            raise MalformedError(f"has a DoRA scale on its {main.kind}, which is not supported")
        if main is None:
            raise MalformedError("has a DoRA scale, and the factors that go with it are missing")
        main = DoRA(main, magnitude)
    whole = [(target, kind(tensors[role])) for role, target, kind in _WHOLE if role in tensors]
    # PEFT saves a base weight that has changed beside the LoRA that goes on top of it.
    found: list[tuple[str, Adapter]] = [own for own in whole if isinstance(own[1], Replacement)]
    found += [("weight", main)] if main else []
    if "up_bias" in tensors:
        found.append(("bias", Diff(tensors["up_bias"], scale(main.rank) if main else 1.0)))
    found += [own for own in whole if not isinstance(own[1], Replacement)]
    if not found:
        raise MalformedError(f"has only {' and '.join(tensors)}, and its factors are missing")
    return found


def rank_of(tensors: Tensors) -> int | None:
    """The rank that a module's factors show, before they are checked."""
    if "glora_a2" in tensors:  # early versions have its factors the other way round
        return min(tensors["glora_a2"].shape[:2], default=None)
    return next((len(tensors[role]) for role in RANKED if role in tensors and tensors[role].ndim), None)


def has_factors(tensors: Tensors) -> bool:
    """Whether they are a trained layer's, as opposed to whole tensors."""
    return not tensors.keys() <= {role for role, _, _ in _WHOLE}


RANKED = ("down", "embedding_down", "hada_w2_b", "lokr_w2_b", "lokr_w1_b")
_WHOLE = (
    ("diff", "weight", Diff),
    ("diff_b", "bias", Diff),
    ("diff_m", "modulation", Diff),
    ("set_weight", "weight", Replacement),
    ("set_bias", "bias", Replacement),
)


def _rotation(tensors: Tensors, conventions: Conventions) -> Adapter | None:
    if "oft_blocks" in tensors:
        constraint = float(tensors["alpha"].flatten()[:1].float().sum()) if "alpha" in tensors else 0.0
        return cayley_rotation(tensors["oft_blocks"], tensors.get("rescale"), constraint, conventions.lycoris_oft)
    if "oft_R" in tensors:
        return packed_rotation(require(tensors, "oft_R")[0], conventions.neumann_terms, "scaled_oft" in tensors)
    return None


def _row_multipliers(tensors: Tensors) -> torch.Tensor | None:
    """OneTrainer's DoRA for OFT, in each of its three spellings. A rotation keeps each row's length."""
    if "dora_log_multiplier" in tensors:
        return tensors["dora_log_multiplier"].float().exp().flatten()
    if "initial_norm" not in tensors:
        return tensors["dora_multiplier"].flatten() if "dora_multiplier" in tensors else None
    if "dora_scale" not in tensors or tensors["dora_scale"].shape != tensors["initial_norm"].shape:
        raise MalformedError("has an initial_norm, and no dora_scale of that shape")
    return (tensors["dora_scale"].float() / tensors["initial_norm"].float().clamp(min=1e-20)).flatten()


def _main(tensors: Tensors, scale: Scale, transposed: bool) -> Adapter | None:
    kinds = {role.partition("_")[0] for role in tensors if role != "up_bias"}
    adapter: LowRank | LoHa | LoKr | GLoRA
    if "embedding" in kinds:
        down, up = require(tensors, "embedding_down", "embedding_up")
        adapter = LowRank(down.flatten(1).T, up.flatten(1).T)
    elif kinds & {"up", "down", "mid"}:
        up, down = require(tensors, "up", "down")
        adapter = LowRank(down.flatten(1).T, up.flatten(1).T) if transposed else LowRank(up, down, tensors.get("mid"))
    elif "hada" in kinds:
        adapter = LoHa(_part(tensors, "hada_w1", "hada_t1"), _part(tensors, "hada_w2", "hada_t2"))
    elif "lokr" in kinds:
        adapter = LoKr(_part(tensors, "lokr_w1", "lokr_t1"), _part(tensors, "lokr_w2", "lokr_t2"))
    elif "glora" in kinds:
        a1, a2, b1, b2 = require(tensors, "glora_a1", "glora_a2", "glora_b1", "glora_b2")
        if len(a1) < a1.shape[1]:  # early versions numbered the factors the other way round
            a1, a2, b1, b2 = a2, a1, b2, b1
        adapter = GLoRA(LowRank(a1, a2), LowRank(b1, b2, tensors.get("glora_bm")))
    else:
        return None
    return replace(adapter, scale=scale(adapter.rank))


def _part(tensors: Tensors, role: str, core: str) -> Adapter:
    """One of a LyCORIS adapter's two parts: whole, or as two factors, which a Tucker core holds transposed."""
    if role in tensors:
        return Diff(require(tensors, role)[0])
    up, down = require(tensors, f"{role}_a", f"{role}_b")
    return LowRank(up.flatten(1).T, down, tensors[core]) if core in tensors else LowRank(up, down)
