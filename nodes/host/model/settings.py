"""Settings that files carry as tensors for modules of later hosts, such as `comfy_attention.config`."""

from collections.abc import Mapping

import torch
from torch import nn

from ....loaders.common import text
from ..contract import Patcher

_SUFFIX = "config"


def deliver(model: nn.Module, tensors: dict[str, torch.Tensor]) -> None:
    """Move each setting out of `tensors` into its module, where the model has one."""
    for path, module in model.named_modules():
        if _is_configurable(module) and f"{path}.{_SUFFIX}" in tensors:
            module.load_state_dict({_SUFFIX: tensors.pop(f"{path}.{_SUFFIX}")}, strict=False)


def of_model(patcher: Patcher, prefix: str) -> dict[str, torch.Tensor]:
    """The settings of the modules under `prefix`, with those that LoRAs gave, by their names there."""
    found: dict[str, torch.Tensor] = {}
    for path, module in patcher.model.named_modules():
        if path.startswith(prefix) and _is_configurable(module):
            own = patcher.get_model_object(path).state_dict()
            found |= {f"{path.removeprefix(prefix)}.{_SUFFIX}": own[_SUFFIX]} if _SUFFIX in own else {}
    return found


def apply(clone: Patcher, prefix: str, settings: Mapping[str, torch.Tensor]) -> list[str]:
    """Give a fresh clone the settings of LoRAs, and say what became of them."""
    modules, unknown = dict(clone.model.named_modules()), []
    for name, value in settings.items():
        path = prefix + name.removesuffix(f".{_SUFFIX}")
        if _is_configurable(modules.get(path)):
            clone.add_object_patch(path, modules[path].with_config(value))
        else:
            unknown.append(name)
    applied = len(settings) - len(unknown)
    lines = [f"{text.count(applied, 'attention setting')} applied"] if applied else []
    if unknown:
        lines.append(
            f"{text.count(len(unknown), 'attention setting')} not applied: this ComfyUI's model has no such module "
            f"({text.some(unknown, 1)}). A setting chooses a kernel, and changes no weight"
        )
    return lines


def _is_configurable(module: object) -> bool:
    return hasattr(module, "with_config")
