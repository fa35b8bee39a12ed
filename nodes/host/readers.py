"""Stock's nodes that read a quantized model's weights. On their own they take its stored data for the values."""

from typing import Any

import comfy.controlnet
from comfy.patcher_extension import WrappersMP

from ...loaders.common import WeightliftError, text
from ...loaders.model.single_file import never_quantized
from ...loaders.quant.codec import DATA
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


def _is_difference(patcher: Patcher, key: str) -> bool:
    """Whether another model was last subtracted from it. Extract and Save Lora would write its quantized data."""
    strength, value, own_strength, *_ = (patcher.patches.get(key) or [(0, None, 0)])[-1]
    return isinstance(value, list) and strength == -own_strength != 0


def _differences(patcher: Patcher) -> bool:
    return any(_is_difference(patcher, f"{path}.{DATA}") for path in _quantized(patcher))


def _values(weight: Any) -> Any:
    return weight.dequantize() if hasattr(weight, "__tensor_flatten__") else weight


class _Values(dict[str, Any]):
    """Dequantizes each weight as it is asked for, since all at once would not fit."""

    def __getitem__(self, key: str) -> Any:
        return _values(super().__getitem__(key))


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
        return _Values(found) if filter_prefix is not None and _differences(self) else found

    def patch_weight_to_device(self, key: str, *arguments: Any, **options: Any) -> Any:
        weight = super().patch_weight_to_device(key, *arguments, **options)
        return _values(weight) if options.get("return_weight") and _is_difference(self, key) else weight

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
        if _differences(self):
            raise WeightliftError(
                f"This is the difference of a quantized model, which cannot be saved. {_UNQUANTIZED}."
            )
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
