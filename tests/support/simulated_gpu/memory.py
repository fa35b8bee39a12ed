"""Device tensors over host memory, and the card's accounts of VRAM and pinned memory."""

import weakref

import torch

from . import streams
from .state import card

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)
UNWRITTEN = 0xFF  # NaN in every floating-point dtype
EVICTORS = []
"""Called with the bytes that an allocation is short of."""

_OUT_OF_MEMORY, _ALREADY_PINNED, _NOT_PINNED = 2, 712, 713


def charge(nbytes):
    with card.lock:
        for evict in EVICTORS:
            evict(card.used + nbytes - card.total)
        if card.used + nbytes > card.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory (simulated). Tried to allocate {nbytes} bytes.")
        card.used += nbytes
        card.peak = max(card.peak, card.used)


def refund(nbytes):
    with card.lock:
        card.used -= nbytes


def device_bytes(address, nbytes, owner, accesses, like=None):
    """A device tensor over memory that `owner` keeps alive: bytes, or in the geometry of `like`."""
    storage = torch._C._construct_storage_from_data_pointer(address, CUDA, nbytes)
    storage.owner, storage.accesses = owner, accesses  # torch keeps this object for as long as the storage
    geometry = {"dtype": torch.uint8, "size": (nbytes,), "stride": (1,), "storage_offset": 0}
    if like is not None:
        geometry.update(dtype=like.dtype, size=tuple(like.shape), stride=like.stride())
        geometry.update(storage_offset=like.storage_offset())
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(geometry, storage)


def onto_device(tensor):
    """A fresh CPU tensor's memory as VRAM."""
    storage = tensor.untyped_storage()
    if not card.is_rehearsing:
        charge(storage.nbytes())
        weakref.finalize(storage, refund, storage.nbytes()).atexit = False
    return device_bytes(storage.data_ptr(), storage.nbytes(), storage, {}, tensor)


def on_host(tensor):
    """A CPU tensor over the same memory."""
    if not tensor.is_cuda:
        return tensor.detach()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    storage = tensor.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(alias, tensor.storage_offset(), tensor.shape, tensor.stride())


def pinned_from(tensor):
    """How many bytes are pinned in one range from a tensor's start."""
    address = tensor.data_ptr()
    ends = (start + size for start, size in list(card.pins.items()) if start <= address < start + size)
    return next(ends, address) - address


def is_pinned(tensor, device=None):
    return tensor.is_cpu and pinned_from(tensor) > 0


class Cudart:
    def cudaHostRegister(self, address, nbytes, flags):  # noqa: N802
        with card.lock:
            if any(start < address + nbytes and address < start + size for start, size in list(card.pins.items())):
                return _ALREADY_PINNED
            if card.pinned + nbytes > card.pin_limit:
                return _OUT_OF_MEMORY
            card.pins[address] = nbytes
        return 0

    def cudaHostUnregister(self, address):  # noqa: N802
        streams.synchronize(cause="unpin")
        with card.lock:
            return 0 if card.pins.pop(address, None) else _NOT_PINNED
