"""Stock's nodes that read a quantized model's weights. On their own they take its stored data for the values."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import comfy.controlnet
from comfy.patcher_extension import WrappersMP

from ....loaders.common import WeightliftError, text
from ....loaders.model.single_file import never_quantized
from ....loaders.quant.codec import DATA
from ..contract import Patcher

_WRAPPER = "weightlift_control_lora"
_UNQUANTIZED = "Use its 16-bit version there, without FP8 Optimize or Optimize Text Encoder"


def refuse_control_loras(patcher: Patcher) -> None:
    if not patcher.get_wrappers(WrappersMP.PREPARE_SAMPLING, _WRAPPER):
        patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, _WRAPPER, _refuse_control_lora)


def _quantized(patcher: Patcher) -> dict[str, Any]:
    """The quantized weights, by the paths of their layers."""
    layers = patcher.model.named_modules(remove_duplicate=False)
    weights = ((path, layer._parameters.get(DATA)) for path, layer in layers)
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


def whole_weights(patcher: Patcher, found: dict[str, Any], may_be_saved: bool) -> dict[str, Any]:
    """For model merges, Extract and Save Lora and difference ControlNets: a state dict with one tensor a weight."""
    quantized = _quantized(patcher)
    for key in list(found):
        path, _, name = key.rpartition(".")
        if path in quantized and name == DATA:
            found[key] = quantized[path]
        elif path in quantized and name != "bias":
            del found[key]
    return _Values(found) if may_be_saved and _differences(patcher) else found


def as_read(patcher: Patcher, key: str, weight: Any) -> Any:
    return _values(weight) if _is_difference(patcher, key) else weight


@contextmanager
def refusing_hooks_on_quantized(patcher: Patcher) -> Iterator[None]:
    try:
        yield
    except AssertionError:  # the host's layers for quantized models cannot be written in place
        if not _quantized(patcher):
            raise
        raise WeightliftError(
            f"This ComfyUI cannot write a hook LoRA into quantized weights. {_UNQUANTIZED}; or apply the LoRA "
            "with Apply LoRA Stack, which can follow the steps too."
        ) from None


def check_can_save(patcher: Patcher, is_clip: bool) -> None:
    if _differences(patcher):
        raise WeightliftError(f"This is the difference of a quantized model, which cannot be saved. {_UNQUANTIZED}.")
    quantized = _quantized(patcher)
    for name, encoder in patcher.model.named_children() if is_clip else ():
        weights = encoder.transformer.named_parameters() if hasattr(encoder, "transformer") else ()
        for key, reason in never_quantized({key: tuple(weight.shape) for key, weight in weights}).items():
            if f"{name}.transformer.{key}".removesuffix(f".{DATA}") in quantized:
                raise WeightliftError(
                    f"This node would save {text.printable(name)} quantized, and {reason}. Use Save Sharded "
                    "Checkpoint, which saves it dequantized."
                )
