"""CLIP and VAE objects, built by the host's loaders from our tensors and checked for completeness."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import comfy.sd
import torch

from ...loaders.checkpoint.lazy import LazyTensor
from ...loaders.checkpoint.mapping import Checkpoint
from ...loaders.common import Progress, WeightliftError, text
from ...loaders.families.companions import needs_sentencepiece, text_encoder_names, vae_names
from ...loaders.model.runnable import runnable
from ...loaders.model.stored import StoredComponent, missing_error
from ...loaders.model.tokenizer import SENTENCEPIECE, sentencepiece_model
from ...loaders.plan import Policy, plan
from . import folders, session, views
from .build import read_tensors
from .derive import adopt
from .encoder_files import to_dequantize
from .load_tracker import LoadTracker

# Parameters that many encoders' files lack, and that encoding does not need.
_OPTIONAL = re.compile(r"logit_scale|text_projection\.weight|lm_head")
_REMEDY = "Check its type, or use the file that is published for ComfyUI."


class UnknownPartError(WeightliftError):
    """The files are whole, but the host has no model that they fit."""


def load_clip(checkpoints: Sequence[Checkpoint], kind: str, progress: Progress, notes: list[str] | None = None) -> Any:
    """`notes` gets a line for each change that the stored weights needed."""
    label = " + ".join(checkpoint.label for checkpoint in checkpoints)
    dynamic = views.is_dynamic(comfy.model_management.text_encoder_device())
    parts = [_encoder_tensors(checkpoint, dynamic, progress, notes) for checkpoint in checkpoints]
    clip_type = getattr(comfy.sd.CLIPType, kind.upper(), comfy.sd.CLIPType.STABLE_DIFFUSION)
    # The host writes into its options, so its default ones would carry one encoder's settings over to the next.
    return _checked(
        lambda: comfy.sd.load_text_encoder_state_dicts(parts, folders.embeddings(), clip_type, model_options={}),
        (tensor for part in parts for tensor in part.values()),
        f"{label} (as type {kind})",
    )


def load_vae(checkpoint: Checkpoint) -> Any:
    tensors = {ours: checkpoint.lazy[name].load() for name, ours in vae_names(checkpoint).items()}
    return _checked(lambda: comfy.sd.VAE(sd=tensors, metadata=checkpoint.metadata), tensors.values(), checkpoint.label)


def load_bundled(stored: Mapping[str, LazyTensor], metadata: dict[str, str], label: str, part: str) -> Any:
    """The `clip` or the `vae` of a full checkpoint."""
    tensors = {name: tensor.load() for name, tensor in stored.items()}

    def load() -> Any:
        wanted = {"output_vae": part == "vae", "output_clip": part == "clip", "output_model": False}
        loaded = comfy.sd.load_state_dict_guess_config(
            tensors, embedding_directory=folders.embeddings(), te_model_options={}, metadata=dict(metadata), **wanted
        )
        return loaded[1 if part == "clip" else 2]

    return _checked(load, tensors.values(), f"{label} (its {part.upper()})")


def _encoder_tensors(
    checkpoint: Checkpoint, dynamic: bool, progress: Progress, notes: list[str] | None
) -> dict[str, torch.Tensor]:
    weights = StoredComponent.of(checkpoint, unwrap=True)
    weights.check_is_model()
    if weights.family:
        raise WeightliftError(
            f"{checkpoint.label} is a {weights.family.title} model, not a text encoder. Use Load Sharded Checkpoint."
        )
    weights, changes = runnable(weights)
    if notes is not None:
        notes += changes
    names = text_encoder_names(weights.tensors)
    renamed = replace(weights, tensors={names[name]: tensor for name, tensor in weights.tensors.items()})
    made = plan(renamed, {}, Policy(dtypes=to_dequantize(renamed.tensors)))
    for codec in {step.codec for step in made.steps if step.codec}:
        session.require_codec(codec, checkpoint.label)
    tensors = read_tensors(made, dynamic, progress)
    # ComfyUI's own files carry the SentencePiece model as a tensor; a pipeline keeps it beside the encoder.
    found = checkpoint.shard_set
    assert found is not None
    needed = SENTENCEPIECE not in tensors and needs_sentencepiece(tensors)
    if needed and (model := sentencepiece_model(found.folder, found.pipeline)):
        tensors[SENTENCEPIECE] = torch.frombuffer(bytearray(model), dtype=torch.uint8)
    return tensors


def _checked(load: Callable[[], Any], sources: Iterable[torch.Tensor], label: str) -> Any:
    tracker = LoadTracker(sources)
    try:
        with tracker:
            part = load()
    except (torch.cuda.OutOfMemoryError, MemoryError):
        raise
    except Exception as error:  # the host's loaders fail in many ways on a model that they do not know
        cause = text.printable(" ".join(str(error).split()))
        raise UnknownPartError(f"{label} is not one that this ComfyUI can build ({cause}). {_REMEDY}") from None
    patcher = getattr(part, "patcher", None)
    missing = [name for name in tracker.unfilled(patcher.model) if not _OPTIONAL.search(name)] if patcher else []
    if patcher is None or 2 * len(missing) > len(list(patcher.model.parameters())):
        lacking = f" (it would need {text.some(missing, 1)})" if missing else ""
        raise UnknownPartError(f"{label} is not one that this ComfyUI knows{lacking}. {_REMEDY}")
    if missing:
        raise missing_error(label, missing)
    adopt(patcher)
    return part
