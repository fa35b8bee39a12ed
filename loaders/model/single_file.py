"""A baked single file, so that ComfyUI's own loaders read it as ours do."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from ..checkpoint.lazy import HeldTensor
from ..common import WeightliftError
from ..families import unet
from ..families.companions import is_text_encoder, text_encoder_names, unquantized_encoder
from ..families.named_only import SDXL
from ..families.table import Layout
from ..quant.weight import has_scales
from .pipeline import V_PREDICTION, ZERO_TERMINAL_SNR
from .stored import StoredComponent
from .tokenizer import tokenizer_tensors

# Matrices that ComfyUI's models hold as they are in the file, or take apart as they load.
_NOT_LAYERS = re.compile(
    r"\.(?:moe|ff_i)\.gate\.|(?:^|\.)(?:timestep_features|cond_type_embedding|cc_projection|motion_encoder)\."
    r"|^label_emb\.weight|^conditioner\.|pixel_blocks\.[0-9]+\.adaLN_modulation\."
)
# It converts diffusers' names for the models that have one of these, and drops the scales as it does.
_CONVERTED = (
    ("joint_transformer_blocks.0.attn.add_k_proj.weight",),
    ("adaln_single.emb.timestep_embedder.linear_1.bias", "pos_embed.proj.bias"),
    ("transformer_blocks.0.attn.add_q_proj.weight", "pos_embed.proj.weight"),
    ("x_embedder.weight", "transformer_blocks.0.attn.to_q.weight"),
    ("noise_refiner.0.attention.norm_k.weight",),
    ("conv_in.weight", "down_blocks.1.attentions.0.transformer_blocks.0.attn2.to_k.weight"),
    ("conv_in.weight", "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_k.weight"),
)


def stock_names(model: StoredComponent, layout: Layout | None, quantizes: bool) -> dict[str, str]:
    """New names for a model without a table, where ComfyUI would misread it under those that it has."""
    if model.has_table or layout == "diffusers":
        return {}
    if model.family is None:
        has_words = any(name.endswith(("token_embedding.weight", "embed_tokens.weight")) for name in model.tensors)
        return text_encoder_names(model.tensors) if has_words else {}
    has_markers = V_PREDICTION in model.tensors or ZERO_TERMINAL_SNR in model.tensors
    needed = layout or quantizes or has_markers or any(map(has_scales, model.tensors.values()))
    names = unet.comfy_names(model.tensors) if model.family.is_unet and needed else {}
    if not names or not model.tensors.keys() - names.keys() <= {V_PREDICTION, ZERO_TERMINAL_SNR}:
        return {}
    return names


def for_stock(model: StoredComponent, names: Mapping[str, str]) -> StoredComponent:
    """The model with what must not be quantized marked, given its new `names`, and with a tokenizer that it needs."""
    shapes = {names.get(name, name): shape for name, shape in model.shapes.items()}
    is_converted = any(all(name in shapes for name in group) for group in _CONVERTED)
    if is_converted and V_PREDICTION in shapes:
        raise WeightliftError(
            f"{model.label} is a v-prediction model, and ComfyUI's own loader would not see that in a single file "
            "with diffusers' names. Bake it without --layout, or into a folder, with --max-shard-size."
        )
    reasons = never_quantized(shapes)
    if is_converted:
        reasons = dict.fromkeys(shapes, "ComfyUI's own loader drops the scales of a model in diffusers' names")
    model = replace(
        model, never_quantized={old: reasons[new] for old in model.tensors if (new := names.get(old, old)) in reasons}
    )
    model = with_tokenizer(model, shapes)
    if V_PREDICTION in shapes and model.family is not SDXL:
        model = model.with_notes("ComfyUI's own loader reads that only for SDXL: after it, add ModelSamplingDiscrete")
    renamed = any(old != new for old, new in names.items())
    return model.with_notes("it gets ComfyUI's names, which that program's own loader needs") if renamed else model


def with_tokenizer(model: StoredComponent, names: Collection[str]) -> StoredComponent:
    """`names` are those that it will be written under."""
    tensors = tokenizer_tensors(model.checkpoint, names) if is_text_encoder(names) else {}
    return replace(
        model, tensors={**model.tensors, **{name: HeldTensor(t, model.label) for name, t in tensors.items()}}
    )


def never_quantized(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """The weights in ComfyUI's names whose quantized data its own loader would take for their values, and why."""
    if encoder := unquantized_encoder(shapes):
        reason = f"ComfyUI's own loader cannot read {encoder[0]} quantized"
        return {name: reason for name in shapes if name.startswith(encoder[1])}
    return {name: "ComfyUI's own loader cannot read them quantized" for name in shapes if _NOT_LAYERS.search(name)}
