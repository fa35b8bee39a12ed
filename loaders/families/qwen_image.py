"""Qwen-Image and its Edit models, whose names are the same everywhere, and Qwen-Image 2.1."""

from .table import Family, KeyMapping, halves, has_columns, optional, same, within

_BLOCK = (
    *(f"{stream}_{name}" for stream in ("img", "txt") for name in ("mlp.net.0.proj", "mlp.net.2")),
    *(f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k")),
    *(f"attn.{name}" for name in ("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")),
    "attn.norm_added_q",
    "attn.norm_added_k",
    "img_mod.1",
    "txt_mod.1",
)

QWEN_IMAGE = Family(
    "qwenimage",
    "Qwen-Image",
    markers=(("txt_norm", "img_in"), ("transformer_blocks.0.img_mod.1", "transformer_blocks.0.img_mlp.net.2")),
    clip_type="qwen_image",
    is_relative=lambda shapes: has_columns(shapes, "txt_norm.weight", 2560),  # Mage-Flow
    depths={"transformer_blocks": "num_layers"},
    published={3072: (60,)},
    precise_layers=r"transformer_blocks\.0\.img_mod",
    flags={"zero_cond_t": "__index_timestep_zero__"},
    mappings=(
        *map(KeyMapping, ("img_in", "txt_in", "txt_norm", "norm_out.linear", "proj_out")),
        KeyMapping("time_text_embed.timestep_embedder.linear_1"),
        KeyMapping("time_text_embed.timestep_embedder.linear_2"),
        *optional(KeyMapping("time_text_embed.addition_t_embedding")),  # of Layered
        *within("transformer_blocks.#", "transformer_blocks.#", *map(KeyMapping, _BLOCK)),
    ),
)

_GATE_UP = ("img_mlp.gate_layer", "img_mlp.proj")

QWEN_IMAGE_21 = Family(
    "qwenimage21",
    "Qwen-Image 2.1",
    markers=(("txt_in.text_norm", "img_in"), ("modulation.1", "txt_in.in_layer")),
    base=QWEN_IMAGE,
    depths={"transformer_blocks": "num_layers"},
    published={4096: (32,)},
    host_version="0.37.0",
    host_layouts=("comfy", "original", "diffusers"),
    reads_pipeline_vae=False,
    mappings=(
        *same("img_in", "txt_in.text_norm", "txt_in.in_layer", "txt_in.out_layer"),
        *same("time_text_embed.timestep_embedder.linear_1", "time_text_embed.timestep_embedder.linear_2"),
        *same("modulation.1", "norm_out.linear", "proj_out"),
        *within(
            "transformer_blocks.#",
            "transformer_blocks.#",
            *same(*(f"attn.{name}" for name in ("to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k"))),
            KeyMapping("img_mlp.gate_up", _GATE_UP, _GATE_UP, split=halves),
            KeyMapping("img_mlp.out"),
        ),
    ),
)
