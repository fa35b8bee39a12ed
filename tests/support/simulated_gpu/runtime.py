"""`torch.cuda`, answered by the simulated card."""

from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from . import memory, streams
from .state import card

NAME = "Simulated GPU"
_IDLE = ("_lazy_init", "init", "set_device", "empty_cache", "ipc_collect", "manual_seed_all")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        pass


def answer(value):
    return lambda *_, **__: value


def _properties(device=None):
    major, minor = card.capability
    limits = {"shared_memory_per_block": 48 << 10, "shared_memory_per_block_optin": card.shared_memory}
    return SimpleNamespace(
        name=NAME, major=major, minor=minor, total_memory=card.total, multi_processor_count=64, **limits
    )


def _reset_peak(device=None):
    card.peak = card.used


def install():
    torch._C._ensureCUDADeviceGuardSet()  # it installs an idle guard only while torch sees no GPU
    vars(torch.cuda).update(
        dict.fromkeys(_IDLE, answer(None)),
        is_available=answer(True),
        is_bf16_supported=answer(True),
        is_current_stream_capturing=answer(False),
        device_count=answer(1),
        current_device=answer(0),
        device=nullcontext,
        get_device_name=answer(NAME),
        get_device_properties=_properties,
        get_device_capability=lambda device=None: card.capability,
        get_allocator_backend=answer("native"),
        Stream=streams.Stream,
        Event=streams.Event,
        stream=streams.on_stream,
        current_stream=streams.current_stream,
        synchronize=streams.synchronize,
        cudart=memory.Cudart,
        mem_get_info=lambda device=None: (card.total - card.used, card.total),
        memory_allocated=lambda device=None: card.used,
        max_memory_allocated=lambda device=None: card.peak,
        reset_peak_memory_stats=_reset_peak,
        memory_stats=lambda device=None: defaultdict(int),
        memory_summary=answer(""),
    )
    vars(torch.backends.cuda).update({f"can_use_{k}_attention": answer(False) for k in ("flash", "cudnn", "efficient")})
    torch.Generator = _Generator
    torch.Tensor.is_pinned, torch.Tensor.record_stream = memory.is_pinned, answer(None)
