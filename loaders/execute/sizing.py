"""Filling a size limit: the bytes that a plan leaves over raise the layers that gain most to more bits."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from statistics import median

import torch

from ..checkpoint.gguf_tensor import is_gguf_quantized
from ..common import WeightliftError, text
from ..common.knapsack import Option, best_levels
from ..model.host import Host
from ..model.selection import SECOND_ROUNDING, is_conversion, nearest_fitting
from ..plan import Plan, Step, output_specs
from ..quant import UNPACKED
from ..quant.codec import Codec
from ..quant.error import BF16_DB, FORMAT_DB, noise
from ..quant.weight import is_quantized

_FEEDBACK_DB = 4.0
_TIE, _GOLDEN = 1e-6, (5**0.5 - 1) / 2
_HEADER_BYTES, _ENTRY_BYTES = 4096, 96  # at most: a file's own fields, and each tensor's apart from its name


def check_size(plan: Plan, reserved: int) -> None:
    """Refuse a plan that is over its limit, with `reserved` bytes apart."""
    assert plan.size_limit is not None
    least = _size([choices[0] for choices in _all_choices(plan)], reserved)
    if least > plan.size_limit.nbytes:
        remedy = "Raise size_gb" + ("" if plan.size_limit.auto else ", or choose a smaller format")
        raise WeightliftError(
            f"{plan.size_limit.label}: size_gb is {plan.size_limit.nbytes / 1e9:g}, and these settings need at least "
            f"{text.gb_to_type(least)}. {remedy}."
        )


def filled(plan: Plan, reserved: int) -> Plan:
    """The plan with its spare bytes spent where they take away the most error from the model's output.

    A format's error is much the same for any trained weight, so no weight is read.
    """
    limit, choices = plan.size_limit, _all_choices(plan)
    assert limit is not None
    if limit.is_asked:
        check_size(plan, reserved)
    ladders = [
        [Option(_nbytes(step), importance * _noise(step)) for step in own]
        for own, importance in zip(choices, _importances(plan.steps), strict=True)
    ]
    levels, spare = best_levels(ladders, limit.nbytes - _size([own[0] for own in choices], reserved))
    steps = [own[level] for own, level in zip(choices, levels, strict=True)]
    if limit.auto:
        return Plan(steps, [*_what_and_why(plan, steps, spare), *plan.notes])
    raised = Counter(_outcome(new) for old, new in zip(plan.steps, steps, strict=True) if new is not old)
    spent = ", ".join(f"{text.count(layers, 'layer')} {outcome}" for outcome, layers in sorted(raised.items()))
    room = f"size_gb left room for {spent}" if spent else "size_gb left no room to raise a layer"
    return Plan(steps, [*plan.notes, f"{room}; {text.size(spare)} to spare"])


def _importances(steps: Sequence[Step]) -> list[float]:
    """By a calibration's probes. Without them all are alike, so the smallest rise first, spread over the blocks."""
    usual = median([step.sensitivity for step in steps if step.sensitivity is not None] or [1.0])
    ranks = defaultdict[tuple[int, ...], Iterator[int]](count)
    return [
        (usual if step.sensitivity is None else step.sensitivity) + _TIE * (next(ranks[step.spec.shape]) * _GOLDEN % 1)
        for step in steps
    ]


def _noise(step: Step) -> float:
    if step.action != "quantize" or step.codec is None:
        return noise(BF16_DB) if _is_narrowed(step) else 0.0
    return noise(FORMAT_DB[step.codec.name] + _FEEDBACK_DB * step.feedback)


def _all_choices(plan: Plan) -> list[list[Step]]:
    assert plan.size_limit is not None
    host = plan.size_limit.auto
    ladder = host.ladder(plan.size_limit.is_asked) if host else (UNPACKED,)
    return [_choices(step, ladder, host) for step in plan.steps]


def _choices(step: Step, ladder: Sequence[Codec], auto: Host | None) -> list[Step]:
    """What a weight could become, the smallest first."""
    if step.action != "quantize" or step.codec is None or step.unquantized().codec == step.codec:
        return [step]
    choices, widest = [step], step.unquantized()
    if step.dtype is None and widest.spec.dtype.itemsize > 2:
        widest = replace(widest, dtype=torch.bfloat16)
    for codec in (nearest_fitting(own, step.spec.shape) for own in ladder):
        wider = codec and choices[-1].codec and codec.bits > choices[-1].codec.bits
        if codec and wider and (not is_quantized(step.source) or (auto and is_conversion(step.source, codec))):
            choices.append(replace(step, codec=codec, fast_matmul=True))
    if auto and choices[-1].codec and choices[-1].codec.bits == 8:
        # 16 bits would give back nothing of what a GGUF has lost, and FP8 is slower where the card prefers int8.
        if is_gguf_quantized(step.source) or (is_quantized(step.source) and auto.prefers_int8):
            return choices
        if is_quantized(step.source):
            choices.pop()
    is_fp32 = auto and step.dtype is None and _is_narrowed(widest) and widest.codec is None
    return [*choices, widest, *([step.unquantized()] if is_fp32 else [])]


def _what_and_why(plan: Plan, steps: Sequence[Step], spare: int) -> list[str]:
    limit = plan.size_limit
    assert limit is not None and limit.auto is not None
    chosen = [new for old, new in zip(plan.steps, steps, strict=True) if old.action == "quantize"]
    rounded = [own for own in chosen if own.action == "quantize"]
    counts = Counter(own.codec.name for own in rounded if own.codec)
    counts.update("16 bits" for own in chosen if own.codec is None and _is_narrowed(own))
    made = [f"{text.count(layers, 'layer')} to {name}" for name, layers in counts.most_common()]
    left = [f"{rest:,} left as they are"] if (rest := len(chosen) - counts.total()) else []
    what = ", ".join([*made, *left]) if made else f"nothing is rounded ({text.size(limit.nbytes - spare)})"
    again = [own for own in rounded if is_quantized(own.source)]
    if limit.is_asked:
        why = "is the most exact mix within size_gb"
    elif spare < 0:
        least = "your other settings allow" if limit.is_hemmed_in else "runs fast here"
        why = f"is the smallest that {least}, and still too large for {limit.auto.card}, so a part is offloaded"
    else:
        faster = ", where int8 is faster than FP8" if any(own.codec == UNPACKED for own in again) else ""
        why = f"leaves room for sampling on {limit.auto.card}{faster}"
    return [f"auto: {what}, which {why}", *([f"{text.count(len(again), 'layer')} {SECOND_ROUNDING}"] if again else [])]


def _is_narrowed(step: Step) -> bool:
    return step.spec.dtype.itemsize < step.source.spec.dtype.itemsize


def _size(steps: Sequence[Step], reserved: int) -> int:
    return reserved + _HEADER_BYTES + sum(map(_nbytes, steps))


def _outcome(step: Step) -> str:
    if is_quantized(step.source):
        return "as they are stored"
    return f"in {8 * step.spec.dtype.itemsize} bits"


def _nbytes(step: Step) -> int:
    """With its place in a file's header."""
    return sum(spec.nbytes + len(name) + _ENTRY_BYTES for name, spec in output_specs(step.tasks()).items())
