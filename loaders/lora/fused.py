"""A DoRA over the columns of a fused weight, on a model that keeps the weight's parts apart.

Each column's length runs through all the parts, so each part is cut from the whole, merged as its trainer had it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from ..checkpoint.lazy import LazyTensor
from ..families.convert import module_shapes
from ..families.links import links
from ..weights import Weights
from .merge import Edit, Foreign, Term, merge_whole

Terms = Mapping[str, Sequence[Term]]


def through_fused(weights: Weights, terms: Terms, plan: Callable[[Weights], Terms]) -> dict[str, list[Edit]]:
    """Edits to take the place of the `terms` that need other weights. `plan` matches the same LoRAs to a model."""
    parts = {name for name, own in terms.items() if any(term.needs_siblings for term in own)}
    if not parts or weights.family is None:
        return {}
    fused, edits = weights.in_layout("comfy"), dict[str, list[Edit]]()
    fused_terms = plan(fused)
    for link in links(weights.family, weights.layout, "comfy", module_shapes(weights.shapes)):
        if (name := f"{link.here}.weight") in parts:
            whole, own = fused.tensors[f"{link.there}.weight"], fused_terms[f"{link.there}.weight"]
            cut = partial(_part, whole, own, link.there_row)
            edits[name] = [Foreign(cut, (whole.identity(), own, link.there_row), weights.tensors[name].spec.shape)]
    return edits


def _part(whole: LazyTensor, terms: Sequence[Term], first_row: int, part: torch.Tensor) -> torch.Tensor:
    weight = part.new_empty(whole.spec.shape)
    whole.read_rows(0, weight)
    return part.copy_(merge_whole(weight, terms)[first_row : first_row + len(part)])
