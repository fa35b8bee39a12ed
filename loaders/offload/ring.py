"""The ring of slots, and the guess at which block comes next."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch

from ..common import WeightliftError
from .buffer import BlockBuffer
from .transfer import Event, Transfer


class Order:
    """Learns the order in which blocks run, across the end of a step too. Until then, it is the order they are in."""

    def __init__(self, blocks: int) -> None:
        self._blocks = blocks
        self._next: dict[tuple[int, ...], int] = {}
        self._recent = (-1, -1)

    def saw(self, block: int) -> None:
        # Two blocks of context tell apart the visits of a block that runs twice in a step.
        self._next[self._recent] = self._next[self._recent[1:]] = block
        self._recent = (self._recent[1], block)

    def restart(self) -> None:
        self._recent = (-1, -1)

    def coming(self, number: int) -> list[int]:
        recent, blocks = self._recent, []
        for _ in range(number):
            blocks.append(self._next.get(recent, self._next.get(recent[1:], (recent[1] + 1) % self._blocks)))
            recent = (recent[1], blocks[-1])
        return blocks


@dataclass(eq=False)
class Slot:
    buffer: torch.Tensor
    views: list[list[torch.Tensor]]
    """Each block's tensors over the buffer."""
    consumed: Event
    block: int | None = None
    version: int = 0
    filled: "Future[Event] | None" = None
    busy: bool = False


class Ring:
    """Slots that are allocated once, and one thread that fills them ahead of the model."""

    def __init__(self, block_buffers: Sequence[BlockBuffer], slots: int, order: Order, transfer: Transfer) -> None:
        self._buffers, self._order, self._transfer = block_buffers, order, transfer
        with torch.inference_mode(False):
            buffers = [
                transfer.allocate(max(block_buffer.nbytes for block_buffer in block_buffers)) for _ in range(slots)
            ]
            # All views are made now: made between blocks, they would pin the holes that activations leave in the heap.
            self._slots = [
                Slot(b, [block_buffer.views(b) for block_buffer in block_buffers], transfer.mark()) for b in buffers
            ]
            if unpinned := [block_buffer.slab_bytes for block_buffer in block_buffers if block_buffer.slab is None]:
                transfer.stage(max(unpinned))
        self._worker = ThreadPoolExecutor(1, "weightlift-offload")
        self.misses = 0
        """How many blocks had not been fetched ahead when they were needed."""

    def acquire(self, block: int) -> Slot:
        """A slot that holds the block, with the model's work held back until it is filled."""
        block_buffer = self._buffers[block]
        self._order.saw(block)
        slot = next(
            (s for s in self._slots if s.block == block and s.version == block_buffer.version and not s.busy), None
        )
        if slot is None:
            self.misses += 1
            slot = self._spare(self._order.coming(len(self._slots) - 1)) or self._spare([])
            if slot is None:
                raise WeightliftError(
                    "One streamed block calls another, and there is no room for both. Raise prefetch."
                )
            self._fetch(block, slot)
        slot.busy = True
        self._prefetch(len(self._slots) - 1)
        assert slot.filled is not None
        try:
            self._transfer.wait(slot.filled.result())
        except BaseException:
            slot.filled = None  # its traceback holds this slot, and that cycle would keep the model's files mapped
            raise
        # A backward pass through a weight that has since been replaced must fail, not give wrong gradients.
        torch.autograd.graph.increment_version(slot.buffer)
        return slot

    def release(self, slot: Slot) -> None:
        slot.consumed, slot.block, slot.busy = self._transfer.mark(), None, False
        if len(self._slots) > 1:
            self._prefetch(len(self._slots))

    def forget(self) -> None:
        """Drop what was fetched ahead, because its source has changed."""
        for slot in self._slots:
            slot.block = None

    def close(self) -> None:
        self._worker.shutdown(cancel_futures=True)
        self._transfer.drain()
        self._slots.clear()

    def _prefetch(self, depth: int) -> None:
        coming = self._order.coming(depth)
        for block in coming:
            if not any(slot.block == block and not slot.busy for slot in self._slots) and (
                spare := self._spare(coming)
            ):
                self._fetch(block, spare)

    def _spare(self, wanted: list[int]) -> Slot | None:
        spares = [slot for slot in self._slots if not slot.busy and slot.block not in wanted]
        return min(spares, key=lambda slot: slot.block is not None, default=None)

    def _fetch(self, block: int, slot: Slot) -> None:
        if slot.filled is not None:
            slot.filled.cancel()  # a wrong guess; if it has started, the one thread finishes it first
        block_buffer = self._buffers[block]
        slot.block, slot.version = block, block_buffer.version
        slot.filled = self._worker.submit(_fill, self._transfer, slot.buffer, block_buffer, slot.consumed)


def _fill(transfer: Transfer, buffer: torch.Tensor, block_buffer: BlockBuffer, consumed: Event) -> Event:
    with torch.no_grad():
        return transfer.fill(buffer, block_buffer, consumed)
