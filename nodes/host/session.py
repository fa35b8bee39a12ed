"""The running ComfyUI's settings, progress bar and memory."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import comfy.cli_args
import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch

from ...loaders.common import Progress
from . import contract

if TYPE_CHECKING:
    from ...loaders.execute.cache import Cache
    from ...loaders.execute.executor import Executor
    from ...loaders.model.host import Host
    from ...loaders.quant.codec import Codec

_BAR_STEPS = 1000
_FOR_SAMPLING = 0.15  # of a card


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


def use_mmap() -> bool:
    return not comfy.cli_args.args.disable_mmap


def keeps_metadata_out() -> bool:
    return bool(comfy.cli_args.args.disable_metadata)


def model_folders(kind: str) -> list[Path]:
    """A kind that the host does not know, such as calibrations, is looked for among the models and the outputs."""
    if kind not in folder_paths.folder_names_and_paths:
        return [Path(folder_paths.models_dir, kind), output_folder() / kind]
    return list(map(Path, folder_paths.get_folder_paths(kind)))


def output_folder() -> Path:
    return Path(folder_paths.get_output_directory())


def numbered_output(prefix: str) -> tuple[str, str, int]:
    """The folder, the name and the next number that stock's save nodes would take."""
    folder, name, counter, *_ = folder_paths.get_save_image_path(prefix, folder_paths.get_output_directory())
    return folder, name, counter


def lora_names() -> list[str]:
    return list(folder_paths.get_filename_list("loras"))


def is_refreshing() -> bool:
    return bool(folder_paths.cache_helper.active)


def cache(dynamic: bool = False) -> "Cache":
    """Beside the models, which is where people have room. ComfyUI empties its temp folder at every start."""
    from ...loaders.execute.cache import Cache
    from .model import views

    return Cache(Path(folder_paths.models_dir, "weightlift_cache"), view=views.opener() if dynamic else None)


def clip_types() -> list[str]:
    return [kind.name.lower() for kind in comfy.sd.CLIPType]


def executor(evict: bool = True) -> "Executor":
    """The executor, on the host's GPU if it has one, within the VRAM and the pinned memory that the host can spare.

    While the host loads a sampler's models, none of them may be evicted.
    """
    from ...loaders.execute.executor import Executor
    from .model import pins

    device: torch.device = comfy.model_management.get_torch_device()
    return Executor(device if device.type == "cuda" else "cpu", room=partial(_make_room, evict), register=pins.register)


def _make_room(evict: bool, wanted: int, device: torch.device) -> int:
    management = comfy.model_management
    wanted, reserved = min(wanted, management.get_total_memory(device) // 2), management.extra_reserved_memory()
    if evict:
        management.free_memory(wanted + reserved, device)
    return int(min(wanted, management.get_free_memory(device) - reserved))


def can_hold(dtype: torch.dtype, device: torch.device) -> bool:
    """False for FP8 on a device that has no such dtype, as Apple's GPU."""
    return not (dtype.is_floating_point and dtype.itemsize == 1) or comfy.model_management.supports_cast(device, dtype)


def require_codec(codec: "Codec", label: str) -> None:
    codec.check_runs_in(comfy.quant_ops.QUANT_ALGOS, label)


def described(device: torch.device) -> "Host":
    """This ComfyUI and a device of it. It goes by all of a card, not what is free, so every run chooses alike."""
    from ...loaders.model.host import Host
    from ...loaders.quant import DEFAULT, NARROW, UNPACKED

    def runs(codec: "Codec") -> bool:
        held = all(can_hold(part.dtype, device) for part in codec.parts((256, 256)).values())
        return held and codec.host_name in comfy.quant_ops.QUANT_ALGOS

    management, formats = comfy.model_management, tuple(filter(runs, NARROW))
    total = management.get_total_memory(device)
    return Host(
        formats,
        room=max(int(total - max(management.minimum_inference_memory(), _FOR_SAMPLING * total)), 1),
        is_known=True,
        fast=tuple(codec for codec in formats if has_fast_matmul(codec, device)),
        prefers_int8=has_fast_matmul(UNPACKED, device) and not has_fast_matmul(DEFAULT, device),
        card=f"your {total / 2**30:.0f} GB {'of RAM' if device.type == 'cpu' else 'card'}",
    )


def has_fast_matmul(codec: "Codec", device: torch.device) -> bool:
    """Later hosts say which formats they only emulate. None says which cards have the int8 kernels."""
    emulated = contract.optional("comfy.ops", "get_disabled_quant_formats")
    if device.type != "cuda" or (emulated and codec.host_name in emulated(device)):
        return False
    if codec.fast_matmul_check:
        return bool(getattr(comfy.model_management, codec.fast_matmul_check)(device))
    return torch.cuda.get_device_capability(device) >= codec.oldest_card
