"""Filling a size limit: the bytes that a plan leaves over raise the layers that gain most to 8 or 16 bits."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..checkpoint.lazy import JoinedTensor
from ..common import WeightliftError, text
from ..common.knapsack import Option, best_levels
from ..model.selection import nearest_fitting
from ..plan import Plan, Step, output_specs
from ..quant import UNPACKED
from ..quant.gguf_error import noise
from ..quant.weight import is_quantized

_RUNS, _RUN_ROWS = 4, 16
_HEADER_BYTES, _ENTRY_BYTES = 4096, 96  # at most: a file's own fields, and each tensor's apart from its name


def check_size(plan: Plan, reserved: int) -> int:
    """The bytes that the plan leaves of its limit, `reserved` apart. One that is over it is refused."""
    assert plan.size_limit is not None
    least = reserved + _HEADER_BYTES + sum(map(_nbytes, plan.steps))
    if least > plan.size_limit.nbytes:
        unit = 10 ** (math.floor(math.log10(least)) - 3)
        raise WeightliftError(
            f"{plan.size_limit.label}: size_gb is {plan.size_limit.nbytes / 1e9:g}, and these settings need at least "
            f"{math.ceil(least / unit) * unit / 1e9:g}. Raise size_gb, or choose a smaller format."
        )
    return plan.size_limit.nbytes - least


def trials(plan: Plan) -> list[Step]:
    """Steps that round a sample of each layer in each codec that it could have.

    They leave the LoRAs out, so that the choice does not move with a strength.
    """
    steps = []
    for choice in (choice for step in plan.steps for choice in _choices(step) if choice.action == "quantize"):
        source, rows = choice.source, choice.source.spec.rows
        if choice.spec.shape == source.spec.shape:
            if rows > _RUNS * _RUN_ROWS:
                source = JoinedTensor([(source, run * rows // _RUNS, _RUN_ROWS) for run in range(_RUNS)])
            steps.append(
                Step(_trial_name(choice), source, codec=choice.codec, max_error=math.inf, moments=choice.moments)
            )
    return steps


def filled(plan: Plan, snr_db: Mapping[str, float], reserved: int) -> Plan:
    """The plan with its spare bytes spent, one rise at a time, where each byte takes away the most squared error.

    `snr_db` is of each trial's output where it has a calibration, and otherwise of its weight.
    """
    choices = [_choices(step) for step in plan.steps]

    def option(step: Step) -> Option:
        return Option(_nbytes(step), noise(snr_db.get(_trial_name(step), 0)) if step.action == "quantize" else 0)

    levels, spare = best_levels([list(map(option, own)) for own in choices], check_size(plan, reserved))
    steps = [own[level] for own, level in zip(choices, levels, strict=True)]
    raised = Counter(_outcome(new) for old, new in zip(plan.steps, steps, strict=True) if new is not old)
    spent = ", ".join(f"{text.count(layers, 'layer')} {outcome}" for outcome, layers in sorted(raised.items()))
    return Plan(steps, [*plan.notes, f"size_gb: {spent or 'no layer raised'}; {text.size(spare)} to spare"])


def _choices(step: Step) -> list[Step]:
    """What a weight could become, the smallest first."""
    if step.action != "quantize" or step.codec is None or step.unquantized().codec == step.codec:
        return [step]
    eight_bits, widest = nearest_fitting(UNPACKED, step.spec.shape), step.unquantized()
    if step.dtype is None and widest.spec.dtype.itemsize > 2:
        widest = replace(widest, dtype=torch.bfloat16)
    if step.codec.bits < 8 and eight_bits and not is_quantized(step.source):
        return [step, replace(step, codec=eight_bits, fast_matmul=True), widest]
    return [step, widest]


def _trial_name(step: Step) -> str:
    return f"{step.name} as {step.codec.title}" if step.codec else step.name


def _outcome(step: Step) -> str:
    if is_quantized(step.source):
        return "left as they are stored"
    return f"raised to {8 * step.spec.dtype.itemsize} bits"


def _nbytes(step: Step) -> int:
    """With its place in a file's header."""
    return sum(spec.nbytes + len(name) + _ENTRY_BYTES for name, spec in output_specs(step.tasks()).items())
