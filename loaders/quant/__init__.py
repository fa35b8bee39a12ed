"""Quantized weights: which layers, which format, and the error made."""

from ..errors import WeightliftError
from .format import Format
from .fp8 import E4M3, E5M2
from .int8 import INT8
from .mxfp8 import MXFP8

FORMATS: dict[str, Format] = {format.name: format for format in (E4M3, E5M2, INT8, MXFP8)}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise WeightliftError(f"'{name}' is not a format. Choose one of {', '.join(FORMATS)}.")
    return FORMATS[name]
