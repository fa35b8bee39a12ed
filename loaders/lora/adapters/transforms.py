"""Adapters that multiply the weight: OFT and BOFT rotate its rows or its columns, and GLoRA mixes its columns."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace

import torch

from ...common import text
from .base import Adapter, MalformedError
from .low_rank import LowRank


@dataclass(frozen=True, eq=False)
class Transform(Adapter):
    """A change that depends on the weight, so that it can only be merged."""

    @property
    def mixed_rows(self) -> int:
        """How many neighbouring rows must be merged together."""
        return 1

    @abstractmethod
    def applied(self, weight: torch.Tensor, start: int, strength: float) -> torch.Tensor:
        """What becomes of these rows of the weight."""

    def delta(self, start: int, stop: int) -> torch.Tensor:
        """The part of the change that is the same for any weight."""
        return self.applied(next(self.tensors()).new_zeros(stop - start, math.prod(self.shape[1:])), start, 1.0)


@dataclass(frozen=True, eq=False)
class RowRotation(Transform):
    """kohya's and LyCORIS's OFT and BOFT. `rotations` is [stages, blocks, size, size]; only BOFT has several stages."""

    kind = "OFT"
    rotations: torch.Tensor
    rescale: torch.Tensor | None = None
    butterfly: bool = False
    columns: int = 1
    strength_twice: bool = False
    """Whether the change that a strength leaves is multiplied by that strength again, as ComfyUI does."""

    def __post_init__(self) -> None:
        stages, _, size, _ = self.rotations.shape
        rows = self.shape[0]
        if self.butterfly and (size % 2 or stages > rows.bit_length() or rows % (size << (stages - 1))):
            raise MalformedError(f"has butterfly blocks of {text.dims(self.rotations.shape)}, which do not nest")
        if self.rescale is not None and self.rescale.numel() != rows:
            raise MalformedError(f"has a rescale of {text.dims(self.rescale.shape)} for {rows} rows")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rotations.shape[1] * self.rotations.shape[2], self.columns

    @property
    def mixed_rows(self) -> int:
        return self.rotations.shape[2] << (len(self.rotations) - 1)

    def fitted(self, shape: tuple[int, ...]) -> Adapter:
        return replace(self, columns=math.prod(shape[1:]))

    def norm(self) -> float:
        return _distance_from_identity(self.rotations)

    def applied(self, weight: torch.Tensor, start: int, strength: float) -> torch.Tensor:
        size, rows, base = self.rotations.shape[2], len(weight), weight
        for stage, rotations in enumerate(self.rotations[:, start // size : (start + rows) // size]):
            # A butterfly stage first interleaves the two halves of each run of rows, and the runs double in length.
            order = torch.arange(rows, device=weight.device)
            order = order.view(-1, 2, (size << stage) // 2).mT.flatten() if self.butterfly else order
            blocks = weight[order].view(len(rotations), size, -1)
            weight = weight.index_copy(0, order, blocks.lerp(rotations @ blocks, strength).view(rows, -1))
        weight = weight if self.rescale is None else weight * self.rescale.reshape(-1, 1)[start : start + rows]
        return base.lerp(weight, strength) if self.strength_twice else weight


@dataclass(frozen=True, eq=False)
class ColumnRotation(Transform):
    """PEFT's and OneTrainer's OFT, on a linear layer's inputs. A single block serves all columns."""

    kind = "OFT"
    rotations: torch.Tensor
    rows: int = 1
    repeats: int = 1
    multipliers: torch.Tensor | None = None
    """One for each row, after the rotation."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.rows, self.repeats * len(self.rotations) * self.rotations.shape[1]

    def fitted(self, shape: tuple[int, ...]) -> Adapter:
        if len(shape) != 2:
            raise MalformedError("rotates the inputs of a convolution, which PEFT and OneTrainer do in different ways")
        repeats = max(shape[1] // self.rotations.shape[1], 1) if len(self.rotations) == 1 else 1
        return replace(self, rows=shape[0] if self.multipliers is None else len(self.multipliers), repeats=repeats)

    def norm(self) -> float:
        return _distance_from_identity(self.rotations)

    def applied(self, weight: torch.Tensor, start: int, strength: float) -> torch.Tensor:
        blocks = weight.reshape(-1, len(self.rotations), self.rotations.shape[1])
        rotated = torch.einsum("rbj,bij->rbi", blocks, self.rotations).reshape(weight.shape)
        if self.multipliers is not None:
            rotated = rotated * self.multipliers[start : start + len(weight), None]
        return weight.lerp(rotated, strength)


@dataclass(frozen=True, eq=False)
class GLoRA(Transform):
    """LyCORIS's: `scale * (weight @ mixing + added)`."""

    kind = "GLoRA"
    mixing: LowRank
    added: LowRank
    scale: float = 1.0

    def __post_init__(self) -> None:
        if self.mixing.shape[:2] != (self.added.shape[1],) * 2:
            raise MalformedError(f"has parts of {text.dims(self.mixing.shape)} and {text.dims(self.added.shape)}")

    @property
    def shape(self) -> tuple[int, ...]:
        return self.added.shape

    @property
    def rank(self) -> int:
        return self.added.rank

    def norm(self) -> float:
        return abs(self.scale) * self.added.norm()

    def applied(self, weight: torch.Tensor, start: int, strength: float) -> torch.Tensor:
        up, down = self.mixing.factors()
        mixed = (weight.reshape(len(weight), len(up), -1).mT @ up @ down).mT.reshape(weight.shape)
        return weight + strength * self.scale * (mixed + self.added.delta(start, start + len(weight)))


