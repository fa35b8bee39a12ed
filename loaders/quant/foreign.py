"""Files that other libraries have quantized, told by the names of their parts."""

import re
from collections.abc import Collection

from ..common import WeightliftError, text

# (the library, a part that only it writes, what else can load it)
_LIBRARIES = (
    ("bitsandbytes", r"\.quant_state\.|\.weight\.quant_map$|\.SCB$", "a bitsandbytes loader"),
    ("nunchaku (SVDQuant)", r"\.w(?:c?scales|zeros)$|\.smooth_factor$", "nunchaku's loader"),
    ("GPTQ or AWQ", r"\.q(?:weight|zeros)$|\.g_idx$", ""),
    ("optimum-quanto", r"\.weight\._(?:data|scale)(?:\.|$)", ""),
    ("torchao", r"\._weight_(?:qdata|scale)\w*$", ""),
    ("HQQ", r"\.W_q$", ""),
    ("compressed-tensors", r"\.weight_(?:packed|global_scale)$", ""),
    ("DFloat11", r"\.encoded_exponent$", "DFloat11's loader"),
    ("SDNQ", r"\.svd_(?:up|down)$", "SDNQ's loader"),
    ("MLX", r"\.biases$", ""),
)
_PART = re.compile("|".join(f"({pattern})" for _, pattern, _ in _LIBRARIES))


def check_not_foreign(names: Collection[str], label: str) -> None:
    # Any layer may have `biases`. MLX's have `scales` too.
    parts = (name for name in names if not name.endswith(".biases") or f"{name[:-6]}scales" in names)
    found = {match.lastindex: name for name in parts if (match := _PART.search(name)) and match.lastindex}
    if found:
        library, _, loader = _LIBRARIES[min(found) - 1]
        raise WeightliftError(
            f"{label} is quantized by {library} (it has {text.printable(found[min(found)])}), which ComfyUI "
            f"cannot run. Use the model's bf16, FP8 or int8 convrot file{f', or {loader}' if loader else ''}."
        )
