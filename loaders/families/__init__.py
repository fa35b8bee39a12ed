"""One table of names per model family, serving checkpoints and LoRAs alike."""

from collections.abc import Iterable

from .anima import ANIMA
from .chroma import CHROMA
from .flux import FLUX
from .flux2 import FLUX_2
from .flux3 import FLUX_3
from .hunyuan_video import FRAMEPACK, HUNYUAN_VIDEO, HUNYUAN_VIDEO_15
from .krea2 import KREA_2
from .ltx2 import LTX_2
from .ltx_video import LTX_VIDEO
from .minimax_h3 import H3, H3_PRUNED
from .named_only import SD_1, SD_3, SDXL
from .qwen_image import QWEN_IMAGE, QWEN_IMAGE_21
from .table import Family, split_suffix
from .wan import WAN
from .wan_variants import WAN_ANIMATE, WAN_ANIMATE_2, WAN_S2V
from .z_image import Z_IMAGE

# The first that fits wins, so a family comes before any whose markers it also has.
FAMILIES = (
    *(FLUX_3, FLUX_2, WAN_ANIMATE, WAN_ANIMATE_2, WAN_S2V, WAN, FRAMEPACK, HUNYUAN_VIDEO_15, HUNYUAN_VIDEO, FLUX),
    *(QWEN_IMAGE_21, QWEN_IMAGE, Z_IMAGE, LTX_2, LTX_VIDEO, CHROMA, H3_PRUNED, H3, KREA_2, ANIMA, SD_3, SDXL, SD_1),
)


def modules_of(names: Iterable[str]) -> set[str]:
    return {split_suffix(name)[0] for name in names}


def detect(names: Iterable[str]) -> Family | None:
    """The family of a model with these tensor names."""
    modules = modules_of(names)
    return next((family for family in FAMILIES if any(modules.issuperset(group) for group in family.markers)), None)


def describes_any(names: Iterable[str], candidates: Iterable[str]) -> bool | None:
    """Whether any candidate is a name that this model's family has; None if the family has no table."""
    modules = modules_of(names)
    family = detect(modules)
    if family is None or not family.mappings:
        return None
    layout = family.layout_of(modules)
    return any(family.find(module, layout) for module in modules_of(candidates))
