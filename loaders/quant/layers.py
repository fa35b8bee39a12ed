"""Which layers to quantize."""

import re
from collections.abc import Iterable

from ..checkpoint.filters import KeyFilter

_BLOCK = re.compile(r"(?:^|\.)(?:[a-z_]*(?:blocks?|layers?|refiner)|h)\.[0-9]+(?=\.)")
# Errors in these shift or scale every token at once, and most of them are small.
_SENSITIVE = re.compile(
    r"(?:^|[._])(?:norm[0-9]*|ln|mod|modulation|adaln|emb|embed|embedder|embeddings?|time|relative)(?:[._]|$)", re.I
)
_EMBEDDERS = ("txt_in.", "context_embedder.")


def block_of(name: str) -> str | None:
    """The block that a tensor is in, as in `double_blocks.3`."""
    found = _BLOCK.search(name)
    return name[: found.end()] if found else None


def is_default_layer(name: str) -> bool:
    """Whether a linear layer is inside a block, and not a norm's, an embedding's or a modulation's."""
    return block_of(name) is not None and not _SENSITIVE.search(name) and not name.startswith(_EMBEDDERS)


def choose_layers(linear_weights: Iterable[str], keys: KeyFilter) -> list[str]:
    """The default layers, or those that `include` names in their place; less those that `exclude` names."""
    names = ((name, name.removesuffix(".weight"), f"diffusion_model.{name}") for name in linear_weights)
    return [
        spellings[0]
        for spellings in names
        if keys.keeps(*spellings) and (keys.include or is_default_layer(spellings[0]))
    ]
