"""Whole tensors: a difference to add, or a value that takes the weight's place."""

import math
from dataclasses import dataclass, replace

import torch

from .base import Adapter


@dataclass(frozen=True, eq=False)
class Diff(Adapter):
    kind = "diff"
    values: torch.Tensor
    scale: float = 1.0

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape) or (1,)

    def fitted(self, shape: tuple[int, ...]) -> Adapter:
        """Layouts keep tables and biases as a vector, or in rows."""
        is_table = 1 in (self.values.squeeze().ndim, len([length for length in shape if length != 1]))
        fits = is_table and self.values.numel() == math.prod(shape)
        return replace(self, values=self.values.reshape(shape)) if fits and self.shape != shape else self

    def transposed(self) -> Adapter:
        return replace(self, values=self.values.transpose(0, -1))

    def delta(self, start: int, stop: int) -> torch.Tensor:
        return self.values.reshape(self.shape[0], -1)[start:stop] * self.scale


@dataclass(frozen=True, eq=False)
class Replacement(Diff):
    """Takes the weight's place at any strength but zero, as in stock ComfyUI."""

    kind = "replacement"

    def norm(self) -> float:
        return 0.0
