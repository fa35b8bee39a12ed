"""A stock MODEL whose weights are views of the files, checked against the model that the host builds."""

import re
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_patcher
import torch

from ....loaders.checkpoint import lazy
from ....loaders.checkpoint.gguf_tensor import is_gguf_quantized
from ....loaders.checkpoint.spec import is_wide_float
from ....loaders.common import Progress, text
from ....loaders.common.torch_modes import Unallocated
from ....loaders.execute.executor import Executor
from ....loaders.execute.storage import store_plan, whereabouts
from ....loaders.model.component import Component
from ....loaders.model.mismatch import check_unused
from ....loaders.model.runnable import runnable
from ....loaders.model.stored import StoredComponent
from ....loaders.plan import Plan, Policy, Step, plan
from ....loaders.quant.codec import OPTIONS
from ....loaders.quant.weight import QuantizedWeight, has_scales, is_quantized, pieces, stored_codec
from .. import session
from ..contract import Patcher
from ..model import dtypes, gguf_originals, views
from ..model.layers import PREFIX, multiply_exactly, owned, owner, put, takes_quantized
from ..model.patcher import over_views
from ..model.source import DEQUANTIZED
from .detect import Detected, detect_diffusers, detect_native, has_native_names, translate_host_errors
from .fill import fill
from .prediction import UNREAD_MARKERS, apply_markers

_BESIDE = re.compile(r"cc_projection\.|conditioner\.conditioners\.(?:seconds_|prompt\.padding)|edm_")
"""Weights outside the diffusion model's prefix that the host builds into a MODEL."""


@dataclass(frozen=True)
class Built:
    patcher: Patcher
    unused: dict[str, tuple[int, ...]]
    """The shapes of the tensors that the model has no place for."""
    used_beside: set[str]
    """The tensors outside the model's prefix that it took."""
    notes: list[str]


def build_model(weights: StoredComponent, dtype: torch.dtype | None, progress: Progress) -> Built:
    """`weights` is under ComfyUI's names where its family has a table."""
    device = comfy.model_management.get_torch_device()
    weights, changes = runnable(weights)
    for tensor in weights.tensors.values():
        if dtype is None and (codec := stored_codec(tensor)):
            session.require_codec(codec, weights.label)
    beside = {name: own.load() for name, own in weights.others.items() if _BESIDE.match(name) or own.spec.nbytes <= 64}
    detected = None
    if not weights.is_gguf_quantized or has_native_names(weights, beside):
        made = plan(weights, {}, _policy(weights, dtype, device, keep_quantized=True))
        tensors, converted = read_tensors(made, views.is_dynamic(device), progress)
        detected = detect_native(tensors, beside, weights.metadata)
    if detected is None:
        # The host's maps would drop scales, and they write to the tensors that they are given.
        made = plan(weights, {}, _policy(weights, dtype, device, keep_quantized=False))
        tensors, converted = read_tensors(made, False, progress)
        tensors = {name: tensor.clone() if lazy.is_read_only(tensor) else tensor for name, tensor in tensors.items()}
        detected = detect_diffusers(tensors, weights.label)
    # The host may rename tensors, so a quantized weight is found again by its `comfy_quant` tensor.
    quantized = {id(tensors[step.part_name(OPTIONS)]): _result(step, tensors) for step in made.steps if step.codec}
    notes, options = [whereabouts(made.tasks, tensors, session.use_mmap())], views.disk_options(tensors)
    if weights.is_gguf_quantized:
        notes = [converted[0]]
    # Held until they are found again, so that no other tensor takes an id.
    from_gguf = {id(t := tensors[s.name]): (t, s.source) for s in made.steps if is_gguf_quantized(s.source)}
    del tensors
    built, compute = _choose_dtypes(detected, dtype, device)
    model = _unfilled_model(detected, weights.prefix, beside)
    stock_type = model.model_type
    given = detected.config.process_unet_state_dict(detected.tensors)
    originals = {PREFIX + key: from_gguf[id(tensor)][1] for key, tensor in given.items() if id(tensor) in from_gguf}
    left = fill(model.diffusion_model, given, quantized, built, compute, weights.label, weights.checkpoint.is_gguf)
    given = detected.unused | left
    taken = {*apply_markers(model, {*beside, *weights.tensors}), *filter(_BESIDE.match, (*beside, *given))}
    taken -= {name for name in taken if name.startswith("cc_") and not hasattr(model, "cc_projection")}
    unused = {name: tuple(tensor.shape) for name, tensor in given.items() if name not in taken}
    notes += [UNREAD_MARKERS] if model.model_type != stock_type else []
    check_unused(unused, dict(model.diffusion_model.named_modules()), weights)
    notes[0] = f"{type(detected.config).__name__}, computing in {text.dtype_name(compute)}; {notes[0]}"
    del detected, given, left, from_gguf  # so that a weight which is replaced below is freed

    if device.type != "cpu" and (rounded := dtypes.spare_wide_layers(model.diffusion_model, compute)):
        notes.append(f"{text.count(rounded, 'large 16-bit weight')} held in FP8 on the device, as by stock's loader")
    offload_device = comfy.model_management.unet_offload_device()
    patcher = over_views(comfy.model_patcher.CoreModelPatcher(model, device, offload_device, **options))
    multiply_exactly(patcher)
    gguf_originals.remember(patcher, originals)
    patcher.set_attachments(DEQUANTIZED, sum(has_scales(step.source) and not step.codec for step in made.steps))
    notes += downcast(patcher, "auto", progress)
    return Built(patcher, unused, taken, [*notes, *changes, *made.notes, *converted[1:]])


