"""Families that are recognised, for reports and errors, but whose names only ComfyUI maps.

The first group of markers is in ComfyUI's names.
"""

from .table import Family, has_columns

SD_3 = Family(
    "sd3",
    "SD3",
    clip_type="sd3",
    markers=(("joint_blocks.0.x_block.attn.qkv",), ("pos_embed.proj", "transformer_blocks.0.attn.add_q_proj")),
    lora_marker=r"^joint_blocks_",
)
SDXL = Family(
    "sdxl",
    "SDXL",
    is_relative=lambda shapes: (
        not has_columns(shapes, "label_emb.0.0.weight", 2560, 2816) and "label_emb.0.0.weight" in shapes
    ),
    clip_type="stable_diffusion",
    is_unet=True,
    markers=(("input_blocks.0.0", "label_emb.0.0"), ("down_blocks.0.resnets.0.conv1", "add_embedding.linear_1")),
    lora_marker=r"^(input|output|middle)_block|^(down|up|mid)_block.*transformer_blocks_[1-9]",
)
SD_1 = Family(
    "sd15",
    "SD 1.5",
    is_relative=lambda shapes: has_columns(shapes, "attn2.to_k.weight", 1024),  # SD 2
    clip_type="stable_diffusion",
    is_unet=True,
    markers=(("input_blocks.0.0", "time_embed.0"), ("down_blocks.0.resnets.0.conv1", "time_embedding.linear_1")),
    lora_marker=r"^(down|up|mid)_block",
)
