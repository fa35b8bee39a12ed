"""Why a whole checkpoint does not fit any of ComfyUI's models, and what can help."""

import re
from collections.abc import Collection, Mapping, Sequence

from ..checkpoint.filters import KeyFilter
from ..common import WeightliftError, text
from ..families.blocks import block_of
from ..families.names import is_adapter_key, weights_among
from ..families.table import split_suffix
from .for_comfy import is_foreign_layout
from .pipeline import check_second_folder
from .stored import StoredComponent, missing_error

_OTHER_KINDS = (
    (
        r"^(?:text_model|encoder\.block|model\.layers|model\.embed_tokens|shared)\.",
        "a text encoder",
        "Load Sharded Text Encoder",
    ),
    (r"^(?:control_model|zero_convs|input_hint_block|controlnet_\w+)\.", "a ControlNet", "Load ControlNet Model"),
    (r"^vision_model\.", "an image encoder", "Load CLIP Vision"),
)
_FUSED = (("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj"))
_TIMESTEP = re.compile(r"(?i)time|t_embed|t_block|tmlp|adaln|modulation|sigma")


class ModelMismatchError(Exception):
    """ComfyUI knows no such model, or the one that it builds needs other tensors. `explain` makes the error."""

    def __init__(
        self, cause: str = "", missing: Sequence[str] = (), spare: Mapping[str, tuple[int, ...]] | None = None
    ) -> None:
        self.cause, self.missing, self.spare = cause, missing, weights_among(spare or {})


def explain(mismatch: ModelMismatchError, weights: StoredComponent) -> WeightliftError:
    label, family = weights.label, weights.family
    check_second_folder(weights)
    for pattern, kind, node in _OTHER_KINDS if family is None else ():
        if any(re.match(pattern, name) for name in weights.tensors):
            return WeightliftError(f"{label} is {kind}, not a diffusion model. Use {node}.")
    if is_foreign_layout(weights) and (mismatch.spare or len(mismatch.missing) != 1):
        kind = text.printable(weights.config.get("_class_name", "no class is named"))
        return WeightliftError(
            f"{label} is in diffusers' layout ({kind}), which neither Weightlift nor this ComfyUI can convert for "
            "that model. Use the single file that is published for ComfyUI."
        )
    if mismatch.missing and not mismatch.spare and not mismatch.cause and not _is_variant(mismatch.missing, weights):
        return missing_error(label, list(mismatch.missing))
    if mismatch.missing or mismatch.cause:
        needs = f"it lacks {text.some(mismatch.missing)}" if mismatch.missing else mismatch.cause
        has = f", and has {text.some(mismatch.spare, 2)}" if mismatch.spare else ""
        return WeightliftError(f"{label} does not fit ComfyUI's model: {needs}{has}. {_remedy(weights)}")
    if family and weights.has_table and not weights.unknown_weights():
        version = f" to {family.host_version} or later" if family.host_version else ""
        return WeightliftError(f"{label} is {family.title}, which this ComfyUI does not have. Update ComfyUI{version}.")
    newer = "If it is a new one, update ComfyUI. " if any(map(_TIMESTEP.search, weights.tensors)) else ""
    return WeightliftError(
        f"{label} is not a diffusion model that this ComfyUI knows (it has {text.some(weights.tensors, 2)}). "
        f"{newer}Check that this is the whole model and not a part of it."
    )


def check_fused_parts(tensors: Mapping[str, object], label: str) -> None:
    """ComfyUI would fuse what is there and leave the other rows uninitialised."""
    siblings = {
        name.replace(f".{part}.", f".{other}.")
        for name in tensors
        for parts in _FUSED
        for part in parts
        if f".{part}." in name
        for other in parts
    }
    if missing := sorted(siblings - tensors.keys()):
        raise missing_error(label, missing)


