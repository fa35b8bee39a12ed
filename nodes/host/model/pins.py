"""Pinning through the host, so that it counts our pins, and giving them up when it needs the room."""

from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ....loaders.common import memory
from ....loaders.common.pinning import Registration


def limit(device: torch.device) -> int:
    """The most that the host pins; nothing under --disable-pinned-memory."""
    return max(int(comfy.model_management.MAX_PINNED_MEMORY), 0) if device.type == "cuda" else 0


def ram_is_plentiful(nbytes: int) -> bool:
    """Whether a pinned copy of this size leaves the machine room to work."""
    return memory.free_ram() - nbytes >= 2 << 30


def make_room(nbytes: int) -> bool:
    """Whether this much more may be pinned, once idle models have given up their pins."""
    management = comfy.model_management

    def fits() -> bool:
        return bool(management.TOTAL_PINNED_MEMORY + nbytes <= management.MAX_PINNED_MEMORY)

    if nbytes > management.MAX_PINNED_MEMORY:
        return False
    if not fits():
        management.ensure_pin_registerable(nbytes, evict_active=False)
    for loaded in management.current_loaded_models:  # without dynamic VRAM, the host asks nobody
        if not fits() and hasattr(loaded.model, "release_idle_pins"):
            loaded.model.release_idle_pins()
    return fits()


def register(buffer: torch.Tensor, device: torch.device) -> Registration | None:
    def unpin(pinned: torch.Tensor) -> None:
        torch.cuda.synchronize(device)
        comfy.model_management.unpin_memory(pinned)

    pinned = make_room(buffer.nbytes) and comfy.model_management.pin_memory(buffer)
    return Registration(buffer, unpin) if pinned else None


def if_spare(buffer: torch.Tensor, device: torch.device) -> Registration | None:
    """As `register`, for a copy that only saves time."""
    return register(buffer, device) if limit(device) and ram_is_plentiful(buffer.nbytes) else None


def covers(kind: str, options: dict[str, Any]) -> bool:
    """Whether the host's call to free pins is for those of `weights`, or of `patches`."""
    return any(subset.startswith(kind) for subset in options.get("subsets", [kind]))
