"""Rounding with error feedback (GPTQ): columns are rounded in turn, and the later ones make up for the earlier.

With the inputs' second moment H = L Lᵀ, a layer's output error is that of (W - Q) L. L is lower triangular, so going
from the last column to the first, each can cancel what the rounded ones have added to its own term. Diagonal blocks of
H do not touch each other, so all are rounded side by side. Nothing here waits for a device.
"""

from typing import NamedTuple

import torch

from . import kitchen
from .codec import Grid

_DAMPING = 0.2  # of the mean diagonal: prompts to come are never quite those that were recorded
_TINY = 1e-30


class Factors(NamedTuple):
    order: torch.Tensor
    """For each block, its columns with those that get the largest inputs last. Groups stay together."""
    lower: torch.Tensor
    """The blocks' Cholesky factors in that order, with a diagonal of ones."""
    importance: torch.Tensor
    """What an error in each column costs."""


def factorise(blocks: torch.Tensor, columns: int, grid: Grid) -> Factors:
    """From a batch of diagonal blocks that cover these many columns."""
    count, width, _ = blocks.shape
    for _ in range(2 if grid.rotation > 1 else 0):
        blocks = kitchen.rotated(blocks.mT.reshape(-1, width), grid.rotation).view(count, width, width)
    diagonal = blocks.diagonal(dim1=1, dim2=2)
    groups = diagonal.reshape(count, -1, grid.group)
    ranked = groups.amax(2).argsort(dim=1, stable=True)[..., None]
    order = (ranked * grid.group + groups.argsort(dim=2, stable=True).take_along_dim(ranked, 1)).flatten(1)
    ordered = blocks.take_along_dim(order[..., None], 1).take_along_dim(order[:, None], 2)
    ordered.div_((diagonal.sum() / columns).clamp_(min=_TINY)).diagonal(dim1=1, dim2=2).add_(_DAMPING)
    lower = torch.linalg.cholesky_ex(ordered, check_errors=False).L
    pivots = lower.diagonal(dim1=1, dim2=2).clone()
    return Factors(order, lower.div_(pivots[:, None]), pivots.square_())


def round_with_feedback(values: torch.Tensor, factors: Factors, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    """For fp32 rows of a weight: the index of each value's level, and each group's scale."""
    (rows, columns), (count, width), size = values.shape, factors.order.shape, grid.group
    values = kitchen.rotated(values, grid.rotation) if grid.rotation > 1 else values
    # A column's rows lie together. Once it is rounded, its place holds its error.
    work = values.new_zeros(count * width, rows)
    torch.div(values.T, grid.unit, out=work[:columns])
    places = (factors.order + width * torch.arange(count, device=values.device)[:, None]).flatten()
    work = work.index_select(0, places).view(count, width, rows)
    codes, scales = torch.empty_like(work, dtype=torch.uint8), work.new_empty(count, width // size, rows)
    for start in range(width - size, -1, -size):
        stop = start + size
        own, lower = work[:, start:stop], factors.lower[:, :, start:stop]
        targets = torch.baddbmm(own, lower[:, stop:].mT, work[:, stop:]) if stop < width else own.clone()
        scale = scales[:, start // size] = _best_scale(targets, factors.importance[:, start:stop, None], grid)
        for column in reversed(range(size)):
            index, level = _nearest(targets[:, column], scale, grid)
            codes[:, start + column] = index
            error = own[:, column].sub_(level)
            targets[:, :column].addcmul_(lower[:, start + column, :column, None], error[:, None])
    return (
        codes.flatten(0, 1).index_select(0, places.argsort())[:columns].T,
        scales.flatten(0, 1).index_select(0, places[::size].argsort())[: columns // size].T,
    )


def _nearest(values: torch.Tensor, scale: torch.Tensor, grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    index = torch.bucketize((values / scale.clamp(min=_TINY)).contiguous(), grid.midpoints)
    level = grid.levels.take(index).mul_(scale)
    return index, level.round_().clamp_(-grid.largest_whole, grid.largest_whole) if grid.largest_whole else level


def _best_scale(group: torch.Tensor, importance: torch.Tensor, grid: Grid) -> torch.Tensor:
    """Of a few scales near the one that just spans each row's group, the one with the least error."""
    if not grid.scale_factors:
        return torch.ones_like(group[:, 0])
    spanning = group.abs().amax(1, keepdim=True) / grid.levels[-1]
    tried = torch.stack([spanning * factor for factor in grid.scale_factors])
    tried = tried.clamp_(max=torch.finfo(grid.scale_dtype).max).to(grid.scale_dtype).float()
    errors = _nearest(group, tried, grid)[1].sub_(group).square_().mul_(importance).sum(2, keepdim=True)
    return tried.gather(0, errors.min(0, keepdim=True).indices)[0, :, 0]
