"""A bank of experts: matrices of one format, stacked in each part. Its rows are the experts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..checkpoint.spec import Spec
from .codec import DATA, Codec, Parts, Rounding

EXPERTS = "num_experts"


def one_expert(stored: Mapping[str, Spec]) -> dict[str, Spec]:
    """The parts of one of a bank's experts. A part with a single value serves them all."""
    return {name: Spec(spec.shape[1:], spec.dtype) for name, spec in stored.items()}


@dataclass(frozen=True)
class Bank(Codec):
    expert: Codec = field(kw_only=True)
    shape: tuple[int, ...] = ()
    """The bank's logical shape."""

    @classmethod
    def of(cls, expert: Codec, stored: Mapping[str, Spec]) -> "Bank":
        names = expert.name, expert.host_name, expert.dtype, expert.required, expert.optional, expert.host_version
        return cls(*names, expert.bits, (stored[DATA].rows, *expert.logical_shape(one_expert(stored))), expert=expert)

    def check_available(self) -> None:
        self.expert.check_available()

    def logical_shape(self, stored: Mapping[str, Spec]) -> tuple[int, ...]:
        return self.shape

    def fits(self, shape: tuple[int, ...]) -> bool:
        return shape == self.shape

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        return self.expert.has_kernel(shape[1:])

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        parts = self.expert.parts(shape[1:]).items()
        stored = {name: self.expert.pack(name, spec.empty("meta")) for name, spec in parts}
        return {name: Spec((shape[0], *part.shape), part.dtype) for name, part in stored.items()}

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        shape, previous, noise = self.shape[1:], rounding.previous, rounding.noise
        for number, matrix in enumerate(values.unflatten(1, shape)):
            parts = {name: spec.empty(values.device) for name, spec in self.expert.parts(shape).items()}
            own = Rounding(
                matrix.abs().max(),
                None if noise is None else noise[number].view(shape),
                previous=previous and self._unpacked(previous, number, shape),
            )
            self.expert.encode(matrix, parts, own)
            for name, part in parts.items():
                out[name][number].copy_(self.expert.pack(name, part))

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        shape = self.shape[1:]
        for number, matrix in enumerate(out.unflatten(1, shape)):
            data = parts[DATA][number].view(self.expert.parts(shape)[DATA].shape)
            self.expert.decode({DATA: data, **self._unpacked(parts, number, shape)}, matrix)
        return out

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return stored.reshape(1).expand(shape[0]) if stored.numel() == 1 else stored

    def options(self, fast_matmul: bool) -> dict[str, Any]:
        return self.expert.options(fast_matmul) | {EXPERTS: self.shape[0]}

    def _unpacked(self, parts: Parts, number: int, shape: tuple[int, ...]) -> Parts:
        return {name: self.expert.unpack(name, part[number], shape) for name, part in parts.items() if name != DATA}
