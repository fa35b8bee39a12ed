"""What a diffusers pipeline keeps beside a diffusion model, and ComfyUI has in it."""

from dataclasses import replace

import torch

from ..checkpoint import safe_json
from ..checkpoint.discover import SCHEDULER_JSON, ShardSet, find_set
from ..checkpoint.filters import KeyFilter
from ..checkpoint.grouping import is_index, is_weights
from ..checkpoint.lazy import HeldTensor, LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.provenance import SAMPLING
from ..common import WeightliftError, text
from ..families import modules_of
from ..families.table import split_suffix
from .stored import StoredComponent

V_PREDICTION, ZERO_TERMINAL_SNR = "v_pred", "ztsnr"
"""The empty tensors by which ComfyUI's files give those settings."""
_TITLES = {V_PREDICTION: "v_prediction", ZERO_TERMINAL_SNR: "zero terminal SNR"}


def second_folder_tensors(model: StoredComponent) -> list[str]:
    """The model's tensors that diffusers would keep in its second folder."""
    if model.family is None or model.family.second_folder is None:
        return []
    matches, prefix = (
        model.family.find_all(modules_of(model.tensors), model.layout),
        f"{model.family.second_folder.name}.",
    )
    inside = {module for module, match in matches.items() if match.names("diffusers")[0].startswith(prefix)}
    return [name for name in model.tensors if split_suffix(name)[0] in inside]


def lacks_second_folder(model: StoredComponent) -> bool:
    return bool(model.family and model.family.second_folder) and not second_folder_tensors(model)


def with_second_folder(model: StoredComponent, mmap: bool) -> StoredComponent:
    """The model with the part that its pipeline keeps in another folder, if it needs that and it is there."""
    family, found = model.family, model.checkpoint.shard_set
    if family is None or family.second_folder is None or found is None or not lacks_second_folder(model):
        return model
    name = family.second_folder.name
    if (folder := found.beside(name)) is None:
        return model
    part = StoredComponent.of(Checkpoint(find_set(folder, found.variant, strict=False), mmap=mmap))
    tensors = {f"{name}.{key}": tensor for key, tensor in part.tensors.items()}
    # ComfyUI has these in its text encoder.
    projections = [key for key in tensors if split_suffix(key)[0].endswith("text_proj_in")]
    whole = replace(
        model,
        tensors={**model.tensors, **{key: tensor for key, tensor in tensors.items() if key not in projections}},
        config=model.config | {name: part.config},
        files=(*model.files, *part.files),
    ).with_notes(f"with its {family.second_folder.title} from {part.label}", *part.notes)
    note = f"left out, since ComfyUI takes the text projection with the text encoder: {text.some(projections)}"
    return whole.with_notes(note) if projections else whole


def check_second_folder(model: StoredComponent) -> None:
    if model.family and model.family.second_folder and lacks_second_folder(model):
        name, title = model.family.second_folder
        raise WeightliftError(
            f"{model.label} is only the transformer of {model.family.title} or a relative: it lacks the {title}, which "
            f"diffusers keeps in the pipeline's `{name}` folder. Put that folder beside `transformer`, or use the "
            "single file that is published for ComfyUI. `bake --layout diffusers` writes the transformer alone."
        )


def with_scheduler_settings(model: StoredComponent) -> StoredComponent:
    """A UNet with ComfyUI's markers for what its pipeline's scheduler or its header says about its predictions."""
    settings = _sampling_settings(model)
    if unknown := sorted(settings - _TITLES.keys()):
        raise WeightliftError(
            f"{model.label}: its scheduler's prediction_type is '{text.printable(unknown[0])}', which ComfyUI's files "
            "cannot say. Set that with ModelSamplingDiscrete, and load the model with ComfyUI's own loader."
        )
    return with_markers(model)


def with_markers(model: StoredComponent, in_header: bool = False) -> StoredComponent:
    """The same without a refusal. With `in_header` the model keeps its names, and only this pack follows them."""
    settings = _sampling_settings(model)
    if not settings:
        return model
    known = [name for name in _TITLES if name in settings]
    listed = " and ".join(_TITLES.get(name) or text.printable(name) for name in sorted(settings))
    model = model.with_notes(f"its scheduler's config gives {listed}")
    if in_header:
        return replace(model, metadata=model.metadata | {SAMPLING: ",".join(sorted(settings))})
    markers: dict[str, LazyTensor] = {name: HeldTensor(torch.empty(0), model.label) for name in known}
    metadata = {key: value for key, value in model.metadata.items() if key != SAMPLING}
    return replace(model, tensors={**model.tensors, **markers}, metadata=metadata)


def _sampling_settings(model: StoredComponent) -> set[str]:
    """The markers' names, and any type of prediction that has no marker."""
    found = model.checkpoint.shard_set
    path = found.beside(SCHEDULER_JSON) if found and model.family and not model.has_table else None
    if path is None:
        return set(filter(None, model.metadata.get(SAMPLING, "").split(",")))
    config = safe_json.read_object(path)
    prediction = str(config.get("prediction_type") or "epsilon").replace("v_prediction", V_PREDICTION)
    settings = {prediction, *([ZERO_TERMINAL_SNR] if config.get("rescale_betas_zero_snr") else [])}
    return settings - {"epsilon", "flow_prediction"}


def pipeline_part(found: ShardSet, keys: KeyFilter, mmap: bool, name: str) -> Checkpoint | None:
    """A pipeline's text encoder or VAE. Its keys start with its folder's name, so a filter can leave it out."""
    assert found.pipeline is not None
    folder = found.pipeline / name
    has_weights = folder.is_dir() and any(is_weights(p.name) or is_index(p.name) for p in folder.iterdir())
    wanted = has_weights and keys.keeps(f"{name}.")
    return Checkpoint(find_set(folder, found.variant, strict=False), mmap=mmap) if wanted else None
