"""Putting sidecars on their layers while a model is loaded, as an injection of the host's.

A sidecar is its layer's `weight_function`, which the host applies wherever it casts the weight. That rules out the
fast kernels, so for the length of a call of a linear layer it is taken off, and added to the output instead.
"""

from collections.abc import Callable
from contextlib import ExitStack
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
from ..model.tree import INJECTED, OUR_INJECTION
from . import paging, sidecars
from .rewrite import can_rewrite, override, rewrite, takes_function

RUN = "weightlift_run"
"""An attribute of a patcher while a sampler runs it."""


def enable(clone: Patcher) -> None:
    clone.set_injections(OUR_INJECTION, [PatcherInjection(_inject, _eject)])


def _inject(patcher: Patcher) -> None:
    _eject(patcher.model)  # those of a clone that the host did not load
    with ExitStack() as undo:
        _add_sidecars(patcher, undo)
        if run := vars(patcher).get(RUN):
            keys = {*patcher.patches, *sidecars.patches_of(patcher)}
            run.rewrites = [update for key in keys for update in rewrite(patcher, key, undo)]
        vars(patcher)[INJECTED] = vars(patcher.model)[INJECTED] = undo.pop_all()


def _add_sidecars(patcher: Patcher, undo: ExitStack) -> None:
    blocks = tuple(f"{path}." for path, module in patcher.model.named_modules() if is_streamed(module))
    built, pager, device = sidecars.built(patcher), paging.pager(patcher), patcher.load_device
    if device.type != "cpu":
        pager.place([own for key, own in built.items() if not key.startswith(blocks)], device, pins.if_spare)
    for key, sidecar in built.items():
        layer, name = layers.owner(patcher, key)
        if takes_function(layer, name) and key.startswith(blocks):  # its factors travel with the block
            undo.callback(_remove_buffers, layer)
            _hook(layer, name, sidecar, sidecar.attach(layer, name), undo)
        elif takes_function(layer, name):
            _hook(layer, name, sidecar, partial(pager.factors, sidecar), undo)
        elif sidecars.constant(patcher, key) or not can_rewrite(layer, name):
            raise WeightliftError(
                f"Another node has put a {type(layer).__name__} in the place of {key.rpartition('.')[0]}, so its LoRAs "
                "cannot be computed at each step. Set mode to merge in Apply LoRA Stack, or remove that node."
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
    override(layer, f"{name}_function", both, undo)
    if not (sidecar.additive and name == "weight" and layers.is_linear(layer)):
        return

    def before(called: Any, _: Any) -> None:
        called.weight_function = hosts

    def after(called: Any, args: Any, kwargs: Any, output: torch.Tensor) -> torch.Tensor:
        called.weight_function = both
        return sidecar.added_to_output(factors(), args[0] if args else next(iter(kwargs.values())), output)

    override(layer, "comfy_force_forward", True, undo)  # later hosts' fused kernels then call the layer
    undo.enter_context(layer.register_forward_pre_hook(before))
    undo.enter_context(layer.register_forward_hook(after, with_kwargs=True, prepend=True))
