"""The ring's transfers inside ComfyUI: its pins go through the host, and its slots stay out of the host's graphs."""

from contextlib import nullcontext

import torch

from ....loaders.checkpoint import lazy
from ....loaders.offload.transfer import CudaTransfer, Transfer
from .. import contract
from ..model import pins

_WORTH_PINNING = 32 << 10


class _HostTransfer(CudaTransfer):
    shares_tensors = True  # with the node's input, which the host keeps

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, pins.register)
        self.can_pin = pins.limit(device) > 0

    def allocate(self, nbytes: int) -> torch.Tensor:
        # Slots are made inside the first block, where later hosts record a graph of what is allocated and freed.
        with (contract.optional("comfy.model_prefetch", "pause_malloc_graph") or nullcontext)():
            return super().allocate(nbytes)

    def pin_in_place(self, tensor: torch.Tensor) -> object | None:
        storage = tensor.untyped_storage()
        alone = tensor.is_contiguous() and _WORTH_PINNING <= storage.nbytes() <= 2 * tensor.nbytes
        if not (self.can_pin and tensor.is_cpu and alone) or lazy.origin(tensor) or lazy.is_read_only(tensor):
            return None
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        return whole.is_pinned() or pins.register(whole, self.device)


def transfer_for(device: torch.device) -> Transfer:
    return _HostTransfer(device) if device.type == "cuda" else Transfer(device)
