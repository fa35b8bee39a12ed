"""Upcast a weight, merge all its LoRAs in fp32, and round it once, on any device and without waiting for it.

Work goes by chunks of rows, through one scratch buffer that is reused, because a fresh fp32 allocation costs several
times the copy into it. Where the source's bytes are, and where the result goes, is the drivers' business.
"""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from ..checkpoint.spec import Spec
from ..common import WeightliftError, text
from ..lora.merge import Merge, chunk_rows, merge_whole
from ..lora.patch import needs_whole, weight_patches
from ..plan import Step
from ..quant.codec import DATA, Parts, Rounding
from ..quant.error import Errors, ErrorSample, signal_to_noise
from ..quant.fp8 import round_into
from ..quant.weight import QuantizedWeight
from . import calibrated

Rows = tuple[int, int]
Agree = Callable[[float], float]
"""Turns the amax of this process's rows into that of the whole weight, where ranks share it."""

STATISTICS = Spec((6,), torch.float32)
"""A weight's amax, the norms of a sample of it and of that sample's error, and the rest of `calibrated.encode`'s."""


@dataclass(frozen=True)
class Result:
    step: Step
    parts: Parts
    errors: Errors = field(default_factory=Errors)

    def tensors(self) -> dict[str, torch.Tensor]:
        return self.step.packed(self.parts)


@dataclass(frozen=True)
class _Chunk:
    """Rows of the fp32 weight from `start`. A rank's share may cover only `own` of them."""

    start: int
    rows: torch.Tensor
    own: slice
    place: slice
    """Where its own rows go in the result."""

    @property
    def values(self) -> torch.Tensor:
        return self.rows[self.own]


