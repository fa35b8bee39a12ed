"""Krea 2."""

from .table import Family, KeyMapping, precise, within


def _norm(comfy: str, diffusers: str) -> KeyMapping:
    return KeyMapping(comfy, diffusers, suffixes=(".scale", ".weight"))


_BLOCK = (
    _norm("prenorm", "norm1"),
    _norm("postnorm", "norm2"),
    *(KeyMapping(f"attn.w{x}", f"attn.to_{x}") for x in "qkv"),
    *(_norm(f"attn.qknorm.{x}norm", f"attn.norm_{x}") for x in "qk"),
    KeyMapping("attn.gate", "attn.to_gate"),
    KeyMapping("attn.wo", "attn.to_out.0"),
    *(KeyMapping(f"mlp.{name}", f"ff.{name}") for name in ("gate", "up", "down")),
)

KREA_2 = Family(
    "krea2",
    "Krea 2",
    markers=(
        ("txtfusion.projector",),
        ("tproj.1", "txtmlp.1"),
        ("text_fusion.projector",),
        ("time_mod_proj", "img_in"),
    ),
    depths={"blocks": "num_layers"},
    published={6144: (28,)},
    mappings=(
        KeyMapping("first", "img_in"),
        KeyMapping("tmlp.0", "time_embed.linear_1"),
        KeyMapping("tmlp.2", "time_embed.linear_2"),
        KeyMapping("tproj.1", "time_mod_proj"),
        *precise(
            *within(
                "txtfusion",
                "text_fusion",
                *within("layerwise_blocks.#", "layerwise_blocks.#", *_BLOCK),
                KeyMapping("projector"),
                *within("refiner_blocks.#", "refiner_blocks.#", *_BLOCK),
            )
        ),
        _norm("txtmlp.0", "txt_in.norm"),
        KeyMapping("txtmlp.1", "txt_in.linear_1"),
        KeyMapping("txtmlp.3", "txt_in.linear_2"),
        *within(
            "blocks.#",
            "transformer_blocks.#",
            *_BLOCK,
            KeyMapping("mod.lin", "scale_shift_table", shapes=((-1,), (6, -1))),
        ),
        _norm("last.norm", "final_layer.norm"),
        KeyMapping("last.modulation.lin", "final_layer.scale_shift_table"),
        KeyMapping("last.linear", "final_layer.linear"),
    ),
)
