"""The shapes that ggml cannot keep. It drops leading ones, and has at most four dimensions."""

import re
from collections.abc import Mapping
from itertools import dropwhile

Shapes = Mapping[str, tuple[int, ...]]

_LEADING_ONES = {
    2: r"(?:cap|x|siglip)_pad_token|(?:txtfusion\.projector|text_fusion\.projector|style_embedder)\.weight"
    r"|keyframes_abs_pos_embedding",
    3: (
        r"modulation|modulate_table|emb_pos|pos_embed|positional_encoding|register_tokens|y_pos_embedding"
        r"|special_tokens?|null_condition_emb|decoder\.(?:layers\.[0-9]+\.)?scale_shift_table"
    ),
    4: (
        r"padding_tokens|casual_audio_encoder\.weights|net_app\.convs\.[0-9]+\.(?:conv[12]\.)?[12]\.bias"
        r"|channelwise\.2\.(?:beta|gamma)"
    ),
}
_PATTERNS = {dimensions: re.compile(rf"(?:^|\.)(?:{names})$") for dimensions, names in _LEADING_ONES.items()}
_SD_1_TEXT = 768
_TRANSPOSED = "up_upscalers."  # Stable Cascade's, which have their inputs first
_DIFFUSERS_WAN = "condition_embedder.time_proj.weight"  # LTX's tables have the same name, and two dimensions


def unfolded(shapes: Shapes) -> dict[str, tuple[int, ...]]:
    """A GGUF's shapes as its model has them."""
    is_wan = any(name.endswith(_DIFFUSERS_WAN) for name in shapes)
    found = {}
    for name, shape in shapes.items():
        wanted = next((dimensions for dimensions, pattern in _PATTERNS.items() if pattern.search(name)), 0)
        wanted = 3 if is_wan and name.endswith("scale_shift_table") else wanted
        # A writer that keeps one keeps them all. Wan's tables have two other dimensions.
        is_whole = (len(shape) > 1 and shape[0] == 1) or (name.endswith("modulation") and len(shape) != 2)
        found[name] = (1,) * (0 if is_whole else wanted - len(shape)) + _with_its_dimensions(name, shapes)
    return found


def lacks_only_ones(stored: tuple[int, ...], needed: tuple[int, ...]) -> bool:
    """For a tensor that `unfolded` does not know, where a model says what it needs. ggml has no scalars either."""
    return list(dropwhile((1).__eq__, stored)) == list(dropwhile((1).__eq__, needed))


def _with_its_dimensions(name: str, shapes: Shapes) -> tuple[int, ...]:
    """stable-diffusion.cpp joins a 3D convolution's outputs and inputs in one dimension. Its bias tells them apart.

    Its earlier versions also gave every UNet the 1x1 convolutions that only Stable Diffusion 1 has.
    """
    shape, bias = shapes[name], shapes.get(name.removesuffix(".weight") + ".bias", ())
    module, _, layer = name.removesuffix(".weight").rpartition(".")
    text = shapes.get(f"{module}.transformer_blocks.0.attn2.to_k.weight") if layer in ("proj_in", "proj_out") else None
    if text and text[-1] != _SD_1_TEXT and shape[2:] == (1, 1):
        return shape[:2]
    is_convolution = name.endswith(".weight") and (len(shape), len(bias)) == (4, 1) and _TRANSPOSED not in name
    if is_convolution and shape[0] > bias[0] > 0 == shape[0] % bias[0]:
        return bias[0], shape[0] // bias[0], *shape[1:]
    return shape
