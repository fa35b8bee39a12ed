"""The formula that every adapter obeys: `weight += strength * delta`, with the weight read as a matrix."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, TypeVar

import torch

from ...checkpoint import lazy
from ...common import text

Tensors = Mapping[str, torch.Tensor]
"""One module's tensors, by role."""

_Self = TypeVar("_Self", bound="Adapter")


class MalformedError(Exception):
    """A module's tensors do not make an adapter. The parser adds the file's name and the remedy."""


@dataclass(frozen=True, eq=False)
class Adapter(ABC):
    kind: ClassVar[str]

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the weight that it is for; a kernel's dimensions may be flattened."""

    @property
    def rank(self) -> int | None:
        return None

    @abstractmethod
    def delta(self, start: int, stop: int) -> torch.Tensor:
        """These rows of the change, as a matrix."""

    def fitted(self, shape: tuple[int, ...]) -> "Adapter":
        """The adapter for a weight of this shape, where its own tensors leave that open."""
        return self

    def reordered(self, rows: torch.Tensor) -> "Adapter | None":
        """The adapter made of these rows in this order, where that is cheap."""
        return None

    def transposed(self) -> "Adapter":
        """The adapter for the same layer, where its weight is stored as [in, out]."""
        raise MalformedError(f"is a {self.kind} for a weight that this model stores transposed, which is not supported")

    def project(self, x: torch.Tensor, start: int, stop: int) -> torch.Tensor:
        """What these rows of the change add to a linear layer's output."""
        return torch.nn.functional.linear(x, self.delta(start, stop))

    def norm(self) -> float:
        """The change's Frobenius norm, from a sample of its rows."""
        rows = self.shape[0]
        sampled = min(rows, 8)
        return float(self.upcast(torch.device("cpu")).delta(0, sampled).norm()) * math.sqrt(rows / max(sampled, 1))

    def tensors(self) -> Iterator[torch.Tensor]:
        for value in vars(self).values():
            if isinstance(value, torch.Tensor):
                yield value
            elif isinstance(value, Adapter):
                yield from value.tensors()

    def map(self: _Self, change: Callable[[torch.Tensor], torch.Tensor]) -> _Self:
        """The same adapter over changed tensors, in the order of `tensors`."""
        values = {
            name: change(value) if isinstance(value, torch.Tensor) else value.map(change)
            for name, value in vars(self).items()
            if isinstance(value, (torch.Tensor, Adapter))
        }
        return replace(self, **values)

    def upcast(self: _Self, device: torch.device) -> _Self:
        """The same adapter in fp32 on a device. Factors stay views of their file until this is needed."""

        def upcast(tensor: torch.Tensor) -> torch.Tensor:
            lazy.check(tensor)
            copy = uploaded(tensor, device).to(torch.float32, copy=True)
            lazy.release(tensor)
            return copy

        return self.map(upcast)


def uploaded(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A tensor on a device in its own dtype, without a wait. A blocking copy would drain the stream."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def require(tensors: Tensors, *roles: str) -> list[torch.Tensor]:
    if absent := [role for role in roles if role not in tensors]:
        raise MalformedError(f"has {text.some(tensors)}, and its {' and '.join(absent)} half is missing")
    if flat := [role for role in roles if tensors[role].ndim < 2 or not tensors[role].numel()]:
        raise MalformedError(f"has a {flat[0]} of {text.dims(tensors[flat[0]].shape)}, which is not a matrix")
    return [tensors[role] for role in roles]
