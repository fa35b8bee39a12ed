"""Wan 2.1 and 2.2: text to video, image to video, first and last frame, and VACE."""

from .table import Family, Row, optional, within

_ATTENTION = (
    Row("q", "to_q"),
    Row("k", "to_k"),
    Row("v", "to_v"),
    Row("o", "to_out.0"),
    Row("norm_q"),
    Row("norm_k"),
)
_BLOCK = (
    Row("modulation", "scale_shift_table"),
    *within("self_attn", "attn1", *_ATTENTION),
    *within("cross_attn", "attn2", *_ATTENTION),
    Row("norm3", "norm2"),
    Row("ffn.0", "ffn.net.0.proj"),
    Row("ffn.2", "ffn.net.2"),
)
_IMAGE_ATTENTION = optional(Row("k_img", "add_k_proj"), Row("v_img", "add_v_proj"), Row("norm_k_img", "norm_added_k"))
_IMAGE_EMBEDDER = optional(
    Row("proj.0", "norm1"),
    Row("proj.1", "ff.net.0.proj"),
    Row("proj.3", "ff.net.2"),
    Row("proj.4", "norm2"),
    Row("emb_pos", "pos_embed"),
)

WAN = Family(
    "wan",
    "Wan",
    markers=(
        ("head.modulation", "patch_embedding"),
        ("text_embedding.0", "time_projection.1"),
        ("condition_embedder.time_proj", "patch_embedding"),
        ("condition_embedder.text_embedder.linear_1", "blocks.0.attn2.to_q"),
    ),
    widths={1536: "1.3B", 3072: "5B", 5120: "14B"},
    depths={"blocks": "num_layers"},
    published={1536: (30,), 3072: (30,), 5120: (40,)},
    settings={"num_attention_heads": "num_heads"} | {k: k for k in ("num_heads", "text_dim", "freq_dim", "eps")},
    rows=(
        Row("patch_embedding"),
        Row("text_embedding.0", "condition_embedder.text_embedder.linear_1"),
        Row("text_embedding.2", "condition_embedder.text_embedder.linear_2"),
        Row("time_embedding.0", "condition_embedder.time_embedder.linear_1"),
        Row("time_embedding.2", "condition_embedder.time_embedder.linear_2"),
        Row("time_projection.1", "condition_embedder.time_proj"),
        *within("img_emb", "condition_embedder.image_embedder", *_IMAGE_EMBEDDER),
        *within("blocks.#", "blocks.#", *_BLOCK, *within("cross_attn", "attn2", *_IMAGE_ATTENTION)),
        *within(
            "vace_blocks.#",
            "vace_blocks.#",
            *_BLOCK,
            *optional(Row("before_proj", "proj_in")),
            Row("after_proj", "proj_out"),
        ),
        *optional(Row("vace_patch_embedding")),
        Row("head.head", "proj_out"),
        Row("head.modulation", "scale_shift_table"),
    ),
)
