"""Write a recipe's tensors to safetensors files."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.lazy import HeldTensor
from ..checkpoint.mapping import Source
from ..checkpoint.provenance import header_metadata
from ..common import Progress, WeightliftError
from ..execute.executor import Executor
from ..execute.files import Destination, write_plan
from ..execute.world import Ranks, World
from ..families.names import has_inner_module
from ..lora.stack import Stack
from ..model.for_comfy import for_bake
from ..model.for_diffusers import config_for
from ..model.single_file import for_stock, stock_names, with_tokenizer
from ..model.stored import StoredComponent
from ..plan import Plan
from ..quant.unmarked import assumed_packing, check_not_assumed
from ..quant.weight import has_scales
from .recipe import Recipe, as_recipe


@dataclass(frozen=True)
class Baked:
    files: list[Path]
    report: str


def bake(
    recipe: Recipe | Source,
    out: str | os.PathLike[str],
    *,
    max_shard_size: str | int | None = None,
    per_block: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
    device: torch.device | str | None = None,
    group: Ranks = None,
) -> Baked:
    """Stream a recipe to one file, to shards of at most `max_shard_size`, or to a file per block.

    A family with a table gets ComfyUI's names, unless the recipe names a layout. With a `group`, every rank of it
    must call this, and they divide the work.
    """
    recipe, world = as_recipe(recipe), World(group, alone=group is None)
    with world.together():
        destination = Destination.of(out, max_shard_size, per_block, overwrite)
        is_set = per_block or max_shard_size is not None
        model = recipe.open()
        if not (is_set or model.family or has_inner_module(model.checkpoint)):
            model = recipe.open(unwrap=True)
        model.check_is_model()
        model.check_complete(recipe.keys)
        check_not_assumed(assumed_packing(model.tensors), model.label)
        model = for_bake(model, recipe.layout, is_set, recipe.keys, recipe.mmap)
        stack = recipe.stack(model)
        plan, prefix = _plan_model(recipe, model, stack, is_set), model.prefix if model.others else ""
        if model.others and not is_set and recipe.layout in (None, "comfy"):
            prefix = model.stock_prefix
        if is_set and recipe.layout == "diffusers":
            plan, config = _with_config(plan, model)
            destination, prefix = replace(destination, config=config), "" if config else prefix
        plan = recipe.with_others(plan, model, stack, prefix)
        if not plan.steps:
            raise WeightliftError(f"{model.label}: include and exclude leave no tensor to write. Change them.")
    inputs = [*model.files, *(path for seen in stack.coverage for path in seen.file.paths)]
    inputs += [Path(recipe.calibration)] if isinstance(recipe.calibration, (str, os.PathLike)) else []
    destination = replace(destination, inputs=inputs)

    def header(made: Plan) -> dict[str, str]:
        return header_metadata(recipe.record(model, stack, made), model.metadata, stack.digests())

    files, lines = write_plan(plan, destination, header, Executor(device or world.compute_device), progress, world)
    return Baked(files, "\n".join(lines))


def _plan_model(recipe: Recipe, model: StoredComponent, stack: Stack, is_set: bool) -> Plan:
    """Only this pack reads a folder. A single file is for ComfyUI's own loaders too."""
    quantizes = bool(recipe.format or recipe.size_gb) or model.is_gguf_quantized
    names = {} if is_set and not recipe.layout else stock_names(model, recipe.layout, quantizes)
    if not is_set:
        model = for_stock(model, names)
    elif model.checkpoint.is_gguf:  # the tokenizer is in its header
        model = with_tokenizer(model, model.tensors)
    misread = (name for name in model.never_quantized if has_scales(model.tensors[name]))
    dtypes = {name: recipe.dtype or model.tensors[name].spec.dtype for name in misread}
    settings = {name: HeldTensor(value, "A LoRA") for name, value in stack.settings.items()}
    made = recipe.plan_model(replace(model, tensors={**model.tensors, **settings}), stack, dtypes)
    return replace(made, steps=[replace(step, name=names.get(step.name, step.name)) for step in made.steps])


def _with_config(made: Plan, model: StoredComponent) -> tuple[Plan, dict[str, Any] | None]:
    """A quantized folder gets no config, so that diffusers refuses it: it would leave out the scales."""
    quantized = any(step.codec for step in made.steps)
    config = None if quantized else config_for(model, {step.name: step.spec.shape for step in made.steps})
    why = "it is quantized" if quantized else "no config of diffusers' is known for this model"
    return replace(made, notes=[*made.notes, *([] if config else [f"from_pretrained will not load it: {why}"])]), config
