"""Deciding what lives where."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ..common import WeightliftError, arguments, memory, text
from ..common.memory import STORAGES
from .transfer import STAGING_SLABS

Tier = Literal["device", "pinned RAM", "RAM", "disk"]

_GB = 1e9


@dataclass(frozen=True)
class Options:
    resident_blocks: int = -1
    budget_gb: float = 0.0
    source: str = "auto"
    prefetch: int = 1

    def __post_init__(self) -> None:
        arguments.integers(resident_blocks=self.resident_blocks, prefetch=self.prefetch)
        arguments.numbers(budget_gb=self.budget_gb)
        if self.source not in STORAGES:
            raise WeightliftError(f"'{self.source}' is not a source. Choose one of {', '.join(STORAGES)}.")
        if self.resident_blocks < -1 or self.prefetch < 0 or not 0 <= self.budget_gb < float("inf"):
            raise WeightliftError("resident_blocks must be -1 or more, and budget_gb and prefetch 0 or more.")


@dataclass(frozen=True)
class Placement:
    sizes: Mapping[str, int]
    tiers: Mapping[str, Tier]
    outside: int
    """The bytes of the weights outside blocks, which stay on the device."""
    slots: int
    budget: int | None
    firm: bool = False
    """Whether the budget was asked for, and not taken from free memory."""

    @property
    def streamed(self) -> list[str]:
        return [name for name, tier in self.tiers.items() if tier != "device"]

    @property
    def slot_bytes(self) -> int:
        return max((self.sizes[name] for name in self.streamed), default=0)

    @property
    def bytes_per_step(self) -> int:
        return sum(self.sizes[name] for name in self.streamed)

    @property
    def device_bytes(self) -> int:
        return self.outside + sum(self.sizes.values()) - self.bytes_per_step + self.slots * self.slot_bytes

    def check_budget(self, remedy: str) -> None:
        if self.firm and self.budget is not None and self.device_bytes > self.budget:
            raise WeightliftError(
                f"A budget of {self.budget / _GB:g} GB is too small: the least that would do is "
                f"{text.gb_to_type(self.device_bytes)} GB ({self._device_parts()}). {remedy}"
            )

    def lines(self) -> list[str]:
        counts, sizes = Counter(self.tiers.values()), Counter[Tier]()
        for name, tier in self.tiers.items():
            sizes[tier] += self.sizes[name]
        budget = f" of a {text.size(self.budget)} budget" if self.budget is not None else ""
        lines = [
            f"{counts['device']} of {text.count(len(self.tiers), 'block')} on the GPU, {len(self.streamed)} streamed",
            f"VRAM for weights: {text.size(self.device_bytes)}{budget} = {self._device_parts()}",
        ]
        lines += [
            f"from {t}: {text.count(n, 'block')}, {text.size(sizes[t])}" for t, n in counts.items() if t != "device"
        ]
        return [*lines, f"{text.size(self.bytes_per_step)} moved per step (one pass through the model)"]

    def _device_parts(self) -> str:
        outside, resident = text.size(self.outside), text.size(sum(self.sizes.values()) - self.bytes_per_step)
        passing = f" + {self.slots} x {text.size(self.slot_bytes)} for those that stream" if self.slots else ""
        return f"{outside} outside blocks + {resident} of blocks that stay{passing}"


def place(
    sizes: Mapping[str, int],
    outside: int,
    in_files: Collection[str],
    options: Options,
    room: int,
    pin_limit: float,
    unpinnable: Collection[str] = (),
) -> Placement:
    """Place blocks of these sizes. `room` is the device memory to use when the options set neither limit."""
    if not sizes:
        raise WeightliftError("This model has no list of blocks to stream. Run it without block offload.")

    def with_resident(number: int, budget: int | None) -> Placement:
        # Spread evenly, resident blocks compute while the next streamed one is on its way.
        resident = {i * len(sizes) // number for i in range(number)}
        tiers: dict[str, Tier] = {name: "device" if i in resident else "RAM" for i, name in enumerate(sizes)}
        return Placement(
            sizes, tiers, outside, min(options.prefetch + 1, len(sizes) - number), budget, limit is not None
        )

    limit = round(options.budget_gb * _GB) if options.budget_gb else None
    if options.resident_blocks >= 0:
        chosen = with_resident(min(options.resident_blocks, len(sizes)), limit)
    else:
        budget = room if limit is None else limit
        tries = [with_resident(number, budget) for number in range(len(sizes), -1, -1)]
        fitting = (placement for placement in tries if placement.device_bytes <= budget)
        chosen = next(fitting, None) or min(tries, key=lambda placement: placement.device_bytes)
    chosen.check_budget("Raise budget_gb, or lower prefetch or resident_blocks.")
    # Pinning takes at most half of free RAM, which is also about Windows's own limit.
    pinnable = min(memory.free_ram() // 2, pin_limit - STAGING_SLABS * chosen.slot_bytes)
    tiers, pinnable = dict(chosen.tiers), 0 if options.source == "disk" else pinnable
    for name in chosen.streamed:
        if 0 < sizes[name] <= pinnable and name not in unpinnable:
            tiers[name] = "pinned RAM"
            pinnable -= sizes[name]
        elif options.source == "disk" or (options.source == "auto" and name in in_files):
            tiers[name] = "disk"
    return replace(chosen, tiers=tiers)
