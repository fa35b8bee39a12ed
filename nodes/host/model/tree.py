"""A module tree of our own over another model's tensors, as they were before anything was patched in."""

import re
import uuid
from collections import namedtuple
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import comfy.model_management
import comfy.utils
import torch
from comfy.model_patcher import ModelPatcher
from torch import nn

from ....loaders.common import WeightliftError, references, text
from ....loaders.offload.blocks import as_parameter, map_plain
from ....loaders.offload.streamer import unwrap
from .. import contract
from ..contract import Patcher
from . import dtypes, views

OUR_INJECTION = "weightlift"
# What we note on a model while it is loaded.
OFFLOAD_STATE, INJECTED, PINS = "weightlift_offload", "weightlift_injected", "weightlift_pins"

_LOAD_STATE = re.compile("|".join([*contract.LOAD_STATE.split(), OFFLOAD_STATE, INJECTED, PINS]).replace("*", ".*"))
_PATCH_TABLES = ("object_patches", "model_options", "wrappers", "callbacks")
_OPAQUE = (ModelPatcher,)
_Backup = namedtuple("_Backup", ["weight", "inplace_update"])


@dataclass(frozen=True)
class Originals:
    """A model, and the tables in which its patchers keep what they have replaced in it."""

    model: nn.Module
    backup: dict[str, Any]
    backup_buffers: dict[str, Any]
    hook_backup: dict[str, Any]
    objects: dict[str, Any]
    device: torch.device

    @classmethod
    def of(cls, patcher: Patcher) -> "Originals":
        tables = patcher.backup, patcher.backup_buffers, patcher.hook_backup, patcher.object_patches_backup
        return cls(patcher.model, *tables, patcher.offload_device)

    def tensor(self, key: str, present: torch.Tensor) -> torch.Tensor:
        if key in self.backup:
            present = self.backup[key].weight
        elif key in self.hook_backup:
            present = self.hook_backup[key][0]
        saved = self.backup_buffers.get(key, present)
        original: torch.Tensor = saved[-1] if isinstance(saved, tuple) else saved  # later hosts put its module first
        return views.unpinned(original)

    def copy(self, dynamic: bool, node: str) -> tuple[nn.Module, dict[int, nn.Module]]:
        """The new model, and its layers by the old ones' ids. No weight is copied, unless it is on the device."""
        for loaded in comfy.model_management.current_loaded_models:
            if loaded.model is not None and loaded.model.model is self.model:
                loaded.model.eject_model()  # the host injects again before it samples
        if injected := vars(self.model).get(INJECTED):
            injected.close()
        modules: dict[int, nn.Module] = {}
        model = self._module(self.model, "", dynamic, modules, {})
        _point_tree_at(model, modules)
        vars(model).update(device=self.device, current_patcher=None)
        layers = {key: new for key, new in modules.items() if next(new.parameters(), None) is not None}
        # The host's own closures read only settings from their modules.
        attributes = {
            f"{path}.{name}": value
            for path, module in model.named_modules()
            for name, value in references.attributes(module).items()
            if not (isinstance(value, FunctionType) and value.__module__.startswith("comfy."))
        }
        _refuse_holders(attributes, layers, model, _OPAQUE, node)
        return model, layers

    def _module(
        self, old: nn.Module, prefix: str, dynamic: bool, made: dict[int, nn.Module], tensors: dict[int, torch.Tensor]
    ) -> nn.Module:
        def on_cpu(part: torch.Tensor) -> torch.Tensor:  # under --highvram too, one that is there stays
            return part.to(self.device) if not part.is_cpu else part if dynamic else views.for_classic_patcher(part)

        if id(old) in made:
            return made[id(old)]
        new = made[id(old)] = object.__new__(type(old))
        state = vars(new)
        for name, value in vars(old).items():
            if not _LOAD_STATE.fullmatch(name):
                state[name] = value.copy() if isinstance(value, (dict, list, set)) else value
        state.update({name: [] for name in ("weight_function", "bias_function") if name in state})
        if "prev_comfy_cast_weights" in vars(old):
            state["comfy_cast_weights"] = old.prev_comfy_cast_weights
        for key, value in self.objects.items():
            if key.startswith(prefix) and "." not in key[len(prefix) :]:
                comfy.utils.set_attr(new, key[len(prefix) :], value)
        unwrap(state)
        for table in (state["_parameters"], state["_buffers"]):
            for name, present in table.items():
                if present is not None and id(present) not in tensors:
                    check_ordinary(prefix + name, present)
                    tensor = map_plain(self.tensor(prefix + name, present), on_cpu)
                    tensors[id(present)] = as_parameter(tensor) if table is state["_parameters"] else tensor
                table[name] = tensors.get(id(present))
        if not dynamic and hasattr(self.model, "dynamic_vbars"):
            dtypes.leave_dynamic_vram(new)
        for name, child in new._modules.items():
            if child is not None:
                new._modules[name] = self._module(child, f"{prefix}{name}.", dynamic, made, tensors)
        return new


