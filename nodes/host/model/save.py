"""Write a MODEL or a CLIP to files, with its pending patches and its sidecars merged in."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from ....loaders.checkpoint.lazy import HeldTensor, LazyTensor
from ....loaders.checkpoint.provenance import header_metadata
from ....loaders.common import WeightliftError
from ....loaders.execute.files import Destination, write_plan
from ....loaders.families.companions import saved_encoder_names
from ....loaders.lora.patch import Patches
from ....loaders.model.component import Component
from ....loaders.model.runnable import runnable
from ....loaders.model.source import Source
from ....loaders.plan import Plan, Policy, Step, plan
from ....loaders.quant.unmarked import check_not_assumed
from ....loaders.quant.weight import runs_fast, stored_codec
from .. import session
from ..contract import Patcher
from ..load.encoders import to_dequantize
from ..load.prediction import markers_of
from ..lora.sidecars import check_constant, patches_of
from ..lora.stock import from_host
from . import gguf_originals, layers
from .source import CHANGED_CLIP, FORMAT, LORA_DIGESTS, LORAS, source_of
from .tree import OUR_INJECTION, check_ordinary

Tensors = Mapping[str, LazyTensor]


def save_model(patcher: Patcher, destination: Destination, with_clip: bool) -> list[str]:
    """`with_clip` says that the text encoders are saved apart."""
    source = source_of(patcher)
    check_not_assumed(source.assumed_packing, source.name or "This model")
    component, patches = _with_patches(patcher, layers.PREFIX)
    component, changes = runnable(component)
    made = _planned(component, _from_gguf(patcher, layers.PREFIX, component, patches), patches, {})
    markers = [Step(name, HeldTensor(marker, component.label)) for name, marker in markers_of(patcher).items()]
    # The host reads settings from the header for some families, and may for any that has no table here.
    if component.family is None or component.family.settings:
        source = source.with_settings(patcher.model.model_config.unet_config)
    others, notes = source.others_to_save(with_clip or CHANGED_CLIP in patcher.attachments)
    steps = [*made.steps, *markers]
    if others:  # Load Diffusion Model looks for the markers under the prefix, and Load Checkpoint outside it
        steps = [*(replace(step, name=source.prefix + step.name) for step in steps), *markers]
        steps += [Step(name, tensor) for name, tensor in others.items()]
    return _write(patcher, Plan(steps, [*changes, *made.notes, *notes]), destination, source)


def save_clip(clip: Any, destination_of: Callable[[str], Destination]) -> list[str]:
    """Write each of a CLIP's encoders as stock's loaders take it, and any weights outside them to one more file."""
    patcher = clip.patcher
    component, patches = _with_patches(patcher, "")
    (component, lines), source = runnable(component), Source(source_of(patcher).name)
    originals = _from_gguf(patcher, "", component, patches)
    encoders = [name for name, child in patcher.model.named_children() if hasattr(child, "transformer")]
    prefixes = {f"{name}.transformer.": name for name in encoders}
    outside = [key for key in component.tensors if key.partition(".")[0] not in encoders]
    groups = {
        name: {k.removeprefix(p): k for k in component.tensors if k.startswith(p)} for p, name in prefixes.items()
    }
    for encoder, keys in (groups | ({"projection": {key: key for key in outside}} if outside else {})).items():
        keys = {stored: keys[name] for name, stored in saved_encoder_names(list(keys)).items()}
        tensors = {name: component.tensors[key] for name, key in keys.items()}
        own, plain = {name: patches[key] for name, key in keys.items()}, to_dequantize(tensors, if_unknown=True)
        exact = {name: originals[key] for name, key in keys.items() if key in originals}
        made = _planned(Component(component.label, tensors), exact, own, plain)
        has_tokenizer = encoder in encoders and not encoder.startswith("clip_")
        tokenizer = getattr(clip.tokenizer, encoder, clip.tokenizer).state_dict() if has_tokenizer else {}
        steps = [*made.steps, *(Step(name, HeldTensor(t, component.label)) for name, t in tokenizer.items())]
        notes = [f"ComfyUI cannot load a quantized {encoder}, so it is saved dequantized"] if plain else made.notes
        lines += _write(patcher, Plan(steps, notes), destination_of(encoder), source)
    return lines


def _from_gguf(patcher: Patcher, prefix: str, component: Component, patches: Mapping[str, Patches]) -> Tensors:
    """A GGUF's own values for the weights that LoRAs are merged into."""
    restored, names = gguf_originals.restored(patcher, prefix, component, [name for name in patches if patches[name]])
    return {name: restored.tensors[name] for name in names}


def _planned(
    component: Component, originals: Tensors, patches: Mapping[str, Patches], dtypes: Mapping[str, torch.dtype]
) -> Plan:
    """Each of the `originals` is merged and then rounded, once, to what the model has in its place."""
    present = {name: component.tensors[name] for name in originals if name not in dtypes}
    codecs = {name: codec for name, tensor in present.items() if (codec := stored_codec(tensor))}
    wide = {name: tensor.spec.dtype for name, tensor in present.items() if name not in codecs}
    fast = {name for name in codecs if runs_fast(present[name])}
    policy = Policy(dtypes={**wide, **dtypes}, codecs=codecs, fast=fast)
    return plan(replace(component, tensors={**component.tensors, **originals}), patches, policy)


def check_savable(patcher: Patcher, prefix: str) -> None:
    check_constant(patcher)
    if foreign := [name for name in patcher.injections if name != OUR_INJECTION]:
        raise WeightliftError(
            f"This model has {foreign[0]}, which is no part of its weights and would be lost. "
            "Move the node that added it to after this one, or remove it."
        )
    for key, _, _, tensor in layers.owned(patcher.model.get_submodule(prefix.removesuffix("."))):
        check_ordinary(key, tensor)


def _with_patches(patcher: Patcher, prefix: str) -> tuple[Component, dict[str, Patches]]:
    check_savable(patcher, prefix)
    component, sidecars, patches = layers.component(patcher, prefix), patches_of(patcher), dict[str, Patches]()
    for name, shape in component.shapes.items():
        key = prefix + name
        patches[name] = [*from_host(key, patcher.patches.get(key, []), shape), *sidecars.get(key, ())]
    return component, patches


def _write(patcher: Patcher, made: Plan, destination: Destination, source: Source) -> list[str]:
    attached = patcher.attachments
    recipe = {"source": source.name, "loras": list(attached.get(LORAS, ()))}
    recipe |= {"format": made.format_written(attached.get(FORMAT)), **source.facts}
    metadata = header_metadata(recipe, source.metadata, attached.get(LORA_DIGESTS), session.keeps_metadata_out())
    return write_plan(made, destination, lambda _: metadata, session.executor(), session.progress_bar())[1]
