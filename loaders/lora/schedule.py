"""A LoRA that follows the sampler's steps."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass

from ..common import WeightliftError

FADES = ("none", "in", "out")
_POINTS = 64
_SLACK = 1 + 1e-4  # a step that lands on a boundary has crossed it, whatever its rounding


@dataclass(eq=False)
class Schedule:
    """From `start` to `end`, as shares of the way from noise to picture. The end itself is left out."""

    start: float
    end: float
    fade: str
    level: float | None = None
    """What the LoRA's strength is multiplied by at this step. Whoever runs the sampler sets it."""

    def __str__(self) -> str:
        return f"from {self.start:g} to {self.end:g}" + (f", fading {self.fade}" if self.fade != "none" else "")

    def sigmas(self, percent_to_sigma: Callable[[float], float], highest: float) -> list[float]:
        """A model's noise levels at even distances from `start` to `end`."""
        percents = (self.start + (self.end - self.start) * point / _POINTS for point in range(_POINTS + 1))
        return [min(float(percent_to_sigma(percent)), highest) for percent in percents]

    def move_to(self, sigma: float, sigmas: list[float]) -> float:
        """Set the level for a step's noise level, and return it."""
        started, ended = self.start == 0 or sigma <= sigmas[0] * _SLACK, self.end < 1 and sigma <= sigmas[-1] * _SLACK
        point = min(max(bisect_right(sigmas, -sigma, key=lambda own: -own) - 1, 0), _POINTS - 1)
        between = (sigmas[point] - sigma) / max(sigmas[point] - sigmas[point + 1], 1e-12)
        share = (point + min(max(between, 0.0), 1.0)) / _POINTS
        self.level = {"none": 1.0, "in": share, "out": 1 - share}[self.fade] if started and not ended else 0.0
        return self.level


def level_of(schedule: Schedule | None) -> float:
    if schedule is None:
        return 1.0
    if schedule.level is None:
        raise WeightliftError(
            "A LoRA follows the steps, and this node runs the model without giving a noise level. "
            "Use one of ComfyUI's samplers, or set start to 0, end to 1 and fade to none."
        )
    return schedule.level
