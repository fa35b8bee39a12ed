"""Qwen-Image and its Edit models, whose names are the same everywhere."""

from .table import Family, Row, within

_BLOCK = (
    *(f"{stream}_{name}" for stream in ("img", "txt") for name in ("mod.1", "mlp.net.0.proj", "mlp.net.2")),
    *(f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")),
    *(f"attn.{name}" for name in ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")),
    "attn.norm_added_q",
    "attn.norm_added_k",
)

QWEN_IMAGE = Family(
    "qwenimage",
    "Qwen-Image",
    markers=(("txt_norm", "img_in"), ("transformer_blocks.0.img_mod.1", "txt_in")),
    depths={"transformer_blocks": "num_layers"},
    published={3072: (60,)},
    flags={"zero_cond_t": "__index_timestep_zero__"},
    rows=(
        *map(Row, ("img_in", "txt_in", "txt_norm", "norm_out.linear", "proj_out")),
        Row("time_text_embed.timestep_embedder.linear_1"),
        Row("time_text_embed.timestep_embedder.linear_2"),
        *within("transformer_blocks.#", "transformer_blocks.#", *map(Row, _BLOCK)),
    ),
)
