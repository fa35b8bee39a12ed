"""The one mixin that the pack's patchers have in front of the host's class, and how a patcher gets it."""

from functools import cache
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ....loaders.offload.blocks import plain_tensors
from ..contract import Patcher, PatcherMixin
from ..lora import paging, sidecars
from ..lora.merge import StackAdapter
from . import layers, pins, readers, resident, views
from .dtypes import is_cast_at_use
from .source import remember, source_of
from .tree import Originals, with_own_tree


def converted(patcher: Patcher, kind: type | None = None) -> Patcher:
    """A new patcher that no node holds yet, as one of `kind`; by default, of its own class with the mixin."""
    patcher.is_injected = False  # or it would inject whenever it is patched, into a tree that others run
    if kind is None and isinstance(patcher, WeightliftPatcher):
        return patcher
    new: Patcher = (kind or _with_mixin(type(patcher)))(patcher.model, patcher.load_device, patcher.offload_device)
    vars(new).update(vars(patcher), parent=patcher)  # dropped, it would unpin the weights that it shares
    readers.refuse_control_loras(new)
    return new


@cache
def _with_mixin(kind: type) -> type:
    return type(kind.__name__, (WeightliftPatcher, kind), {})


def over_views(patcher: Patcher, kind: type | None = None) -> Patcher:
    """As `converted`, for a tree whose weights are our views of files or our results.

    A deep clone takes a fresh tree from it and applies its own patches, so nothing is read or rounded again.
    """
    vars(patcher.model)[resident.OUR_TREE] = True
    how = Originals.of(patcher), patcher.load_device, patcher.is_dynamic(), views.storage_options(patcher)
    patcher.cached_patcher_init = _fresh, how
    return converted(patcher, kind)


def independent_clone(patcher: Patcher, node: str, dynamic: bool) -> Patcher:
    """A clone whose weights can be replaced, since its module tree is its own. `node` names the caller in errors."""
    clone = with_own_tree(patcher, node, dynamic)
    remember(clone, source_of(patcher))
    return over_views(clone)


def _fresh(
    originals: Originals, load_device: Any, was_dynamic: bool, options: dict[str, Any], disable_dynamic: bool = False
) -> Patcher:
    dynamic = was_dynamic and not disable_dynamic
    kind = comfy.model_patcher.CoreModelPatcher if dynamic else comfy.model_patcher.ModelPatcher
    model, _ = originals.copy(dynamic, "a node that copies the model")
    return over_views(kind(model, load_device, originals.device, **options))


