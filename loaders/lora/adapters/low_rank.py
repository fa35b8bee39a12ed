"""Plain LoRA and LoCon: the product of two thin factors."""

import math
from dataclasses import dataclass, replace

import torch

from ...common import text
from .base import Adapter, MalformedError

_SAMPLED_ROWS = 16


@dataclass(frozen=True, eq=False)
class LowRank(Adapter):
    """`scale * up @ down`, through a Tucker `core` of [up's rank, down's rank, kernel...] if there is one."""

    kind = "LoRA"
    up: torch.Tensor
    down: torch.Tensor
    core: torch.Tensor | None = None
    scale: float = 1.0

    def __post_init__(self) -> None:
        inner = (self.up.shape[1], self.down.shape[0])
        fitting = inner[0] == inner[1] if self.core is None else inner == tuple(self.core.shape[:2])
        if (
            not fitting
            or self.up.shape[2:].numel() != 1
            or (self.core is not None and self.down.shape[2:].numel() != 1)
        ):
            turned = ", and seem transposed" if self.up.shape[0] == self.down.shape[1] else ""
            raise MalformedError(
                f"has factors of {text.dims(self.up.shape)} and {text.dims(self.down.shape)}, "
                f"which do not multiply{turned}"
            )

    @property
    def shape(self) -> tuple[int, ...]:
        kernel = self.down.shape[2:] if self.core is None else self.core.shape[2:]
        return (self.up.shape[0], self.down.shape[1], *kernel)

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    def norm(self) -> float:
        """From rows of the change that are spread evenly. Columns cannot be sampled: a few may hold most of it."""
        up, down = self.map(torch.Tensor.float).factors() if self.core is not None else self.factors()
        rows = up[:: max(len(up) // _SAMPLED_ROWS, 1)].float()
        return abs(self.scale) * float(torch.linalg.vector_norm(rows @ down.float())) * math.sqrt(len(up) / len(rows))

    def factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Two matrices whose product is the change, before `scale`."""
        down = self.down.flatten(1)
        if self.core is not None:
            down = torch.einsum("ab...,bi->ai...", self.core, down).flatten(1)
        return self.up.flatten(1), down

    def delta(self, start: int, stop: int) -> torch.Tensor:
        up, down = self.factors()
        return (up[start:stop] * self.scale) @ down

    def reordered(self, rows: torch.Tensor) -> Adapter:
        up = self.up.float() if self.up.itemsize == 1 else self.up
        return replace(self, up=up[rows])

    def transposed(self) -> Adapter:
        up, down = self.factors()
        return LowRank(down.T, up.T, None, self.scale)

    def project(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        up, down = self.factors()
        return (x @ down.T * self.scale) @ up[start:stop].T
