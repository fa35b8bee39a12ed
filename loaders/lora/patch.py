"""A change to one weight. Its strength is held apart from it, so that one patch serves any strength."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from .adapters import Adapter, DoRA, Replacement, Transform
from .schedule import Schedule

Span = tuple[int, int, int]
"""The adapter's first row, the weight's first row, and how many rows."""


@dataclass(frozen=True)
class WeightPatch:
    """One adapter's share of one weight."""

    adapter: Adapter
    spans: tuple[Span, ...]
    schedule: Schedule | None = None
    """With one, it is never merged into the stored weight."""

    @property
    def rows(self) -> int:
        return sum(length for _, _, length in self.spans)

    @property
    def columns(self) -> int:
        return math.prod(self.adapter.shape[1:])

    @property
    def additive(self) -> bool:
        """Whether its change is the same whatever the weight, so that it can run as a sidecar."""
        return not isinstance(self.adapter, (DoRA, Replacement, Transform))

    @property
    def needs_all_rows(self) -> bool:
        if isinstance(self.adapter, Transform):
            return self.adapter.mixed_rows > 1
        return isinstance(self.adapter, DoRA) and not self.adapter.by_row and not self.adapter.normalised

    def norm(self) -> float:
        return self.adapter.norm() * math.sqrt(self.rows / max(self.adapter.shape[0], 1))


@dataclass(frozen=True)
class OpaquePatch:
    """Any other change to a whole fp32 weight, such as a stock ComfyUI patch."""

    apply: Callable[[torch.Tensor, float], torch.Tensor] = field(compare=False)
    """Takes the weight and the strength."""
    identity: object
    """Plain data and tensors that stand for `apply` in a cache key."""
    shape: tuple[int, ...]
    """The weight's shape afterwards."""
    kind: str = ""
    stored: Mapping[str, torch.Tensor] = field(default_factory=dict, compare=False)
    """Where a LoRA file can hold it as it is: its kind, and its tensors by how their names end."""


WeightPatches = Sequence[tuple[WeightPatch, float]]
Patches = Sequence[tuple[WeightPatch | OpaquePatch, float]]
"""One weight's patches in order, each with its strength."""


def patched_shape(shape: tuple[int, ...], patches: Patches) -> tuple[int, ...]:
    """A weight's shape after its patches: a control LoRA expands its input channels."""
    for patch, _ in patches:
        if isinstance(patch, OpaquePatch):
            shape = max(shape, patch.shape)
        elif patch.columns > math.prod(shape[1:]):
            shape = (shape[0], patch.columns // math.prod(shape[2:]), *shape[2:])
    return shape


def needs_whole(shape: tuple[int, ...], patches: Patches) -> bool:
    """Whether the patches must see all of a weight's rows at once."""
    any_whole = any(isinstance(patch, OpaquePatch) or patch.needs_all_rows for patch, _ in patches)
    return any_whole or patched_shape(shape, patches) != shape


def weight_patches(patches: Patches) -> WeightPatches:
    return [(patch, strength) for patch, strength in patches if isinstance(patch, WeightPatch)]
