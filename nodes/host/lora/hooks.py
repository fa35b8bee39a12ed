"""Putting sidecars on their layers while a model is loaded, as an injection of the host's.

A sidecar is its layer's `weight_function`, which the host applies wherever it casts the weight. That rules out the
fast kernels, so for the length of a call of a linear layer it is taken off, and added to the output instead.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import PatcherInjection
from torch import nn

from ....loaders.common import WeightliftError
from ....loaders.lora.sidecar import Factors, Sidecar, is_sidecar_buffer
from ....loaders.offload.streamer import is_streamed
from ..contract import Patcher
from ..model import layers, pins
from ..model.dtypes import UNPAGED_BYTES, is_cast_at_use
from ..model.tree import INJECTED, OUR_INJECTION
from . import paging, sidecars

_REWRITTEN_BYTES = 1 << 20


def enable(clone: Patcher) -> None:
    clone.set_injections(OUR_INJECTION, [PatcherInjection(_inject, _eject)])


def takes_function(layer: nn.Module, name: str) -> bool:
    """Whether the host casts this tensor to use it. Models read small ones, such as norms, straight from the layer."""
    if not (layers.is_hosts(layer) and is_cast_at_use(layer, name)):
        return False
    is_matrix = layers.is_linear(layer) and name == "weight"
    return is_matrix or hasattr(layer, "_v") or not can_rewrite(layer, name, UNPAGED_BYTES)


def can_rewrite(layer: nn.Module, name: str, most_bytes: int = _REWRITTEN_BYTES) -> bool:
    """Whether a tensor is plain, and small enough to be computed anew at each step."""
    tensor: Any = getattr(layer, name, None)
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.nbytes <= most_bytes


@contextmanager
def attributes(module: nn.Module, **values: Any) -> Iterator[None]:
    """Set a module's attributes for a while. Its table of parameters, which is what gets saved and moved, stays."""
    state = vars(module)
    before = {name: state[name] for name in values if name in state}
    state.update(values)
    yield
    for name in values:
        state.pop(name, None)
    state.update(before)


def _inject(patcher: Patcher) -> None:
    _eject(patcher.model)  # those of a clone that the host did not load
    undo = vars(patcher)[INJECTED] = vars(patcher.model)[INJECTED] = ExitStack()
    blocks = tuple(f"{path}." for path, module in patcher.model.named_modules() if is_streamed(module))
    built, pager = sidecars.built(patcher), paging.pager(patcher)
    if patcher.load_device.type != "cpu":
        pager.place(
            [own for key, own in built.items() if not key.startswith(blocks)], patcher.load_device, pins.if_spare
        )
    for key, sidecar in built.items():
        layer, name = layers.owner(patcher, key)
        if takes_function(layer, name) and key.startswith(blocks):  # its factors travel with the block
            undo.callback(_remove_buffers, layer)
            _hook(layer, name, sidecar, sidecar.attach(layer, name), undo)
        elif takes_function(layer, name):
            _hook(layer, name, sidecar, partial(pager.factors, sidecar), undo)
        elif sidecars.constant(patcher, key) or not can_rewrite(layer, name):
            undo.close()
            raise WeightliftError(
                f"Another node has put a {type(layer).__name__} in the place of {key.rpartition('.')[0]}, and that can "
                "take no sidecar. Set mode to merge in Apply LoRA Stack, or remove that node."
            )


def _eject(holder: object) -> None:
    if undo := vars(holder).pop(INJECTED, None):
        undo.close()


def _remove_buffers(layer: nn.Module) -> None:
    for name in list(filter(is_sidecar_buffer, layer._buffers)):
        del layer._buffers[name]


def _hook(layer: nn.Module, name: str, sidecar: Sidecar, factors: Callable[[], Factors], undo: ExitStack) -> None:
    hosts = getattr(layer, f"{name}_function")
    both = [*hosts, lambda weight: sidecar.added_to_weight(factors(), weight)]
    undo.enter_context(attributes(layer, **{f"{name}_function": both}))
    if not (sidecar.additive and name == "weight" and layers.is_linear(layer)):
        return

    def before(called: Any, _: Any) -> None:
        called.weight_function = hosts

    def after(called: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        called.weight_function = both
        return sidecar.added_to_output(factors(), args[0] if args else next(iter(kwargs.values())), output)

    undo.enter_context(attributes(layer, comfy_force_forward=True))  # later hosts' fused kernels then call the layer
    undo.enter_context(layer.register_forward_pre_hook(before))
    undo.enter_context(layer.register_forward_hook(after, with_kwargs=True, prepend=True))
