"""The config.json by which diffusers' `from_pretrained` loads a baked folder."""

from collections.abc import Mapping
from typing import Any

from ..families.diffusers_configs import diffusers_config
from .stored import StoredComponent

_OWN_ENTRIES = ("_name_or_path", "quantization_config")


def config_for(model: StoredComponent, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any] | None:
    """The source's own, or else one that follows from its header and from `shapes`, which a LoRA may have widened."""
    family, named = model.family, model.config.keys() & {"_class_name", "architectures"}
    is_theirs = named and (model.stored_layout == "diffusers" or not model.has_table)
    if is_theirs and all(model.shapes.get(name, shape) == shape for name, shape in shapes.items()):
        left_out = (*_OWN_ENTRIES, *(family.second_folder[:1] if family and family.second_folder else ()))
        return {key: value for key, value in model.config.items() if key not in left_out}
    if family is None:
        return None
    flags = {key: True for key, marker in family.flags.items() if marker in shapes or model.config.get(key)}
    return diffusers_config(family, shapes, model.header_settings() | flags)
