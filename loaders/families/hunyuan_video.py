"""HunyuanVideo and 1.5, and FramePack, which is HunyuanVideo in diffusers' names with three more embedders."""

from dataclasses import replace

from .flux import BLOCKS, DEPTHS, FINAL_LAYER, QKV, SHARED, embedder
from .table import Family, KeyMapping, equal_qkv, has_columns, optional, precise, together, within

_INPUTS = (
    KeyMapping("img_in.proj", "x_embedder.proj"),
    *precise(
        *within(
            "txt_in",
            "context_embedder",
            KeyMapping("input_embedder", "proj_in"),
            *embedder("t_embedder", "time_text_embed.timestep_embedder"),
            *embedder("c_embedder", "time_text_embed.text_embedder", ("linear_1", "linear_2")),
            *within(
                "individual_token_refiner.blocks.#",
                "token_refiner.refiner_blocks.#",
                KeyMapping("norm1"),
                KeyMapping("norm2"),
                KeyMapping("self_attn.qkv", QKV, "self_attn_qkv", split=equal_qkv),
                KeyMapping("self_attn.proj", "attn.to_out.0", "self_attn_proj"),
                KeyMapping("mlp.0", "ff.net.0.proj", "mlp.fc1"),
                KeyMapping("mlp.2", "ff.net.2", "mlp.fc2"),
                KeyMapping("adaLN_modulation.1", "norm_out.linear"),
            ),
        )
    ),
)
_MAPPINGS = (*_INPUTS, *SHARED)

HUNYUAN_VIDEO = Family(
    "hunyuanvideo",
    "HunyuanVideo",
    markers=(
        ("txt_in.individual_token_refiner.blocks.0.norm1",),
        ("txt_in.input_embedder", "img_in.proj"),
        ("context_embedder.token_refiner.refiner_blocks.0.norm1", "single_transformer_blocks.0.proj_mlp"),
        ("context_embedder.token_refiner.refiner_blocks.0.norm1", "time_text_embed.text_embedder.linear_1"),
    ),
    depths=DEPTHS,
    published={3072: (20, 40)},
    clip_type="hunyuan_video",
    is_relative=lambda shapes: has_columns(shapes, "img_in.proj.weight", 1),  # HunyuanImage, whose patches are 1 wide
    text_encoders=2,
    mappings=_MAPPINGS,
)

# Its makers keep q, k and v apart. The files for ComfyUI have them fused, under HunyuanVideo's original names.
_APART = tuple(
    replace(mapping, original=tuple(mapping.names("original")[0].removesuffix("qkv") + x for x in "qkv"))
    for mapping in BLOCKS
    if mapping.comfy.endswith("_attn.qkv")
)

HUNYUAN_VIDEO_15 = Family(
    "hunyuanvideo15",
    "HunyuanVideo 1.5",
    markers=(
        ("cond_type_embedding", "byt5_in.fc1"),
        ("vision_in.proj.1", "byt5_in.fc2"),
        ("cond_type_embed", "context_embedder_2.linear_1"),
        ("image_embedder.linear_1", "context_embedder_2.linear_3"),
    ),
    base=HUNYUAN_VIDEO,
    depths={"double_blocks": "num_layers"},
    published={2048: (54,)},
    reads_pipeline_vae=False,
    mappings=(
        *_INPUTS,
        *embedder("time_in", "time_embed.timestep_embedder"),
        *together(*embedder("time_r_in", "time_embed.timestep_embedder_r")),
        *within(
            "byt5_in",
            "context_embedder_2",
            KeyMapping("layernorm", "norm"),
            *(KeyMapping(f"fc{n}", f"linear_{n}") for n in (1, 2, 3)),
        ),
        *together(
            KeyMapping("vision_in.proj.0", "image_embedder.norm_in"),
            KeyMapping("vision_in.proj.1", "image_embedder.linear_1"),
            KeyMapping("vision_in.proj.3", "image_embedder.linear_2"),
            KeyMapping("vision_in.proj.4", "image_embedder.norm_out"),
        ),
        KeyMapping("cond_type_embedding", "cond_type_embed"),
        *_APART,
        *(mapping for mapping in BLOCKS if mapping.comfy.startswith("double_blocks")),
        *FINAL_LAYER,
    ),
)

FRAMEPACK = Family(
    "framepack",
    "FramePack",
    markers=(("clean_x_embedder.proj",), ("image_projection.up", "x_embedder.proj")),
    depths=DEPTHS,
    published={3072: (20, 40)},
    runs_in_comfy=False,
    mappings=(
        *_MAPPINGS,
        *optional(*(KeyMapping(f"clean_x_embedder.{name}") for name in ("proj", "proj_2x", "proj_4x"))),
        *optional(KeyMapping("image_projection.up"), KeyMapping("image_projection.down")),
    ),
)
