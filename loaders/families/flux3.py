"""Flux 3. ComfyUI takes q, k and v apart, as its makers have them, or fused."""

from .flux import QKV, embedder
from .table import Family, KeyMapping, equal_qkv, together, within

_MODES = ("image", "image_cond")
_LAYERS = ("in_layer", "out_layer")
_APART = ("q_proj", "k_proj", "v_proj")
_BLOCK = (
    *map(KeyMapping, _APART, QKV),
    KeyMapping("qkv", QKV, _APART, split=equal_qkv),
    KeyMapping("attn_out", "attn.to_out.0"),
    KeyMapping("norm.query_norm", "attn.norm_q", suffixes=(".scale", ".weight")),
    KeyMapping("norm.key_norm", "attn.norm_k", suffixes=(".scale", ".weight")),
    KeyMapping("mlp_in", "ff.linear_in"),
    KeyMapping("mlp_out", "ff.linear_out"),
)

FLUX_3 = Family(
    "flux3",
    "Flux 3",
    markers=tuple((f"{when}_stream_modulations.txt.{x}",) for when in ("early", "single") for x in ("lin", "linear")),
    depths={"single_blocks": "num_single_layers", "txt_mode_blocks": "num_layers"},
    published={3072: (28, 5)},
    host_version="0.42.0",
    reads_pipeline_vae=False,
    mappings=(
        *(KeyMapping(f"emb_in.{mode}", f"x_embedders.{mode}") for mode in _MODES),
        KeyMapping("txt_in", "context_embedder"),
        *embedder("time_in", "timestep_embedder", _LAYERS),
        *together(*embedder("ref_time_in", "target_timestep_embedder", _LAYERS)),
        *(
            KeyMapping(f"{when}_stream_modulations.{mode}.lin", f"{when}_stream_modulations.{mode}.linear")
            for when in ("early", "single")
            for mode in (*_MODES, "txt")
        ),
        *(m for mode in _MODES for m in within(f"content_mode_blocks.{mode}.#", f"mode_blocks.{mode}.#", *_BLOCK)),
        *within("txt_mode_blocks.#", "txt_mode_blocks.#", *_BLOCK),
        *within("single_blocks.#", "single_transformer_blocks.#", *_BLOCK),
        KeyMapping("final_layer.image.adaLN_modulation.1", "norm_out.linear", swapped=True),
        KeyMapping("final_layer.image.linear", "proj_out"),
    ),
)
