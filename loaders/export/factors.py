"""A change as two thin factors: exactly where an adapter has such a form, or as the nearest of a given rank."""

from typing import NamedTuple

import torch

from ..lora.adapters import Adapter, LoHa, LoKr, LowRank

_SPARE_RANKS, _ROUNDS = 32, 6
_NEGLIGIBLE = 1e-14  # of the largest squared singular value


class Factors(NamedTuple):
    up: torch.Tensor
    down: torch.Tensor


class Approximation(NamedTuple):
    factors: Factors
    lost: float
    """The squared norm of what they leave out."""


def exact_rank(adapter: Adapter) -> int | None:
    """The rank of `exact_factors`, if the adapter has any."""
    if isinstance(adapter, LowRank):
        return adapter.up.shape[1]
    if isinstance(adapter, LoHa) and isinstance(adapter.first, LowRank) and isinstance(adapter.second, LowRank):
        return adapter.first.up.shape[1] * adapter.second.up.shape[1]
    if isinstance(adapter, LoKr) and isinstance(adapter.second, LowRank):
        return min(adapter.first.shape[:2]) * adapter.second.up.shape[1]
    return None


def exact_factors(adapter: Adapter) -> Factors:
    """Of an adapter in fp32, with its scale."""
    if isinstance(adapter, LowRank):
        up, down = adapter.factors()
        return Factors(up * adapter.scale, down)
    assert isinstance(adapter, (LoHa, LoKr))
    second = exact_factors(adapter.second)
    if isinstance(adapter, LoHa):
        first = exact_factors(adapter.first)
        up, down = (first.up[:, :, None] * second.up[:, None]).flatten(1), first.down[:, None] * second.down
        return Factors(up * adapter.scale, down.flatten(0, 1))
    first = of_full_rank(adapter.first.delta(0, adapter.first.shape[0]) * adapter.scale)
    return Factors(*(torch.kron(a.contiguous(), b.contiguous()) for a, b in zip(first, second, strict=True)))


def of_full_rank(matrix: torch.Tensor) -> Factors:
    identity = torch.eye(min(matrix.shape), dtype=matrix.dtype, device=matrix.device)
    return Factors(identity, matrix) if len(matrix) < matrix.shape[1] else Factors(matrix, identity)


def squared_norm(factors: Factors) -> float:
    return float(((factors.up.T @ factors.up) * (factors.down @ factors.down.T)).sum())


def truncated(factors: Factors, rank: int) -> Approximation:
    """The best of this rank. Only matrices as small as the factors' rank are decomposed."""
    up, down = factors.up.double(), factors.down.double()
    # With down = root @ (orthonormal rows), the product has the singular values and left vectors of up @ root.
    ups, (spread, axes) = up.T @ up, torch.linalg.eigh(down @ down.T)
    root = axes * spread.clamp(min=0).sqrt()
    squares, vectors = (own.flip(-1) for own in torch.linalg.eigh(root.T @ ups @ root))
    kept = squares[:rank]
    mixing = root @ vectors[:, :rank] * torch.where(kept > _NEGLIGIBLE * squares[0], kept**-0.25, 0)
    back = (mixing * torch.where(kept > 0, kept**-0.5, 0)).T @ ups
    return Approximation(
        Factors((up @ mixing).float(), (back @ down).float()), float(squares[rank:].clamp(min=0).sum())
    )


def approximated(matrix: torch.Tensor, rank: int) -> Approximation:
    """Close to the best of this rank, by subspace iteration from a fixed start."""
    start = torch.Generator().manual_seed(0)
    width = min(rank + max(_SPARE_RANKS, rank // 2), *matrix.shape)
    down = torch.randn(width, matrix.shape[1], generator=start, dtype=matrix.dtype, device="cpu")
    for _ in range(_ROUNDS):
        basis = torch.linalg.qr(matrix @ down.T).Q
        down = basis.T @ matrix
    factors = truncated(Factors(basis, down), rank).factors
    return Approximation(factors, float(torch.addmm(matrix, *factors, alpha=-1).norm()) ** 2)


def balanced(factors: Factors) -> Factors:
    """The same product, with each rank's two vectors of about one size, so that fp16 loses nothing of a small one."""
    ratios = factors.down.abs().amax(1) / factors.up.abs().amax(0)
    powers = (ratios.log2() / 2).round().nan_to_num(0, 0, 0).exp2()
    return Factors(factors.up * powers, factors.down / powers[:, None])
