"""Which linear layers inside blocks stay in full precision, by the recipes of ComfyUI and of the models' makers."""

import re

from .blocks import block_of
from .table import Family, Layout, split_suffix

# For layers that no table knows. Errors in these shift or scale every token at once, and most of them are small.
_USUALLY_PRECISE = re.compile(
    r"(?:^|[._])(?:norm[0-9]*|ln|mod|modulation|adaln|emb|embed|embedder|embeddings?|time|relative|router)(?:[._]|$)"
    r"|^txt_in\.|token_refiner\.|llm_adapter\.|\.(?:moe|ff_i)\.gate\.",
    re.I,
)
_MEASURED = re.compile(
    r"(?:^|\.)(?:transformer_blocks\.0\.attn2\.to_k|layers\.0\.(?:self_attn\.to_qkv|to_local_embed))\."
    r"|^(?:down_blocks\.1\.0\.channelwise\.0|blocks\.0\.norm1\.linear)\."
)


def is_precise(name: str, family: Family | None, layout: Layout) -> bool:
    if family and family.precise_layers and re.search(family.precise_layers, name):
        return True
    if matches := family and family.find_all([split_suffix(name)[0]], layout):
        return matches.popitem()[1].mapping.precise
    return _USUALLY_PRECISE.search(name) is not None


def is_measured_by_host(name: str) -> bool:
    """Whether ComfyUI may tell a model by this weight's stored width, so that it would misread a packed one."""
    return block_of(name) is None or _MEASURED.search(name) is not None
