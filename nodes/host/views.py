"""Views of files under dynamic VRAM, whose loader has a fast path for its own read-only mappings."""

from collections.abc import Mapping
from pathlib import Path

import comfy.model_patcher
import comfy.utils
import torch

from ...loaders.checkpoint import lazy
from ...loaders.checkpoint.grouping import SAFETENSORS
from ...loaders.checkpoint.mapping import Checkpoint

_HOST_TAG = "_comfy_tensor_file_slice"


def is_dynamic(device: torch.device) -> bool:
    """Whether a stock patcher for this device would be a dynamic one."""
    return comfy.model_patcher.CoreModelPatcher is not comfy.model_patcher.ModelPatcher and device.type != "cpu"


def reopened_by_host(tensors: Mapping[str, torch.Tensor], checkpoint: Checkpoint) -> dict[str, torch.Tensor]:
    """The same tensors, with our views of the checkpoint's files swapped for the host's. For dynamic patchers only."""
    names = {id(stored): name for name, stored in checkpoint.lazy.items()}
    opened: dict[Path, dict[str, torch.Tensor]] = {}
    result = dict(tensors)
    for name, tensor in tensors.items():
        stored = lazy.origin(tensor)
        if stored and id(stored) in names and stored.file.path.name.lower().endswith(SAFETENSORS):
            if stored.file.path not in opened:
                opened[stored.file.path] = comfy.utils.load_torch_file(str(stored.file.path))
            theirs = opened[stored.file.path][names[id(stored)]]
            if (theirs.shape, theirs.dtype) == (tensor.shape, tensor.dtype) and _is_read_only(theirs):
                result[name] = stored.claim(theirs)
    return result


def writable(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that a non-dynamic patcher may write to in place, as hook LoRAs do."""
    if not _is_read_only(tensor):
        return tensor
    stored = lazy.origin(tensor)
    whole = stored is not None and (stored.spec.shape, stored.spec.dtype) == (tensor.shape, tensor.dtype)
    return stored.load() if stored and whole and tensor.is_contiguous() else tensor.clone()


def _is_read_only(tensor: torch.Tensor) -> bool:
    return hasattr(tensor.untyped_storage(), _HOST_TAG)
