"""Making a new MODEL from another, with its upstream patches and nothing of its load."""

import uuid
from typing import Any

import comfy.model_patcher

from ...loaders.common import WeightliftError
from . import views
from .contract import Patcher
from .mixins import with_patcher_mixin
from .readers import with_readable_weights
from .resident import KeepsOriginals
from .source import remember, source_of
from .tree import Originals

OUR_INJECTION = "weightlift"


def derive(patcher: Patcher, node: str, dynamic: bool) -> Patcher:
    """A patcher like this one over a module tree of its own. `node` names the caller in errors."""
    bound = [name for name in patcher.injections if name != OUR_INJECTION]
    if "torch_compile_kwargs" in patcher.model_options:
        bound.append("torch.compile")
    if patcher.additional_models.get("multigpu"):
        bound.append("a multi-GPU split")
    if bound:
        raise WeightliftError(
            f"This model has {bound[0]} tied to its present layers, which {node} would leave behind. "
            f"Move the node that added it to after {node}."
        )
    copy = Originals.of(patcher).copy(dynamic)
    derived = patcher.clone(disable_dynamic=not dynamic, model_override=(copy.model, ({}, {}, {}, set())))
    for name in ("object_patches", "model_options", "wrappers", "callbacks"):
        setattr(derived, name, copy.rebound(getattr(derived, name)))
    vars(derived).update(patches_uuid=uuid.uuid4(), clone_base_uuid=uuid.uuid4())
    derived.size, derived.parent, derived.is_injected = 0, None, False
    derived.hook_backup, derived.cached_hook_patches, derived.current_hooks = {}, {}, None
    remember(derived, source_of(patcher))
    adopt(derived)
    return with_patcher_mixin(derived, KeepsOriginals)


def adopt(patcher: Patcher) -> None:
    """Fit out a patcher over our views of files.

    A deep clone takes a fresh tree from it and applies its own patches, so nothing is read or rounded again.
    """
    how = Originals.of(patcher), patcher.load_device, patcher.is_dynamic(), views.storage_options(patcher)
    patcher.cached_patcher_init = _fresh, how
    with_patcher_mixin(patcher, views.CopiesBeforeWriting)
    with_readable_weights(patcher)


def _fresh(
    originals: Originals, load_device: Any, was_dynamic: bool, options: dict[str, Any], disable_dynamic: bool = False
) -> Any:
    dynamic = was_dynamic and not disable_dynamic
    kind = comfy.model_patcher.CoreModelPatcher if dynamic else comfy.model_patcher.ModelPatcher
    patcher = kind(originals.copy(dynamic).model, load_device, originals.device, **options)
    adopt(patcher)
    return patcher
