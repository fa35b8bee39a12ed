"""Putting a matched LoRA stack on a MODEL or a CLIP: as pending patches, or as sidecars."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ....loaders.common import WeightliftError, text
from ....loaders.lora.patch import Patches, WeightPatch, patched_shape, weight_patches
from ....loaders.lora.schedule import Schedule
from ....loaders.lora.stack import Coverage
from ....loaders.plan import Policy, plan
from ..contract import Patcher
from ..model import layers
from ..model.dtypes import held_dtype
from . import hooks, schedule, sidecars
from .merge import add_pending
from .rewrite import can_rewrite, takes_function
from .stock import opaque_patch


def apply_patches(clone: Patcher, patches: Mapping[str, Patches], prefix: str, mode: str) -> list[str]:
    """Give a fresh clone the patches of the weights under `prefix`, and return the plan's notes."""
    if not patches:
        return []
    component, held, pending = layers.component(clone, prefix), {}, dict[str, Patches]()
    for name, own in patches.items():
        key = prefix + name
        if (dtype := held_dtype(*layers.owner(clone, key))).itemsize == 1:
            held[name] = dtype
        earlier = opaque_patch(key, clone.patches.get(key, []), component.tensors[name].spec.shape)
        needs_values = not all(patch.additive for patch, _ in weight_patches(own))
        pending[name] = [earlier, *(sidecars.constant(clone, key) if needs_values else ())]
    made = plan(component, patches, Policy(dtypes=held, lora_mode=mode, host_merges=True), pending)
    if merged := [step for step in made.steps if step.patches]:
        add_pending(clone, {prefix + s.name: (weight_patches(s.patches), s.source.spec.shape) for s in merged})
    if beside := {prefix + step.name: step.sidecars for step in made.steps if step.sidecars}:
        sidecars.add(clone, beside)
    hooks.enable(clone)
    if number := sidecars.merge_under_foreign_code(clone):
        return [*made.notes, f"but they are merged in {text.count(number, 'layer')} that another pack's node computes"]
    return list(made.notes)


def apply_rows(clone: Patcher, rows: Sequence[tuple[Coverage, Schedule | None]], mode: str) -> list[str]:
    """Give a fresh clone of a MODEL its LoRAs, each for all steps or on a schedule, and return notes."""
    constant, scheduled = (defaultdict[str, list[tuple[WeightPatch, float]]](list) for _ in range(2))
    for coverage, timing in rows:
        for name, own in coverage.patches.items():
            if timing:
                _check_can_follow(clone, name, own, coverage.file.label)
            (scheduled if timing else constant)[name] += [(replace(p, schedule=timing), s) for p, s in own]
    lines = apply_patches(clone, constant, layers.PREFIX, mode)
    schedule.enable(clone, {timing: coverage.file.label for coverage, timing in rows if timing and coverage.patches})
    if not scheduled:
        return lines
    made = plan(layers.component(clone, layers.PREFIX), scheduled, Policy(lora_mode="runtime", host_merges=True))
    steps = [step for step in made.steps if step.name in scheduled]
    sidecars.add(clone, {layers.PREFIX + step.name: step.sidecars or weight_patches(step.patches) for step in steps})
    hooks.enable(clone)
    return [*lines, f"in {text.count(len(steps), 'weight')}, LoRAs follow the steps"]


def _check_can_follow(clone: Patcher, name: str, patches: Patches, lora: str) -> None:
    place, shape = layers.owner(clone, layers.PREFIX + name), layers.shape(clone, layers.PREFIX + name)
    if patched_shape(shape, patches) != shape or not (takes_function(*place) or can_rewrite(*place)):
        raise WeightliftError(
            f"{lora} changes {text.printable(name)}, which cannot follow the steps. Set start to 0, end to 1 and fade "
            f"to none, or leave that out with the blocks entry *{text.printable(name)}:0."
        )