def check_unused(unused: Collection[str], paths: Collection[str], weights: StoredComponent) -> None:
    """ComfyUI sizes its model, whose modules are `paths`, by what it finds; so a lost tensor can leave others over."""
    for name in unused:
        block, module = block_of(name), split_suffix(name)[0]
        beyond = block is not None and block not in paths and block.rpartition(".")[0] in paths
        match = weights.family.find(module, "comfy") if weights.family else None
        known = match is not None and not match.mapping.computed
        if beyond or (name.endswith("weight_scale") and name.rpartition(".")[0] in paths):
            raise WeightliftError(
                f"{weights.label} is incomplete: ComfyUI builds a smaller model from it, with no place for "
                f"{text.some(unused)}. Check that all of its files are here, and of one model."
            )
        if known:
            raise WeightliftError(
                f"{weights.label} is incomplete, or newer than this ComfyUI, which builds a smaller model from it with "
                f"no place for {text.some(unused)}. Check that all of its files are here; if they are, update ComfyUI."
            )


def left_out(
    weights: StoredComponent, unused: Mapping[str, tuple[int, ...]], used: tuple[str, ...], keys: KeyFilter, kind: str
) -> list[str]:
    """Name what a model of this `kind` does not use, and refuse to go without anything that would change its output.

    `unused` has the shapes of the tensors that it has no place for, and `used` the prefixes of the other outputs.
    """
    dropped = [name for name in weights.tensors if not keys.keeps(weights.prefix + name)]
    if needed := [name for name in dropped if name not in unused]:
        raise WeightliftError(
            f"{weights.label}: the key filters leave out {text.count(len(needed), 'weight')} that the model needs "
            f"({text.some(needed)}). Change include_keys or exclude_keys."
        )
    kept = {name: shape for name, shape in unused.items() if keys.keeps(weights.prefix + name)}
    if names := weights_among(kept):
        raise _unused_weights_error(names, kind, weights)
    rest = sorted({name.partition(".")[0] for name in weights.kept_others(keys) if not name.startswith(used)})
    lines = [f"{text.count(len(kept), 'tensor')} that ComfyUI's model does not use: {text.some(kept)}"] if kept else []
    return lines + ([f"also in the file, and no part of these outputs: {text.some(rest, 8)}"] if rest else [])


def _unused_weights_error(names: list[str], kind: str, weights: StoredComponent) -> WeightliftError:
    if any(map(is_adapter_key, names)):
        remedy = "They are a LoRA that was saved with the model and not merged into it."
    elif weights.stored_layout == "diffusers" or is_foreign_layout(weights):
        remedy = "It is a relative that cannot be converted from diffusers' layout: use the file published for ComfyUI."
    else:
        remedy = "It is a relative that this ComfyUI does not have: update ComfyUI, or use its makers' nodes."
    return WeightliftError(
        f"{weights.label} has {text.count(len(names), 'weight')} that ComfyUI's {kind} would run without "
        f"({text.some(names)}). {remedy} To load it without them all the same, name them in exclude_keys."
    )


def _remedy(weights: StoredComponent) -> str:
    if weights.family and weights.family.needs_settings and "config" not in weights.metadata:
        return "Its header has lost the config that gives its sizes: use a file that has it."
    return (
        "It may be a part of a model, or of a variant that is newer than this ComfyUI. Check that all its files are "
        "of one model and are here; if they are, update ComfyUI."
    )


def _is_variant(missing: Sequence[str], weights: StoredComponent) -> bool:
    """Files lose tensors here and there. A variant lacks one in all blocks of a list, or has a config for fewer."""

    def kind(name: str, block: str) -> tuple[str, str]:
        return block.rpartition(".")[0], name.removeprefix(block)

    blocks = {name: block for name in weights.tensors if (block := block_of(name))}
    kinds, present = {kind(*item) for item in blocks.items()}, set(blocks.values())
    lacking = {name: block for name in missing if (block := block_of(name))}
    has_depth = weights.family is not None and not weights.config.keys().isdisjoint(weights.family.depths.values())
    if has_depth and len(lacking) == len(missing) and present.isdisjoint(lacking.values()):
        return not weights.missing()
    return len({block for name, block in lacking.items() if kind(name, block) not in kinds}) > 1
