"""The video families' part of `diffusers_config`."""

import math

from .hunyuan_video import FRAMEPACK, HUNYUAN_VIDEO, HUNYUAN_VIDEO_15
from .ltx2 import LTX_2
from .ltx_video import LTX_VIDEO
from .measures import ATTENTION, HEAD_WIDTH, Arguments, Classes, Measures, divided, require
from .minimax_h3 import H3
from .wan import WAN
from .wan_variants import WAN_ANIMATE, WAN_ANIMATE_2


def _hunyuan(m: Measures) -> Arguments:
    frames, height, width = m.kernel("x_embedder.proj")
    require(height == width)
    return m.blocks() | {
        "num_refiner_layers": m.depth("context_embedder.token_refiner.refiner_blocks"),
        "in_channels": m.columns("x_embedder.proj"),
        "out_channels": divided(m.rows("proj_out"), frames * height * width),
        "patch_size": width,
        "patch_size_t": frames,
        "mlp_ratio": m.expansion("transformer_blocks.0.ff.net.2"),
        "text_embed_dim": m.columns("context_embedder.proj_in"),
    }


def _hunyuan_video(m: Measures) -> Arguments:
    """The second I2V model has the tensors of T2V, and in ComfyUI it is a node that asks for `token_replace`."""
    kind = "latent_concat" if m.columns("x_embedder.proj") == 33 else None
    single = m.depth("single_transformer_blocks")
    return _hunyuan(m) | m.guidance() | {"num_single_layers": single, "image_condition_type": kind}


def _framepack(m: Measures) -> Arguments:
    projects = m.has("image_projection")
    return _hunyuan_video(m) | {
        "has_clean_x_embedder": m.has("clean_x_embedder"),
        "has_image_proj": projects,
        **({"image_proj_dim": m.columns("image_projection.up")} if projects else {}),
    }


def _hunyuan_video_15(m: Measures) -> Arguments:
    return _hunyuan(m) | {
        "text_embed_2_dim": m.columns("context_embedder_2.linear_1"),
        "image_embed_dim": m.columns("image_embedder.linear_1"),
        "use_meanflow": m.has("time_embed.timestep_embedder_r"),
    }


