"""Telling from trained values whether a fused weight has q, k and v in thirds, or for each head in turn."""

import torch

from .table import Layout

_FEWEST_HEADS = 8
_FAR_ABOVE_CHANCE = 10.0


def order_shown(sizes: torch.Tensor) -> Layout | None:
    """`sizes` has, for some layers, the size of the values in each run of rows that is as long as a head.

    Training leaves q, k and v with sizes of their own, so one way of dealing the runs into three explains them far
    better than the other. Untrained values show neither, and give None.
    """
    layers, heads = len(sizes), sizes.shape[1] // 3
    if heads < _FEWEST_HEADS or not layers or not bool((sizes > 0).all()):
        return None
    logs = sizes.double().log()
    dealt: dict[Layout, torch.Tensor] = {
        "comfy": logs.view(layers, 3, heads),
        "original": logs.view(layers, heads, 3).mT,
    }
    # The variance between the three, over what chance would give.
    ratios = {order: float(own.mean(2).var(1).sum() * heads / own.var(2).mean(1).sum()) for order, own in dealt.items()}
    best, other = sorted(ratios, key=ratios.__getitem__, reverse=True)
    return best if ratios[best] > _FAR_ABOVE_CHANCE * max(ratios[other], 1.0) else None
