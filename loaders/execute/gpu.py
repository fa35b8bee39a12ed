"""The GPU driver: the reads, the uploads, the arithmetic and the downloads of several weights overlap.

One pinned buffer and its twin on the device are shared out as a ring, a region to a step. Threads read stored bytes
into the region and upload them on one stream; the arithmetic runs on the current stream; a third brings the result
back into the region. The host waits only for that download's event, which also makes the region free again.
"""

from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint.spec import Spec
from ..common import pinning
from .arithmetic import Agree, Arithmetic, Result, checked
from .cpu import CpuDriver, Share, fresh
from .staging import Layout, Read

Room = Callable[[int, torch.device], int]
"""Given the bytes of VRAM that the pass would like, says how many it may take."""

_READERS, _FINISHERS = 4, 2
_RING_BYTES = 256 << 20  # unless two of the largest regions take more


def half_of_free(wanted: int, device: torch.device) -> int:
    return int(torch.cuda.mem_get_info(device)[0]) // 2


def run_all(
    shares: Sequence[Share], device: torch.device, agree: Agree | None, room: Room, register: pinning.Register
) -> Generator[Result, None, None]:
    """Each result in turn. The CPU takes the steps with no arithmetic, and any weight too large for the VRAM given."""
    layouts = {number: Layout(step, rows) for number, (step, rows) in enumerate(shares) if not step.is_copy}
    # Half of the VRAM is for the ring, which holds at least two regions, and half for the arithmetic.
    needs = {number: 2 * max(2 * layout.nbytes, layout.working_bytes) for number, layout in layouts.items()}
    allowed = room(max(*needs.values(), 2 * _RING_BYTES), device) if needs else 0
    layouts = {number: layout for number, layout in layouts.items() if needs[number] <= allowed}
    on_cpu = CpuDriver(agree)
    if not layouts:
        yield from on_cpu.run_all(shares)
        return
    sizes = [layout.nbytes for layout in layouts.values()]
    capacity = min(sum(sizes), max(2 * max(sizes), min(_RING_BYTES, allowed // 2)))
    pipeline = _Pipeline(list(layouts.values()), capacity, device, agree, register)
    try:
        for number, share in enumerate(shares):
            yield pipeline.next_result() if number in layouts else on_cpu.run(*share)
    finally:
        pipeline.close()


@dataclass
class _InFlight:
    layout: Layout
    region: slice
    uploads: list[Future[Any]]
    """Each gives its event."""
    result: Future[Result] | None = None


class _Pipeline:
    def __init__(
        self, layouts: list[Layout], nbytes: int, device: torch.device, agree: Agree | None, register: pinning.Register
    ) -> None:
        self._waiting, self._in_flight = deque(layouts), deque[_InFlight]()
        self._device, self._arithmetic = device, Arithmetic(device, agree)
        self._in_step = agree is not None  # ranks must meet in one order, so no weight is computed before its turn
        self._inference = torch.is_inference_mode_enabled()
        with torch.inference_mode(False):
            self._on_host = pinning.fresh_buffer(nbytes)
            self._on_device = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._registration = register(self._on_host, device)  # without one, the copies are slower and still right
        self._uploader, self._downloader = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._uploader.wait_stream(torch.cuda.current_stream(device))  # the allocator may have reused its memory
        self._readers = ThreadPoolExecutor(_READERS, "weightlift-read")
        self._finishers = ThreadPoolExecutor(_FINISHERS, "weightlift-finish")

    def next_result(self) -> Result:
        self._start_reads()
        first = self._in_flight[0]
        for step in self._in_flight:
            if step is not first and (self._in_step or not all(upload.done() for upload in step.uploads)):
                break
            step.result = step.result or self._launch(step)
        assert first.result is not None
        result = first.result.result()
        self._in_flight.popleft()
        self._start_reads()  # they go on while the caller writes this result
        return result

    def close(self) -> None:
        for pool in (self._readers, self._finishers):
            pool.shutdown(cancel_futures=True)
        if self._in_flight:
            torch.cuda.synchronize(self._device)
        if self._registration:
            self._registration.release()

    def _start_reads(self) -> None:
        while self._waiting and (region := self._free_region(self._waiting[0].nbytes)):
            layout = self._waiting.popleft()
            uploads = [self._readers.submit(self._upload, piece, region) for piece in layout.pieces()]
            self._in_flight.append(_InFlight(layout, region, uploads))

    def _free_region(self, nbytes: int) -> slice | None:
        for start in (self._in_flight[-1].region.stop if self._in_flight else 0, 0):
            taken = any(step.region.start < start + nbytes and start < step.region.stop for step in self._in_flight)
            if start + nbytes <= len(self._on_host) and not taken:
                return slice(start, start + nbytes)
        return None

    def _upload(self, piece: list[Read], region: slice) -> Any:
        on_host, span = self._on_host[region], slice(piece[0].offset, piece[-1].end)
        for read in piece:
            read.source.read_rows(read.start, read.spec.over(on_host, read.offset))
        with torch.cuda.device(self._device), torch.cuda.stream(self._uploader):
            self._on_device[region][span].copy_(on_host[span], non_blocking=True)
            return self._uploader.record_event()

    def _launch(self, step: _InFlight) -> Future[Result]:
        layout, on_device, on_host = step.layout, self._on_device[step.region], self._on_host[step.region]
        stream = torch.cuda.current_stream(self._device)
        for upload in step.uploads:
            stream.wait_event(upload.result())
        parts, statistics = layout.results_over(on_device)
        statistics.copy_(self._arithmetic.compute(layout.step_over(on_device), layout.rows, parts))
        self._downloader.wait_stream(stream)
        with torch.cuda.device(self._device), torch.cuda.stream(self._downloader):
            on_host[layout.results_at :].copy_(on_device[layout.results_at :], non_blocking=True)
            return self._finishers.submit(self._finish, layout, on_host, self._downloader.record_event())

    def _finish(self, layout: Layout, on_host: torch.Tensor, downloaded: Any) -> Result:
        with torch.inference_mode(self._inference):
            arriving, statistics = layout.results_over(on_host)
            parts = {suffix: fresh(Spec.of(part)) for suffix, part in arriving.items()}
            downloaded.synchronize()
            return checked(
                layout.step, {suffix: part.copy_(arriving[suffix]) for suffix, part in parts.items()}, statistics
            )