def _unfilled_model(detected: Detected, prefix: str, beside: dict[str, torch.Tensor]) -> Any:
    tensors = {prefix + name: tensor for name, tensor in detected.tensors.items()} | detected.unused | beside
    with Unallocated(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*to a meta parameter")
        model = translate_host_errors(detected.config.get_model, dict(tensors), prefix)
    # A few models load small networks beside the diffusion model as they are built, and those need memory.
    if any(tensor.is_meta for name, tensor in model.named_parameters() if not name.startswith(PREFIX)):
        return translate_host_errors(detected.config.get_model, dict(tensors), prefix)
    return model


def _result(step: Step, tensors: dict[str, torch.Tensor]) -> QuantizedWeight:
    """The quantized weight that a step has left in `tensors`: its source, unless it was fused from several."""
    if isinstance(step.source, QuantizedWeight):
        return step.source
    assert step.codec is not None
    parts = {suffix: lazy.wrap(tensors[step.part_name(suffix)], step.source.label) for suffix in step.parts()}
    return QuantizedWeight(step.name, step.codec, step.source.spec, parts, step.options)


def read_tensors(made: Plan, dynamic: bool, progress: Progress) -> tuple[dict[str, torch.Tensor], list[str]]:
    """With the lines of a report for a GGUF. Its conversion always goes to the cache, and so outlasts a restart."""
    if not any(is_gguf_quantized(step.source) for step in made.steps):
        storage = "auto" if session.use_mmap() else "ram"
        return store_plan(made, storage, session.cache(dynamic), Executor("cpu"), progress)[1].tensors, []
    stored = store_plan(made, "disk", session.cache(dynamic), session.executor(), progress)[1]
    return stored.tensors, [f"the converted weights are {stored.where}", *made.gguf_error(stored.errors)]


def downcast(patcher: Patcher, storage: str, progress: Progress | None) -> list[str]:
    """Convert the weights that a GPU holds in fewer bytes, unless dynamic VRAM does so as it uploads them."""
    if patcher.is_dynamic() or patcher.load_device.type == "cpu":
        return []
    tensors, held = {}, {}
    for key, module, name, tensor in owned(patcher.model.diffusion_model):
        dtype = dtypes.held_dtype(module, name)
        # In a quantized model few are left, and the host sets VRAM aside for casting any that is in another dtype.
        if dtype.itemsize < tensor.dtype.itemsize or (dtype != tensor.dtype and takes_quantized(module)):
            tensors[key], held[key] = lazy.wrap(tensor, "This model"), dtype
    made = plan(Component("This model", tensors), {}, Policy(dtypes=held))
    _, stored = store_plan(made, storage, session.cache(), Executor("cpu"), progress)
    for key, tensor in stored.tensors.items():
        put(*owner(patcher, PREFIX + key), tensor)
    patcher.size, size = 0, text.size(sum(step.spec.nbytes for step in made.steps))
    return [f"{size} of weights converted to the dtype that the GPU holds, {stored.where}"] if tensors else []


def _policy(weights: Component, asked: torch.dtype | None, device: torch.device, keep_quantized: bool) -> Policy:
    """Dequantizing gives values that the file's dtype cannot hold, so they stay exact where the host is."""
    exact = torch.float32 if comfy.model_management.unet_dtype() == torch.float32 else None
    own = {}
    for name, tensor in weights.tensors.items():
        first = pieces(tensor)[0]
        stored = first.parts.values() if isinstance(first, QuantizedWeight) else [tensor]
        if not all(session.can_hold(part.spec.dtype, device) for part in stored):
            own[name] = asked or torch.bfloat16
        elif has_scales(tensor) and (asked or not (keep_quantized and is_quantized(tensor))):
            own[name] = asked or exact or tensor.spec.dtype
    return Policy(dtype=asked, dtypes=own, gguf=session.described(device) if keep_quantized and not asked else None)


def _choose_dtypes(
    detected: Detected, asked: torch.dtype | None, device: torch.device
) -> tuple[torch.dtype, torch.dtype]:
    """The dtype to build the model in, and to compute in. Both are stock's, but a CPU keeps the files' dtype."""
    config, management = detected.config, comfy.model_management
    supported, quantized = list(config.supported_inference_dtypes), config.quant_config is not None
    counts: Counter[torch.dtype] = Counter()
    for tensor in detected.tensors.values():
        if is_wide_float(tensor.dtype) or (tensor.dtype.is_floating_point and not quantized):
            counts[tensor.dtype] += tensor.numel()
    stored = counts.most_common(1)[0][0] if counts else torch.float32
    values = sum(tensor.numel() for tensor in detected.tensors.values())
    stock = asked or management.unet_dtype(device, values, supported, None if quantized else stored)
    cast = management.unet_manual_cast(None if quantized else stock, device, supported)
    if device.type == "cpu":
        compute = cast or stock
        config.set_inference_dtype(stored, None if stored == compute and not quantized else compute)
        return stored, compute
    config.set_inference_dtype(stock, cast, device=device)
    return stock, config.manual_cast_dtype or stock
