"""What the benchmarks share: a fresh process for each measurement, and the table's rows."""

import gc
import importlib.util
import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.append(str(ROOT / "scripts"))


@dataclass(frozen=True)
class Row:
    what: str
    ours: float
    peer: float
    unit: str
    against: str
    faster_by: float | None = None
    """The target, as how many times smaller ours must be."""
    within: float | None = None
    """The target, as how many times larger ours may be."""

    @property
    def met(self) -> bool | None:
        if self.faster_by is None and self.within is None:
            return None
        return self.ours <= self.peer * (self.within or 1 / (self.faster_by or 1))

    def cells(self) -> list[str]:
        ratio = f"{self.peer / self.ours:.3g}x faster" if self.faster_by else f"{self.ours / self.peer:.2f}x"
        target = (
            f"at least {self.faster_by:g}x" if self.faster_by else f"at most {self.within:g}x" if self.within else ""
        )
        verdict = {True: ": met", False: ": **missed**", None: ""}[self.met]
        return [
            self.what,
            f"{self.ours:.3g} {self.unit}",
            f"{self.peer:.3g} {self.unit}, {self.against}",
            ratio,
            target + verdict,
        ]


def fresh(function: Callable[..., Any], *arguments: Any, launcher: tuple[str, ...] = ()) -> Any:
    """Call a function in a new process, so that its memory is its own. Arguments and result are JSON."""
    command = [sys.executable, *launcher, __file__, function.__module__, function.__name__, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{function.__name__} failed:\n{done.stderr[-3000:]}")
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("result "))[7:])


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


@contextmanager
def measured(memory: bool = True) -> Iterator[dict[str, float]]:
    """Seconds, and the growth in GB of private and of resident memory at their peaks, sampled every 10 ms.

    Sampling `memory` takes time from the work, so leave it out against a peer that is only timed.
    """
    import psutil

    process, done, peaks = psutil.Process(), threading.Event(), dict.fromkeys(("private", "resident"), 0.0)

    def now() -> dict[str, float]:
        info = process.memory_info()
        return {"private": (info.rss - getattr(info, "shared", 0)) / 1e9, "resident": info.rss / 1e9}

    def watch(before: dict[str, float]) -> None:
        while memory and not done.wait(0.01):
            peaks.update({kind: max(peaks[kind], value - before[kind]) for kind, value in now().items()})

    watcher, started = threading.Thread(target=watch, args=(now(),)), time.perf_counter()
    watcher.start()
    try:
        yield peaks
    finally:
        peaks["seconds"] = time.perf_counter() - started
        done.set()
        watcher.join()


def warm(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as stream:
            while stream.read(1 << 24):
                pass


def settle(gigabytes: int) -> None:
    """Start every route alike: no garbage to collect, and free memory that a hypervisor has not taken back.

    Give what the route will use. The hypervisor takes any more back while the route runs, on the route's own cores.
    """
    gc.collect()
    touched = b"1" * (gigabytes << 30)
    del touched


def evict(paths: list[Path]) -> None:
    for path in paths:
        with path.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    result = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])(*json.loads(sys.argv[3]))
    if result is not None or "RANK" not in os.environ:  # of several ranks, only one has the result
        print("result", json.dumps(result), flush=True)
