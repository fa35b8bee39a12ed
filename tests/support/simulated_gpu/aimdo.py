"""The native half of comfy-aimdo, which is what ComfyUI's dynamic VRAM pages with."""

import ctypes
import itertools
import mmap
import os
import weakref
from collections import Counter

import numpy as np
from comfy_aimdo import control, host_buffer, model_mmap, model_vbar, vram_buffer
from comfy_aimdo import torch as aimdo_torch

from . import memory, streams
from .runtime import answer
from .state import card

PAGE = 64 << 10  # really 32 MB, which is more than a test's whole model
_HEADROOM = 4 << 20
_NO_RESERVE = 0x4000
_regions = weakref.WeakSet()
_serials = itertools.count(1)


def _address(mapping):
    return np.frombuffer(mapping, np.uint8).ctypes.data


class _Region:
    """Reserved addresses, which take no memory until they are written."""

    def __init__(self, nbytes):
        self.mapping = mmap.mmap(-1, max(int(nbytes), 1), flags=mmap.MAP_PRIVATE | _NO_RESERVE)
        self.base_addr, self.accesses = _address(self.mapping), {}
        _regions.add(self)


def _tensor_at(address, nbytes, device=None):
    region = next(r for r in _regions if 0 <= address - r.base_addr < len(r.mapping))
    return memory.device_bytes(address, nbytes, region.mapping, region.accesses)


class ModelVBAR(_Region):
    """A model's addresses on the device. Pages become resident on a fault, and none above the watermark does."""

    alloc = model_vbar.ModelVBAR.alloc

    def __init__(self, size, device):
        super().__init__(size + PAGE)
        self.offset, self.max_size, self.resident, self.in_use = 0, size, {}, Counter()
        self.prioritize()

    def __del__(self):
        memory.refund(self.loaded_size())

    def prioritize(self):
        self.priority, self.watermark = next(_serials), len(self.mapping) // PAGE + 1

    def loaded_size(self):
        return PAGE * len(self.resident)

    def fault(self, address, nbytes):
        pages = self._pages(address, nbytes)
        if pages.stop > self.watermark:
            return None
        absent = [page for page in pages if page not in self.resident]

        def shortfall():
            return PAGE * len(absent) + max(_resident() - card.paged_limit, card.used + _HEADROOM - card.total)

        for other in _vbars():
            if other is not self:
                other.free_memory(shortfall())
        self.free_memory(shortfall(), above=pages.stop)
        if absent and shortfall() > 0:
            self.watermark = pages.stop - 1
            return None
        self.in_use.update(pages)
        memory.charge(PAGE * len(absent))
        self.resident |= {page: next(_serials) for page in absent}
        return (ctypes.c_uint32 * len(pages))(*map(self.resident.get, pages))

    def unpin(self, address, nbytes):
        self.in_use -= Counter(self._pages(address, nbytes))

    def free_memory(self, nbytes, above=0):
        idle = [page for page in sorted(self.resident, reverse=True) if page >= above and not self.in_use[page]]
        evicted = idle[: max(int(-(-nbytes // PAGE)), 0)]
        if evicted:
            streams.synchronize(cause="evict")
        for page in evicted:
            del self.resident[page]
            self.watermark = page
            ctypes.memset(self.base_addr + page * PAGE, memory.UNWRITTEN, PAGE)
        memory.refund(PAGE * len(evicted))
        return PAGE * len(evicted)

    def _pages(self, address, nbytes):
        start = address - self.base_addr
        return range(start // PAGE, -(-(start + nbytes) // PAGE))


def _vbars():
    return sorted((r for r in _regions if isinstance(r, ModelVBAR)), key=lambda vbar: vbar.priority)


def _resident(device=None):
    return sum(vbar.loaded_size() for vbar in _vbars())


def _evict(nbytes):
    for vbar in _vbars() if nbytes > 0 else ():
        nbytes -= vbar.free_memory(nbytes)


class VRAMBuffer(_Region):
    def __init__(self, max_size, device):
        super().__init__(1 << 30)
        self.held = 0

    def __del__(self):
        memory.refund(self.held)

    def size(self):
        return self.held

    def get(self, size, offset=0):
        more = max(offset + size - self.held, 0)
        memory.charge(more)
        self.held += more
        return self, self.base_addr + offset, size


def _read(descriptor, position, nbytes):
    card.count("file", nbytes)
    return os.pread(descriptor, nbytes, position)


def _upload(data, stream, address):
    with streams.on_stream(streams.STREAMS[stream]):
        streams.launch("a read into VRAM", writes=[_tensor_at(address, len(data))])
    ctypes.memmove(address, data, len(data))
    card.count("up.pinned", len(data))


def _read_file_to_device(descriptor, position, nbytes, stream, address, device, mark_cold=True):
    _upload(_read(descriptor, position, nbytes), stream, address)


class HostBuffer(_Region):
    def __init__(self, size, prewarm=0, max_grow_size=0, mark_cold=True):
        self.size, self.limit = size, max(size, max_grow_size)
        super().__init__(self.limit)

    def __del__(self):
        for address in [start for start in list(card.pins) if 0 <= start - self.base_addr < self.size]:
            del card.pins[address]

    def get_raw_address(self):
        return self.base_addr

    def extend(self, size, reallocate=False, register=True):
        if self.size + size > self.limit:
            raise RuntimeError("The host buffer is full.")
        self.size += size

    def truncate(self, size, do_unregister=True):
        if do_unregister:
            memory.Cudart().cudaHostUnregister(self.base_addr + size)
        self.size = size

    def read_file_slice(self, descriptor, position, nbytes, offset=0, stream=0, device_ptr=0, device=-1):
        data = _read(descriptor, position, nbytes)
        ctypes.memmove(self.base_addr + offset, data, nbytes)
        if device_ptr:
            _upload(data, stream, device_ptr)


class ModelMMAP:
    """Read-only like the real one, so a write ends the process."""

    def __init__(self, path):
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        self.mapping = mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)

    def get(self):
        return _address(self.mapping)

    def get_file_handle(self):
        return self.descriptor

    def bounce(self):
        self.mapping.madvise(mmap.MADV_DONTNEED)


def install():
    memory.EVICTORS.append(_evict)
    model_vbar.ModelVBAR, model_vbar.vbars_analyze = ModelVBAR, _resident
    host_buffer.HostBuffer, host_buffer.read_file_to_device = HostBuffer, _read_file_to_device
    vram_buffer.VRAMBuffer, model_mmap.ModelMMAP = VRAMBuffer, ModelMMAP
    aimdo_torch.get_tensor_from_raw_ptr = _tensor_at
    control.init = control.init_devices = answer(True)
    vars(control).update({name: answer(None) for name in vars(control) if name.startswith("set_log_")})
