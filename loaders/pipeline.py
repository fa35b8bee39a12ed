"""The one pass: read a weight, merge all its LoRAs in fp32, and round it once.

Nodes, `bake` and every rank run their jobs through `Pass`. Work goes by bands of rows, through one
scratch buffer that is reused, because a fresh fp32 allocation costs several times the copy into it.
"""

import math
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from . import text
from .checkpoint import pages
from .checkpoint.lazy import FileTensor
from .checkpoint.spec import Spec
from .errors import WeightliftError
from .job import Job, Result
from .lanes import LANES, can_split, lanes
from .lora.merge import Merge, Term, band_rows, merge_whole, needs_whole
from .progress import Meter, Progress
from .quant.error import ErrorSample
from .quant.fp8 import BY_DTYPE, round_into

Rows = tuple[int, int]

_WORTH_WARMING = 1 << 20
_FEW_THREADS = 2  # more take their page faults side by side, faster than one call does


@dataclass(frozen=True)
class _Band:
    """Rows of the fp32 weight from `start`. A rank's share may cover only `own` of them."""

    start: int
    rows: torch.Tensor
    own: slice
    place: slice
    """Where its own rows go in the result."""

    @property
    def values(self) -> torch.Tensor:
        return self.rows[self.own]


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
                    _warm(reader, ahead, rows(ahead))
                yield self.run(job, rows(job))
                meter.advance(job.source.spec.nbytes)

    def run_in_lanes(self, jobs: Sequence[Job], progress: Progress | None = None) -> Iterator[Result]:
        """As `run_all`, but faster on a CPU, for the memory of one more weight in fp32."""
        if self._device.type != "cpu" or len(jobs) < 2 or not can_split():
            yield from self.run_all(jobs, progress)
            return
        meter = Meter(progress, sum(job.source.spec.nbytes for job in jobs))
        meter.advance(0)
        inference = torch.is_inference_mode_enabled()
        passes = [Pass("cpu") for _ in range(LANES)]

        def run(job: Job) -> Result:
            own = passes.pop()
            try:
                with torch.inference_mode(inference):
                    return own.run(job)
            finally:
                passes.append(own)

        with lanes() as pool, ThreadPoolExecutor(1, "weightlift-read") as reader:

            def queue(job: Job) -> Future[Result]:
                _warm(reader, job, (0, job.source.spec.rows))
                return pool.submit(run, job)

            # Enough are queued that a lane does not wait for the other's larger weight, or for the disk.
            running = deque(map(queue, jobs[: 2 * LANES]))
            for number, job in enumerate(jobs, 2 * LANES):
                yield running.popleft().result()
                meter.advance(job.source.spec.nbytes)
                running.extend(map(queue, jobs[number : number + 1]))

    @torch.no_grad()
    def run(self, job: Job, rows: Rows | None = None) -> Result:
        """The finished weight, or only these rows of it."""
        spec, format = job.spec, job.format
        first, last = rows or (0, spec.rows)
        part = Spec((last - first, *spec.shape[1:]) if spec.shape else (), spec.dtype)
        if job.is_view and isinstance(job.source, FileTensor):
            offset = job.source.offset + first * spec.columns * spec.dtype.itemsize
            return Result(job, FileTensor(job.source.file, part, offset).read())
        data = part.empty()
        matrix = data.view(last - first, spec.columns)
        pages.prefer_huge(data.data_ptr(), data.nbytes)
        if torch.get_num_threads() <= _FEW_THREADS:
            pages.fault_in(data.data_ptr(), data.nbytes)
        if job.is_copy:
            job.source.read_rows(first, matrix)
            return Result(job, data)
        whole = needs_whole(job.source.spec.shape, job.edits)
        merge = None if whole else Merge([edit for edit in job.edits if isinstance(edit, Term)], self._device)
        bands = self._bands(job, first, last, merged=whole)

        def merged_peak(band: _Band) -> float:
            if merge is not None:
                # The product covers the whole band even where a rank has only some of its rows, so that it
                # adds up in the same order, and to the same bits, as in one process.
                if len(band.values) < len(band.rows):
                    band.rows.zero_()
                job.source.read_rows(first + band.place.start, band.values)
                merge.apply(band.rows, band.start)
            return _peak(job, band.values)

        if format is None:
            for band in bands:
                self._round(job, band, merged_peak(band), matrix[band.place])
            return Result(job, data)

        peak = self._agree(max(map(merged_peak, bands), default=0.0)) if format.per_tensor else 0.0
        sample = ErrorSample(format, spec, job.exact_error)

        def encoded_scale(band: _Band) -> torch.Tensor:
            if not format.per_tensor:
                merged_peak(band)
            out, exact = matrix[band.place], sample.take(band.values)
            encoded = out if self._device.type == "cpu" else torch.empty_like(out, device=self._device)
            if job.edits and not job.stochastic:
                scale = format.encode_merged(band.values, encoded, peak)
            else:
                scale = format.encode(band.values, encoded, peak, self._noise(job, band))
            sample.add(exact, encoded, scale)
            if encoded is not out:
                out.copy_(encoded)
            return scale

        scales = list(map(encoded_scale, bands)) or [_scale_of_no_rows(job, peak)]
        return Result(job, data, (scales[0] if format.per_tensor else torch.cat(scales)).cpu(), sample.decibels)

    def _bands(self, job: Job, first: int, last: int, merged: bool) -> list[_Band]:
        """The bands that hold these rows: still to be filled, or already `merged` as a whole."""
        spec, stored, step = job.spec, job.source.spec, band_rows(job.spec, self._device)
        starts = range(first // step * step, last if last > first else 0, step)
        if merged:
            weight = self._matrix(stored.rows, stored.columns)
            job.source.read_rows(0, weight)
            weight = merge_whole(weight.view(stored.shape), job.edits).view(spec.rows, spec.columns)[starts.start :]
        else:
            weight = self._matrix(min(step * len(starts), spec.rows - starts.start), spec.columns)
        bands = []
        for start, rows in zip(starts, weight.split(step), strict=False):
            low, high = max(first, start), min(last, start + len(rows))
            bands.append(_Band(start, rows, slice(low - start, high - start), slice(low - first, high - first)))
        return bands

    def _matrix(self, rows: int, columns: int) -> torch.Tensor:
        if self._scratch.numel() < rows * columns:
            self._scratch = self._scratch.new_empty(0)  # the old one goes before the new one comes
            self._scratch = torch.empty(rows * columns, dtype=torch.float32, device=self._device)
        return self._scratch[: rows * columns].view(rows, columns)

    def _round(self, job: Job, band: _Band, peak: float, out: torch.Tensor) -> None:
        if peak > torch.finfo(out.dtype).max:
            raise WeightliftError(
                f"{job.source.who}: {text.printable(job.name)} reaches {peak:.3g}, too large for "
                f"{text.dtype_name(out.dtype)}. Use bf16, or lower the LoRA strengths."
            )
        if out.dtype in BY_DTYPE:
            round_into(band.values, out, self._noise(job, band))
        else:
            out.copy_(band.values)

    def _noise(self, job: Job, band: _Band) -> torch.Tensor | None:
        if not job.stochastic:
            return None
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{job.name!a}:{band.start}".encode()))
        return torch.rand(band.rows.shape, generator=generator, dtype=torch.float32, device=self._device)[band.own]


def _warm(reader: ThreadPoolExecutor, job: Job, rows: Rows) -> None:
    if job.source.spec.nbytes >= _WORTH_WARMING:
        reader.submit(job.source.warm, *rows)  # the read itself reports any failure


def _scale_of_no_rows(job: Job, peak: float) -> torch.Tensor:
    assert job.format is not None
    row = torch.zeros(1, job.spec.columns, dtype=torch.float32)
    scale = job.format.encode(row, torch.empty_like(row, dtype=job.spec.dtype), peak, None)
    return scale if job.format.per_tensor else scale[:0]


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
