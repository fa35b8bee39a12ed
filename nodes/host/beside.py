"""LoRAs that run beside their layers, through the patcher's injections."""

import uuid
from collections.abc import Mapping, Sequence
from typing import Any

import comfy.patcher_extension
from comfy.model_patcher import ModelPatcher

from ...loaders.lora.merge import Term
from ...loaders.lora.runtime import Beside
from .derive import OUR_INJECTION, derive, mixed_in
from .layers import int8_layers, multiply_exactly
from .patches import StackAdapter
from .tree import INJECTED

_TERMS = "weightlift_beside"


def beside_terms(patcher: Any) -> dict[str, list[Term]]:
    return dict(patcher.attachments.get(_TERMS, {}))


def add_beside(clone: Any, terms: Mapping[str, Sequence[Term]]) -> Any:
    """A fresh clone with these terms, by weight key, added beside their layers."""
    patcher = mixed_in(clone, KeepsBeside)
    earlier = beside_terms(patcher)
    patcher.set_attachments(_TERMS, earlier | {key: [*earlier.get(key, []), *own] for key, own in terms.items()})
    patcher.set_injections(OUR_INJECTION, [comfy.patcher_extension.PatcherInjection(_inject, _eject)])
    multiply_exactly(patcher)  # the noise of rounded activations would bury a weak LoRA
    patcher.patches_uuid, patcher.size = uuid.uuid4(), 0
    return patcher


def _inject(patcher: Any) -> None:
    _remove(patcher.model)
    added: list[Beside] = []
    vars(patcher.model)[INJECTED] = id(patcher), added
    for key, terms in beside_terms(patcher).items():
        layer = patcher.model.get_submodule(key.removesuffix(".weight"))
        added.append(Beside(layer, terms, layer.weight.device))


def _eject(patcher: Any) -> None:
    # Clones copy `is_injected`, and eject when they are dropped; that must not undo the one that is sampling.
    if vars(patcher.model).get(INJECTED, (None,))[0] == id(patcher):
        _remove(patcher.model)


def _remove(model: Any) -> None:
    for beside in vars(model).pop(INJECTED, (None, []))[1]:
        beside.remove()


class KeepsBeside:
    """For a patcher: whatever reads its weights, to save or to merge them, gets these LoRAs folded in."""

    def folded(self: Any) -> Any:
        """A patcher over a tree of its own, with the LoRAs as ordinary pending patches."""
        patcher = derive(self, "saving", dynamic=False)
        patcher.attachments.pop(_TERMS, None)
        patcher.injections.pop(OUR_INJECTION, None)
        patcher.add_patches(_as_patches(self))
        if int8_layers(patcher.model):  # the host's lazy saving fails on integer weights
            patcher.patch_model(patcher.offload_device)
        return patcher

    def state_dict_for_saving(self: Any, *arguments: Any, **options: Any) -> Any:
        return ModelPatcher.state_dict_for_saving(self.folded() if beside_terms(self) else self, *arguments, **options)

    def get_key_patches(self: Any, filter_prefix: str | None = None) -> Any:
        found = ModelPatcher.get_key_patches(self, filter_prefix)
        for key, adapter in _as_patches(self).items():
            found.get(key, []).append((1.0, adapter, 1.0, None, None))
        return found


def _as_patches(patcher: Any) -> dict[str, StackAdapter]:
    shapes = {
        key: tuple(patcher.model.get_submodule(key.removesuffix(".weight")).weight.shape)
        for key in beside_terms(patcher)
    }
    return {key: StackAdapter.of(terms, shapes[key]) for key, terms in beside_terms(patcher).items()}
