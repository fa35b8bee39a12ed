"""Write a MODEL or a CLIP to files, with its pending patches and its sidecars merged in."""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...loaders.checkpoint import safe_json
from ...loaders.checkpoint.lazy import HeldTensor
from ...loaders.checkpoint.provenance import header_metadata
from ...loaders.common import WeightliftError, text
from ...loaders.execute.files import Destination, write_plan
from ...loaders.lora.patch import Patches
from ...loaders.model.component import Component
from ...loaders.model.runnable import runnable
from ...loaders.model.stored import TEXT_ENCODER_PREFIXES
from ...loaders.plan import Plan, Policy, Step, plan
from ...loaders.quant.unmarked import check_not_assumed
from . import layers, session
from .contract import Patcher
from .derive import OUR_INJECTION
from .encoder_files import stored_names, to_dequantize
from .patches import from_host
from .prediction import is_marker, markers_of
from .quantize import FORMAT
from .scheduled import check_constant
from .sidecars import sidecar_patches
from .source import CHANGED_CLIP, LORA_DIGESTS, LORAS, Source, source_of
from .tree import check_ordinary


def save_model(patcher: Patcher, destination: Destination, with_clip: bool) -> list[str]:
    """`with_clip` says that the text encoders are saved apart."""
    source = source_of(patcher)
    check_not_assumed(source.assumed_packing, source.name or "This model")
    component, patches = _with_patches(patcher, layers.PREFIX)
    component, changes = runnable(component)
    made = plan(component, patches, Policy())
    markers = [Step(name, HeldTensor(marker, component.label)) for name, marker in markers_of(patcher).items()]
    # The host reads settings from the header for some families, and may for any that has no table here.
    family, metadata = component.family, dict(source.metadata)
    if family is None or family.settings:
        metadata["config"] = _settings(patcher.model.model_config.unet_config, metadata, component.label)
    others, notes = _others(source, with_clip or CHANGED_CLIP in patcher.attachments)
    steps = [*made.steps, *markers]
    if others:  # Load Diffusion Model looks for the markers under the prefix, and Load Checkpoint outside it
        steps = [*(replace(step, name=source.prefix + step.name) for step in steps), *markers, *others]
    return _write(
        patcher, Plan(steps, [*changes, *made.notes, *notes]), destination, replace(source, metadata=metadata)
    )


def _others(source: Source, clip_differs: bool) -> tuple[list[Step], list[str]]:
    """The rest of a full checkpoint as it is stored, and notes. Its markers may no longer hold."""
    rest = {name: tensor for name, tensor in source.others.items() if not is_marker(name)}
    kept = {name: t for name, t in rest.items() if not (clip_differs and name.startswith(TEXT_ENCODER_PREFIXES))}
    parts = sorted({name.partition(".")[0] for name in kept if "." in name})
    notes = [f"kept from the checkpoint, as stored: {text.some(parts, 8)}"] if parts else []
    if len(kept) < len(rest):
        notes.append("the checkpoint's text encoders are left out: the clip input saves those, with their LoRAs")
    return [Step(name, tensor) for name, tensor in kept.items()], notes


def save_clip(clip: Any, destination_of: Callable[[str], Destination]) -> list[str]:
    """Write each of a CLIP's encoders as stock's loaders take it, and any weights outside them to one more file."""
    patcher = clip.patcher
    component, patches = _with_patches(patcher, "")
    (component, lines), source = runnable(component), Source(source_of(patcher).name)
    encoders = [name for name, child in patcher.model.named_children() if hasattr(child, "transformer")]
    prefixes = {f"{name}.transformer.": name for name in encoders}
    outside = [key for key in component.tensors if key.partition(".")[0] not in encoders]
    groups = {
        name: {k.removeprefix(p): k for k in component.tensors if k.startswith(p)} for p, name in prefixes.items()
    }
    for encoder, keys in (groups | ({"projection": {key: key for key in outside}} if outside else {})).items():
        keys = {stored: keys[name] for name, stored in stored_names(list(keys)).items()}
        tensors = {name: component.tensors[key] for name, key in keys.items()}
        own, plain = {name: patches[key] for name, key in keys.items()}, to_dequantize(tensors, if_unknown=True)
        made = plan(Component(component.label, tensors), own, Policy(dtypes=plain))
        has_tokenizer = encoder in encoders and not encoder.startswith("clip_")
        tokenizer = getattr(clip.tokenizer, encoder, clip.tokenizer).state_dict() if has_tokenizer else {}
        steps = [*made.steps, *(Step(name, HeldTensor(t, component.label)) for name, t in tokenizer.items())]
        notes = [f"ComfyUI cannot load a quantized {encoder}, so it is saved dequantized"] if plain else made.notes
        lines += _write(patcher, Plan(steps, notes), destination_of(encoder), source)
    return lines


def _with_patches(patcher: Patcher, prefix: str) -> tuple[Component, dict[str, Patches]]:
    check_constant(patcher)
    if foreign := [name for name in patcher.injections if name != OUR_INJECTION]:
        raise WeightliftError(
            f"This model has {foreign[0]}, which is no part of its weights and would be lost. "
            "Remove the node that added it."
        )
    for key, _, _, tensor in layers.owned(patcher.model.get_submodule(prefix.removesuffix("."))):
        check_ordinary(key, tensor)
    component, sidecars, patches = layers.component(patcher, prefix), sidecar_patches(patcher), dict[str, Patches]()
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


def _settings(built: dict[str, Any], source: dict[str, str], label: str) -> str:
    """The source's config, with the settings that the model was built with."""
    try:
        config = safe_json.parse_object(source.get("config", "{}"), label)
    except WeightliftError:  # it is not one that the host reads
        return source["config"]
    plain = {
        key: value for key, value in built.items() if isinstance(value, (str, int, float, list, tuple, type(None)))
    }
    return json.dumps(config | {"transformer": plain}, default=str)