def with_own_tree(patcher: Patcher, node: str, dynamic: bool) -> Patcher:
    """A clone with the patcher's patches and nothing of its load. `node` names the caller in errors."""
    tied = [name for name in patcher.injections if name != OUR_INJECTION]
    tied += ["torch.compile"] if "torch_compile_kwargs" in patcher.model_options else []
    tied += ["a multi-GPU split"] if patcher.additional_models.get("multigpu") else []
    _refuse_tied(tied, node)
    model, layers = Originals.of(patcher).copy(dynamic, node)
    clone = patcher.clone(disable_dynamic=not dynamic, model_override=(model, ({}, {}, {}, set())))
    _point_patches_at(clone, layers)
    options = clone.model_options["transformer_options"]
    blocks = {f"{name} blocks": own for name, own in options.get("patches_replace", {}).items()}
    # What computes a part of the model may reach it through its MODEL. Other patches hold that for its settings.
    _refuse_holders(clone.object_patches | blocks, layers, model, (), node)
    _refuse_holders(clone.model_options | options | clone.wrappers | clone.callbacks, layers, model, _OPAQUE, node)
    clone.patches_uuid, clone.clone_base_uuid, clone.size, clone.parent = uuid.uuid4(), uuid.uuid4(), 0, None
    clone.hook_backup, clone.cached_hook_patches, clone.current_hooks, clone.is_injected = {}, {}, None, False
    return clone


def replace_layers(patcher: Patcher, new: Mapping[int, nn.Module]) -> None:
    """Put other layers, given by the old ones' ids, in a patcher's own tree and in whatever holds them."""
    _point_tree_at(patcher.model, new)
    _point_patches_at(patcher, new)


def _point_tree_at(model: nn.Module, new: Mapping[int, nn.Module]) -> None:
    modules = list(model.modules())
    # Later hosts' CombinedLinear keeps its layers' weights joined in VRAM, so a copy would compute with the old ones.
    kind, rebuilt = contract.optional("comfy.ops", "CombinedLinear"), dict[int, Any](new)
    for old in [own for module in modules for own in (module, *vars(module).values()) if type(own) is kind]:
        group = rebuilt[id(old)] = kind(tuple(new.get(id(layer), layer) for layer in vars(old)["linears"]))
        vars(group).update({name: flag for name, flag in vars(old).items() if name.startswith("comfy_")})
    states = references.pointed_at(list(map(references.attributes, modules)), rebuilt, _OPAQUE, set(map(id, modules)))
    for module, state in zip(modules, states, strict=True):
        vars(module).update(state)


def _point_patches_at(patcher: Patcher, new: Mapping[int, nn.Module]) -> None:
    tables = references.pointed_at({name: getattr(patcher, name) for name in _PATCH_TABLES}, new, _OPAQUE)
    vars(patcher).update(tables)


def _refuse_holders(
    patches: dict[str, Any], old: Collection[int], model: nn.Module, opaque: tuple[type, ...], node: str
) -> None:
    """Refuse patches that still lead to the old layers, and would compute without what is merged into the model's."""
    holds = partial(references.holds, layers=old, opaque=opaque, ends=set(map(id, model.modules())))
    if holds(patches) and (names := [name for name, value in patches.items() if holds(value)]):
        _refuse_tied([f"another node's patch of {text.some(names, 2)}"], node)


def _refuse_tied(tied: list[str], node: str) -> None:
    if tied:
        raise WeightliftError(
            f"This model has {tied[0]} tied to its present layers, which {node} would leave behind. "
            f"Move the node that added it to after {node}."
        )


def back_up(patcher: Patcher, key: str, original: torch.Tensor) -> None:
    """Put a weight where the host will restore it from."""
    patcher.backup.setdefault(key, _Backup(original, False))


def check_ordinary(key: str, tensor: torch.Tensor) -> None:
    if type(tensor) not in (torch.Tensor, nn.Parameter) and not hasattr(tensor, "__tensor_flatten__"):
        raise WeightliftError(
            f"{key} is a {type(tensor).__name__}, another pack's kind of weight (GGUF?). "
            "Load the model with Load Sharded Checkpoint, which reads GGUF too."
        )
