"""Giving a freshly built model its tensors. Stock would return it with some missing, so this checks both ways."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from ....loaders.checkpoint.spec import Spec
from ....loaders.common import WeightliftError, text
from ....loaders.execute.executor import Executor
from ....loaders.families.gguf_shapes import lacks_only_ones
from ....loaders.model.component import Component
from ....loaders.model.mismatch import ModelMismatchError
from ....loaders.plan import Policy, plan
from ....loaders.quant.codec import DATA, OPTIONS
from ....loaders.quant.weight import QuantizedWeight
from ..model import dtypes, layers, settings


def fill(
    model: nn.Module,
    given: dict[str, torch.Tensor],
    quantized: Mapping[int, QuantizedWeight],
    built: torch.dtype,
    compute: torch.dtype,
    label: str,
    is_gguf: bool,
) -> dict[str, torch.Tensor]:
    """Give a model that was built in the dtype `built` its tensors, and return those that it has no place for.

    `quantized` has each quantized weight, by the id of its `comfy_quant` in `given`.
    """
    wanted = [
        (key, module, name, Spec.of(t), isinstance(t, nn.Parameter) or t.is_meta)
        for key, module, name, t in layers.owned(model)
    ]
    for path, module in model.named_modules():
        wanted += [(f"{path}.{n}", module, n, spec, True) for n, spec in layers.unbuilt(module, built).items()]
    if missing := [key for key, _, _, _, needed in wanted if needed and key not in given]:
        layers_with_place = {key.rpartition(".")[0] for key, *_ in wanted}
        spare = {key: tuple(t.shape) for key, t in given.items() if key.rpartition(".")[0] not in layers_with_place}
        raise ModelMismatchError(missing=sorted(missing, key=text.natural), spare=spare)
    for key, module, name, spec, _ in wanted:
        tensor, layer = given.get(key), key.removesuffix(name)
        if tensor is None:
            continue
        weight = quantized.get(id(given.get(layer + OPTIONS))) if name == DATA else None
        shape = weight.spec.shape if weight else tensor.shape
        if not (fits(shape, spec.shape, weight) or (is_gguf and lacks_only_ones(shape, spec.shape))):
            raise ModelMismatchError(f"{key} is {text.dims(shape)}, and that model needs {text.dims(spec.shape)}")
        looks_up = isinstance(module, nn.Embedding) and weight and weight.codec.decodes
        if weight and layers.takes_quantized(module) and (not looks_up or weight.codec.host_looks_up_rows):
            layers.put_quantized(module, key, weight.parts, given)
            continue
        if weight:  # a kind of layer that the host cannot run quantized
            dequantize = plan(Component(label, {key: weight}), {}, Policy(dtypes={key: compute}))
            (tensor,) = (result.parts[DATA] for result in Executor("cpu").run(dequantize.tasks))
            tensor = tensor[: spec.rows, : spec.columns].contiguous() if tensor.ndim == len(spec.shape) == 2 else tensor
            for suffix in (*weight.parts, OPTIONS):
                del given[layer + suffix]
        elif spec.dtype.is_floating_point and not tensor.dtype.is_floating_point:
            raise WeightliftError(
                f"{label}: {key} holds integers, and its scale is missing. Use the model's bf16 version."
            )
        if not dtypes.is_cast_at_use(module, name):
            tensor = tensor if tensor.dtype == spec.dtype else tensor.to(compute if spec.dtype == built else spec.dtype)
            dtypes.declare(module, name, tensor.dtype)
        elif layers.takes_quantized(module) and name == "weight":
            dtypes.declare(module, name, compute)  # stock converts it as it loads
        elif tensor.dtype != spec.dtype:
            vars(module)["comfy_cast_weights"] = True
        layers.put(module, name, tensor.reshape(spec.shape) if tensor.shape != spec.shape else tensor)
        given.pop(key, None)
    if unfilled := [key for key, buffer in model.named_buffers() if buffer.is_meta]:
        raise ModelMismatchError(missing=unfilled)
    settings.deliver(model, given)
    return given


def fits(shape: tuple[int, ...], needed: tuple[int, ...], weight: QuantizedWeight | None) -> bool:
    if shape == needed or math.prod(shape) == 1 == math.prod(needed):
        return True
    if weight is None:
        return False
    # Only the host knows how an unknown format is padded. Later hosts store a bank of experts as one matrix.
    as_matrix = len(needed) == 3 and shape == (needed[0] * needed[1], needed[2])
    return not weight.codec.decodes or as_matrix or shape == weight.codec.padded(needed)
