"""Streams and events as vector clocks: for each stream, how much of its work is known to be done."""

import threading
from contextlib import contextmanager

import torch

from .state import card

STREAMS = []
_local = threading.local()
_seen_by_host = {}
_when_seen = []


def _join(clock, other):
    """What the host has waited for precedes all later work, so no clock need carry it."""
    with card.lock:
        for stream, tick in other.items():
            if tick > _seen_by_host.get(stream, 0):
                clock[stream] = max(clock.get(stream, 0), tick)


def wait_on_host(clock, cause):
    if card.is_rehearsing:
        return
    with card.lock:
        card.count(f"wait.{cause}")
        _join(_seen_by_host, clock)
        waiting, _when_seen[:] = list(_when_seen), []
        for stream, tick, action in waiting:
            if _seen_by_host.get(stream, 0) >= tick:
                action()
            else:
                _when_seen.append((stream, tick, action))


def when_waited_for(action):
    """Run `action` once the host has waited for the current stream's latest work."""
    stream = current_stream()
    with card.lock:
        _when_seen.append((stream.cuda_stream, stream.clock[stream.cuda_stream], action))


class Event:
    def __init__(self, *_, **__):
        self.clock = {}

    def record(self, stream=None):
        with card.lock:
            self.clock = dict((stream or current_stream()).clock)

    def synchronize(self):
        wait_on_host(self.clock, "event")


class Stream:
    def __init__(self, device=None, priority=0):
        self.device, self.clock = torch.device("cuda", 0), {}
        with card.lock:
            self.cuda_stream = len(STREAMS)
            STREAMS.append(self)

    def wait_event(self, event):
        _join(self.clock, event.clock)

    def wait_stream(self, stream):
        _join(self.clock, stream.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        wait_on_host(self.clock, "stream")


def current_stream(device=None):
    return getattr(_local, "stream", STREAMS[0])


@contextmanager
def on_stream(stream):
    before = current_stream()
    _local.stream = stream or before
    try:
        yield
    finally:
        _local.stream = before


def synchronize(device=None, cause="device"):
    wait_on_host({own: stream.clock.get(own, 0) for own, stream in enumerate(STREAMS)}, cause)


def launch(name, reads=(), writes=()):
    """Put work on the current stream, and note a race with any access that nothing orders before it."""
    if card.is_rehearsing:
        return
    stream = current_stream()
    own = stream.cuda_stream
    with card.lock:
        stream.clock[own] = stream.clock.get(own, 0) + 1
        for tensor, writing in [*((t, False) for t in reads), *((t, True) for t in writes)]:
            if not (tensor.is_cuda and tensor.numel()):
                continue
            start, accesses = tensor.data_ptr(), tensor.untyped_storage().accesses
            stop = start + _extent(tensor)
            for other, log in accesses.items():
                for tick, low, high, wrote, what in reversed(log) if other != own else ():
                    if tick <= max(stream.clock.get(other, 0), _seen_by_host.get(other, 0)):
                        break
                    if (writing or wrote) and low < stop and start < high:
                        card.races.append(f"{name} on stream {own} is not ordered after {what} on stream {other}")
            accesses.setdefault(own, []).append((stream.clock[own], start, stop, writing, name))


def _extent(tensor):
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


Stream()
