"""Anima: Cosmos Predict2 with an adapter for its text encoder."""

from .table import Family, KeyMapping, SecondFolder, optional, precise, same, together, within

_ATTENTION = (
    *(KeyMapping(f"{x}_proj", f"to_{x}") for x in "qkv"),
    *(KeyMapping(f"{x}_norm", f"norm_{x}") for x in "qk"),
    KeyMapping("output_proj", "to_out.0"),
)
_MODULATION = precise(KeyMapping("1", "linear_1"), KeyMapping("2", "linear_2"))
_ADAPTER_BLOCK = (
    *(f"{kind}_attn.{x}_proj" for kind in ("self", "cross") for x in "qkvo"),
    *(f"{kind}_attn.{x}_norm" for kind in ("self", "cross") for x in "qk"),
    *("norm_self_attn", "norm_cross_attn", "norm_mlp", "mlp.0", "mlp.2"),
)

ANIMA = Family(
    "anima",
    "Anima",
    markers=(
        ("llm_adapter.blocks.0.cross_attn.q_proj",),
        ("llm_adapter.embed", "t_embedding_norm"),
        ("time_embed.t_embedder.linear_1", "time_embed.norm", "patch_embed.proj"),
        ("transformer_blocks.0.norm3.linear_2", "norm_out.linear_1"),
    ),
    other_pipelines="Cosmos",
    depths={"blocks": "num_layers"},
    published={2048: (28,)},
    second_folder=SecondFolder("text_conditioner", "text adapter"),
    mappings=(
        KeyMapping("x_embedder.proj.1", "patch_embed.proj"),
        *within("t_embedder.1", "time_embed.t_embedder", *same("linear_1", "linear_2")),
        KeyMapping("t_embedding_norm", "time_embed.norm"),
        *within(
            "blocks.#",
            "transformer_blocks.#",
            *within("self_attn", "attn1", *_ATTENTION),
            *within("cross_attn", "attn2", *_ATTENTION),
            KeyMapping("mlp.layer1", "ff.net.0.proj"),
            KeyMapping("mlp.layer2", "ff.net.2"),
            *within("adaln_modulation_self_attn", "norm1", *_MODULATION),
            *within("adaln_modulation_cross_attn", "norm2", *_MODULATION),
            *within("adaln_modulation_mlp", "norm3", *_MODULATION),
        ),
        *within("final_layer.adaln_modulation", "norm_out", *_MODULATION),
        KeyMapping("final_layer.linear", "proj_out"),
        *together(
            *within(
                "llm_adapter",
                "text_conditioner",
                *same("embed", "out_proj", "norm"),
                *optional(KeyMapping("in_proj")),
                *precise(*within("blocks.#", "blocks.#", *same(*_ADAPTER_BLOCK))),
            )
        ),
    ),
)
