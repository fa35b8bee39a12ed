"""A patcher's sidecars, and the injection that guards every layer whose LoRA is not merged."""

import uuid
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP, PatcherInjection

from ...loaders.common import WeightliftError
from ...loaders.lora.patch import WeightPatches
from ...loaders.lora.sidecar import Sidecar
from ...loaders.offload.blocks import leaves
from ...loaders.offload.buffer import slab_bytes
from . import guard, layers
from .contract import Patcher, PatcherMixin
from .derive import OUR_INJECTION, derive
from .mixins import with_patcher_mixin
from .patches import StackAdapter
from .readers import with_readable_weights
from .scheduled import check_constant
from .tree import INJECTED

_SIDECARS = "weightlift_sidecars"
_IDLE_SHARE = 0.02  # of the card: what factors may keep between jobs under dynamic VRAM, which cannot evict them


class _Sidecars:
    """An attachment, shared by clones: patches by weight key, and their factors for each module tree that has run."""

    def __init__(self, patches: dict[str, WeightPatches]) -> None:
        self.patches = patches
        self.ready: weakref.WeakKeyDictionary[Any, dict[str, Sidecar]] = weakref.WeakKeyDictionary()
        self._sizes: dict[torch.dtype, dict[str, int]] = {}

    def sizes(self, dtype: torch.dtype) -> dict[str, int]:
        if dtype not in self._sizes:
            meta = torch.device("meta")
            self._sizes[dtype] = {
                key: slab_bytes(Sidecar(own, meta, dtype).factors) for key, own in self.patches.items()
            }
        return self._sizes[dtype]

    def followed_by(self, later: "_Sidecars", dtype: torch.dtype) -> "_Sidecars":
        """The host asks every clone for its size. Factors for the same rows are only joined, so theirs add up."""
        both = self.patches | {key: [*self.patches.get(key, ()), *own] for key, own in later.patches.items()}
        uneven = {key: both[key] for key in later.patches if len({patch.spans for patch, _ in both[key]}) > 1}
        joined, sizes = _Sidecars(both), self.sizes(dtype)
        added = {key: sizes.get(key, 0) + nbytes for key, nbytes in later.sizes(dtype).items()}
        joined._sizes[dtype] = sizes | added | _Sidecars(uneven).sizes(dtype)
        return joined


def _sidecars(patcher: Patcher) -> _Sidecars:
    return patcher.attachments.get(_SIDECARS) or _Sidecars({})


def sidecar_patches(patcher: Patcher) -> dict[str, WeightPatches]:
    return dict(_sidecars(patcher).patches)


def constant_sidecars(patcher: Patcher) -> dict[str, WeightPatches]:
    """Those that do not follow the steps, and so can be merged."""
    found = {
        key: [own for own in patches if not own[0].schedule] for key, patches in _sidecars(patcher).patches.items()
    }
    return {key: patches for key, patches in found.items() if patches}


def sidecar_sizes(patcher: Patcher) -> dict[str, int]:
    """The bytes of each layer's factors, by weight key."""
    return _sidecars(patcher).sizes(layers.compute_dtype(patcher))


def add_sidecars(clone: Patcher, patches: Mapping[str, WeightPatches]) -> None:
    """Add these patches, by weight key, as sidecars."""
    earlier, own = _sidecars(clone), _Sidecars(dict(patches))
    joined = earlier.followed_by(own, layers.compute_dtype(clone)) if earlier.patches else own
    with_patcher_mixin(clone, HasSidecars).set_attachments(_SIDECARS, joined)
    clone.patches_uuid, clone.size = uuid.uuid4(), 0


def remove_sidecars(patcher: Patcher, keys: Collection[str]) -> None:
    """For LoRAs that have been merged into these weights. Those that follow the steps never are."""
    earlier = sidecar_patches(patcher)
    if any(key in earlier for key in keys):
        rest = {key: [own for own in patches if own[0].schedule or key not in keys] for key, patches in earlier.items()}
        patcher.set_attachments(_SIDECARS, _Sidecars({key: patches for key, patches in rest.items() if patches}))