def cayley_rotation(
    blocks: torch.Tensor, rescale: torch.Tensor | None, constraint: float, lycoris: bool
) -> RowRotation:
    """From `oft_blocks`. Unless it is 0, `constraint` limits their norm: for each row in LyCORIS, in all in ComfyUI."""
    if blocks.ndim not in (3, 4) or blocks.shape[-1] != blocks.shape[-2] or not blocks.numel():
        raise MalformedError(f"has oft_blocks of {text.dims(blocks.shape)}, which are not square")
    skew, limit = (
        blocks.float() - blocks.float().mT,
        constraint * (blocks.shape[-3] * blocks.shape[-1] if lycoris else 1),
    )
    if limit > 0:
        skew *= (limit / (skew.norm() + 1e-8)).clamp(max=1)
    rotations = _cayley(skew)
    stages = rotations if blocks.ndim == 4 else rotations.mT[None].contiguous()
    return RowRotation(stages, rescale, blocks.ndim == 4, strength_twice=not lycoris)


def packed_rotation(triangles: torch.Tensor, terms: int | None, scaled: bool) -> ColumnRotation:
    """From `oft_R`, each block's upper triangle. The rotation is a Neumann series of `terms`, or exact with None."""
    size = (1 + math.isqrt(1 + 8 * triangles.shape[1])) // 2
    if triangles.ndim != 2 or size * (size - 1) != 2 * triangles.shape[1]:
        raise MalformedError(f"has an oft_R of {text.dims(triangles.shape)}, which holds no triangles")
    skew = torch.zeros(len(triangles), size, size, dtype=torch.float32, device="cpu")
    rows, columns = torch.triu_indices(size, size, 1, device="cpu")
    skew[:, rows, columns] = triangles.float() / (2 * math.sqrt(size - 1) if scaled else 1)
    skew = skew - skew.mT
    if terms is None:
        return ColumnRotation(_cayley(-skew))
    weights = [1, 2, 2, *[2] * (terms - 4), 1] if terms > 2 else [1, 2][:terms]
    powers = (weight * torch.linalg.matrix_power(skew, power) for power, weight in enumerate(weights))
    return ColumnRotation(sum(powers, torch.zeros_like(skew)))


def _cayley(skew: torch.Tensor) -> torch.Tensor:
    identity = torch.eye(skew.shape[-1], dtype=skew.dtype, device=skew.device)
    rotations: torch.Tensor = torch.linalg.solve_ex(identity - skew, identity + skew).result
    return rotations.contiguous()


def _distance_from_identity(rotations: torch.Tensor) -> float:
    return float((rotations - torch.eye(rotations.shape[-1], device=rotations.device)).norm())
