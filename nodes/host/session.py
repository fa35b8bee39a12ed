"""The running ComfyUI's settings, progress bar and memory."""

from pathlib import Path
from typing import TYPE_CHECKING

import comfy.cli_args
import comfy.model_management
import comfy.quant_ops
import comfy.sd
import comfy.utils
import folder_paths
import psutil
import torch

from ...loaders.errors import WeightliftError
from ...loaders.progress import Progress

if TYPE_CHECKING:
    from ...loaders.cache import Cache

_BAR_STEPS = 1000
_NEEDED_VERSION = "0.30.0"


def progress_bar() -> Progress:
    """The running node's bar. Calling it raises when the user has pressed Cancel."""
    bar = comfy.utils.ProgressBar(_BAR_STEPS)

    def show(done: int, total: int) -> None:
        check_cancel(done, total)  # the bar is throttled
        bar.update_absolute(done * _BAR_STEPS // max(total, 1))

    return show


def check_cancel(done: int, total: int) -> None:
    """For work inside another node, whose bar is not ours to move."""
    comfy.model_management.throw_exception_if_processing_interrupted()


def pin_limit(device: torch.device) -> int:
    """How much more memory the host would pin; none under --disable-pinned-memory."""
    left = comfy.model_management.MAX_PINNED_MEMORY - comfy.model_management.TOTAL_PINNED_MEMORY
    return max(int(left), 0) if device.type == "cuda" else 0


def use_mmap() -> bool:
    return not comfy.cli_args.args.disable_mmap


def cache() -> "Cache":
    """Beside the models, which is where people have room. ComfyUI empties its temp folder at every start."""
    from ...loaders.cache import Cache

    return Cache(Path(folder_paths.models_dir, "weightlift_cache"))


def cache_losses() -> int:
    """For a fingerprint: it changes when a cache file is damaged under a model that the host has kept."""
    from ...loaders.cache import IN_USE

    return IN_USE.losses()


def clip_types() -> list[str]:
    return [kind.name.lower() for kind in comfy.sd.CLIPType]


def work_device(largest_weight: int) -> torch.device:
    """The GPU, if there is one and the host can make room there for a weight of this many values."""
    device: torch.device = comfy.model_management.get_torch_device()
    if device.type != "cuda":
        return torch.device("cpu")
    needed = 8 * largest_weight + (512 << 20)
    comfy.model_management.free_memory(needed, device)
    return device if comfy.model_management.get_free_memory(device) >= needed else torch.device("cpu")


def require_format(host_name: str, who: str) -> None:
    if host_name not in comfy.quant_ops.QUANT_ALGOS:
        raise WeightliftError(
            f"{who}: this ComfyUI cannot run {host_name} weights. Update it to {_NEEDED_VERSION} or later, or use FP8."
        )


def has_fast_matmul(host_name: str, device: torch.device) -> bool:
    if host_name.startswith("int8"):
        return device.type == "cuda"
    check = "supports_mxfp8_compute" if host_name == "mxfp8" else "supports_fp8_compute"
    return bool(getattr(comfy.model_management, check)(device))


def private_memory() -> int:
    """This process's memory, leaving out mapped files."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))
