"""Chroma: Flux with one small network in place of all its modulation."""

from .flux import BLOCKS, DEPTHS, FLUX, INPUTS, as_comfy, embedder
from .table import Family, KeyMapping, optional, same, within

_GUIDANCE = "distilled_guidance_layer"

CHROMA = Family(
    "chroma",
    "Chroma",
    markers=((f"{_GUIDANCE}.in_proj",), (f"{_GUIDANCE}.out_proj",)),
    base=FLUX,
    clip_type="chroma",
    depths=DEPTHS,
    published={3072: (19, 38)},
    precise_layers=rf"{_GUIDANCE}\.|nerf_blocks\.",
    mappings=as_comfy(
        *optional(INPUTS[0], KeyMapping("final_layer.linear", "proj_out")),  # Radiance has others for its pixels
        INPUTS[1],
        *within(_GUIDANCE, _GUIDANCE, *same("in_proj", "out_proj"), *embedder("layers.#", "layers.#")),
        *optional(*same(*(f"{_GUIDANCE}.norms.{n}" for n in range(5)))),
        *(mapping for mapping in BLOCKS if not mapping.comfy.endswith(".lin")),
    ),
)
