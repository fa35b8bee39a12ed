"""Our views of files without dynamic VRAM, where the host moves, pins and writes to the weights themselves."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ....loaders.checkpoint import lazy
from ....loaders.offload.blocks import as_parameter, map_plain, plain_tensors
from ..contract import Patcher
from . import layers, pins
from .dtypes import held_dtype
from .tree import back_up
from .views import VIEW, unpinned

OUR_TREE = "weightlift_tree"
"""An attribute of a model whose weights we have put in. A stock loader's are left to the host's ways."""


def _reaches_gpu(patcher: Patcher, device: Any) -> bool:
    is_gpu = device is not None and torch.device(device).type != "cpu"
    return is_gpu and OUR_TREE in vars(patcher.model) and not patcher.is_dynamic()


@contextmanager
def keeping_originals(patcher: Patcher, device: Any) -> Iterator[None]:
    """Around a load. The host would later copy each weight back into new RAM, though its file still has it."""
    kept = _reaches_gpu(patcher, device) and patcher.offload_device.type == "cpu"
    weights = patcher.model.named_parameters() if kept else ()
    # Aliases, because the host moves a parameter by changing its data.
    originals = {key: map_plain(unpinned(own), torch.Tensor.detach) for key, own in weights if own.is_cpu}
    yield
    for key, weight in patcher.model.named_parameters() if originals else ():
        if key in originals and not weight.is_cpu:
            back_up(patcher, key, originals[key])


def cast_on_arrival(patcher: Patcher, key: str, device: Any) -> None:
    """Give a weight the dtype that the GPU holds it in, before any patch is rounded into it."""
    module, name = layers.owner(patcher, key)
    weight = module._parameters.get(name)
    if weight is not None and _reaches_gpu(patcher, device) and (dtype := held_dtype(module, name)) != weight.dtype:
        if patcher.offload_device.type == "cpu":
            back_up(patcher, key, weight)
        module._parameters[name] = as_parameter(weight.to(device).to(dtype))


def make_pinnable(patcher: Patcher, key: str) -> bool:
    """Whether the host may pin a weight. That needs pages which can be written, so a read-only view is copied."""
    weight = getattr(*layers.owner(patcher, key))
    data = plain_tensors(weight)[0]
    if OUR_TREE in vars(patcher.model) and data.nbytes < data.untyped_storage().nbytes():
        return False  # a copy of the whole buffer would fail once a part of it is pinned
    if lazy.is_read_only(data):
        if not (pins.make_room(data.nbytes) and pins.ram_is_plentiful(data.nbytes)):
            return False
        vars(_make_private(patcher, key))[VIEW] = weight
    return True


def drop_pinned_copy(patcher: Patcher, key: str) -> None:
    module, name = layers.owner(patcher, key)
    if module._parameters.get(name) is not None:
        module._parameters[name] = unpinned(module._parameters[name])


def copy_hooked(patcher: Patcher, hooks: Any) -> None:
    """Hook LoRAs are written into weights, and undone there too."""
    for key in patcher.get_combined_hook_patches(hooks) if not patcher.is_dynamic() else ():
        vars(_make_private(patcher, key)).pop(VIEW, None)


def _make_private(patcher: Patcher, key: str) -> Any:
    module, name = layers.owner(patcher, key)
    if any(map(lazy.is_read_only, plain_tensors(getattr(module, name)))):
        setattr(module, name, map_plain(getattr(module, name), torch.clone))
    return getattr(module, name)