class WeightliftPatcher(PatcherMixin):
    size: int
    weightlift_loading = False

    def clone(self, *arguments: Any, **options: Any) -> Patcher:
        """The host clones a dynamic patcher into its plain class, for hook LoRAs and for torch.compile."""
        return converted(super().clone(*arguments, **options))

    # Without dynamic VRAM, views of files are cast as they reach the GPU, and are never written to.

    def load(self, device_to: Any = None, *arguments: Any, **options: Any) -> None:
        with resident.keeping_originals(self, device_to):
            super().load(device_to, *arguments, **options)

    def patch_weight_to_device(self, key: str, device_to: Any = None, *arguments: Any, **options: Any) -> Any:
        if options.get("return_weight"):
            return readers.as_read(self, key, super().patch_weight_to_device(key, device_to, *arguments, **options))
        resident.cast_on_arrival(self, key, device_to)
        return super().patch_weight_to_device(key, device_to, *arguments, **options)

    def pin_weight_to_device(self, key: str) -> None:
        if resident.make_pinnable(self, key):
            super().pin_weight_to_device(key)

    def unpin_weight(self, key: str) -> None:
        super().unpin_weight(key)
        resident.drop_pinned_copy(self, key)

    def patch_hooks(self, hooks: Any) -> None:
        resident.copy_hooked(self, hooks)
        with readers.refusing_hooks_on_quantized(self):
            super().patch_hooks(hooks)

    # Sidecars' factors count as the model's memory, and are the first to give way.

    def model_size(self) -> int:
        if not self.size:
            self.size = super().model_size() + sum(sidecars.sizes(self).values())
        return self.size

    def loaded_size(self) -> int:
        loaded = int(super().loaded_size() + paging.pager(self).resident_bytes)
        return loaded if self.is_dynamic() else min(loaded, self.model_size())  # a full load has counted them

    def partially_load(self, device_to: Any, extra_memory: float = 0, *arguments: Any, **options: Any) -> Any:
        self.weightlift_loading = False
        sidecars.merge_under_foreign_code(self)
        extra_memory += paging.before_load(self, extra_memory)
        try:
            return super().partially_load(device_to, extra_memory, *arguments, **options)
        except BaseException:  # the host has injected all the same, and will not know to eject before another clone
            self.eject_model()
            raise

    def partially_unload(self, device_to: Any, memory_to_free: float = 0, *arguments: Any, **options: Any) -> int:
        freed = paging.pager(self).evict(memory_to_free)
        rest = memory_to_free - freed
        return freed + (0 if freed and rest <= 0 else super().partially_unload(device_to, rest, *arguments, **options))

    def partially_unload_ram(self, nbytes: float, *arguments: Any, **options: Any) -> int:
        freed = super().partially_unload_ram(nbytes, *arguments, **options)
        return freed + (paging.pager(self).unpin() if freed < nbytes and pins.covers("patches", options) else 0)

    def cleanup(self) -> None:
        super().cleanup()
        paging.after_job(self)

    def model_patches_models(self) -> list[Any]:
        """The host asks this as it begins a load, and then detaches whichever clone it had loaded, even this one."""
        self.weightlift_loading = True
        return super().model_patches_models()

    def detach(self, *arguments: Any, **options: Any) -> Any:
        if not self.weightlift_loading:
            paging.pager(self).evict()
            paging.pager(self).unpin()
        self.weightlift_loading = False
        # The host's Unload runs outside inference mode, and would then clone every view.
        with torch.inference_mode(torch.is_inference_mode_enabled() or resident.OUR_TREE in vars(self.model)):
            return super().detach(*arguments, **options)

    # Stock's nodes that read, merge or save weights get their values, with the sidecars in them.

    def add_patches(self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0) -> Any:
        """A model merge works on the weight so far, which its sidecars are a part of."""
        sidecars.merge(self, [key for key, value in patches.items() if strength_model != 1 or isinstance(value, list)])
        accepted = super().add_patches(patches, strength_patch, strength_model)
        scheduled = sidecars.patches_of(self)
        keys = scheduled.keys() & set(accepted) if strength_model != 1 else ()
        sidecars.replace(self, {key: [(patch, own * strength_model) for patch, own in scheduled[key]] for key in keys})
        return accepted

    def get_key_patches(self, filter_prefix: str | None = None) -> Any:
        if filter_prefix:  # a model merge asks so; the host's hooks ask for all, and leave sidecars running
            sidecars.check_constant(self)
        found = super().get_key_patches(filter_prefix)
        for key in found.keys() & sidecars.patches_of(self).keys():
            if own := sidecars.constant(self, key):
                found[key].append((1.0, StackAdapter.of(own, layers.shape(self, key)), 1.0, None, None))
        return found

    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        if filter_prefix:  # Extract and Save Lora asks so
            sidecars.check_constant(self)
        return readers.whole_weights(self, super().model_state_dict(filter_prefix), filter_prefix is not None)

    def state_dict_for_saving(self, *arguments: Any, **options: Any) -> Any:
        if sidecars.patches_of(self):
            return _without_sidecars(self).state_dict_for_saving(*arguments, **options)
        return super().state_dict_for_saving(*arguments, **options)

    def model_state_dict_for_saving(self, model: Any = None, *arguments: Any, **options: Any) -> Any:
        """A CLIP is saved through this alone, and gives no `model`."""
        if model is None and sidecars.patches_of(self):
            return _without_sidecars(self).model_state_dict_for_saving(None, *arguments, **options)
        readers.check_can_save(self, model is None)
        return super().model_state_dict_for_saving(model, *arguments, **options)


def _without_sidecars(patcher: Patcher) -> Patcher:
    sidecars.check_constant(patcher)
    weights_only = patcher.clone()  # other packs' patches are not saved, so they need not be carried over
    weights_only.object_patches, weights_only.wrappers, weights_only.callbacks = {}, {}, {}
    weights_only.model_options = {"transformer_options": {}}
    clone = independent_clone(weights_only, "saving", dynamic=False)
    sidecars.merge(clone, list(sidecars.patches_of(clone)))
    # The host's lazy saving fails on weights that are stored as integers.
    if any(plain_tensors(weight)[0].dtype == torch.int8 for weight in clone.model.parameters()):
        clone.patch_model(torch.device("cpu"))
    for key in clone.patches.keys() - clone.backup.keys():  # and it patches only what it casts
        if not is_cast_at_use(*layers.owner(clone, key)):
            clone.patch_weight_to_device(key)
    return clone