class Arithmetic:
    """With `agree`, it waits for the device once for each weight that has a single scale."""

    def __init__(self, device: torch.device, agree: Agree | None = None) -> None:
        self._device, self._agree = device, agree
        self._scratch = torch.empty(0, dtype=torch.float32, device=device)

    @torch.no_grad()
    def compute(self, step: Step, rows: Rows, out: Parts) -> torch.Tensor:
        """Fill `out` with these rows of the result's parts, and return `STATISTICS`."""
        if step.calibrated:
            return self._calibrated(step, rows, out)
        codec, (first, last) = step.codec, rows
        whole = needs_whole(step.source.spec.shape, step.patches)
        merge = None if whole else Merge(weight_patches(step.patches), self._device)
        step = replace(step, source=step.source.opened())
        chunks, extremes = self._chunks(step, first, last, merged=whole), [self._scratch.new_zeros(())]

        def merged(chunk: _Chunk) -> torch.Tensor:
            if merge is not None:
                # The product covers the whole chunk even where a rank has only some of its rows, so that it
                # adds up in the same order, and to the same bits, as in one process.
                if len(chunk.values) < len(chunk.rows):
                    chunk.rows.zero_()
                step.source.read_rows(first + chunk.place.start, chunk.values)
                merge.apply(chunk.rows, chunk.start)
            extremes.extend(torch.aminmax(chunk.values) if chunk.values.numel() else ())
            return chunk.values

        def amax() -> torch.Tensor:
            return torch.stack(extremes).abs_().max()

        if codec is None:
            matrix = out[DATA].view(last - first, step.spec.columns)
            for chunk in chunks:
                round_into(merged(chunk), matrix[chunk.place], self._noise(step, chunk))
            return amax().expand(STATISTICS.shape)

        shared = None
        if codec.needs_amax:
            for chunk in chunks:
                merged(chunk)
            shared = self._agreed(step, amax())
        if not chunks:  # a rank with no rows still has the parts that all rows share
            codec.encode(self._matrix(0, step.spec.columns), out, Rounding(shared, previous=_previous(step, 0, 0)))
        sample = ErrorSample(codec, step.spec.rows, step.max_error > 0, self._device)
        for chunk in chunks:
            values = chunk.values if codec.needs_amax else merged(chunk)
            encoded, exact = codec.rows(out, chunk.place), sample.take(values)
            any_ties = bool(step.patches) and not step.stochastic
            previous = _previous(step, first + chunk.place.start, first + chunk.place.stop)
            codec.encode(values, encoded, Rounding(shared, self._noise(step, chunk), any_ties, previous))
            sample.add(exact, encoded)
        return torch.cat([amax()[None], sample.norms, self._scratch.new_zeros(3)])

    def _calibrated(self, step: Step, rows: Rows, out: Parts) -> torch.Tensor:
        """Every rank rounds the whole weight, since all its rows decide whether feedback is kept."""
        assert step.codec is not None and step.moments is not None
        source = step.source.opened()
        weight = self._matrix(source.spec.rows, source.spec.columns)
        source.read_rows(0, weight)
        if needs_whole(source.spec.shape, step.patches):
            weight = merge_whole(weight, step.patches)
        else:
            merge, length = Merge(weight_patches(step.patches), self._device), chunk_rows(step.spec)
            for start in range(0, len(weight), length):
                merge.apply(weight[start : start + length], start)
        amax = torch.stack(torch.aminmax(weight)).abs_().max()
        rounding = Rounding(amax, any_ties=bool(step.patches))
        parts, norms = calibrated.encode(weight, step.codec, rounding, step.moments, step.feedback)
        for suffix, part in step.codec.rows(parts, slice(*rows)).items():
            out[suffix].copy_(part)
        return torch.cat([amax[None], norms])

    def _agreed(self, step: Step, amax: torch.Tensor) -> torch.Tensor:
        return amax if self._agree is None else torch.full_like(amax, self._agree(_finite(step, float(amax))))

    def _chunks(self, step: Step, first: int, last: int, merged: bool) -> list[_Chunk]:
        """The chunks that hold these rows: still to be filled, or already `merged` as a whole."""
        spec, stored, length = step.spec, step.source.spec, chunk_rows(step.spec)
        starts = range(first // length * length, last if last > first else 0, length)
        if merged:
            weight = self._matrix(stored.rows, stored.columns)
            step.source.read_rows(0, weight)
            weight = merge_whole(weight.view(stored.shape), step.patches).view(spec.rows, spec.columns)[starts.start :]
        else:
            weight = self._matrix(min(length * len(starts), spec.rows - starts.start), spec.columns)
        chunks = []
        for start, rows in zip(starts, weight.split(length), strict=False):
            low, high = max(first, start), min(last, start + len(rows))
            chunks.append(_Chunk(start, rows, slice(low - start, high - start), slice(low - first, high - first)))
        return chunks

    def _matrix(self, rows: int, columns: int) -> torch.Tensor:
        if self._scratch.numel() < rows * columns:
            self._scratch = self._scratch.new_empty(0)  # the old one goes before the new one comes
            self._scratch = self._scratch.new_empty(rows * columns)
        return self._scratch[: rows * columns].view(rows, columns)

    def _noise(self, step: Step, chunk: _Chunk) -> torch.Tensor | None:
        if not step.stochastic:
            return None
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{step.name!a}:{chunk.start}".encode()))
        return torch.rand(chunk.rows.shape, generator=generator, dtype=torch.float32, device=self._device)[chunk.own]


def _previous(step: Step, start: int, stop: int) -> Parts | None:
    source = step.source
    if not (isinstance(source, QuantizedWeight) and step.keeps_codec and source.spec.shape == step.spec.shape):
        return None
    return source.codec.rows(source.unpacked(), slice(start, stop))


def checked(step: Step, parts: Parts, statistics: torch.Tensor) -> Result:
    """The result of what `compute` gave, once it is on the CPU; or the refusal of values that cannot be kept."""
    amax, signal, noise, output, before, after = statistics.tolist()
    _finite(step, amax)
    if step.codec is not None:
        errors = Errors({step.name: signal_to_noise(signal, noise)})
        if step.calibrated:
            errors.plain_output_db[step.name] = signal_to_noise(output, before)
        if step.feedback:
            errors.output_db[step.name] = signal_to_noise(output, after)
        return Result(step, parts, errors)
    if amax > torch.finfo(step.spec.dtype).max:
        raise WeightliftError(
            f"{step.source.label}: {text.printable(step.name)} reaches {amax:.3g}, too large for "
            f"{text.dtype_name(step.spec.dtype)}. Use bf16, or lower the LoRA strengths."
        )
    return Result(step, parts)


def _finite(step: Step, amax: float) -> float:
    if not math.isfinite(amax):
        cause = "after its LoRAs. Lower their strengths, or download" if step.patches else "in the file. Download"
        raise WeightliftError(
            f"{step.source.label}: {text.printable(step.name)} holds NaN or infinite values {cause} the model again."
        )
    return amax
