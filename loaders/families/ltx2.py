"""LTX-2, 2.3 and 2.5."""

from typing import Any

from .ltx_video import ATTENTION, LTX_VIDEO
from .table import Config, Family, KeyMapping, SecondFolder, copied, optional, precise, same, together, within

_STREAMS = ("", "audio_")
_SIZES = ("num_attention_heads", "attention_head_dim", "cross_attention_dim", "in_channels")
_NUMBERS = copied(
    *(stream + size for stream in _STREAMS for size in _SIZES),
    "caption_channels",
    "timestep_scale_multiplier",
    positional_embedding_theta="rope_theta",
)
_CONNECTOR_NUMBERS = copied(
    *(f"audio_connector_{size}" for size in _SIZES[:2]),
    **{f"connector_{size}": f"video_connector_{size}" for size in (*_SIZES[:2], "num_layers")},
)


def _settings(config: Config) -> dict[str, Any]:
    """The header of the makers' file, from diffusers' two configs. A key that is absent has diffusers' default."""
    if "pos_embed_max_pos" not in config:
        return {}
    connectors, projected = config.get("connectors", {}), config.get("use_prompt_embeddings", True)
    return {
        **_NUMBERS(config),
        **_CONNECTOR_NUMBERS(connectors),
        "positional_embedding_max_pos": [config.get(k) for k in ("pos_embed_max_pos", "base_height", "base_width")],
        "audio_positional_embedding_max_pos": [config.get("audio_pos_embed_max_pos", 20)],
        "vae_scale_factors": config.get("vae_scale_factors", [8, 32, 32]),
        "av_ca_timestep_scale_multiplier": config.get("cross_attn_timestep_scale_multiplier", 1000),
        "rope_type": config.get("rope_type", "interleaved"),
        "frequencies_precision": "float64" if config.get("rope_double_precision", True) else "float32",
        "causal_temporal_positioning": bool(config.get("causal_offset", 1)),
        "use_middle_indices_grid": True,
        "apply_gated_attention": config.get("gated_attn", False),
        "connector_apply_gated_attention": connectors.get("video_gated_attn", False),
        "cross_attention_adaln": config.get("cross_attn_mod", False),
        "caption_proj_before_connector": not projected,
        "caption_projection_first_linear": projected,
        **{key: config.get(key, True) for key in ("ff_bias", "audio_ff_bias", "use_prompt_adaln_single")},
    }


def _adaln(comfy: str, diffusers: str) -> tuple[KeyMapping, ...]:
    layers = same("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
    return within(f"{comfy}adaln_single", diffusers, *layers)


def _attention(name: str) -> tuple[KeyMapping, ...]:
    return within(name, name, *ATTENTION, *precise(KeyMapping("to_gate_logits")))


def _stream(prefix: str) -> tuple[KeyMapping, ...]:
    tables_and_mlp = ("scale_shift_table", "prompt_scale_shift_table", "ff.net.0.proj", "ff.net.2")
    return (
        KeyMapping(f"{prefix}patchify_proj", f"{prefix}proj_in"),
        *_adaln(prefix, f"{prefix}time_embed"),
        *together(*_adaln(f"{prefix}prompt_", f"{prefix}prompt_adaln")),
        *optional(*same(f"{prefix}caption_projection.linear_1", f"{prefix}caption_projection.linear_2")),
        *within(
            "transformer_blocks.#",
            "transformer_blocks.#",
            *_attention(f"{prefix}attn1"),
            *_attention(f"{prefix}attn2"),
            *same(*(prefix + name for name in tables_and_mlp)),
        ),
        *same(f"{prefix}scale_shift_table", f"{prefix}proj_out"),
    )


def _connector(kind: str) -> tuple[KeyMapping, ...]:
    block = precise(*_attention("attn1"), *same("ff.net.0.proj", "ff.net.2"))
    return within(
        f"{kind}_embeddings_connector",
        f"connectors.{kind}_connector",
        KeyMapping("learnable_registers"),
        *within("transformer_1d_blocks.#", "transformer_blocks.#", *block),
    )


LTX_2 = Family(
    "ltx2",
    "LTX-2",
    markers=(
        ("transformer_blocks.0.audio_to_video_attn.to_q",),
        ("audio_scale_shift_table", "audio_proj_out"),
    ),
    base=LTX_VIDEO,
    depths={"transformer_blocks": "num_layers"},
    published={2048: (48,), 4096: (48,)},
    settings=_settings,
    needs_settings=True,
    second_folder=SecondFolder("connectors", "text connectors"),
    reads_pipeline_vae=False,
    mappings=(
        *_stream(""),
        *_stream("audio_"),
        *optional(KeyMapping("keyframes_abs_pos_embedding")),
        *_adaln("av_ca_video_scale_shift_", "av_cross_attn_video_scale_shift"),
        *_adaln("av_ca_audio_scale_shift_", "av_cross_attn_audio_scale_shift"),
        *_adaln("av_ca_a2v_gate_", "av_cross_attn_video_a2v_gate"),
        *_adaln("av_ca_v2a_gate_", "av_cross_attn_audio_v2a_gate"),
        *within(
            "transformer_blocks.#",
            "transformer_blocks.#",
            *_attention("audio_to_video_attn"),
            *_attention("video_to_audio_attn"),
            KeyMapping("scale_shift_table_a2v_ca_video", "video_a2v_cross_attn_scale_shift_table"),
            KeyMapping("scale_shift_table_a2v_ca_audio", "audio_a2v_cross_attn_scale_shift_table"),
        ),
        *together(*_connector("video"), *_connector("audio")),
    ),
)
