"""Offload with no limit set: merge the LoRAs once, and let the host move the weights.

It goes layer by layer and fills all free VRAM, so it moves fewer bytes than a ring of whole blocks would. What it does
badly is to merge the LoRAs again at every step, into each weight that does not fit.
"""

import uuid

import comfy.lora
import comfy.utils

from ....loaders.common import memory, text
from ....loaders.offload.blocks import find_blocks
from ....loaders.offload.placement import Options
from .. import session
from ..contract import Patcher
from ..model import gguf_originals, layers
from ..model.source import note_merged
from .merged import merge


def suits(patcher: Patcher, options: Options) -> bool:
    """Without dynamic VRAM, the host needs the model in RAM, and under --highvram it does not offload at all."""
    if options.resident_blocks >= 0 or options.budget_gb or patcher.load_device.type != "cuda":
        return False
    offloads = patcher.offload_device.type == "cpu"
    return patcher.is_dynamic() or (offloads and options.source != "disk" and patcher.model_size() <= memory.free_ram())


def merge_once(clone: Patcher, storage: str, room: int) -> list[str]:
    """Merge the pending patches of a new patcher's blocks into its tree, and give the report."""
    mover = "ComfyUI's dynamic VRAM" if clone.is_dynamic() else "ComfyUI's own offloading"
    size = clone.model_size()
    lines = [f"{mover} moves the weights ({text.size(size)}); set budget_gb or resident_blocks for a fixed limit"]
    blocks = tuple(f"{layers.PREFIX}{name}." for name in find_blocks(clone.model.diffusion_model))
    keys = [key for key in clone.patches if key.startswith(blocks) and _keeps_shape(clone, key)]
    if keys and storage == "auto" and size <= room:
        return [*lines, "the model fits on the GPU, where its LoRAs are merged once as it loads"]
    if keys:
        merged = merge(clone, keys, clone.load_device, storage, session.progress_bar())
        for key in keys:
            comfy.utils.set_attr(clone.model, key, merged.tensors.pop(key))
            del clone.patches[key]
        gguf_originals.forget(clone, keys)
        note_merged(clone, "Block Offload Loader")
        clone.patches_uuid, clone.size = uuid.uuid4(), 0
        lines.append(f"LoRAs were merged once into {text.count(len(keys), 'weight')}, {merged.where}")
    return lines


def _keeps_shape(patcher: Patcher, key: str) -> bool:
    weight = comfy.utils.get_attr(patcher.model, key)
    return bool(comfy.lora.calculate_shape(patcher.patches[key], weight, key) == weight.shape)
