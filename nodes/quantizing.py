"""What FP8 Optimize and Optimize Text Encoder share: their inputs, and the strips in their report."""

from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..loaders.checkpoint.filters import KeyFilter
from ..loaders.common import WeightliftError
from ..loaders.common.memory import STORAGES
from ..loaders.quant import AUTO, CODECS, codec_named
from ..loaders.quant.error import Errors, percent
from .host import session
from .report import Strip, shaded_strip
from .schema import CALIBRATION, advanced, option

if TYPE_CHECKING:
    from ..loaders.plan import Policy

SEARCH_ALIASES = ["quantize", "quantization", "int8", "int8 convrot", "8-bit", "4-bit", "nvfp4", "w4a8"]
SEARCH_ALIASES += ["low vram", "out of memory", "oom", "weightlift"]


def inputs() -> list[io.Input]:
    return [
        option(
            [AUTO, *CODECS],
            "format",
            AUTO,
            "auto takes the most exact mix that fits your card and runs fast on it. int8_convrot is the closest 8-bit "
            "format; w6a8 takes about four fifths of its memory, and w4a8 and nvfp4 a little over half.",
        ),
        advanced(
            io.String,
            "include_keys",
            "",
            "Quantize these layers instead of the usual ones. Give parts of their names, such as attn, *.ffn.0.",
        ),
        advanced(io.String, "exclude_keys", "", "Keep these layers in full precision. It wins over include_keys."),
        advanced(
            io.Boolean,
            "fast_matmul",
            False,
            "Compute in the small format too, which is faster and less exact. FP8 needs an RTX 40 or later, and nvfp4 "
            "an RTX 50. int8_convrot, w4a8 and w6a8 always do.",
        ),
        advanced(
            STORAGES,
            "storage",
            "auto",
            "Where the result lives. auto uses a cache file when it would take over a quarter of free RAM.",
        ),
        advanced(
            io.Float,
            "max_error",
            0.0,
            "Keep a layer in full precision if its error is over this many percent. 0 sets no limit.",
            min=0.0,
            max=100.0,
            step=0.01,
        ),
        option(
            io.Float,
            "size_gb",
            0.0,
            "The result's size at most. With auto it stands in for your card's. With another format, room that is "
            "left gives some layers more bits. 0 sets no size.",
            min=0.0,
            max=1000.0,
            step=0.1,
            round=False,
        ),
        CALIBRATION.Input(
            "calibration", optional=True, tooltip="From Calibrate. With it, int8_convrot, 4 and 6 bits are more exact."
        ),
    ]


def policy(format: str, include_keys: str = "", exclude_keys: str = "", **settings: Any) -> "Policy":
    """The other inputs have the names and the defaults that a policy has. For `auto` it has no codec yet."""
    from ..loaders.plan import Policy

    return Policy(
        codec=None if format == AUTO else codec_named(format), layers=KeyFilter(include_keys, exclude_keys), **settings
    )


def validate(format: str | None, node: str) -> bool | str:
    """For a node's `validate_inputs`, so that no model is loaded for a format that this ComfyUI lacks."""
    try:
        if format not in (None, AUTO):
            session.require_codec(codec_named(str(format)), node)
    except WeightliftError as error:
        return str(error)
    return True


def error_strips(errors: Errors) -> list[Strip]:
    percents = {name: percent(own) for name, own in errors.reported_db.items()}
    return [shaded_strip("worst error in each block", percents, errors.snr_db, max, "%")]
