"""The GGUF tensors that a model's weights were converted from. Whatever rounds a weight anew starts from those."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ....loaders.checkpoint.lazy import LazyTensor
from ....loaders.model.component import Component
from ..contract import Patcher

_ATTACHMENT = "weightlift_gguf_originals"


def remember(patcher: Patcher, originals: Mapping[str, LazyTensor]) -> None:
    """`originals` are by the patcher's keys."""
    if originals:
        patcher.set_attachments(_ATTACHMENT, {**patcher.attachments.get(_ATTACHMENT, {}), **originals})


def forget(patcher: Patcher, keys: Collection[str]) -> None:
    """For weights that have been replaced, and so are no longer what the GGUF has."""
    if originals := patcher.attachments.get(_ATTACHMENT):
        gone = set(keys)
        patcher.set_attachments(_ATTACHMENT, {key: own for key, own in originals.items() if key not in gone})


def restored(patcher: Patcher, prefix: str, component: Component, names: Collection[str]) -> tuple[Component, set[str]]:
    """The component with the GGUF's values for those of these weights that have them, and their names."""
    originals = patcher.attachments.get(_ATTACHMENT, {})
    found = {name: own for name in names if (own := originals.get(prefix + name))}
    found = {name: own for name, own in found.items() if own.spec.shape == component.tensors[name].spec.shape}
    return replace(component, tensors={**component.tensors, **found}), set(found)
