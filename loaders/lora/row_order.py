"""LoRAs for MiniMax H3's fused q, k and v, whose rows trainers have in either of two orders under one name."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from ..families.row_order import order_shown
from .adapters import LowRank
from .header import was_rewritten
from .parse import LoraFile, Module
from .scales import STOCK
from .target import Target

_REGROUPED = f"its q, k and v rows are for each head in turn, {{}}, and are regrouped; {STOCK} would not"
_IF_COMFY = "if it was trained on a ComfyUI file, take `.default` out of its tensors' names"
_ASSUMED = (
    "nothing shows the order of its q, k and v rows, so ComfyUI's is assumed; if it was trained on the makers' files, "
    "put `.default` before `.weight` in its tensors' names"
)


def with_row_order(file: LoraFile, target: Target) -> LoraFile:
    """The file with the modules marked that have the makers' order. Names that ComfyUI reads have ComfyUI's."""
    if target.family is None or not target.family.original_class:
        return file
    runs = {module.stem: count for module in file.modules if (count := _runs(module, target))}
    fused = [module for module in file.modules if module.stem in runs]
    if not fused:
        return file
    shown = order_shown(_sizes(fused, runs[fused[0].stem]))
    if _says_per_head(file.metadata) and shown != "comfy":
        per_head, note = True, _REGROUPED.format("as its header says")
    elif all(module.stem.startswith(("diffusion_model.", "lora_unet_")) for module in fused):
        return file
    elif shown:
        per_head, note = shown == "original", _REGROUPED.format("as its values show") if shown == "original" else ""
    elif all(module.dialect == "DiffSynth" for module in fused):
        per_head, note = True, f"{_REGROUPED.format('as diffusers assumes for DiffSynth')}; {_IF_COMFY}"
    else:
        per_head, note = False, _ASSUMED
    modules = [replace(module, per_head=per_head) if module.stem in runs else module for module in file.modules]
    return replace(file, modules=modules, notes=[*file.notes, *filter(None, [note])])


def _says_per_head(header: Mapping[str, str]) -> bool:
    """A converter keeps the trainer's entries, whatever it does to the rows."""
    implied = "grouped" if header.get("key_format") == "minimax-h3-native" else ""
    return header.get("qkv_layout", implied) == "grouped" and not was_rewritten(header)


def _runs(module: Module, target: Target) -> int:
    """Into how many runs of a head's length its rows fall, if their order is in doubt."""
    named = target.find(module.stem, module.name)
    per_head = target.in_trainers_order(named, True, False) if named else None
    if not named or not per_head or per_head == named:
        return 0
    return max(len(named), len(per_head))


def _sizes(modules: list[Module], runs: int) -> torch.Tensor:
    ups = (own.up for module in modules for _, own in module.changes if isinstance(own, LowRank))
    sizes = [up.float().reshape(runs, -1).norm(dim=1) for up in ups if len(up) % runs == 0]
    return torch.stack(sizes) if sizes else torch.empty(0, runs, device="cpu")
