"""LoKr, LoHa, DoRA and OFT as a file has them, where one file can say what they do to a layer.

ComfyUI takes one adapter for each layer of a file, and a strength can go only into those that are added.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from ..lora.adapters import Adapter, DoRA, LoHa, LoKr, LowRank, Replacement, RowRotation
from ..lora.patch import OpaquePatch, WeightPatch, weight_patches
from .change import CPU, Change
from .factors import Factors, exact_factors

Tensors = dict[str, torch.Tensor]
"""In fp32, by how their names end. Two plain factors are `UP` and `DOWN`."""
UP, DOWN, MAGNITUDE = "up", "down", "dora_scale"


def as_it_is(change: Change) -> tuple[str, Tensors] | None:
    """The adapter's kind, and its tensors."""
    if is_row_dora(change):
        return DoRA.kind, row_dora(change)
    (patch, strength), *others = change.patches
    if others or change.is_widened:
        return None
    if isinstance(patch, OpaquePatch):
        is_whole = patch.stored and strength == 1 and change.shape == change.source.spec.shape
        return (patch.kind, dict(patch.stored)) if is_whole else None
    if patch.spans != ((0, 0, change.sides[0]),) or (patch.adapter.shape[0], patch.columns) != change.sides:
        return None
    adapter = patch.adapter
    if isinstance(adapter, Replacement):
        return adapter.kind, {"set_weight": adapter.upcast(CPU).delta(0, patch.rows).view(change.shape)}
    if isinstance(adapter, (LoKr, LoHa)):
        tensors = _added(adapter, strength, change.shape)
    elif isinstance(adapter, DoRA) and strength == 1 and not adapter.normalised:
        tensors, shape = _added(adapter.inner, 1, change.shape), [1] * len(change.shape)
        shape[not adapter.by_row] = -1
        tensors = tensors and tensors | {MAGNITUDE: adapter.magnitude.float().reshape(shape)}
    elif isinstance(adapter, RowRotation) and strength == 1 and (adapter.butterfly or adapter.rescale is None):
        tensors = _rotation(adapter, len(change.shape))
    else:
        return None
    return (adapter.kind, tensors) if tensors else None


def is_row_dora(change: Change) -> bool:
    """Whether it is DoRAs by row at full strength, each on rows of its own, as for q, k and v of a fused weight."""
    for patch, strength in change.patches:
        adapter = patch.adapter if isinstance(patch, WeightPatch) and patch.columns == change.sides[1] else None
        if not (isinstance(adapter, DoRA) and adapter.by_row and isinstance(adapter.inner, LowRank) and strength == 1):
            return False
    rows = sorted((first, first + n) for own, _ in weight_patches(change.patches) for _, first, n in own.spans)
    return not change.is_widened and all(one[1] <= other[0] for one, other in pairwise(rows))


def row_dora(change: Change) -> Tensors:
    """A row that none of them changes keeps its length."""
    doras = [(own, own.adapter) for own, _ in weight_patches(change.patches) if isinstance(own.adapter, DoRA)]
    is_covered = sum(own.rows for own, _ in doras) == change.sides[0]
    lengths = torch.empty(change.sides[0], device="cpu") if is_covered else change.before().norm(dim=1)
    for own, dora in doras:
        for first, layers, length in own.spans:
            lengths[layers : layers + length] = dora.magnitude.flatten()[first : first + length]
    factors = change.factors([(replace(own, adapter=dora.inner), 1.0) for own, dora in doras])
    return shaped(factors, change.shape) | {MAGNITUDE: lengths.float().view(-1, *[1] * len(change.shape[1:]))}


def shaped(factors: Factors, shape: Sequence[int]) -> Tensors:
    """A convolution's factors have its dimensions."""
    rank = len(factors.down)
    return {DOWN: factors.down.reshape(rank, *shape[1:]), UP: factors.up.reshape(-1, rank, *[1] * len(shape[2:]))}


def _added(stored: Adapter, strength: float, shape: tuple[int, ...]) -> Tensors | None:
    """With the scale in one part, and an alpha that leaves it so."""
    adapter = stored.upcast(CPU)
    if isinstance(adapter, LowRank):
        return shaped(exact_factors(replace(adapter, scale=adapter.scale * strength)), shape)
    if not isinstance(adapter, (LoKr, LoHa)):
        return None
    first, second, scale = adapter.first, adapter.second, adapter.scale * strength
    if isinstance(adapter, LoKr):
        tensors = {"lokr_w1": first.delta(0, first.shape[0]) * scale}
        if not isinstance(second, LowRank):
            whole = second.delta(0, second.shape[0])  # ComfyUI would scramble one of 3 or 5 dimensions
            return tensors | {"lokr_w2": whole.view(second.shape) if len(second.shape) == 4 else whole}
        up, down = exact_factors(second)
        return tensors | {"lokr_w2_a": up, "lokr_w2_b": down, "alpha": torch.tensor(float(len(down)))}
    if not (isinstance(first, LowRank) and isinstance(second, LowRank)):
        return None
    one, other = exact_factors(first), exact_factors(second)
    tensors = {"hada_w1_a": one.up * scale, "hada_w1_b": one.down, "hada_w2_a": other.up, "hada_w2_b": other.down}
    return tensors | ({"alpha": torch.tensor(float(len(one.down)))} if len(one.down) == len(other.down) else {})


def _rotation(adapter: RowRotation, dimensions: int) -> Tensors:
    """Back through the Cayley map. Any limit on the rotation is in it already, and an alpha of 0 sets no other."""
    rotations = (adapter.rotations if adapter.butterfly else adapter.rotations[0].mT).double()
    identity = torch.eye(rotations.shape[-1], dtype=rotations.dtype, device=rotations.device)
    tensors = {"oft_blocks": torch.linalg.solve(rotations + identity, rotations - identity).float() / 2}
    if adapter.rescale is not None:
        tensors["rescale"] = adapter.rescale.float().reshape(-1, *[1] * (dimensions - 1))
    return tensors | {"alpha": torch.tensor(0.0)}
