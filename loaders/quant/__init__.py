"""Quantized weights: one codec for each format, and the error that rounding makes."""

from ..common import WeightliftError
from .codec import Codec
from .convrot import INT8_CONVROT, W4A4
from .fp8 import E4M3, E5M2
from .grouped import W4A8, W6A8
from .int8 import INT8
from .mxfp8 import MXFP8
from .nvfp4 import NVFP4

CODECS: dict[str, Codec] = {codec.name: codec for codec in (E4M3, E5M2, INT8, MXFP8, INT8_CONVROT, NVFP4, W4A8, W6A8)}
"""The formats that can be written."""
READ_ONLY = (W4A4,)
AUTO = "auto"
"""In a format's place: the most exact mix that fits."""
DEFAULT = E4M3
UNPACKED = INT8_CONVROT
"""What a layer gets when it needs more than 4 or 6 bits."""
NARROW = (W4A8, NVFP4, W6A8)
"""Those under 8 bits: the narrowest first, and of two alike the more exact."""


def codec_named(name: str) -> Codec:
    if name not in CODECS:
        raise WeightliftError(f"'{name}' is not a format. Choose one of {', '.join(CODECS)}, or {AUTO}.")
    return CODECS[name]
