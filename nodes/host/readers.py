"""Stock's nodes that read a quantized model's weights. On their own they take its stored data for the values."""

from collections.abc import Mapping
from typing import Any

import comfy.controlnet
from comfy.patcher_extension import WrappersMP

from ...loaders.common import WeightliftError, text
from ...loaders.model.single_file import never_quantized
from ...loaders.quant.codec import DATA, OPTIONS
from .contract import Patcher, PatcherMixin
from .mixins import with_patcher_mixin

_WRAPPER = "weightlift_control_lora"
_UNQUANTIZED = "Use its 16-bit version there, without FP8 Optimize or Optimize Text Encoder"


def with_readable_weights(patcher: Patcher) -> None:
    with_patcher_mixin(patcher, _ReadableWeights)
    if not patcher.get_wrappers(WrappersMP.PREPARE_SAMPLING, _WRAPPER):
        patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, _WRAPPER, _refuse_control_lora)


def _quantized(patcher: Patcher) -> dict[str, Any]:
    """The quantized weights, by the paths of their layers."""
    weights = (
        (path, layer._parameters.get(DATA)) for path, layer in patcher.model.named_modules(remove_duplicate=False)
    )
    return {path: weight for path, weight in weights if hasattr(weight, "__tensor_flatten__")}


def _refuse_control_lora(
    prepare: Any, patcher: Patcher, shape: Any, conds: Any, *arguments: Any, **options: Any
) -> Any:
    for control in (own.get("control") for prompts in conds.values() for own in prompts or ()):
        while control is not None:
            if isinstance(control, comfy.controlnet.ControlLora) and _quantized(patcher):
                raise WeightliftError(
                    f"A Control-LoRA copies the model's weights, and they are quantized. {_UNQUANTIZED}."
                )
            control = getattr(control, "previous_controlnet", None)
    return prepare(patcher, shape, conds, *arguments, **options)


class _ReadableWeights(PatcherMixin):
    def model_state_dict(self, filter_prefix: str | None = None) -> Any:
        """For model merges, Extract and Save Lora and difference ControlNets: each weight as one tensor."""
        found, quantized = super().model_state_dict(filter_prefix), _quantized(self)
        for key in list(found):
            path, _, leaf = key.rpartition(".")
            if path in quantized and leaf == DATA:
                found[key] = quantized[path]
            elif path in quantized and leaf != "bias":
                del found[key]
        return found

    def add_hook_patches(self, hook: Any, patches: Mapping[Any, Any], *arguments: Any, **options: Any) -> Any:
        if any(str(key).endswith(f".{OPTIONS}") for key in patches):
            raise WeightliftError(f"Create Hook Model as LoRA was given a quantized model. {_UNQUANTIZED}.")
        return super().add_hook_patches(hook, patches, *arguments, **options)

    def patch_hooks(self, hooks: Any) -> None:
        try:
            super().patch_hooks(hooks)
        except AssertionError:  # its layers for quantized models cannot be written in place
            if not _quantized(self):
                raise
            raise WeightliftError(
                f"This ComfyUI cannot write a hook LoRA into quantized weights. {_UNQUANTIZED}; or apply the LoRA "
                "with Apply LoRA Stack, which can follow the steps too."
            ) from None

    def model_state_dict_for_saving(self, model: Any = None, *arguments: Any, **options: Any) -> Any:
        if model is None:  # a CLIP's
            _check_stock_reads(self)
        return super().model_state_dict_for_saving(model, *arguments, **options)  # type: ignore[misc]


def _check_stock_reads(patcher: Patcher) -> None:
    quantized = _quantized(patcher)
    for name, encoder in patcher.model.named_children():
        weights = encoder.transformer.named_parameters() if hasattr(encoder, "transformer") else ()
        for key, reason in never_quantized({key: tuple(weight.shape) for key, weight in weights}).items():
            if f"{name}.transformer.{key}".removesuffix(f".{DATA}") in quantized:
                raise WeightliftError(
                    f"This node would save {text.printable(name)} quantized, and {reason}. Use Save Sharded "
                    "Checkpoint, which saves it dequantized."
                )
