"""The error that a weight has in a GGUF, and what a second rounding adds to it.

The original is not at hand, so the first is that of the weight's type. On trained weights it is within 0.3 dB of that.
"""

import math
from collections.abc import Mapping

from ..checkpoint.gguf_tensor import gguf_kind, stored_pieces
from ..checkpoint.lazy import LazyTensor
from .error import BF16_DB, noise

# Signal to noise, of llama.cpp's quantizer on flan-t5-base's encoder.
GGUF_DB = {
    "Q8_0": 45.3,
    "Q6_K": 34.9,
    "Q5_K": 28.7,
    "Q5_1": 28.4,
    "Q5_0": 27.2,
    "Q4_K": 22.8,
    "Q4_1": 22.0,
    "Q4_0": 21.2,
    "IQ4_NL": 22.3,
    "IQ4_XS": 22.2,
    "NVFP4": 20.4,
    "MXFP4": 18.7,
    "Q3_K": 16.3,
    "IQ3_S": 15.5,
    "IQ3_XXS": 13.3,
    "IQ2_S": 11.4,
    "Q2_K": 10.5,
    "IQ2_XS": 10.4,
    "IQ2_XXS": 9.2,
    "IQ1_S": 6.2,
    "IQ1_M": 4.7,
}
_DB_PER_BIT = 6.02  # the most that any type can have, so a type that is not listed is never rounded too coarsely


def stored_db(tensor: LazyTensor) -> float:
    """Of a fused weight, that of its most exact piece. Ternary types hold a model that was trained so exactly."""
    kinds = [gguf_kind(piece) for piece in stored_pieces(tensor)]
    if not all(kind and not kind.name.startswith("TQ") for kind in kinds):
        return math.inf
    return max(GGUF_DB.get(kind.name, _DB_PER_BIT * 8 * kind.nbytes / kind.values) for kind in kinds if kind)


def added_db(before_db: float, rounding_db: float) -> float:
    """How much a second rounding adds to an error. The two are independent, so their squares add up."""
    return 10 * math.log10(1 + noise(rounding_db) / noise(min(before_db, BF16_DB)))


def report(sources: Mapping[str, LazyTensor], snr_db: Mapping[str, float]) -> list[str]:
    """For the weights that were rounded from a GGUF's values, with these signal-to-noise ratios against them."""
    pairs = [(own, snr_db[name]) for name, t in sources.items() if name in snr_db and (own := stored_db(t)) < math.inf]
    if not pairs:
        return []
    before = 100 * sum(math.sqrt(noise(own)) for own, _ in pairs) / len(pairs)
    after = 100 * sum(math.sqrt(noise(own) + noise(ours)) for own, ours in pairs) / len(pairs)
    return [f"the weights' error was about {before:.2f}% in the GGUF, and is {after:.2f}% now"]