def guard_loras(clone: Patcher) -> None:
    with_readable_weights(clone)
    clone.set_injections(OUR_INJECTION, [PatcherInjection(_inject, _eject)])
    if not clone.get_callbacks(CallbacksMP.ON_CLONE, OUR_INJECTION):
        clone.add_callback_with_key(CallbacksMP.ON_CLONE, OUR_INJECTION, _start_ejected)
    clone.is_injected = False


def _start_ejected(patcher: Patcher, clone: Patcher) -> None:
    """A clone that took itself for injected would inject whenever it is patched, into a tree that others run."""
    clone.is_injected = False


@dataclass
class _Injection:
    """What is on a module tree: the guards of the patcher `owner`, or after its ejection only a watch."""

    owner: int | None
    sidecars: "weakref.ref[_Sidecars]"
    undo: list[Callable[[], None]]

    def remove(self) -> None:
        while self.undo:
            self.undo.pop()()

    def free(self, model: Any) -> None:
        self.remove()
        if sidecars := self.sidecars():
            sidecars.ready.pop(model, None)


def _inject(patcher: Patcher) -> None:
    model, sidecars, dtype = patcher.model, _sidecars(patcher), layers.compute_dtype(patcher)
    if earlier := vars(model).get(INJECTED):
        earlier.remove()
        if earlier.sidecars() is not sidecars:
            earlier.free(model)
    injection = vars(model)[INJECTED] = _Injection(id(patcher), weakref.ref(sidecars), [])
    ready = sidecars.ready.setdefault(model, {})  # kept, because the host ejects and injects around every load
    for key, device in patcher.sidecar_devices().items() if isinstance(patcher, HasSidecars) else ():
        if key not in ready or (ready[key].device, ready[key].factors[0].dtype) != (device, dtype):
            ready[key] = Sidecar(sidecars.patches[key], device, dtype)
    pending: dict[str, dict[str, Any]] = {key.removesuffix(".weight"): {} for key in ready}
    for key in patcher.patches.keys() - patcher.backup.keys():
        path, _, name = key.rpartition(".")
        if key in ready or any(isinstance(patch[1], StackAdapter) for patch in patcher.patches[key]):
            pending.setdefault(path, {})[name] = patcher.patches[key]
    for path, patches in pending.items():
        layer, sidecar = model.get_submodule(path), ready.get(f"{path}.weight")
        if layers.is_hosts(layer):
            injection.undo.append(guard.install(layer, guard.Guard(path, sidecar, patches, patcher.load_device, dtype)))
        elif sidecar:
            raise WeightliftError(
                f"Another node has put a {type(layer).__name__} in the place of {path}, and that can take no "
                "sidecar. Set mode to merge in Apply LoRA Stack, or remove that node."
            )


def _eject(patcher: Patcher) -> None:
    injection, model = vars(patcher.model).get(INJECTED), weakref.ref(patcher.model)
    if injection is None or injection.owner != id(patcher):
        return
    injection.owner = None
    injection.remove()
    if sidecar_patches(patcher):  # a clone without these LoRAs may run next, and it knows nothing of their factors
        watches = (part.register_forward_pre_hook(lambda *_: _free(model())) for part in patcher.model.children())
        injection.undo += [watch.remove for watch in watches]


def _free(model: Any) -> None:
    if injection := vars(model).pop(INJECTED, None):
        injection.free(model)


