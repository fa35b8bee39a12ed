"""The one pass: read a weight, merge all its LoRAs in fp32, and round it once.

Nodes, `bake` and every rank run their jobs through `Pass`. Work goes by bands of rows, through one
scratch buffer that is reused, because a fresh fp32 allocation costs several times the copy into it.
"""

import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from . import text
from .checkpoint.spec import Spec
from .errors import WeightliftError
from .job import Job, Result
from .lora.merge import Merge, Term, band_rows, merge_whole, needs_whole
from .progress import Meter, Progress
from .quant.error import ErrorSample
from .quant.fp8 import BY_DTYPE, round_into

Rows = tuple[int, int]


class Pass:
    """Runs jobs on one device; the results are on the CPU.

    `agree` turns the peak of this process's rows into the peak of the whole weight, where ranks share it.
    """

    def __init__(self, device: torch.device | str | None = None, agree: Callable[[float], float] = float) -> None:
        self._device = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
        self._agree = agree
        self._scratch = torch.empty(0, device=self._device)

    def run_all(
        self,
        jobs: Sequence[Job],
        progress: Progress | None = None,
        rows: Callable[[Job], Rows] = lambda job: (0, job.spec.rows),
    ) -> Iterator[Result]:
        """Each job's result in turn, while the disk fetches the next one's source."""
        meter = Meter(progress, sum(job.source.spec.nbytes for job in jobs))
        meter.advance(0)
        with ThreadPoolExecutor(1, "weightlift-read") as reader:
            for number, job in enumerate(jobs):
                for ahead in jobs[number + bool(number) : number + 2]:
                    reader.submit(ahead.source.warm, *rows(ahead))  # the read itself reports any failure
                yield self.run(job, rows(job))
                meter.advance(job.source.spec.nbytes)

    @torch.no_grad()
    def run(self, job: Job, rows: Rows | None = None) -> Result:
        """The finished weight, or only these rows of it."""
        spec = job.spec
        first, last = rows or (0, spec.rows)
        data = Spec((last - first, *spec.shape[1:]) if spec.shape else (), spec.dtype).empty()
        matrix = data.view(last - first, spec.columns)
        if job.is_copy:
            job.source.read_rows(first, matrix)
            return Result(job, data)
        bands = self._merged(job, first, last)
        if job.format is None:
            for band in bands:
                self._round(job, band, matrix[band.place])
            return Result(job, data)

        peak, sample = 0.0, ErrorSample(job.format, spec)
        if job.format.per_tensor:
            bands = iter(held := list(bands))
            peak = self._agree(max((band.peak for band in held), default=0.0))
        scales = [] if last > first else [self._empty_scale(job, peak)]
        for band in bands:
            out = matrix[band.place]
            encoded = out if out.device == band.values.device else torch.empty_like(out, device=self._device)
            sample.before(band.values)
            scales.append(job.format.encode(band.values, encoded, peak, self._noise(job, band)))
            sample.after(encoded, scales[-1])
            out.copy_(encoded)
        return Result(job, data, (scales[0] if job.format.per_tensor else torch.cat(scales)).cpu(), sample.decibels)

    def _merged(self, job: Job, first: int, last: int) -> Iterator["_Band"]:
        """Bands of merged fp32 rows. For a format with one scale they all stay valid; otherwise each until the next."""
        spec, step = job.spec, band_rows(job.spec, self._device)
        whole = self._whole(job) if needs_whole(job.source.spec.shape, job.edits) else None
        merge = Merge([e for e in job.edits if isinstance(e, Term) and whole is None], self._device)
        starts = range(first // step * step, last if last > first else 0, step)
        keep = job.format is not None and job.format.per_tensor
        if whole is None:
            scratch = self._matrix(min(step * (len(starts) if keep else 1), spec.rows), spec.columns)
        for start in starts:
            length = min(step, spec.rows - start)
            low, high = max(first, start), min(last, start + length)
            if whole is None:
                # A rank's share may start inside a band. The product still covers the band, so that it
                # adds up in the same order, and to the same bits, as in one process.
                values = scratch[start - starts[0] if keep else 0 :][:length]
                if high - low < length:
                    values.zero_()
                job.source.read_rows(low, values[low - start : high - start])
                merge.apply(values, start)
            else:
                values = whole[start : start + length]
            own = values[low - start : high - start]
            yield _Band(own, slice(low - first, high - first), start, low - start, length, _peak(job, own))

    def _whole(self, job: Job) -> torch.Tensor:
        stored = job.source.spec
        weight = self._matrix(stored.rows, stored.columns)
        job.source.read_rows(0, weight)
        return merge_whole(weight.view(stored.shape), job.edits).view(job.spec.rows, job.spec.columns)

    def _matrix(self, rows: int, columns: int) -> torch.Tensor:
        if self._scratch.numel() < rows * columns:
            self._scratch = self._scratch.new_empty(0)  # the old one goes before the new one comes
            self._scratch = torch.empty(rows * columns, dtype=torch.float32, device=self._device)
        return self._scratch[: rows * columns].view(rows, columns)

    def _round(self, job: Job, band: "_Band", out: torch.Tensor) -> None:
        if band.peak > torch.finfo(out.dtype).max:
            raise WeightliftError(
                f"{job.source.who}: {text.printable(job.name)} reaches {band.peak:.3g}, too large for "
                f"{text.dtype_name(out.dtype)}. Use bf16, or lower the LoRA strengths."
            )
        if out.dtype in BY_DTYPE:
            round_into(band.values, out, self._noise(job, band))
        else:
            out.copy_(band.values)

    def _noise(self, job: Job, band: "_Band") -> torch.Tensor | None:
        if not job.stochastic:
            return None
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{job.name!a}:{band.start}".encode()))
        noise = torch.rand(band.length, job.spec.columns, generator=generator, dtype=torch.float32, device=self._device)
        return noise[band.skipped : band.skipped + len(band.values)]

    def _empty_scale(self, job: Job, peak: float) -> torch.Tensor:
        """The scale that goes with no rows at all."""
        assert job.format is not None
        row = torch.zeros(1, job.spec.columns, dtype=torch.float32)
        scale = job.format.encode(row, torch.empty_like(row, dtype=job.spec.dtype), peak, None)
        return scale if job.format.per_tensor else scale[:0]


@dataclass(frozen=True)
class _Band:
    values: torch.Tensor
    place: slice
    """Where its rows go in the result."""
    start: int
    """The weight's row at which the whole band starts, of which `values` leaves out the first `skipped`."""
    skipped: int
    length: int
    peak: float


def _peak(job: Job, values: torch.Tensor) -> float:
    if not values.numel():
        return 0.0
    low, high = map(float, torch.aminmax(values))
    if not (math.isfinite(low) and math.isfinite(high)):
        cause = "after its LoRAs. Lower their strengths, or download" if job.edits else "in the file. Download"
        raise WeightliftError(
            f"{job.source.who}: {text.printable(job.name)} holds NaN or infinite values {cause} the model again."
        )
    return max(-low, high)
