"""A model's calibration: which record each linear layer has, adding two up, and their file."""

import json
import math
import os
import statistics
import uuid
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..checkpoint import lazy, limits, safe_json
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.output import Output
from ..checkpoint.spec import Spec
from ..common import WeightliftError, arguments, text
from .moments import NARROWEST, SKETCH_ROWS, Moments

FORMAT_VERSION = 1
SAMPLE_VALUES = 256
FILL_IT = "Run the model inside `with calibrate(model)`, and use the calibration after that block."
_KEY = "weightlift_calibration"
_ANEW = "Copy it anew, or calibrate again."
_MOST_BLANK = 0.25  # a few layers really get zeros, such as those for a prompt that is empty
_RELATED = 0.5  # the cosine between a weight and its fine-tuned or quantized self is near 1, and otherwise near 0


class Layer(NamedTuple):
    rows: int
    """Its weight's."""
    moments: Moments
    """The same object for layers that share an input."""
    sensitivity: float | None = None
    """How much the model's output depends on its weight, if that was probed; see `Prober.sensitivities`."""


@dataclass(eq=False, repr=False)
class Calibration:
    """The inputs that a model's linear layers got, as `calibrate` records them. Two of one model add up with `+`."""

    layers: dict[str, Layer] = field(default_factory=dict)
    samples: dict[str, torch.Tensor] = field(default_factory=dict)
    """The first values of a few weights, which tell the model from another of the same shapes."""
    label: str = "The calibration"

    @property
    def records(self) -> list[Moments]:
        return list(dict.fromkeys(layer.moments for layer in self.layers.values()))

    @property
    def nbytes(self) -> int:
        return sum(record.nbytes for record in self.records)

    @property
    def is_probed(self) -> bool:
        return any(layer.sensitivity is not None for layer in self.layers.values())

    def __repr__(self) -> str:
        return f"<Calibration: {self.summary()}>"

    def summary(self) -> str:
        records = self.records
        if not records:
            return "no layer got an input"
        inputs = statistics.median_low(record.count + record.aside for record in records)
        layers = text.count(len(self.layers), "layer")
        return f"{layers} calibrated on about {text.count(inputs, 'token')}, {text.size(self.nbytes)}"

    def __add__(self, other: "Calibration") -> "Calibration":
        arguments.expect("What is added", other, isinstance(other, Calibration), "another Calibration")
        shared = self.layers.keys() & other.layers.keys()
        shapes = [
            {name: (own.layers[name].rows, own.layers[name].moments.columns) for name in shared}
            for own in (self, other)
        ]
        pairs = (
            (self.samples[name], other.samples[name]) for name in shared & self.samples.keys() & other.samples.keys()
        )
        if self.layers and other.layers and not shared:
            raise WeightliftError(
                f"{self.label} has no layer's name in common with the one that is added to it: they are for two "
                "models, or two layouts of one. Record both on the same module."
            )
        if shapes[0] != shapes[1] or not are_related(pairs):
            raise WeightliftError(
                f"{self.label} is for another model than the one that is added to it. Start a new one."
            )
        sums: dict[tuple[Moments, ...], Moments] = {}
        layers = {}
        for name, layer in (self.layers | other.layers).items():
            parts = tuple(own.layers[name].moments for own in (self, other) if name in own.layers)
            if parts not in sums:
                sums[parts] = sum(parts[1:], parts[0])
            probed = (own.layers[name].sensitivity for own in (self, other) if name in own.layers)
            known = [sensitivity for sensitivity in probed if sensitivity is not None]
            layers[name] = Layer(layer.rows, sums[parts], statistics.fmean(known) if known else None)
        return Calibration(layers, other.samples | self.samples)

    def __radd__(self, other: object) -> "Calibration":
        return self if other == 0 else self + other  # type: ignore[operator]

    def check_finite(self) -> None:
        for name, layer in self.layers.items():
            if not layer.moments.is_finite:
                raise WeightliftError(
                    f"{self.label} has NaN or infinite values for {text.printable(name)}. Calibrate again."
                )

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> Path:
        """Write it as a safetensors file."""
        arguments.path("path", path)
        numbers = {record: number for number, record in enumerate(self.records)}
        tensors = {f"probes.{name}": sample for name, sample in self.samples.items()}
        for record, number in numbers.items():
            tensors |= {f"records.{number}.blocks": record.blocks, f"records.{number}.sketch": record.sketch}
        header = {
            "format_version": FORMAT_VERSION,
            "records": [[record.count, record.aside] for record in numbers],
            "layers": {name: [layer.rows, numbers[layer.moments]] for name, layer in self.layers.items()},
            "sensitivities": {n: own.sensitivity for n, own in self.layers.items() if own.sensitivity is not None},
        }
        specs, metadata = {name: Spec.of(t) for name, t in tensors.items()}, {"format": "pt", _KEY: json.dumps(header)}
        if not self.layers:
            raise WeightliftError(f"{self.label} is empty. {FILL_IT}")
        output = Output(Path(path), specs, metadata, uuid.uuid4().hex[:8])
        try:
            output.begin((), overwrite)
            for name, tensor in tensors.items():
                lazy.check(tensor)
                output.write(name, tensor)
            output.finish()
            output.commit(overwrite)
        except BaseException:
            output.discard()
            raise
        return Path(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str], mmap: bool = True) -> "Calibration":
        arguments.path("path", path)
        arguments.expect("calibration", os.fspath(path), not Path(path).is_dir(), "the path of a file")
        try:
            file = Checkpoint(Path(path), mmap=mmap)
        except WeightliftError as error:
            raise WeightliftError(str(error).replace("Download it again", "Copy it anew, or calibrate again")) from None
        if _KEY not in file.metadata:
            raise WeightliftError(f"{file.label} is not a calibration. Pick a file that Save Calibration wrote.")
        header = safe_json.parse_object(file.metadata[_KEY], f"{file.label}: its header")
        if (version := header.get("format_version")) != FORMAT_VERSION:
            raise WeightliftError(
                f"{file.label} is a calibration of format {text.printable(version)}, and this Weightlift reads "
                f"{FORMAT_VERSION}. Update Weightlift, or calibrate again."
            )
        try:
            records = [_record(file, number, *counts) for number, counts in enumerate(header["records"])]
            probed = {name: float(value) for name, value in header.get("sensitivities", {}).items()}
            layers = {n: Layer(int(rows), records[own], probed.get(n)) for n, (rows, own) in header["layers"].items()}
            if not all(0 <= value < math.inf for value in probed.values()):
                raise ValueError
            if not all(layer.rows > 0 and len(name) <= limits.NAME_LENGTH for name, layer in layers.items()):
                raise ValueError
        except (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError):
            raise WeightliftError(f"{file.label} is damaged: its header does not fit its tensors. {_ANEW}") from None
        samples = {
            name: file[f"probes.{name}"].float().flatten().clone() for name in layers if f"probes.{name}" in file
        }
        loaded = cls(layers, samples, file.label)
        loaded.check_finite()
        blank = sum(record.nbytes for record in records if record.is_blank)
        if any(record.contradicts_itself for record in records) or blank > _MOST_BLANK * loaded.nbytes:
            raise WeightliftError(f"{file.label} is damaged: a part of it is zeros. {_ANEW}")
        return loaded


def _record(file: Checkpoint, number: int, count: Any, aside: Any) -> Moments:
    blocks, sketch = (file.lazy[f"records.{number}.{part}"] for part in ("blocks", "sketch"))
    columns, width = blocks.spec.shape
    is_block = width == columns or (NARROWEST <= width < columns and width & width - 1 == 0)
    if not (is_block and columns and min(int(count), int(aside)) >= 0):
        raise ValueError
    if blocks.spec.dtype != torch.float32 or sketch.spec != Spec((SKETCH_ROWS, columns), torch.float32):
        raise ValueError
    return Moments(blocks.load(writable=False), sketch.load(writable=False), int(count), int(aside))


def are_related(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> bool:
    """Whether these are samples of one model's weights. With none to compare, they are taken to be."""
    cosines = [float(a @ b / (a.norm() * b.norm())) if a.shape == b.shape else 0.0 for a, b in pairs]
    known = [cosine for cosine in cosines if math.isfinite(cosine)]
    return not known or statistics.median(known) > _RELATED