def _wan_heads(m: Measures) -> int:
    require(not any(map(m.has, ("ref_conv", "patch_embedding_pose", "patch_embedding_mask"))))  # Fun Control, SCAIL
    width = m.rows("patch_embedding")
    heads = m.integer("num_heads", width // HEAD_WIDTH)
    require(width % (2 * heads) == 0)
    return heads


def _wan_blocks(m: Measures) -> Arguments:
    # Another type may have these very tensors, as Animate 2 does in ComfyUI's names.
    m.choice("model_type", "t2v", "i2v", "vace", "animate")
    heads, patch, image = _wan_heads(m), m.kernel("patch_embedding"), "condition_embedder.image_embedder"
    return {
        "num_attention_heads": heads,
        "attention_head_dim": m.rows("patch_embedding") // heads,
        "num_layers": m.depth("blocks"),
        "ffn_dim": m.rows("blocks.0.ffn.net.0.proj"),
        "patch_size": patch,
        "in_channels": m.columns("patch_embedding"),
        "out_channels": divided(m.rows("proj_out"), math.prod(patch)),
        "text_dim": m.columns("condition_embedder.text_embedder.linear_1"),
        "freq_dim": m.columns("condition_embedder.time_embedder.linear_1"),
        "cross_attn_norm": m.has("blocks.0.norm2"),
        "eps": m.number("eps", 1e-6),
        "image_dim": m.rows(f"{image}.norm1") if m.has(image) else None,
        "added_kv_proj_dim": m.columns("blocks.0.attn2.add_k_proj") if m.has("blocks.0.attn2.add_k_proj") else None,
        "pos_embed_seq_len": m.columns(f"{image}.pos_embed") if m.has(f"{image}.pos_embed") else None,
    }


def _wan(m: Measures) -> Arguments:
    if not m.has("vace_blocks") and not m.has("vace_patch_embedding"):
        return _wan_blocks(m)
    depth = m.depth("blocks")
    return _wan_blocks(m) | {
        "_class_name": "WanVACETransformer3DModel",
        "vace_layers": list(range(0, depth, divided(depth, m.depth("vace_blocks")))),
        "vace_in_channels": m.columns("vace_patch_embedding"),
    }


def _wan_animate(m: Measures) -> Arguments:
    """ComfyUI fixes the sizes of the face and motion encoders, and gives every fifth block an adapter."""
    channels = m.columns("pose_patch_embedding")
    require(m.columns("patch_embedding") == 2 * channels + 4 and m.depth("face_adapter") == m.depth("blocks") // 5)
    return _wan_blocks(m) | {"latent_channels": channels}


def _wan_animate_2(m: Measures) -> Arguments:
    require(not m.has("img_emb.emb_pos") and not m.has("vace_blocks"))
    patch = m.kernel("patch_embedding")
    return {
        "dim": m.rows("patch_embedding"),
        "num_heads": _wan_heads(m),
        "num_layers": m.depth("blocks"),
        "ffn_dim": m.rows("blocks.0.ffn.0"),
        "patch_size": patch,
        "in_dim": m.columns("patch_embedding"),
        "out_dim": divided(m.rows("head.head"), math.prod(patch)),
        "text_dim": m.columns("text_embedding.0"),
        "freq_dim": m.columns("time_embedding.0"),
        "cross_attn_norm": m.has("blocks.0.norm3"),
        "eps": m.number("eps", 1e-6),
        "use_img_emb": m.has("img_emb"),
    }


def _ltx_stream(m: Measures, prefix: str = "") -> Arguments:
    heads = m.integer(f"{prefix}num_attention_heads", 32)
    sizes = {
        "num_attention_heads": heads,
        "attention_head_dim": divided(m.rows(f"{prefix}proj_in"), heads),
        "cross_attention_dim": m.columns(f"transformer_blocks.0.{prefix}attn2.to_k"),
        "in_channels": m.columns(f"{prefix}proj_in"),
        "out_channels": m.rows(f"{prefix}proj_out"),
    }
    return {prefix + key: size for key, size in sizes.items()}


def _ltx_video(m: Measures) -> Arguments:
    # diffusers' class has no arguments for its rotary embedding.
    m.choice("rope_type", "interleaved")
    require(m.number("positional_embedding_theta", 10000) == 10000 and not m.settings.get("use_middle_indices_grid"))
    require(m.numbers("positional_embedding_max_pos", 20, 2048, 2048) == [20, 2048, 2048])
    text = m.columns("caption_projection.linear_1")
    return _ltx_stream(m) | {"num_layers": m.depth("transformer_blocks"), "caption_channels": text}


def _ltx_2(m: Measures) -> Arguments:
    # diffusers always places tokens so, and ComfyUI only if the header says it. So a file without one has no config.
    require(m.settings.get("use_middle_indices_grid") and m.settings.get("causal_temporal_positioning"))
    block, projected = "transformer_blocks.0", m.has("caption_projection")
    require(projected != bool(m.settings.get("caption_proj_before_connector")))
    frames, height, width = m.numbers("positional_embedding_max_pos", 20, 2048, 2048)
    text = m.columns("caption_projection.linear_1") if projected else m.integer("caption_channels", 3840)
    return {
        **_ltx_stream(m),
        **_ltx_stream(m, "audio_"),
        "num_layers": m.depth("transformer_blocks"),
        "caption_channels": text,
        "use_prompt_embeddings": projected,
        **{f"{x}gated_attn": m.has(f"{block}.{x}attn1.to_gate_logits") for x in ("", "audio_")},
        **{f"{x}cross_attn_mod": m.has(f"{block}.{x}prompt_scale_shift_table") for x in ("", "audio_")},
        **{f"{x}ff_bias": m.has(f"{block}.{x}ff.net.2.bias") for x in ("", "audio_")},
        "use_prompt_adaln_single": m.has("prompt_adaln") or not m.has(f"{block}.prompt_scale_shift_table"),
        "use_keyframes_abs_pos_embedding": m.has("keyframes_abs_pos_embedding"),
        "perturbed_attn": True,  # changes nothing by itself, and without it spatio-temporal guidance is ignored
        "pos_embed_max_pos": frames,
        "base_height": height,
        "base_width": width,
        "audio_pos_embed_max_pos": m.numbers("audio_positional_embedding_max_pos", 20)[0],
        "vae_scale_factors": m.numbers("vae_scale_factors", 8, 32, 32),
        "rope_theta": m.number("positional_embedding_theta", 10000.0),
        "rope_type": m.choice("rope_type", "interleaved", "split"),
        "rope_double_precision": m.choice("frequencies_precision", "float32", "float64") == "float64",
        "timestep_scale_multiplier": m.number("timestep_scale_multiplier", 1000),
        "cross_attn_timestep_scale_multiplier": m.number("av_ca_timestep_scale_multiplier", 1),
    }


def _h3(m: Measures) -> Arguments:
    head, patch = m.rows(f"{ATTENTION}.norm_q"), m.numbers("patch_size", 1, 2, 2)
    return {
        "hidden_size": m.rows("proj_in"),
        "num_attention_heads": divided(m.rows(f"{ATTENTION}.to_q"), head),
        "attention_head_dim": head,
        "num_layers": m.depth("transformer_blocks"),
        "num_refiner_layers": m.depth("token_refiner.refiner_blocks"),
        "ffn_dim": m.columns("transformer_blocks.0.ff.net.2"),
        "patch_size": patch,
        "in_channels": divided(m.columns("proj_in"), math.prod(patch)),
        "audio_in_channels": m.columns("audio_proj_in"),
        "text_dim": m.columns("context_embedder"),
        "freq_dim": m.columns("time_embedder.linear_1"),
        "time_embed_hidden_dim": m.rows("time_embedder.linear_1"),
        "time_embed_dim": m.rows("time_embedder.linear_2"),
        "rope_freq_dim": m.integer("rope_freq_dim", m.integer("rope_inv_freq_len", 16)),
        "rope_theta": m.number("rope_theta", 10000.0),
        **{key: m.number(key, 1e-5) for key in ("norm_eps", "qk_norm_eps", "final_norm_eps")},
    }


VIDEO_CLASSES: Classes = {
    HUNYUAN_VIDEO: ("HunyuanVideoTransformer3DModel", _hunyuan_video),
    FRAMEPACK: ("HunyuanVideoFramepackTransformer3DModel", _framepack),
    HUNYUAN_VIDEO_15: ("HunyuanVideo15Transformer3DModel", _hunyuan_video_15),
    WAN: ("WanTransformer3DModel", _wan),
    WAN_ANIMATE: ("WanAnimateTransformer3DModel", _wan_animate),
    WAN_ANIMATE_2: ("WanAnimate2Transformer3DModel", _wan_animate_2),
    LTX_VIDEO: ("LTXVideoTransformer3DModel", _ltx_video),
    LTX_2: ("LTX2VideoTransformer3DModel", _ltx_2),
    H3: ("MiniMaxH3Transformer3DModel", _h3),
}
