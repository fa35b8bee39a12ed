"""The CPU driver: one or two steps at a time, with the arithmetic reading straight from the files."""

from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from ..checkpoint.lazy import FileTensor
from ..checkpoint.spec import Spec
from ..common import pages
from ..plan import Step
from ..quant.codec import DATA
from .arithmetic import Agree, Arithmetic, Result, Rows, checked
from .workers import WORKERS, worker_pool

Share = tuple[Step, Rows]
"""A step, and the rows of it that this process makes."""

CPU = torch.device("cpu")

_WORTH_WARMING = 1 << 20
_FEW_THREADS = 2  # more take their page faults side by side, faster than one call does


class CpuDriver:
    """It also serves any device that has no streams, with blocking copies."""

    def __init__(self, agree: Agree | None = None, device: torch.device = CPU) -> None:
        self._device, self._arithmetic = device, Arithmetic(device, agree)

    def run(self, step: Step, rows: Rows) -> Result:
        specs = step.parts(rows[1] - rows[0])
        data = specs[DATA]
        if step.is_view and isinstance(step.source, FileTensor):
            offset = step.source.offset + rows[0] * data.columns * data.dtype.itemsize
            return Result(step, {DATA: FileTensor(step.source.file, data, offset).read()})
        if step.is_copy:
            copy = fresh(data)
            step.source.read_rows(rows[0], copy.view(rows[1] - rows[0], data.columns))
            return Result(step, {DATA: copy})
        parts = {
            suffix: fresh(spec) if self._device == CPU else spec.empty(self._device) for suffix, spec in specs.items()
        }
        statistics = self._arithmetic.compute(step, rows, parts)
        return checked(step, {suffix: part.cpu() for suffix, part in parts.items()}, statistics)

    def run_all(self, shares: Sequence[Share]) -> Generator[Result, None, None]:
        """Each result in turn, while the disk fetches the next one's source."""
        with ThreadPoolExecutor(1, "weightlift-read") as reader:
            if shares:
                _warm(reader, *shares[0])
            for number, share in enumerate(shares, 1):
                if number < len(shares):
                    _warm(reader, *shares[number])
                yield self.run(*share)


def run_in_workers(shares: Sequence[Share]) -> Generator[Result, None, None]:
    """As `run_all`, but faster, for the memory of one more weight in fp32."""
    inference, idle = torch.is_inference_mode_enabled(), [CpuDriver() for _ in range(WORKERS)]

    def run(share: Share) -> Result:
        driver = idle.pop()
        try:
            with torch.inference_mode(inference):
                return driver.run(*share)
        finally:
            idle.append(driver)

    with worker_pool() as pool, ThreadPoolExecutor(1, "weightlift-read") as reader:
        running: deque[Future[Result]] = deque()
        for share in shares:
            _warm(reader, *share)
            running.append(pool.submit(run, share))
            # Enough are queued that a worker does not wait for the other's larger weight, or for the disk.
            if len(running) == 2 * WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def fresh(spec: Spec) -> torch.Tensor:
    """Allocate memory for a result in the cheapest way."""
    data = spec.empty()
    pages.prefer_huge(data.data_ptr(), data.nbytes)
    if torch.get_num_threads() <= _FEW_THREADS:
        pages.fault_in(data.data_ptr(), data.nbytes)
    return data


def _warm(reader: ThreadPoolExecutor, step: Step, rows: Rows) -> None:
    if step.source.spec.nbytes >= _WORTH_WARMING:
        reader.submit(step.source.warm, *rows)  # the read itself reports any failure
