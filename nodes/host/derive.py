"""Making a new MODEL from another, with its upstream patches and nothing of its load."""

import uuid
from functools import cache
from typing import Any

import comfy.model_patcher

from ...loaders.errors import WeightliftError
from .tree import Originals

OUR_INJECTION = "weightlift"


def derive(patcher: Any, node: str, dynamic: bool) -> Any:
    """A patcher like this one over a module tree of its own. `node` names the caller in errors."""
    bound = [name for name in patcher.injections if name != OUR_INJECTION]
    bound += ["torch.compile"] * ("torch_compile_kwargs" in patcher.model_options)
    bound += ["a multi-GPU split"] * bool(patcher.additional_models.get("multigpu"))
    if bound:
        raise WeightliftError(
            f"This model has {bound[0]} tied to its present layers, which {node} would leave behind. "
            f"Move the node that added it to after {node}."
        )
    copy = Originals.of(patcher).copy(dynamic)
    derived = patcher.clone(disable_dynamic=not dynamic, model_override=(copy.model, ({}, {}, {}, set())))
    derived.object_patches = {key: copy.rebound(value) for key, value in derived.object_patches.items()}
    derived.patches_uuid, derived.clone_base_uuid = uuid.uuid4(), uuid.uuid4()
    derived.size, derived.parent, derived.is_injected = 0, None, False
    derived.hook_backup, derived.cached_hook_patches, derived.current_hooks = {}, {}, None
    allow_deep_clones(derived)
    return derived


def allow_deep_clones(patcher: Any) -> None:
    """A deep clone takes a fresh tree from here and applies its own patches, so nothing is read or rounded again."""
    patcher.cached_patcher_init = (_fresh, (Originals.of(patcher), patcher.load_device, patcher.is_dynamic()))


def _fresh(originals: Originals, load_device: Any, was_dynamic: bool, disable_dynamic: bool = False) -> Any:
    dynamic = was_dynamic and not disable_dynamic
    kind = comfy.model_patcher.CoreModelPatcher if dynamic else comfy.model_patcher.ModelPatcher
    patcher = kind(originals.copy(dynamic).model, load_device, originals.device)
    allow_deep_clones(patcher)
    return patcher


def recast(patcher: Any, kind: type) -> Any:
    """A fresh clone's state in a patcher of another class, which its own clones then keep."""
    if type(patcher) is kind:
        return patcher
    twin = kind(patcher.model, patcher.load_device, patcher.offload_device)
    vars(twin).update(vars(patcher))
    # The one that is dropped must not undo what the twin now shares.
    patcher.pinned, patcher.callbacks, patcher.is_injected = set(), {}, False
    return twin


def mixed_in(patcher: Any, mixin: type) -> Any:
    """A fresh clone, recast to its own class with a mixin in front."""
    kind: type = type(patcher)
    return recast(patcher, _mixed(kind, mixin))


@cache
def _mixed(kind: type, mixin: type) -> type:
    return kind if issubclass(kind, mixin) else type(kind.__name__, (mixin, kind), {})
