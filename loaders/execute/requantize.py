"""Quantizing a model that is already loaded, where only the weights that change are made anew."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace

import torch

from ..checkpoint.spec import is_wide_float
from ..common import Progress, text
from ..lora.patch import Patches
from ..model.component import Component
from ..plan import Plan, Policy, Step, plan
from ..quant.codec import Codec
from ..quant.weight import is_quantized
from .executor import Executor
from .storage import Stored


def plan_changes(
    component: Component,
    patches_of: Callable[[str, bool], Patches],
    held_dtype: Callable[[str], torch.dtype] | None,
    policy: Policy,
    executor: Executor,
    progress: Progress,
    reserved: int,
    restored: Collection[str] = (),
) -> Plan:
    """A quantized weight keeps its LoRAs as it has them, unless it is rounded again; `patches_of` is told if it is.

    A merged weight that is not quantized gets the dtype that a GPU will hold it in, and so is rounded once.
    The `restored` weights are a GGUF's own in place of their conversion, so each is made anew, whatever it becomes.
    """
    quantized = {name for name, tensor in component.tensors.items() if is_quantized(tensor)}
    unpatched = plan(component, {}, replace(policy, calibration=None)).steps if quantized else ()
    left = quantized - {step.name for step in unpatched if step.action == "quantize"}
    patches = {
        n: own for n in component.tensors if n not in left and (own := patches_of(n, n in quantized or n in restored))
    }
    held = {name: held_dtype(name) for name in {*patches, *restored} - quantized if held_dtype}
    whole = plan(component, patches, replace(policy, dtypes={n: d for n, d in held.items() if is_wide_float(d)}))
    if whole.size_limit or (quantized - left and policy.max_error):
        whole = executor.measured(whole, progress, reserved=reserved)
    changed = {s.name for s in whole.steps if s.action == "quantize" or (_changes(s) and s.name not in quantized)}
    return Plan([step for step in whole.steps if step.name in changed or step.name in restored], whole.notes)


def _changes(step: Step) -> bool:
    return step.action == "merge" or (step.action == "cast" and step.dtype is not None)


def rounds_any(changes: Plan) -> bool:
    """Otherwise it would only merge LoRAs."""
    return any(step.codec or step.spec.dtype.itemsize < step.source.spec.dtype.itemsize for step in changes.steps)


def describe(changes: Plan, stored: Stored, codec: Codec | None, before: int, after: int) -> list[str]:
    """The report, for a model of these sizes. Without a codec the format is `auto`, whose note says what it chose."""
    counts = Counter(step.codec.name for step in changes.steps if step.codec)
    made = ", ".join(f"{text.count(layers, 'layer')} to {name}" for name, layers in counts.most_common())
    chosen = f"{made or 'no layer is rounded'}: " if codec else ""
    lines = [f"{chosen}{text.size(before)} -> {text.size(after)}, {stored.where}", *changes.notes]
    if changes.gguf_error(stored.errors):
        lines.append("rounded from the GGUF's own values, and not from what the loader made of them")
    if merged := sum(bool(step.patches) for step in changes.steps):
        once = "" if any(is_quantized(step.source) for step in changes.steps) else "one "
        when = f" before the {once}rounding" if counts else ""
        lines.append(f"LoRAs were merged into {text.count(merged, 'weight')}{when}")
    if stored.replaces_other_strengths:
        lines.append(
            "each change of a strength writes this file again, and only the last two are kept. To try strengths "
            "quickly, put Apply LoRA Stack after this node"
        )
    return lines