class HasSidecars(PatcherMixin):
    """For a patcher: its factors count as its memory, and whatever saves or merges its weights gets them folded in."""

    size: int

    def sidecar_devices(self) -> dict[str, torch.device]:
        return dict.fromkeys(sidecar_patches(self), self.load_device)

    def add_patches(self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0) -> Any:
        """A model merge works on the weight so far, and these LoRAs are part of it: they become pending patches."""
        merged = {key for key, value in patches.items() if strength_model != 1 or isinstance(value, list)}
        if folded := {key: adapter for key, adapter in _as_patches(self).items() if key in merged} if merged else {}:
            super().add_patches(folded)
            remove_sidecars(self, folded)
            self.size = 0
        accepted = super().add_patches(patches, strength_patch, strength_model)
        scaled = sidecar_patches(self)
        if strength_model != 1 and (keys := scaled.keys() & set(accepted)):  # those that follow the steps
            scaled |= {key: [(patch, own * strength_model) for patch, own in scaled[key]] for key in keys}
            self.set_attachments(_SIDECARS, _Sidecars(scaled))
        return accepted

    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        if filter_prefix:  # Extract and Save Lora asks so
            check_constant(self)
        return super().model_state_dict(filter_prefix)

    def model_size(self) -> int:
        if not self.size:
            self.size = super().model_size() + sum(sidecar_sizes(self).values())
        return int(self.size)

    def loaded_size(self) -> int:
        loaded = int(super().loaded_size() + self._factors_on_device())
        return loaded if self.is_dynamic() else min(loaded, self.model_size())  # a full load has counted them

    def partially_load(self, device_to: Any, extra_memory: float = 0, *arguments: Any, **options: Any) -> Any:
        sizes = sidecar_sizes(self)
        coming = sum(sizes[key] for key, device in self.sidecar_devices().items() if device == self.load_device)
        whole = self.loaded_size() + extra_memory > self.model_size()
        if extra_memory > 0 and not whole:
            extra_memory = max(extra_memory - coming + self._factors_on_device(), 0.1)
        return super().partially_load(device_to, extra_memory, *arguments, **options)

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        super().unpatch_model(device_to, unpatch_weights)
        if unpatch_weights:
            _free(self.model)

    def cleanup(self) -> None:
        super().cleanup()
        card = comfy.model_management.get_total_memory(self.load_device)
        if self.is_dynamic() and self._factors_on_device() > _IDLE_SHARE * card:
            self.eject_model()  # the host injects again before it samples
            _free(self.model)

    def _factors_on_device(self) -> int:
        ready = _sidecars(self).ready.get(self.model, {}).values()
        return sum(slab_bytes(sidecar.factors) for sidecar in ready if sidecar.device == self.load_device)

    def folded(self) -> Patcher:
        """A patcher over a tree of its own, with the LoRAs as ordinary pending patches."""
        patcher = derive(self, "saving", dynamic=False)
        patcher.attachments.pop(_SIDECARS, None)
        patcher.injections.pop(OUR_INJECTION, None)
        patcher.add_patches(_as_patches(self))
        # The host's lazy saving fails on weights that are stored as integers.
        if any(leaves(weight)[0].dtype == torch.int8 for weight in patcher.model.parameters()):
            patcher.patch_model(torch.device("cpu"))
        return patcher

    def state_dict_for_saving(self, *arguments: Any, **options: Any) -> Any:
        check_constant(self)
        return ModelPatcher.state_dict_for_saving(
            self.folded() if sidecar_patches(self) else self, *arguments, **options
        )

    def model_state_dict_for_saving(self, model: Any = None, *arguments: Any, **options: Any) -> Any:
        """A CLIP is saved through this alone."""
        if model is None and sidecar_patches(self):
            return self.folded().model_state_dict_for_saving(None, *arguments, **options)  # type: ignore[attr-defined]
        return super().model_state_dict_for_saving(model, *arguments, **options)  # type: ignore[misc]

    def get_key_patches(self, filter_prefix: str | None = None) -> Any:
        if filter_prefix:  # a model merge asks so; the host's hooks ask for all, and leave sidecars running
            check_constant(self)
        found = ModelPatcher.get_key_patches(self, filter_prefix)
        for key, adapter in _as_patches(self).items():
            found.get(key, []).append((1.0, adapter, 1.0, None, None))
        return found


def _as_patches(patcher: Patcher) -> dict[str, StackAdapter]:
    shapes = {
        key: tuple(patcher.model.get_submodule(key.removesuffix(".weight")).weight.shape)
        for key in sidecar_patches(patcher)
    }
    return {key: StackAdapter.of(patches, shapes[key]) for key, patches in constant_sidecars(patcher).items()}
