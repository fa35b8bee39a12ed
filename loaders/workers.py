"""Threads that each work on a band of their own.

Splitting every small operation across the cores leaves all but one waiting during each read and each line of
Python. A thread per band has no such gaps, and its band stays in its own core's cache.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

_MOST_WORKERS = 8  # beyond this they would queue for the interpreter, so each gets several cores instead
_starting = threading.Lock()


@contextmanager
def band_workers() -> Iterator[ThreadPoolExecutor | None]:
    """As many threads as torch would use, or None where that is one."""
    cores = torch.get_num_threads()
    count = min(cores, _MOST_WORKERS)
    if count == 1 or "backend: OpenMP" not in torch.__config__.parallel_info():
        yield None
        return
    ready = threading.Barrier(count)

    def start() -> None:
        torch.get_num_threads()  # a thread takes the default at its first use of torch
        torch.set_num_threads(cores // count)
        ready.wait()

    pool = ThreadPoolExecutor(count, "weightlift-band")
    try:
        with _starting:
            try:
                for started in [pool.submit(start) for _ in range(count)]:
                    started.result()
            finally:
                ready.abort()
                torch.set_num_threads(cores)  # OpenMP's count is per thread, but the call also sets that default
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
