"""Everything that we rely on in ComfyUI. A node checks it before it starts, and refuses a host that lacks a part."""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from ...loaders.common import WeightliftError, text

REQUIRED = {
    "folder_paths": "get_filename_list get_folder_paths get_output_directory get_save_image_path models_dir",
    "nodes": "common_ksampler",
    "comfy.cli_args": "args.disable_metadata args.disable_mmap",
    "comfy.controlnet": "ControlLora",
    "comfy.lora": "calculate_shape calculate_weight model_lora_keys_clip model_lora_keys_unet",
    "comfy.model_base": "ModelType model_sampling",
    "comfy.model_detection": "convert_diffusers_mmdit model_config_from_diffusers_unet model_config_from_unet "
    "unet_prefix_from_state_dict",
    "comfy.model_management": "MAX_PINNED_MEMORY TOTAL_PINNED_MEMORY cast_to_device current_loaded_models "
    "extra_reserved_memory free_memory get_free_memory get_torch_device get_total_memory minimum_inference_memory "
    "pin_memory supports_cast text_encoder_device throw_exception_if_processing_interrupted unet_dtype "
    "unet_manual_cast unet_offload_device unpin_memory",
    "comfy.model_patcher": "CoreModelPatcher ModelPatcher",
    "comfy.model_sampling": "EDM ModelSamplingContinuousEDM ModelSamplingDiscrete V_PREDICTION",
    # We tell its layers by these names, and sidecars reach code that does not call a layer through the last two.
    "comfy.ops": "disable_weight_init.Linear mixed_precision_ops pick_operations CastWeightBiasOp.comfy_cast_weights "
    "CastWeightBiasOp.weight_function cast_bias_weight",
    "comfy.patcher_extension": "CallbacksMP.ON_CLONE CallbacksMP.ON_LOAD CallbacksMP.ON_PREPARE_STATE PatcherInjection "
    "WrappersMP.PREPARE_SAMPLING",
    "comfy.quant_ops": "QUANT_ALGOS",
    "comfy.sd": "CLIPType VAE detect_te_model load_state_dict_guess_config load_text_encoder_state_dicts",
    "comfy.utils": "ProgressBar get_attr load_safetensors set_attr set_attr_param unet_to_diffusers",
    "comfy.weight_adapter": "LoRAAdapter WeightAdapterBase",
}
OPTIONAL = {
    "folder_paths": "cache_helper",
    "comfy.memory_management": "interpret_gathered_like vram_aligned_size",
    "comfy.model_management": "ensure_pin_registerable supports_fp8_compute supports_mxfp8_compute "
    "supports_nvfp4_compute",
    "comfy.model_patcher": "ModelPatcherDynamic.unregister_inactive_pins",
    "comfy.model_prefetch": "pause_malloc_graph",
    "comfy.storage": "annotate_state_dict state_dict_fast_disk",
}
"""Used through `optional`, where the host has them. Without one, results are the same."""


