"""Weightlift: sharded checkpoints, LoRA stacks, 8-bit weights and block offload, right or refused by name.

This file is both the ComfyUI pack's entry point and the library's public API. Names are imported on
first use, so that neither pays for the other.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .loaders.calibration.calibrate import calibrate as calibrate
    from .loaders.calibration.calibration import Calibration as Calibration
    from .loaders.checkpoint.mapping import Checkpoint as Checkpoint
    from .loaders.common.errors import WeightliftError as WeightliftError
    from .loaders.common.progress import terminal_bar as terminal_bar
    from .loaders.distributed.broadcast import load_broadcast as load_broadcast
    from .loaders.distributed.chunks import chunk as chunk
    from .loaders.distributed.gather import gather as gather
    from .loaders.distributed.gather import save_gathered as save_gathered
    from .loaders.distributed.shard import load_sharded as load_sharded
    from .loaders.library.bake import Baked as Baked
    from .loaders.library.bake import bake as bake
    from .loaders.library.merge_loras import merge_loras as merge_loras
    from .loaders.library.modules import load_into as load_into
    from .loaders.library.recipe import Recipe as Recipe
    from .loaders.lora.stack import Lora as Lora
    from .loaders.offload.model import Offload as Offload
    from .loaders.offload.model import offload_blocks as offload_blocks

__version__ = "0.1.0"
WEB_DIRECTORY = "web"

_HOMES = {
    "Baked": "library.bake",
    "Calibration": "calibration.calibration",
    "Checkpoint": "checkpoint.mapping",
    "Lora": "lora.stack",
    "Offload": "offload.model",
    "Recipe": "library.recipe",
    "WeightliftError": "common.errors",
    "bake": "library.bake",
    "calibrate": "calibration.calibrate",
    "chunk": "distributed.chunks",
    "gather": "distributed.gather",
    "load_broadcast": "distributed.broadcast",
    "load_into": "library.modules",
    "load_sharded": "distributed.shard",
    "merge_loras": "library.merge_loras",
    "offload_blocks": "offload.model",
    "save_gathered": "distributed.gather",
    "terminal_bar": "common.progress",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".loaders.{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


async def comfy_entrypoint() -> Any:
    """What ComfyUI calls to get the nodes."""
    from .nodes import extension

    return extension.Weightlift()
