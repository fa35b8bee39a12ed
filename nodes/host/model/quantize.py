"""A new MODEL or CLIP in the host's own quantized formats, with the input's pending patches merged first."""

from dataclasses import dataclass, replace
from typing import Any

import comfy.ops
import torch

from ....loaders.checkpoint.spec import is_wide_float
from ....loaders.common import WeightliftError
from ....loaders.execute.requantize import describe, plan_changes, rounds_any
from ....loaders.execute.storage import store_plan
from ....loaders.lora.patch import Patches
from ....loaders.model.component import Component
from ....loaders.plan import Plan, Policy
from ....loaders.quant import AUTO
from ....loaders.quant.codec import DATA
from ....loaders.quant.error import Errors
from ....loaders.quant.weight import is_quantized
from .. import session
from ..contract import Patcher
from ..lora import sidecars
from ..lora.stock import from_host
from . import dtypes, gguf_originals, layers
from .patcher import independent_clone
from .source import DEQUANTIZED, FORMAT, OFFLOAD, note_merged
from .tree import replace_layers

_MODEL_NODE, _CLIP_NODE = "FP8 Optimize", "Optimize Text Encoder"
_OF_ROUNDING = ("the calibration", "in ")
_CLIP_TOWER = ".text_model."


@dataclass(frozen=True)
class Quantized:
    patcher: Patcher
    errors: Errors
    lines: list[str]


def quantize_model(patcher: Patcher, policy: Policy, storage: str) -> Quantized:
    if OFFLOAD in patcher.attachments:
        raise WeightliftError(f"This model is already offloaded. Put Block Offload Loader after {_MODEL_NODE}.")
    wants_fast, policy = (
        policy.fast_matmul,
        policy if policy.codec else policy.automatic(session.described(patcher.load_device)),
    )
    clone = _checked_clone(patcher, policy, _MODEL_NODE)
    model, device = clone.model, clone.load_device
    config = object.__new__(type(model.model_config))  # it answers any attribute with None, which trips copy.copy
    vars(config).update(vars(model.model_config), quant_config={"mixed_ops": True})
    compute = model.manual_cast_dtype or model.get_dtype()
    operations = comfy.ops.pick_operations(compute, compute, device, model_config=config)
    component = replace(layers.component(clone, layers.PREFIX), label=_MODEL_NODE)
    made = _quantize(clone, layers.PREFIX, component, policy, storage, operations)
    if made.errors.snr_db:
        model.model_config = config
    if policy.codec and wants_fast and not policy.auto and not session.has_fast_matmul(policy.codec, device):
        hardware = f"this device has no {policy.codec.name} hardware"
        made.lines.insert(1, f"fast_matmul: {hardware}, so it gives no speed-up here")
    if made.errors.snr_db:
        made.lines.append("to see what that does to a picture, use Compare Models")
    return made


def quantize_clip(clip: Any, policy: Policy, storage: str) -> tuple[Any, Quantized]:
    wants_fast = policy.fast_matmul
    if policy.codec is None:  # ComfyUI multiplies a text encoder's weights in full precision, so no format is faster
        host = session.described(clip.patcher.load_device)
        policy = replace(policy.automatic(replace(host, fast=host.formats, prefers_int8=False)), fast_matmul=wants_fast)
    clone = _checked_clone(clip.patcher, policy, _CLIP_NODE)
    component, notes = replace(layers.component(clone, ""), label=_CLIP_NODE), []
    larger = {name for name in component.linear or () if _CLIP_TOWER not in name}
    if not policy.layers.include and len(larger) < len(component.linear or ()):
        beside = replace(component, linear=frozenset(larger))
        if beside.layers_to_quantize(policy.layers):
            component = beside
            notes.append("CLIP-L and CLIP-G are small, and stay as they are unless include_keys has them")
    if wants_fast:
        notes.append("fast_matmul gives no speed-up: ComfyUI computes every text encoder in full precision")
    # As stock's loader builds a quantized encoder.
    dtype = max((t.spec for t in component.tensors.values() if is_wide_float(t.spec.dtype)), key=lambda s: s.nbytes)
    operations = comfy.ops.mixed_precision_ops({"mixed_ops": True}, dtype.dtype, full_precision_mm=True)
    made = _quantize(clone, "", component, policy, storage, operations)
    made.lines[1:1] = notes
    result = clip.clone()
    result.patcher, result.cond_stage_model = clone, clone.model
    return result, made


