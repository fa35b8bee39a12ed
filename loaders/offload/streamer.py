"""Making blocks run from slots."""

import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import _pytree

from ..errors import WeightliftError
from .blocks import leaves, with_leaves
from .cargo import Cargo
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
        self._cargoes: dict[int, Cargo] = {}
        self._order = Order(len(self._blocks))
        for number, name in enumerate(placement.streamed):
            block = blocks[name]
            vars(block).update(forward=_Forward(self, number, block), _apply=_StayPut(block))

    def prepare(self) -> None:
        """Look at what the blocks hold now, and pin those that are placed in pinned RAM."""
        for number, name in enumerate(self.placement.streamed):
            block, tier = self._block(number), self.placement.tiers[name]
            if number in self._cargoes and self._cargoes[number].reclaim(block):
                continue
            cargo = self._cargoes[number] = Cargo(block, from_disk=tier == "disk")
            if tier == "pinned RAM" and not self.transfer.pin_failed:
                with torch.inference_mode(False), torch.no_grad():
                    if pinned := self.transfer.try_pin(cargo.nbytes):
                        cargo.settle(*pinned)
        sizes = {name: self._cargoes[number].nbytes for number, name in enumerate(self.placement.streamed)}
        self.placement = replace(self.placement, sizes={**self.placement.sizes, **sizes})
        self.placement.check_budget("A block has grown since it was placed; offload the model again.")

    def rest(self) -> None:
        """Free the slots and the thread, and forget what was fetched ahead. The next forward starts them again."""
        ring, self.ring = self.ring, None
        self._order.restart()
        if ring is not None:
            ring.close()

    def detach(self) -> None:
        self.rest()
        for block in filter(None, (ref() for ref in self._blocks)):
            unwrap(vars(block))
        self._cargoes.clear()

    def run(self, number: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        # An interrupt is a BaseException, for which forward hooks do not fire; only `finally` restores.
        try:
            if self.ring is None or not self._cargoes[number].is_current():
                self.rest()
                self.prepare()
                self.ring = Ring(list(self._cargoes.values()), self.placement.slots, self._order, self.transfer)
            ring, cargo = self.ring, self._cargoes[number]
            slot = ring.acquire(number)
            views, version = slot.views[number], slot.buffer._version  # all views of a slot share its count of writes
            try:
                cargo.point(views)
                output = _out_of(slot.buffer, forward(*args, **kwargs))
            finally:
                cargo.leave(views)
            if slot.buffer._version != version:
                cargo.keep_writes(views)
                ring.forget()
            ring.release(slot)
        except BaseException:
            self.rest()
            raise
        return output

    def _block(self, number: int) -> nn.Module:
        block = self._blocks[number]()
        if block is None:
            raise WeightliftError("A block was taken out of the model after it was offloaded. Offload it again.")
        return block


def _out_of(slot: torch.Tensor, output: Any) -> Any:
    """A block's output, with copies in place of views of its weights, which the next block will overwrite."""

    def inside(leaf: torch.Tensor) -> bool:
        plain = type(leaf) in (torch.Tensor, nn.Parameter) and leaf.layout == torch.strided
        return plain and leaf.untyped_storage().data_ptr() == slot.data_ptr()

    def aliases(value: object) -> bool:
        return isinstance(value, torch.Tensor) and any(map(inside, leaves(value)))

    if not any(map(aliases, _pytree.tree_leaves(output))):
        return output
    return _pytree.tree_map(lambda value: with_leaves(value, torch.clone) if aliases(value) else value, output)


class _Forward:
    def __init__(self, streamer: Streamer, number: int, block: nn.Module) -> None:
        self.inner = vars(block).get("forward")
        self._streamer, self._number, self._block = streamer, number, weakref.ref(block)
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
        return self._run(self._streamer, self._number, self.__wrapped__, args, kwargs)

    def __reduce__(self) -> NoReturn:
        raise WeightliftError("A model cannot be copied or pickled while it is offloaded. Remove the offload first.")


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
        del attributes["_apply"]
    if isinstance(attributes.get("forward"), _Forward) and (inner := attributes.pop("forward").inner):
        attributes["forward"] = inner
