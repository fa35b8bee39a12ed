"""Z-Image. It is published in diffusers' names."""

from .table import Family, Row, optional, within

_BLOCK = (
    *within(
        "attention",
        "attention",
        Row("qkv", ("to_q", "to_k", "to_v")),
        Row("out", "to_out.0"),
        Row("q_norm", "norm_q"),
        Row("k_norm", "norm_k"),
    ),
    *map(Row, ("feed_forward.w1", "feed_forward.w2", "feed_forward.w3")),
    *map(Row, ("attention_norm1", "attention_norm2", "ffn_norm1", "ffn_norm2")),
)
_MODULATION = Row("adaLN_modulation.0")

Z_IMAGE = Family(
    "zimage",
    "Z-Image",
    markers=(("cap_embedder.1", "layers.0.adaLN_modulation.0"), ("cap_pad_token", "noise_refiner.0.ffn_norm1")),
    depths={"layers": "n_layers"},
    published={3840: (30,)},
    rows=(
        *optional(Row("x_pad_token"), Row("cap_pad_token")),
        Row("x_embedder", "all_x_embedder.2-1"),
        *map(Row, ("t_embedder.mlp.0", "t_embedder.mlp.2", "cap_embedder.0", "cap_embedder.1")),
        *within("context_refiner.#", "context_refiner.#", *_BLOCK),
        *within("noise_refiner.#", "noise_refiner.#", *_BLOCK, _MODULATION),
        *within("layers.#", "layers.#", *_BLOCK, _MODULATION),
        *within("final_layer", "all_final_layer.2-1", *optional(Row("linear"), Row("adaLN_modulation.1"))),
    ),
)
