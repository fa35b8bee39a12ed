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

    def lines(self) -> list[str]:
        if not self.snr_db:
            return []
        mean, worst = signal_to_noise(100, _mean_percent(self.snr_db)), sorted(self.snr_db, key=self.snr_db.__getitem__)
        return [
            *self._output_lines(),
            f"error {percent(mean):.2f}% on average ({mean:.1f} dB); the worst layers:",
            *(f"  {percent(self.snr_db[n]):.2f}%  {self.snr_db[n]:.1f} dB  {text.printable(n)}" for n in worst[:3]),
        ]

    def _output_lines(self) -> list[str]:
        if not self.plain_output_db:
            return []
        line = f"layers' output error on inputs kept aside: {_mean_percent(self.plain_output_db):.2f}% on average"
        lost = [name for name, snr_db in self.output_db.items() if snr_db == self.plain_output_db[name]]
        if gained := len(self.output_db) - len(lost):
            after = _mean_percent(self.final_output_db)
            line += f" with plain rounding, and {after:.2f}% with error feedback in {text.count(gained, 'layer')}"
        lost_line = f"plain rounding for {text.count(len(lost), 'layer')} where the gain did not hold on those inputs"
        return [line, *([f"{lost_line} ({text.some(lost, 2)})"] if lost else [])]


def _mean_percent(snr_db: Mapping[str, float]) -> float:
    return sum(map(percent, snr_db.values())) / len(snr_db)
