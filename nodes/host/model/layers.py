"""The host's layers: what tensors they need, and how to give them ours without a copy."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ....loaders.checkpoint.lazy import LazyTensor, wrap
from ....loaders.checkpoint.spec import Spec, storable
from ....loaders.model.component import Component
from ....loaders.quant import CODECS
from ....loaders.quant.codec import DATA, OPTIONS
from ....loaders.quant.passthrough import Passthrough
from ....loaders.quant.recognise import find_quantized, quantized_weight
from ....loaders.quant.weight import QuantizedWeight
from ..contract import Patcher
from . import settings
from .tree import Originals

PREFIX = "diffusion_model."
_LABEL = "This model"


def is_hosts(module: nn.Module) -> bool:
    """Whether it is one of the host's own layers, which cast their weights as they are called."""
    return type(module).__module__ == "comfy.ops" and hasattr(module, "comfy_cast_weights")


def is_linear(module: nn.Module) -> bool:
    """Whether it is one of the host's own linear layers, in any of its flavours."""
    return type(module).__module__ == "comfy.ops" and type(module).__name__ == "Linear"


def takes_quantized(module: nn.Module) -> bool:
    return type(module).__module__ == "comfy.ops" and "MixedPrecisionOps" in type(module).__qualname__


def compute_dtype(patcher: Patcher) -> torch.dtype:
    cast = patcher.object_patches.get("manual_cast_dtype") or getattr(patcher.model, "manual_cast_dtype", None)
    return cast or patcher.model_dtype() or torch.float32


def multiply_exactly(patcher: Patcher) -> None:
    """The host rounds the inputs of some formats' layers whatever their options say, unless a weight wrapper is on."""
    formats = {codec.host_name for codec in CODECS.values() if codec.host_ignores_exact_matmul}
    for path, module in patcher.model.named_modules():
        exact = getattr(module, "quant_format", None) in formats and getattr(module, "_full_precision_mm_config", False)
        if exact and f"{path}.weight" not in patcher.weight_wrapper_patches:
            patcher.add_weight_wrapper(f"{path}.weight", torch.Tensor.contiguous)


def stop_multiplying_exactly(patcher: Patcher, key: str) -> None:
    """Take back what `multiply_exactly` did for a weight that has been replaced."""
    wrappers = patcher.weight_wrapper_patches
    if others := [wrapper for wrapper in wrappers.pop(key, ()) if wrapper is not torch.Tensor.contiguous]:
        wrappers[key] = others


def owner(patcher: Patcher, key: str) -> tuple[Any, str]:
    """The module that holds a tensor, and the tensor's name in it."""
    path, _, name = key.rpartition(".")
    return patcher.model.get_submodule(path), name


def shape(patcher: Patcher, key: str) -> tuple[int, ...]:
    return tuple(getattr(*owner(patcher, key)).shape)


def owned(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
    """Each parameter and saved buffer: its key, its module, its name there, and itself."""
    for path, module in model.named_modules(remove_duplicate=False):
        tables: tuple[Mapping[str, Any], ...] = (module._parameters, module._buffers)
        for name, tensor in (item for table in tables for item in table.items()):
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield f"{path}.{name}" if path else name, module, name, tensor


def unbuilt(module: Any, dtype: torch.dtype) -> dict[str, Spec]:
    """The parameters that a layer only gets when it is loaded: quantizable ones, and all under dynamic VRAM."""
    is_linear = hasattr(module, "in_features") and hasattr(module, "comfy_cast_weights")
    if not is_linear or getattr(module, "weight", None) is not None:
        return {}
    dtype = getattr(module, "weight_comfy_model_dtype", None) or dtype
    specs = {"weight": Spec(tuple(getattr(module, "_orig_shape", (module.out_features, module.in_features))), dtype)}
    if getattr(module, "comfy_need_lazy_init_bias", False):
        specs["bias"] = Spec((module.out_features,), dtype)
    return specs


def put(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    if name in module._buffers:
        module._buffers[name] = tensor
    else:
        setattr(module, name, nn.Parameter(tensor, requires_grad=False))


def put_quantized(module: nn.Module, key: str, parts: Iterable[str], tensors: dict[str, torch.Tensor]) -> None:
    """Move a weight's parts and its options from `tensors` into a mixed-precision layer."""
    own = {suffix: tensors.pop(key.removesuffix(DATA) + suffix) for suffix in (*parts, OPTIONS)}
    module.load_state_dict(own, strict=False, assign=True)


def component(patcher: Patcher, prefix: str) -> Component:
    """The unpatched tensors under a prefix, by their names below it."""
    originals, root = Originals.of(patcher), patcher.model.get_submodule(prefix.removesuffix("."))
    plain: dict[str, LazyTensor] = {}
    quantized: dict[str, QuantizedWeight] = {}
    for key, module, name, present in owned(root):
        tensor: Any = originals.tensor(prefix + key, present)
        if name == DATA and holds_quantized(module, tensor):
            quantized[key] = _quantized(key, module, tensor)
        plain[key] = quantized.get(key) or wrap(tensor, _LABEL)
    plain |= {key: wrap(value, _LABEL) for key, value in settings.of_model(patcher, prefix).items()}
    parts = {key.removesuffix(DATA) + suffix for key, weight in quantized.items() for suffix in weight.parts}
    found = quantized | find_quantized({key: t for key, t in plain.items() if key not in parts})
    linear = frozenset(f"{path}.weight" for path, module in root.named_modules() if is_linear(module))
    return Component.detected(_LABEL, {key: found[key] for key in plain if key in found}, linear)


def holds_quantized(module: nn.Module, weight: torch.Tensor) -> bool:
    return hasattr(weight, "__tensor_flatten__") and hasattr(module, "quant_format")


def as_stored(key: str, module: Any, weight: Any) -> QuantizedWeight:
    """Whatever parts the host has loaded are the weight's, even in a format that is newer than we are."""
    own = {suffix: tensor for suffix, tensor in module._parameters.items() if tensor is not None and suffix != "bias"}
    parts = {suffix: wrap(storable(tensor), _LABEL) for suffix, tensor in (own | weight.state_dict(DATA)).items()}
    return quantized_weight(key, parts, json.loads(bytes(module.state_dict()[OPTIONS].tolist())), weight.dtype)


def _quantized(key: str, module: Any, weight: Any) -> QuantizedWeight:
    made = as_stored(key, module, weight)
    if made.spec.shape != weight.shape:  # its parts are padded, which only the host knows how to undo
        made.codec = Passthrough.of({suffix: part.spec for suffix, part in made.parts.items()}, made.options)
    made.spec = Spec.of(weight)
    return made
