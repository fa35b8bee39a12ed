"""The error that quantizing makes: estimated from a sample of rows, and put into words."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from ..common import text
from .codec import Codec, Parts

_SAMPLED_ROWS = 32
_EXACT_SNR_DB = 150.0
FORMAT_DB = {
    "int8_convrot": 42.2,
    "int8": 41.4,
    "w6a8": 33.8,
    "fp8_e4m3fn": 31.5,
    "mxfp8": 31.5,
    "fp8_e5m2": 25.5,
    "w4a8": 22.7,
    "nvfp4": 20.4,
}
"""Each format's usual signal to noise on trained weights."""
BF16_DB = 55.0


class ErrorSample:
    """Sums up a weight's error chunk by chunk, on its device, and never waits for that."""

    def __init__(self, codec: Codec, rows: int, every_row: bool, device: torch.device) -> None:
        self._codec = codec
        self._sampled = slice(None, None, 1 if every_row else max(rows // _SAMPLED_ROWS, 1))
        self.norms = torch.zeros(2, dtype=torch.float32, device=device)
        """The norm of the sampled rows, and that of their error."""

    def take(self, chunk: torch.Tensor) -> torch.Tensor:
        """Copy a chunk's sampled rows, before encoding overwrites them."""
        return chunk[self._sampled].clone()

    def add(self, exact: torch.Tensor, encoded: Parts) -> None:
        rounded = self._codec.decode(self._codec.rows(encoded, self._sampled), torch.empty_like(exact))
        self.norms = torch.hypot(self.norms, torch.stack([exact.norm(), rounded.sub_(exact).norm()]))


def signal_to_noise(signal: float, noise: float) -> float:
    return min(20 * math.log10(signal / noise if signal and noise else math.inf), _EXACT_SNR_DB)


def noise(snr_db: float) -> float:
    """The squared error, as a share of the weight's squared norm."""
    return math.pow(10, -snr_db / 10)


def percent(snr_db: float) -> float:
    """The error as a share of the weight's norm."""
    return 100 * math.pow(10, -snr_db / 20)


@dataclass
class Errors:
    """What was measured for each weight that was quantized, as signal-to-noise ratios in dB."""

    snr_db: dict[str, float] = field(default_factory=dict)
    plain_output_db: dict[str, float] = field(default_factory=dict)
    """Of the layer's output on a calibration's inputs kept aside, with plain rounding."""
    output_db: dict[str, float] = field(default_factory=dict)
    """The same as it was rounded, for those that error feedback was tried on."""

    def update(self, other: "Errors") -> None:
        for kind, values in vars(other).items():
            getattr(self, kind).update(values)

    def forget(self, name: str) -> None:
        for values in vars(self).values():
            values.pop(name, None)

    @property
    def final_output_db(self) -> dict[str, float]:
        return self.plain_output_db | self.output_db

    @property
    def decisive_db(self) -> dict[str, float]:
        """What limits go by: the output's, where it is known. Feedback lowers its error by raising the weight's."""
        return self.snr_db | self.final_output_db

    @property
    def reported_db(self) -> dict[str, float]:
        """A report has one kind of error: the outputs' with a calibration, and otherwise the weights'."""
        return self.final_output_db or self.snr_db

    def lines(self) -> list[str]:
        if not (shown := self.reported_db):
            return []
        kind = "layers' outputs" if self.final_output_db else "weights"
        worst = min(shown, key=shown.__getitem__)
        line = f"error {_mean_percent(shown):.2f}% on average in the {kind}"
        if gained := sum(own != self.plain_output_db[name] for name, own in self.output_db.items()):
            without = _mean_percent(self.plain_output_db)
            line += f", and {without:.2f}% without the calibration, which helped {text.count(gained, 'layer')}"
        elif self.output_db:
            line += "; the calibration helped no layer"
        return [line, f"the worst layer has {percent(shown[worst]):.2f}%: {text.printable(worst)}"]


def _mean_percent(snr_db: Mapping[str, float]) -> float:
    return sum(map(percent, snr_db.values())) / len(snr_db)
