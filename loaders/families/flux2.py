"""Flux.2 and Klein."""

from .flux import BLOCKS, DEPTHS, FINAL_LAYER, FLUX, INPUTS, as_comfy, embedder
from .table import Family, KeyMapping, together, within

_MODULATIONS = ("double_stream_modulation_img", "double_stream_modulation_txt", "single_stream_modulation")

FLUX_2 = Family(
    "flux2",
    "Flux 2",
    markers=tuple((f"{name}.{suffix}",) for name in _MODULATIONS for suffix in ("lin", "linear")),
    base=FLUX,
    clip_type="flux2",
    depths=DEPTHS,
    widths={6144: "dev", 4096: "Klein 9B", 3072: "Klein 4B"},
    published={6144: (8, 48), 4096: (8, 24), 3072: (5, 20)},
    mappings=as_comfy(
        *INPUTS,
        *embedder("time_in", "time_guidance_embed.timestep_embedder"),
        *together(*embedder("guidance_in", "time_guidance_embed.guidance_embedder")),
        *(KeyMapping(f"{name}.lin", f"{name}.linear") for name in _MODULATIONS),
        *(mapping for mapping in BLOCKS if "_attn." in mapping.comfy or "_norm" in mapping.comfy),
        *within(
            "double_blocks.#",
            "transformer_blocks.#",
            KeyMapping("img_mlp.0", "ff.linear_in"),
            KeyMapping("img_mlp.2", "ff.linear_out"),
            KeyMapping("txt_mlp.0", "ff_context.linear_in"),
            KeyMapping("txt_mlp.2", "ff_context.linear_out"),
        ),
        KeyMapping("single_blocks.#.linear1", "single_transformer_blocks.#.attn.to_qkv_mlp_proj"),
        KeyMapping("single_blocks.#.linear2", "single_transformer_blocks.#.attn.to_out"),
        *FINAL_LAYER,
    ),
)
