"""Telling MiniMax H3's makers' layout from ComfyUI's, which has the same names for other rows."""

from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint.mapping import Checkpoint
from ..checkpoint.provenance import recorded_recipe
from ..common import WeightliftError
from ..families import modules_of
from ..families.links import links
from ..families.row_order import order_shown
from ..families.table import Layout, module_shapes
from ..quant.weight import QuantizedWeight
from .component import Component

ASSUMED = (
    "its q, k and v rows are assumed to be in ComfyUI's order. The makers' own shards interleave them per head: "
    "keep their config.json beside those"
)
_SAMPLED_LAYERS = 6


def row_order(model: Component, checkpoint: Checkpoint, config: Mapping[str, Any]) -> Layout | None:
    """The layout that the best evidence shows; None if there is none."""
    if model.family is None or not model.family.original_class or model.layout == "diffusers":
        return model.layout
    recipe = recorded_recipe(checkpoint.metadata, model.label)
    if recorded := (recipe or {}).get("layout"):
        return "original" if recorded == "original" else "comfy"
    # Only ComfyUI's order is published with its markers, but `bake` marks what it is given.
    if not recipe and any(isinstance(t, QuantizedWeight) and t.is_marked for t in model.tensors.values()):
        return "comfy"
    if "adaln_t_table" in model.tensors:  # the pruned model is ComfyUI's own
        return "comfy"
    if shown := order_shown(_sizes(model)):
        return shown
    return "original" if config.get("_class_name") == model.family.original_class else None


def _sizes(model: Component) -> torch.Tensor:
    """For a few layers, the size of the first row of each run that is as long as a head."""
    assert model.family is not None
    matches = model.family.find_all(modules_of(model.tensors), "comfy")
    fused = sorted(
        name for name, match in matches.items() if match.mapping.per_head and f"{name}.weight" in model.tensors
    )
    shapes, sizes = module_shapes(model.shapes), list[torch.Tensor]()
    for module in fused[:: len(fused) // _SAMPLED_LAYERS + 1]:
        starts = sorted(link.source_row for link in links({module: matches[module]}, "original", shapes))
        weight = model.tensors[f"{module}.weight"]
        rows = torch.empty(len(starts), weight.spec.columns, dtype=torch.float32, device="cpu")
        if starts[-1] >= weight.spec.rows or (sizes and len(starts) != len(sizes[0])):
            continue
        try:
            weight = weight.opened()
            for start, row in zip(starts, rows.split(1), strict=True):
                weight.read_rows(start, row)
        except WeightliftError:  # a format that only ComfyUI decodes
            continue
        sizes.append(rows.norm(dim=1))
    return torch.stack(sizes) if sizes else torch.empty(0, 0, device="cpu")