class Patcher(Protocol):
    """What we use of a ModelPatcher, or override in it. Parameters are named where we pass them by name."""

    model: Any
    load_device: torch.device
    offload_device: torch.device
    size: int
    parent: Any
    patches: dict[str, list[Any]]
    patches_uuid: Any
    weight_wrapper_patches: dict[str, list[Any]]
    force_cast_weights: bool
    object_patches: dict[str, Any]
    model_options: dict[str, Any]
    attachments: dict[str, Any]
    additional_models: dict[str, Any]
    wrappers: dict[str, Any]
    callbacks: dict[str, Any]
    injections: dict[str, Any]
    is_injected: bool
    backup: dict[str, Any]
    backup_buffers: dict[str, Any]
    object_patches_backup: dict[str, Any]
    hook_backup: dict[str, Any]
    cached_hook_patches: dict[Any, Any]
    current_hooks: Any
    cached_patcher_init: Any

    def clone(self, *, disable_dynamic: bool = False, model_override: Any = None) -> "Patcher": ...
    def is_dynamic(self) -> bool: ...
    def model_size(self) -> int: ...
    def loaded_size(self) -> int: ...
    def model_dtype(self) -> torch.dtype | None: ...
    def get_model_object(self, name: str, /) -> Any: ...
    def get_key_patches(self, prefix: str | None = None, /) -> Any: ...
    def get_combined_hook_patches(self, hooks: Any, /) -> Any: ...
    def get_callbacks(self, kind: str, key: str, /) -> list[Any]: ...
    def add_callback_with_key(self, kind: str, key: str, callback: Any, /) -> None: ...
    def get_wrappers(self, kind: str, key: str, /) -> list[Any]: ...
    def add_wrapper_with_key(self, kind: str, key: str, wrapper: Any, /) -> None: ...
    def model_state_dict(self, filter_prefix: str | None = None) -> Any: ...
    def add_patches(self, patches: Any, strength_patch: float = 1.0, strength_model: float = 1.0) -> list[Any]: ...
    def add_object_patch(self, name: str, value: Any, /) -> None: ...
    def add_weight_wrapper(self, key: str, function: Any, /) -> None: ...
    def set_attachments(self, key: str, value: Any, /) -> None: ...
    def set_injections(self, key: str, injections: list[Any], /) -> None: ...
    def use_ejected(self) -> Any: ...
    def eject_model(self) -> None: ...
    def patch_model(self, device: torch.device, /) -> Any: ...
    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None: ...
    def patch_weight_to_device(self, key: str, device_to: Any = None, *, return_weight: bool = False) -> Any: ...
    def pin_weight_to_device(self, key: str, /) -> None: ...
    def unpin_weight(self, key: str, /) -> None: ...
    def patch_hooks(self, hooks: Any, /) -> None: ...
    def unpatch_hooks(self) -> None: ...
    def _load_list(self) -> list[Any]: ...
    def load(self, device_to: Any = None, lowvram_model_memory: float = 0) -> None: ...
    def partially_load(self, device_to: Any, extra_memory: float = 0) -> Any: ...
    def partially_unload_ram(self, nbytes: float, /) -> int: ...
    def model_patches_models(self) -> list[Any]: ...
    def state_dict_for_saving(self) -> Any: ...
    def pre_run(self) -> None: ...
    def cleanup(self) -> None: ...


if TYPE_CHECKING:
    PatcherMixin = Patcher
else:
    PatcherMixin = object


def optional(module: str, name: str) -> Any:
    """The host's internal, or None if it has none."""
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (ImportError, AttributeError):
        return None


def check_host(node: str) -> None:
    names = [(module, name) for module, listed in REQUIRED.items() for name in listed.split()]
    missing = [f"{module}.{name}" for module, name in names if optional(module, name) is None]
    if missing := missing or [f"ModelPatcher.{member}" for member in _missing_in_patcher()]:
        raise WeightliftError(
            f"{node} cannot run on this ComfyUI, which has no {text.some(missing)}. Update Weightlift, and ComfyUI "
            "if it is older than 0.16.3. If that does not help, use ComfyUI's own loader and LoRA nodes."
        )


def _missing_in_patcher() -> Iterator[str]:
    cpu = torch.device("cpu")
    patcher = optional("comfy.model_patcher", "ModelPatcher")(nn.Module(), cpu, cpu)
    yield from (name for name in Patcher.__annotations__ if not hasattr(patcher, name))
    for name, ours in inspect.getmembers(Patcher, inspect.isfunction):
        if name.startswith("__"):
            continue
        if not callable(getattr(patcher, name, None)):
            yield name
            continue
        theirs = inspect.signature(getattr(patcher, name)).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in theirs.values()):
            named = [p.name for p in inspect.signature(ours).parameters.values() if p.kind is not p.POSITIONAL_ONLY]
            yield from (f"{name}({parameter})" for parameter in named if parameter not in ("self", *theirs))
