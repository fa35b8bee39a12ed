"""The simulated card: its limits, what it holds, and what it has counted."""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

_local = threading.local()


@dataclass
class Card:
    total: int = 8 << 30
    paged_limit: int = 1 << 60
    """The most that dynamic VRAM may keep resident."""
    pin_limit: int = 1 << 60
    """The most that the driver will pin."""
    capability: tuple[int, int] = (8, 9)
    used: int = 0
    peak: int = 0
    pins: dict[int, int] = field(default_factory=dict)
    """The size of each pinned range, by its address."""
    counts: Counter = field(default_factory=Counter)
    races: list[str] = field(default_factory=list)
    lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def pinned(self):
        return sum(self.pins.values())

    @property
    def shared_memory(self):
        """The most that a kernel's block may ask for."""
        return 1024 * {(7, 5): 64, (8, 0): 163, (9, 0): 227, (10, 0): 227}.get(self.capability, 99)

    @property
    def is_rehearsing(self):
        return getattr(_local, "rehearsing", False)

    @contextmanager
    def rehearsal(self):
        """What this thread does meanwhile takes no memory, is on no stream and is not counted."""
        _local.rehearsing = True
        try:
            yield
        finally:
            _local.rehearsing = False

    def count(self, what, amount=1):
        if not self.is_rehearsing:
            with self.lock:
                self.counts[what] += amount

    def take_counts(self):
        """The counts since the last call."""
        with self.lock:
            taken, self.counts = Counts(self.counts), Counter()
        return taken


class Counts(Counter):
    """Keys are `wait.<cause>`, `up.<memory>` and `down.<memory>` in bytes, `kernel.<name>`, and `file` in bytes."""

    def of(self, kind):
        return sum(amount for key, amount in self.items() if key.partition(".")[0] == kind)

    @property
    def drains(self):
        """The waits that empty a stream. One for an event lets later work run on."""
        return self.of("wait") - self["wait.event"]


card = Card()
