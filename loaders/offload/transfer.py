"""Moving a block into a slot: the only code that knows about CUDA streams."""

from typing import Any

import torch

from ..common import pinning, warn
from .buffer import BlockBuffer

Event = Any
"""A point in a device's queue of work. None on the CPU, where work is done when its call returns."""

PIN_FAILED = "pinning failed, so blocks are sent from ordinary RAM, which is slower"

STAGING_SLABS = 2


class Transfer:
    """For any device without side streams. `fill` runs on the ring's thread, and the rest on the model's."""

    can_pin = False
    pin_failed = False
    shares_tensors = False
    """Whether something else holds the blocks' tensors, so that a slab does not take their place but adds to them."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def notes(self) -> list[str]:
        return [PIN_FAILED] if self.pin_failed else []

    def allocate(self, nbytes: int) -> torch.Tensor:
        return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        """A slab of pinned memory and the object that keeps it pinned, or None if there is no more."""
        return None

    def pin_in_place(self, tensor: torch.Tensor) -> object | None:
        """Pin a tensor where it is, if a copy in a slab would hold it twice. Gives what keeps it pinned."""
        return None

    def stage(self, nbytes: int) -> None:
        """Get ready to send blocks of up to this size that have no slab of their own."""

    def try_pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        """As `pin`, where pinning is allowed. The first failure is noted."""
        if not self.can_pin:
            return None
        pinned = self.pin(nbytes)
        if pinned is None and not self.pin_failed:
            self.pin_failed = True
            warn(PIN_FAILED)
        return pinned

    def fill(self, slot: torch.Tensor, block_buffer: BlockBuffer, consumed: Event) -> Event:
        """Bring a block into a slot once its last reader is done, and return the "filled" event."""
        if block_buffer.slab is not None:
            slot[: block_buffer.nbytes].copy_(block_buffer.slab)
        elif slot.device.type == "cpu":
            block_buffer.write_into(slot)
        else:
            staging = torch.empty(block_buffer.nbytes, dtype=torch.uint8, device="cpu")
            block_buffer.write_into(staging)
            slot[: block_buffer.nbytes].copy_(staging)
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

    def __init__(self, device: torch.device, register: pinning.Register = pinning.register) -> None:
        super().__init__(torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index))
        self._register, self._stream = register, torch.cuda.Stream(self.device)
        self._staging: list[tuple[torch.Tensor, object, Event]] = []

    def allocate(self, nbytes: int) -> torch.Tensor:
        slot = super().allocate(nbytes)
        slot.record_stream(self._stream)  # or the allocator could hand it on while a copy is still writing it
        return slot

    def pin(self, nbytes: int) -> tuple[torch.Tensor, object] | None:
        try:
            slab = pinning.fresh_buffer(nbytes)
        except OSError:
            return None
        registration = self._register(slab, self.device)
        return (slab, registration) if registration else None

    def stage(self, nbytes: int) -> None:
        for _ in range(STAGING_SLABS):
            slab, owner = self.try_pin(nbytes) or (torch.empty(nbytes, dtype=torch.uint8, device="cpu"), None)
            self._staging.append((slab, owner, None))

    def fill(self, slot: torch.Tensor, block_buffer: BlockBuffer, consumed: Event) -> Event:
        slab, owner = block_buffer.slab, None
        if slab is None:
            slab, owner, sent = self._staging[0]
            if sent is not None:
                sent.synchronize()  # its last block may still be on the way to the device
            block_buffer.write_into(slab)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(consumed)  # the block that was here may still be computing
            slot[: block_buffer.slab_bytes].copy_(slab[: block_buffer.slab_bytes], non_blocking=True)
            block_buffer.send_pinned_in_place(slot)
            filled = self._stream.record_event()
        if block_buffer.slab is None:
            self._staging = [*self._staging[1:], (slab, owner, filled)]
        return filled

    def wait(self, filled: Event) -> None:
        torch.cuda.current_stream(self.device).wait_event(filled)

    def mark(self) -> Event:
        return torch.cuda.current_stream(self.device).record_event()

    def drain(self) -> None:
        self._stream.synchronize()
        self._staging.clear()


def transfer_for(device: torch.device) -> Transfer:
    return CudaTransfer(device) if device.type == "cuda" else Transfer(device)
