"""Asking the host which of its models a state dict is."""

from dataclasses import dataclass
from typing import Any

import comfy.model_detection
import comfy.utils
import torch

from ....loaders.common import text
from ....loaders.model.mismatch import ModelMismatchError, check_fused_parts
from ....loaders.model.stored import StoredComponent


@dataclass
class Detected:
    config: Any
    tensors: dict[str, torch.Tensor]
    """The model's tensors under the host's names, without a prefix."""
    unused: dict[str, torch.Tensor]


def detect_native(
    tensors: dict[str, torch.Tensor], beside: dict[str, torch.Tensor], metadata: dict[str, str]
) -> Detected | None:
    """The model, if its names are the host's own, bare or under one of the prefixes that the host knows.

    `beside` are tensors outside the model's prefix, by which the host tells some models apart.
    """
    prefix = comfy.model_detection.unet_prefix_from_state_dict(tensors)
    inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
    for candidate in filter(None, (inner, tensors)):
        rest = {name: t for name, t in tensors.items() if candidate is inner and not name.startswith(prefix)}
        ask = comfy.model_detection.model_config_from_unet
        if config := translate_host_errors(ask, beside | rest | candidate, "", metadata=metadata):
            return Detected(config, dict(candidate), rest)
    return None


def has_native_names(model: StoredComponent, beside: dict[str, torch.Tensor]) -> bool:
    """From shapes alone, before a long conversion. A model that the host knows by no names is refused."""
    zeros = {name: torch.zeros((), dtype=t.spec.dtype).expand(t.spec.shape) for name, t in model.tensors.items()}
    if detect_native(zeros, beside, model.metadata):
        return True
    detect_diffusers({name: tensor.spec.empty("meta") for name, tensor in model.tensors.items()}, model.label)
    return False


def detect_diffusers(tensors: dict[str, torch.Tensor], label: str) -> Detected:
    """The model, through the host's maps of diffusers' names."""
    rest = dict(tensors)
    converted = translate_host_errors(comfy.model_detection.convert_diffusers_mmdit, rest, "")
    if converted is not None:
        check_fused_parts(tensors, label)
        config = translate_host_errors(comfy.model_detection.model_config_from_unet, converted, "")
    elif config := translate_host_errors(comfy.model_detection.model_config_from_diffusers_unet, rest):
        names = comfy.utils.unet_to_diffusers(config.unet_config)
        converted = {names[name]: rest.pop(name) for name in list(rest) if name in names}
    if not config:
        raise ModelMismatchError
    return Detected(config, converted, rest)


def translate_host_errors(question: Any, *arguments: Any, **options: Any) -> Any:
    """The host takes a whole model for granted, and trips over one that is not."""
    try:
        return question(*arguments, **options)
    except KeyError as error:
        raise ModelMismatchError(f"it lacks {text.printable(error.args[0])}") from None
    except (IndexError, ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError, AssertionError) as error:
        cause = " ".join(str(error).split())
        raise ModelMismatchError(
            f"it has shapes or settings that make no sense to it ({text.printable(cause)})"
        ) from None
