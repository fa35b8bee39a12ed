"""Moving a block into a slot: the only code that knows about CUDA streams."""

import logging
import weakref
from contextlib import suppress
from typing import Any

import torch

from ..checkpoint import pages
from .cargo import Cargo

Event = Any
"""A point in a device's queue of work. None on the CPU, where work is done when its call returns."""

PIN_FAILED = "pinning failed, so blocks are sent from ordinary RAM, which is slower"

_STAGING_SLABS = 2


class Transfer:
    """For any device without side streams. `fill` runs on the ring's thread, and the rest on the model's."""

    can_pin = False
    pin_failed = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        """A slab of pinned memory and the object that keeps it pinned, or None if there is no more."""
        return None

    def try_pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        """As `pin`, where pinning is allowed. The first failure is noted."""
        if not self.can_pin:
            return None
        pinned = self.pin(nbytes)
        if pinned is None and not self.pin_failed:
            self.pin_failed = True
            logging.getLogger(__name__).warning(PIN_FAILED)
        return pinned

    def fill(self, slot: torch.Tensor, cargo: Cargo, consumed: Event) -> Event:
        """Bring a block into a slot once its last reader is done, and return the "filled" event."""
        if cargo.slab is not None:
            slot[: cargo.nbytes].copy_(cargo.slab)
        elif slot.device.type == "cpu":
            cargo.write_into(slot)
        else:
            staging = torch.empty(cargo.nbytes, dtype=torch.uint8, device="cpu")
            cargo.write_into(staging)
            slot[: cargo.nbytes].copy_(staging)
        return None

    def wait(self, filled: Event) -> None:
        """Hold back the model's next work until a slot is filled."""

    def mark(self) -> Event:
        """The "consumed" event: the model's work so far."""
        return None

    def drain(self) -> None:
        """Finish all transfers and drop their buffers, so that slots can be freed."""


class CudaTransfer(Transfer):
    can_pin = True

    def __init__(self, device: torch.device) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))
        self._stream = torch.cuda.Stream(self.device)
        self._staging: list[tuple[torch.Tensor, object, Event]] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        slot = super().allocate(nbytes)
        slot.record_stream(self._stream)  # or the allocator could hand it on while a copy is still writing it
        return slot

    def pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        # torch's own pinned allocator rounds up to a power of two; registering plain pages takes the exact size.
        try:
            slab = torch.frombuffer(pages.map_fresh(max(nbytes, 1)), dtype=torch.uint8)[:nbytes]
        except OSError:
            return None
        runtime = torch.cuda.cudart()
        with torch.cuda.device(self.device):
            if int(runtime.cudaHostRegister(slab.data_ptr(), nbytes, 0)) != 0:
                with suppress(RuntimeError):  # the failure would otherwise surface in the next kernel
                    torch.zeros(1, device=self.device).add_(1)
                return None
        owner = _Pinned()
        weakref.finalize(owner, _unpin, slab, self._stream).atexit = False
        return slab, owner

    def fill(self, slot: torch.Tensor, cargo: Cargo, consumed: Event) -> Event:
        slab, owner = cargo.slab, None
        if slab is None:
            slab, owner = self._free_staging(len(slot))
            cargo.write_into(slab)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(consumed)  # the block that was here may still be computing
            slot[: cargo.nbytes].copy_(slab[: cargo.nbytes], non_blocking=True)
            filled = self._stream.record_event()
        if cargo.slab is None:
            self._staging.append((slab, owner, filled))
        return filled

    def wait(self, filled: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(filled)

    def mark(self) -> Event:
        return torch.cuda.current_stream(self.device).record_event()

    def drain(self) -> None:
        self._stream.synchronize()
        self._staging.clear()

    def _free_staging(self, nbytes: int) -> tuple[torch.Tensor, object]:
        if len(self._staging) == _STAGING_SLABS:
            slab, owner, sent = self._staging.pop(0)
            sent.synchronize()  # its last block may still be on the way to the device
            return slab, owner
        return self.try_pin(nbytes) or (torch.empty(nbytes, dtype=torch.uint8, device="cpu"), None)


class _Pinned:
    """Stands for one registration of pinned memory."""


def _unpin(slab: torch.Tensor, stream: torch.cuda.Stream) -> None:
    stream.synchronize()
    torch.cuda.cudart().cudaHostUnregister(slab.data_ptr())


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
