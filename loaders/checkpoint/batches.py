"""Reading thousands of small views, such as a LoRA's, with few system calls and little resident memory."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from ..common import pages
from .files import WeightFile
from .lazy import origin

_BATCH_BYTES = 16 << 20

_Item = TypeVar("_Item")
_Spans = dict[tuple[WeightFile, int], tuple[int, int]]
"""For each mapping of a file, by its address: the first byte in use, and the one after the last."""


def released_in_batches(items: Iterable[_Item], tensors: Callable[[_Item], Iterable[torch.Tensor]]) -> Iterator[_Item]:
    """Each item in turn. Its tensors are checked before and released after, as `lazy` does, but a batch at a time."""
    batch: list[_Item] = []
    spans: _Spans = {}
    nbytes = 0
    for item in items:
        batch.append(item)
        for tensor in tensors(item):
            if stored := origin(tensor):
                low, high = stored.offset, stored.offset + stored.spec.nbytes
                mapping = stored.file, tensor.untyped_storage().data_ptr() - low
                first, last = spans.get(mapping, (low, high))
                spans[mapping] = min(first, low), max(last, high)
                nbytes += high - low
        if nbytes >= _BATCH_BYTES:
            yield from _checked(batch, spans)
            batch, spans, nbytes = [], {}, 0
    yield from _checked(batch, spans)


def _checked(batch: list[_Item], spans: _Spans) -> Iterator[_Item]:
    for file, _ in spans:
        file.check()
    yield from batch
    for (_, address), (first, last) in spans.items():
        pages.release(address + first, last - first)
