"""diffusers' config.json for a model that came without one.

Sizes come from shapes. The rest comes from the header where ComfyUI reads it there, and is otherwise ComfyUI's
constant. An argument is left out where that constant is also the default of diffusers' class.
"""

from collections.abc import Mapping
from typing import Any

from . import modules_of
from .anima import ANIMA
from .chroma import CHROMA
from .completeness import missing_tensors
from .diffusers_video_configs import VIDEO_CLASSES
from .flux import FLUX
from .flux2 import FLUX_2
from .flux3 import FLUX_3
from .krea2 import KREA_2
from .measures import ATTENTION, HEAD_WIDTH, Arguments, Classes, Measures, NoConfigError, divided, require
from .names import weights_among
from .qwen_image import QWEN_IMAGE, QWEN_IMAGE_21
from .table import Family
from .z_image import Z_IMAGE


def diffusers_config(
    family: Family, shapes: Mapping[str, tuple[int, ...]], settings: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The config with which diffusers computes what ComfyUI does; None if there is none, or it cannot be known.

    `shapes` has diffusers' names. `settings` is the header's, in ComfyUI's names, with the family's flags.
    """
    if family not in _CLASSES or (family.is_relative and family.is_relative(shapes)):
        return None
    second = (f"{family.second_folder.name}.",) if family.second_folder else ()
    own = {name: shape for name, shape in shapes.items() if not name.startswith(second)}
    unknown = any(family.find(module, "diffusers") is None for module in modules_of(weights_among(own)))
    if unknown or missing_tensors(own, family, "diffusers", {}):
        return None
    name, arguments = _CLASSES[family]
    try:
        return {"_class_name": name, **arguments(Measures(own, settings))}
    except NoConfigError:
        return None


def _two_streams(m: Measures) -> Arguments:
    return m.blocks() | {
        "num_single_layers": m.depth("single_transformer_blocks"),
        "in_channels": m.columns("x_embedder"),
        "out_channels": m.rows("proj_out"),
        "joint_attention_dim": m.columns("context_embedder"),
    }


def _flux(m: Measures) -> Arguments:
    return _two_streams(m) | m.guidance()


def _chroma(m: Measures) -> Arguments:
    return _two_streams(m) | {
        "approximator_num_channels": m.columns("distilled_guidance_layer.in_proj"),
        "approximator_hidden_dim": m.rows("distilled_guidance_layer.in_proj"),
        "approximator_layers": m.depth("distilled_guidance_layer.layers"),
    }


def _flux_2(m: Measures) -> Arguments:
    return _two_streams(m) | {
        "timestep_guidance_channels": m.columns("time_guidance_embed.timestep_embedder.linear_1"),
        "mlp_ratio": m.expansion("transformer_blocks.0.ff.linear_out"),
        "guidance_embeds": m.has("time_guidance_embed.guidance_embedder"),
    }


def _flux_3(m: Measures) -> Arguments:
    return {
        "num_attention_heads": m.heads("txt_mode_blocks.0.attn"),
        "num_layers": m.depth("txt_mode_blocks"),
        "num_single_layers": m.depth("single_transformer_blocks"),
        "in_channels": m.columns("x_embedders.image"),
        "cond_in_channels": m.columns("x_embedders.image_cond"),
        "joint_attention_dim": m.columns("context_embedder"),
        "timestep_channels": m.columns("timestep_embedder.linear_1"),
        "mlp_ratio": m.expansion("txt_mode_blocks.0.ff.linear_out"),
        "flow_map": m.has("target_timestep_embedder"),
    }


def _qwen_image(m: Measures) -> Arguments:
    layered = m.has("time_text_embed.addition_t_embedding")
    return m.blocks() | {
        "in_channels": m.columns("img_in"),
        "out_channels": divided(m.rows("proj_out"), 4),
        "joint_attention_dim": m.columns("txt_in"),
        "zero_cond_t": bool(m.settings.get("zero_cond_t")) and not layered,  # ComfyUI ignores the flag in Layered
        "use_additional_t_cond": layered,
        "use_layer3d_rope": layered,
    }


def _qwen_image_21(m: Measures) -> Arguments:
    return m.blocks() | {
        "in_channels": m.columns("img_in"),
        "out_channels": m.rows("proj_out"),
        "context_in_dim": m.columns("txt_in.in_layer"),
        "mlp_ratio": m.expansion("transformer_blocks.0.img_mlp.out"),
    }


def _z_image(m: Measures) -> Arguments:
    heads = m.heads("layers.0.attention")
    # diffusers always pads, and has no grouped-query attention whatever `n_kv_heads` says.
    require(m.has("x_pad_token") and m.has("cap_pad_token") and m.has("all_final_layer.2-1.linear"))
    require(m.rows("layers.0.attention.to_k") == heads * HEAD_WIDTH)
    return {
        "dim": m.rows("cap_embedder.1"),
        "n_heads": heads,
        "n_kv_heads": heads,
        "n_layers": m.depth("layers"),
        "n_refiner_layers": m.depth("noise_refiner"),
        "in_channels": divided(m.columns("all_x_embedder.2-1"), 4),
        "cap_feat_dim": m.columns("cap_embedder.1"),
        "axes_lens": [1536, 512, 512],
    }


def _krea_2(m: Measures) -> Arguments:
    text = "text_fusion.layerwise_blocks.0"
    text_head = m.rows(f"{text}.attn.norm_q")
    return m.blocks() | {
        "num_key_value_heads": divided(m.rows(f"{ATTENTION}.to_k"), HEAD_WIDTH),
        "intermediate_size": m.rows("transformer_blocks.0.ff.up"),
        "in_channels": m.columns("img_in"),
        "timestep_embed_dim": m.columns("time_embed.linear_1"),
        "text_hidden_dim": m.columns("txt_in.linear_1"),
        "num_text_layers": m.columns("text_fusion.projector"),
        "text_num_attention_heads": divided(m.rows(f"{text}.attn.to_q"), text_head),
        "text_num_key_value_heads": divided(m.rows(f"{text}.attn.to_k"), text_head),
        "text_intermediate_size": m.rows(f"{text}.ff.up"),
        "num_layerwise_text_blocks": m.depth("text_fusion.layerwise_blocks"),
        "num_refiner_text_blocks": m.depth("text_fusion.refiner_blocks"),
    }


def _anima(m: Measures) -> Arguments:
    channels = divided(m.columns("patch_embed.proj"), 4) - 1  # one is the padding mask
    # ComfyUI chooses the rotary scale by the input's channels, and for image to video by the width too.
    require(channels == 16 or (channels, m.rows("patch_embed.proj")) == (17, 2048))
    return m.blocks("transformer_blocks.0.attn1") | {
        "in_channels": channels,
        "out_channels": divided(m.rows("proj_out"), 4),
        "mlp_ratio": m.expansion("transformer_blocks.0.ff.net.2"),
        "text_embed_dim": m.columns("transformer_blocks.0.attn2.to_k"),
        "adaln_lora_dim": m.rows("norm_out.linear_1"),
        "rope_scale": [1.0, 4.0, 4.0] if channels == 16 else [1.0, 3.0, 3.0],
        "extra_pos_embed_type": None,
    }


_CLASSES: Classes = {
    FLUX: ("FluxTransformer2DModel", _flux),
    CHROMA: ("ChromaTransformer2DModel", _chroma),
    FLUX_2: ("Flux2Transformer2DModel", _flux_2),
    FLUX_3: ("Flux3Transformer2DModel", _flux_3),
    QWEN_IMAGE: ("QwenImageTransformer2DModel", _qwen_image),
    QWEN_IMAGE_21: ("QwenImage21Transformer2DModel", _qwen_image_21),
    Z_IMAGE: ("ZImageTransformer2DModel", _z_image),
    KREA_2: ("Krea2Transformer2DModel", _krea_2),
    ANIMA: ("CosmosTransformer3DModel", _anima),
    **VIDEO_CLASSES,
}
