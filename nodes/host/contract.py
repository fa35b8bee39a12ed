"""Everything that we rely on in ComfyUI. Before a node starts, it refuses a host that lacks a required part."""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from ...loaders.common import WeightliftError, text

REQUIRED = {
    "folder_paths": "cache_helper.active folder_names_and_paths get_filename_list get_folder_paths "
    "get_output_directory get_save_image_path models_dir",
    "nodes": "VAEDecode.decode common_ksampler",
    "comfy.cli_args": "args.disable_metadata args.disable_mmap",
    "comfy.controlnet": "ControlLora",
    "comfy.lora": "calculate_shape calculate_weight model_lora_keys_clip model_lora_keys_unet",
    "comfy.model_base": "BaseModel.extra_conds BaseModel.get_dtype ModelType model_sampling",
    "comfy.model_detection": "convert_diffusers_mmdit model_config_from_diffusers_unet model_config_from_unet "
    "unet_prefix_from_state_dict",
    "comfy.model_management": "LoadedModel.model_loaded_memory MAX_PINNED_MEMORY TOTAL_PINNED_MEMORY "
    "current_loaded_models ensure_pin_registerable extra_reserved_memory free_memory get_free_memory get_torch_device "
    "get_total_memory lora_compute_dtype minimum_inference_memory pin_memory supports_cast supports_fp8_compute "
    "supports_mxfp8_compute supports_nvfp4_compute text_encoder_device throw_exception_if_processing_interrupted "
    "unet_dtype unet_manual_cast unet_offload_device unload_all_models unpin_memory",
    "comfy.model_patcher": "CoreModelPatcher LowVramPatch.is_lowvram_patch ModelPatcher "
    "ModelPatcherDynamic.unregister_inactive_pins",
    "comfy.model_sampling": "EDM ModelSamplingContinuousEDM ModelSamplingDiscrete V_PREDICTION",
    # We tell its layers by these names, and sidecars reach code that does not call a layer through the last three.
    "comfy.ops": "disable_weight_init.Linear mixed_precision_ops pick_operations CastWeightBiasOp.comfy_cast_weights "
    "CastWeightBiasOp.bias_function CastWeightBiasOp.weight_function cast_bias_weight",
    "comfy.patcher_extension": "CallbacksMP.ON_CLEANUP CallbacksMP.ON_LOAD CallbacksMP.ON_PREPARE_STATE "
    "CallbacksMP.ON_PRE_RUN PatcherInjection WrappersMP.PREDICT_NOISE WrappersMP.PREPARE_SAMPLING",
    "comfy.quant_ops": "QUANT_ALGOS",
    "comfy.sample": "fix_empty_latent_channels prepare_noise sample_custom",
    "comfy.samplers": "KSAMPLER KSampler",
    "comfy.sampler_helpers": "estimate_memory",
    "comfy.sd": "CLIP.encode_from_tokens_scheduled CLIP.tokenize CLIPType VAE detect_te_model "
    "load_state_dict_guess_config load_text_encoder_state_dicts",
    "comfy.utils": "ProgressBar.update_absolute get_attr load_safetensors set_attr set_attr_param "
    "swap_scale_shift unet_to_diffusers",
    "comfy.weight_adapter": "LoRAAdapter WeightAdapterBase",
}
OPTIONAL = {
    "comfy.model_prefetch": "pause_malloc_graph",
    "comfy.ops": "CombinedLinear get_disabled_quant_formats",
    "comfy.storage": "annotate_state_dict state_dict_fast_disk",
}
"""Those of later hosts, used through `optional`."""
MEMBERS = {
    "layer": "_v _full_precision_mm_config _orig_shape comfy_need_lazy_init_bias quant_format MixedPrecisionOps "
    "weight_comfy_model_dtype bias_comfy_model_dtype weight_lowvram_function",
    "storage": "_comfy_tensor_file_slice",
    "model": "cc_projection current_patcher diffusion_model latent_format latents_mean latents_std manual_cast_dtype "
    "model_config model_type percent_to_sigma sigma_max sigma_min zsnr",
    "model_config": "get_model process_unet_state_dict quant_config sampling_settings set_inference_dtype "
    "supported_inference_dtypes text_encoder_key_prefix unet_config vae_key_prefix",
    "CLIP": "cond_stage_model multi_modal_projector tokenizer transformer vision_model",
    "enum": "EPS STABLE_DIFFUSION",
    "patch": "dora_scale inplace_update loaded_keys lora_metadata",
    "sampling": "class_obj cond model_patcher patches_replace previous_controlnet sigmas transformer_options",
    "latent": "denoise_mask downscale_ratio_spacial downscale_ratio_temporal noise_mask",
    "argument": "embedding_directory evict_active full_precision_mm mixed_ops output_clip output_model output_vae "
    "sampler_name subsets te_model_options torch_compile_kwargs",
    "later hosts": "comfy_force_forward fast_disk linears qwen_image21_cache with_config",
}
"""Attributes and keys of the host's objects. They exist only in a loaded model, so tests check them, and no node."""
LOAD_STATE = (
    "_v _v_* _pin* _prefetch _comfy_graph seed_key *_lowvram_function comfy_patched_weights comfy_force_cast_weights "
    "prev_comfy_cast_weights dynamic_vbars dynamic_pins dynamic_patchers model_lowvram model_loaded_weight_memory "
    "model_offload_buffer_memory lowvram_patch_counter current_weight_patches_uuid"
)
"""What the host notes on modules about one patcher's load, and a copy of them must not have."""


class Patcher(Protocol):
    """What we use of a ModelPatcher, or override in it. Parameters are named where we pass them by name."""

    model: Any
    load_device: torch.device
    offload_device: torch.device
    size: int
    parent: Any
    patches: dict[str, list[Any]]
    patches_uuid: Any
    clone_base_uuid: Any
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
    forced_hooks: Any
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
    def partially_unload(self, device_to: Any, memory_to_free: float = 0) -> int: ...
    def detach(self) -> Any: ...
    def get_free_memory(self, device: torch.device, /) -> int: ...
    def model_state_dict_for_saving(self, model: Any = None) -> Any: ...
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
            "if it is older than 0.30.0. If that does not help, use ComfyUI's own loader and LoRA nodes."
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