def _checked_clone(patcher: Patcher, policy: Policy, node: str) -> Patcher:
    codec, device = policy.codec, patcher.load_device
    assert codec is not None
    session.require_codec(codec, node)
    if not all(session.can_hold(part.dtype, device) for part in codec.parts((256, 256)).values()):
        raise WeightliftError(
            f"{node}: this device ({device.type}) cannot hold FP8, which {codec.name} needs. "
            "Set format to int8, or remove the node."
        )
    return independent_clone(patcher, node, patcher.is_dynamic())


def _quantize(
    patcher: Patcher, prefix: str, component: Component, policy: Policy, storage: str, operations: Any
) -> Quantized:
    """Change a patcher whose module tree is its own."""

    def patches_of(name: str, with_sidecars: bool) -> Patches:
        pending = from_host(prefix + name, patcher.patches.get(prefix + name, []), component.tensors[name].spec.shape)
        return [*pending, *(sidecars.constant(patcher, prefix + name) if with_sidecars else ())]

    def held_dtype(name: str) -> torch.dtype:
        return dtypes.held_dtype(*layers.owner(patcher, prefix + name))

    assert policy.codec is not None
    before, executor, progress = patcher.model_size(), session.executor(), session.progress_bar()
    held, reserved = None if patcher.load_device.type == "cpu" else held_dtype, sum(sidecars.sizes(patcher).values())
    wanted = component.layers_to_quantize(policy.layers)
    component, restored = gguf_originals.restored(patcher, prefix, component, wanted)
    changes = plan_changes(component, patches_of, held, policy, executor, progress, reserved, restored)
    if policy.auto and not (restored or rounds_any(changes)):  # its LoRAs stay pending, and no copy is made
        return Quantized(patcher, Errors(), [own for own in changes.notes if not own.startswith(_OF_ROUNDING)])
    for codec in {step.codec for step in changes.steps if step.codec}:
        session.require_codec(codec, component.label)
    changes, stored = store_plan(changes, storage, session.cache(patcher.is_dynamic()), executor, progress)
    _install(patcher, prefix, changes, stored.tensors, operations, restored)
    if any(step.patches for step in changes.steps):
        note_merged(patcher, component.label)
    if stored.errors.snr_db:
        patcher.set_attachments(FORMAT, changes.format_written(AUTO) if policy.auto else policy.codec.name)
    lines = describe(changes, stored, None if policy.auto else policy.codec, before, patcher.model_size())
    if patcher.attachments.get(DEQUANTIZED):
        lines.append("the files were already quantized and were dequantized to load, so this is their second rounding")
    return Quantized(patcher, stored.errors, lines + changes.error_lines(stored.errors))


def _install(
    patcher: Patcher, prefix: str, changes: Plan, tensors: dict[str, torch.Tensor], operations: Any, restored: set[str]
) -> None:
    """Move the results out of `tensors` into the model, in place of the LoRAs that are merged into them.

    The `restored` layers may hold a GGUF's conversion, so they need a new layer for 16 bits too.
    """
    replacements = {}
    for step in sorted(changes.steps, key=lambda step: step.name.endswith(DATA)):  # a bias, before its layer takes it
        layer, name = layers.owner(patcher, prefix + step.name)
        if step.patches:
            patcher.patches.pop(prefix + step.name, None)
        if step.codec is None and step.name not in restored:
            if step.spec.dtype != step.source.spec.dtype and dtypes.is_cast_at_use(layer, name):
                layer.comfy_cast_weights = True
            layers.put(layer, name, tensors.pop(step.name))
            continue
        new = replacements[id(layer)] = operations.Linear(*reversed(step.spec.shape), bias=False)
        if step.codec:
            layers.put_quantized(new, step.name, step.parts(), tensors)
        else:
            new.load_state_dict({DATA: tensors.pop(step.name)}, strict=False, assign=True)
        new.bias = layer.bias
        vars(new).update(bias_comfy_model_dtype=getattr(layer, "bias_comfy_model_dtype", None), training=False)
        layers.stop_multiplying_exactly(patcher, prefix + step.name)
    replace_layers(patcher, replacements)
    with_sidecars = [step for step in changes.steps if is_quantized(step.source) or step.name in restored]
    sidecars.remove_constant(patcher, [prefix + step.name for step in with_sidecars])
    gguf_originals.forget(patcher, [prefix + step.name for step in changes.steps])
    layers.multiply_exactly(patcher)
    patcher.size = 0
