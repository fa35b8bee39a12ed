"""Making blocks run from slots."""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree

from ..common import WeightliftError
from .blocks import map_plain, plain_tensors
from .buffer import ALIGNMENT, BlockBuffer
from .placement import Placement
from .ring import Order, Ring
from .transfer import Transfer


class Streamer:
    """Wraps the forward of each streamed block. It refers to blocks weakly, so a dropped model is freed at once."""

    def __init__(self, blocks: Mapping[str, nn.Module], placement: Placement, transfer: Transfer) -> None:
        self.placement = placement
        self.transfer = transfer
        self.ring: Ring | None = None
        self._blocks = [weakref.ref(blocks[name]) for name in placement.streamed]
        self._buffers: dict[int, BlockBuffer] = {}
        self._order = Order(len(self._blocks))
        self._running: set[int] = set()
        self.attached = True
        self.busy = False
        """For an owner to note that a job is under way, during which nothing may be released from outside."""
        for number, name in enumerate(placement.streamed):
            block = blocks[name]
            vars(block).update(_apply=_StayPut(block), _call_impl=_Call(self, number, block))
        self.wrap_forwards()

    def wrap_forwards(self, numbers: Iterable[int] | None = None) -> None:
        """Wrap whatever the blocks have for a forward now. Other code may have replaced it, or put an old one back."""
        for number in range(len(self._blocks)) if numbers is None else numbers:
            block = self._block(number)
            forward = vars(block).get("forward")
            if not (isinstance(forward, _Forward) and forward.streamer is self):
                vars(block)["forward"] = _Forward(self, number, block)

    def prepare(self) -> None:
        """Look at what the blocks hold now, and pin those that are placed in pinned RAM."""
        transfer = self.transfer
        for number, name in enumerate(self.placement.streamed):
            block, tier = self._block(number), self.placement.tiers[name]
            if number in self._buffers and self._buffers[number].reclaim(block):
                continue
            if number in self._buffers:
                self._buffers.pop(number).unpin()
            if tier != "pinned RAM" or transfer.pin_failed:
                self._buffers[number] = BlockBuffer(block, from_disk=tier == "disk")
                continue
            block_buffer = self._buffers[number] = BlockBuffer(block, False, transfer.pin_in_place)
            with torch.inference_mode(False), torch.no_grad():
                if pinned := transfer.try_pin(block_buffer.slab_bytes or ALIGNMENT):
                    block_buffer.pin(*pinned, keep_originals=transfer.shares_tensors)
        sizes = {name: self._buffers[number].nbytes for number, name in enumerate(self.placement.streamed)}
        self.placement = replace(self.placement, sizes={**self.placement.sizes, **sizes})
        self.placement.check_budget("A block has grown since it was placed; offload the model again.")

    def free_slots(self) -> None:
        """Free the slots and the thread, and forget what was fetched ahead. The next forward starts them again."""
        ring, self.ring = self.ring, None
        self._order.restart()
        if ring is not None:
            ring.close()

    def release(self) -> int:
        """Also give up what is pinned, and say how many bytes that was. The next forward pins it again."""
        self.free_slots()
        block_buffers, self._buffers, self.transfer.pin_failed = self._buffers, {}, False
        return sum(block_buffer.unpin() for block_buffer in block_buffers.values())

    def detach(self) -> None:
        self.release()
        self.attached = False
        for block in filter(None, (ref() for ref in self._blocks)):
            unwrap(vars(block))

    def run(self, number: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self.attached or number in self._running:  # a replacement may call the forward that it replaced
            return forward(*args, **kwargs)
        # An interrupt is a BaseException, for which forward hooks do not fire; only `finally` restores.
        try:
            if self.ring is None or not self._buffers[number].is_current():
                self.free_slots()
                self.prepare()
                block_buffers = [self._buffers[own] for own in range(len(self._blocks))]
                self.ring = Ring(block_buffers, self.placement.slots, self._order, self.transfer)
            ring, block_buffer = self.ring, self._buffers[number]
            slot = ring.acquire(number)
            views, version = slot.views[number], slot.buffer._version  # all views of a slot share its count of writes
            try:
                self._running.add(number)
                block_buffer.point(views)
                output = _out_of(slot.buffer, forward(*args, **kwargs))
            finally:
                self._running.discard(number)
                block_buffer.leave(views)
            if slot.buffer._version != version:
                block_buffer.keep_writes(views)
                ring.forget()
            ring.release(slot)
        except BaseException:
            self.free_slots()
            raise
        return output

    def _block(self, number: int) -> nn.Module:
        block = self._blocks[number]()
        if block is None:
            raise WeightliftError("A block was taken out of the model after it was offloaded. Offload it again.")
        return block


def _out_of(slot: torch.Tensor, output: Any) -> Any:
    """A block's output, with copies in place of views of its weights, which the next block will overwrite."""

    def inside(part: torch.Tensor) -> bool:
        plain = type(part) in (torch.Tensor, nn.Parameter) and part.layout == torch.strided
        return plain and part.untyped_storage().data_ptr() == slot.data_ptr()

    def aliases(value: object) -> bool:
        return isinstance(value, torch.Tensor) and any(map(inside, plain_tensors(value)))

    if not any(map(aliases, _pytree.tree_leaves(output))):
        return output
    return _pytree.tree_map(lambda value: map_plain(value, torch.clone) if aliases(value) else value, output)


class _Forward:
    def __init__(self, streamer: Streamer, number: int, block: nn.Module) -> None:
        self.inner = vars(block).get("forward")
        self.streamer, self._number, self._block = streamer, number, weakref.ref(block)
        self._run: Callable[..., Any] = Streamer.run

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The block's own forward; the name lets `inspect.signature` find it."""
        block = self._block()
        assert block is not None
        forward: Callable[..., Any] = self.inner or type(block).forward.__get__(block)
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # torch.compile must not trace the ring. Telling it so imports it, which is slow, so only once it is there.
        if self._run is Streamer.run and "torch._dynamo" in sys.modules:
            self._run = torch.compiler.disable(Streamer.run)
        return self._run(self.streamer, self._number, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise WeightliftError("A model cannot be copied or pickled while it is offloaded. Remove the offload first.")


class _Call:
    """Takes the place of `_call_impl`, to see at each call of a block whether its forward is still wrapped."""

    def __init__(self, streamer: Streamer, number: int, block: nn.Module) -> None:
        self._streamer, self._number, self._block = streamer, number, weakref.ref(block)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        block = self._block()
        assert block is not None
        self._streamer.wrap_forwards([self._number])
        return type(block)._call_impl(block, *args, **kwargs)


class _StayPut:
    """Takes the place of `_apply`, through which `Module.to` would move a streamed block."""

    def __init__(self, block: nn.Module) -> None:
        self._block = weakref.ref(block)

    def __call__(self, *_: Any, **__: Any) -> nn.Module | None:
        return self._block()


def is_streamed(module: nn.Module) -> bool:
    return isinstance(vars(module).get("_apply"), _StayPut)


def unwrap(attributes: dict[str, Any]) -> None:
    """Take a streamer's wrappers out of a module's attributes."""
    if isinstance(attributes.get("_apply"), _StayPut):
        del attributes["_apply"], attributes["_call_impl"]
    while isinstance(attributes.get("forward"), _Forward):
        if inner := attributes.pop("forward").inner:
            attributes["forward"] = inner
