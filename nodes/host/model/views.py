"""Views of files as the host needs them: its own read-only ones under dynamic VRAM, and otherwise writable ones."""

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import comfy.model_patcher
import comfy.utils
import torch

from ....loaders.checkpoint import lazy
from ....loaders.checkpoint.lazy import FileTensor, LazyTensor
from .. import contract
from ..contract import Patcher

_HOST_TAG = "_comfy_tensor_file_slice"
_FAST_DISK = "fast_disk"
VIEW = "weightlift_view"


def is_dynamic(device: torch.device) -> bool:
    """Whether a stock patcher for this device would be a dynamic one."""
    return comfy.model_patcher.CoreModelPatcher is not comfy.model_patcher.ModelPatcher and device.type != "cpu"


def opener() -> Callable[[LazyTensor], torch.Tensor]:
    """Gives stored tensors as the host's own views, which dynamic VRAM reads straight from disk, or else as ours."""
    in_file = cache(_hosts_views)

    def view(tensor: LazyTensor) -> torch.Tensor:
        if isinstance(tensor, FileTensor) and tensor.file.can_be_reopened and tensor.is_aligned:
            tensor.file.check()
            theirs = in_file(tensor.file.path).get(tensor.offset)
            if theirs is not None and theirs.nbytes == tensor.spec.nbytes:
                return lazy.mark_read_only(tensor.claim(theirs.view(tensor.spec.dtype).view(tensor.spec.shape)))
        return tensor.load(writable=False)

    return view


def _hosts_views(path: Path) -> dict[int, torch.Tensor]:
    """By offset. `load_torch_file` would go by the extension, and a cache file has its own."""
    try:
        tensors = comfy.utils.load_safetensors(str(path))[0]
    except (KeyError, OSError, RuntimeError):  # it lacks a dtype, or cannot map the file
        return {}
    if annotate := contract.optional("comfy.storage", "annotate_state_dict"):
        annotate(tensors, str(path))
    slices = ((getattr(tensor.untyped_storage(), _HOST_TAG, None), tensor) for tensor in tensors.values())
    return {place.offset: tensor for place, tensor in slices if place}


def disk_options(tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """For a new patcher: whether its files are on a fast disk, where the host asks that."""
    is_fast = contract.optional("comfy.storage", "state_dict_fast_disk")
    asked = _FAST_DISK in inspect.signature(comfy.model_patcher.CoreModelPatcher.__init__).parameters
    return {_FAST_DISK: is_fast(tensors)} if is_fast and asked else {}


def storage_options(patcher: Patcher) -> dict[str, Any]:
    """What `disk_options` gave a patcher."""
    return {_FAST_DISK: getattr(patcher, _FAST_DISK)} if hasattr(patcher, _FAST_DISK) else {}


def for_classic_patcher(tensor: torch.Tensor) -> torch.Tensor:
    """Without dynamic VRAM, nodes are used to weights that they can write to; so they get those where it is cheap."""
    return lazy.remapped(lazy.mark_read_only(tensor) if hasattr(tensor.untyped_storage(), _HOST_TAG) else tensor)


def unpinned(weight: torch.Tensor) -> torch.Tensor:
    """The view that a weight is a pinned copy of, or else itself."""
    view: torch.Tensor = vars(weight).get(VIEW, weight)
    return view
