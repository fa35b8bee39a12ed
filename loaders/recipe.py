"""A checkpoint, its LoRAs and its quantization: planned from headers, then streamed through the pass."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch

from . import text
from .checkpoint.filters import KeyFilter, Patterns, spelled
from .checkpoint.mapping import Checkpoint, Source
from .checkpoint.spec import Spec
from .errors import WeightliftError
from .families.table import LAYOUTS, Layout
from .job import Job, output_specs, plan_jobs
from .lora.fused import through_fused
from .lora.merge import Term
from .lora.stack import Lora, Stack, plan_stack
from .lora.target import Target
from .pipeline import Pass
from .progress import Progress
from .quant import format_named
from .quant.plan import Selection, is_quantized, select
from .quant.stored import is_rescaled
from .weights import Weights


@dataclass(frozen=True)
class Plan:
    """Everything that a recipe will do, known before any weight is read."""

    weights: Weights
    stack: Stack
    jobs: list[Job]
    notes: list[str]
    beside: dict[str, list[Term]] = field(default_factory=dict)
    """LoRAs left to run beside weights that were quantized already."""

    @property
    def specs(self) -> Mapping[str, Spec]:
        return output_specs(self.jobs)

    def lines(self) -> list[str]:
        return [self.weights.summary(), *self.stack.lines(), *self.notes]


@dataclass(frozen=True)
class Recipe:
    """A checkpoint with LoRAs merged in and linear layers quantized. Making one reads nothing.

    `include` and `exclude` choose the tensors that come out; `quantize_include` and `quantize_exclude` the
    layers that get `format`. `dtype` is for all other floats, and `layout` renames a known family's tensors.
    With `strict`, a LoRA that does not apply in full is refused.
    """

    source: Source
    loras: Sequence[Lora | Source | tuple[Source, float]] = ()
    format: str | None = None
    _: KW_ONLY
    include: Patterns = None
    exclude: Patterns = None
    quantize_include: Patterns = None
    quantize_exclude: Patterns = None
    dtype: torch.dtype | None = None
    layout: Layout | None = None
    fast_matmul: bool = False
    strict: bool = False
    mmap: bool = True

    def __post_init__(self) -> None:
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise WeightliftError(
                f"dtype is {self.dtype!r}. Give a floating-point one such as torch.bfloat16; to quantize, set format."
            )
        if self.layout not in (None, *LAYOUTS):
            raise WeightliftError(f"'{self.layout}' is not a layout. Choose one of {', '.join(LAYOUTS)}.")

    def open(self) -> Weights:
        return Weights.of(Checkpoint(self.source, mmap=self.mmap))

    def plan(self, weights: Weights | None = None, linear: Collection[str] | None = None) -> Plan:
        """Check everything that headers can show. `linear` names a model's linear weights, where there is a model."""
        if weights is None:
            weights = self.open()
            if not KeyFilter(self.include, self.exclude):
                weights.check_complete()
            weights = weights.in_layout(self.layout) if self.layout else weights
        stack = self._stack(weights)
        fused = through_fused(weights, stack.model, lambda other: self._stack(other).model)
        keys = KeyFilter(self.include, self.exclude)
        tensors = {name: tensor for name, tensor in weights.tensors.items() if keys.keeps(name)}
        format = format_named(self.format) if self.format else None
        layers = KeyFilter(self.quantize_include, self.quantize_exclude)
        chosen = select(tensors, linear, format, layers, weights.label) if format else Selection(frozenset(), ())
        plan = Plan(weights, stack, [], [*weights.checkpoint.notes, *chosen.notes])
        for name, tensor in tensors.items():
            terms = stack.model.get(name, [])
            if terms and name in (linear or ()) and is_quantized(tensor) and all(term.additive for term in terms):
                plan.beside[name], terms = terms, []
            dtype = None if is_quantized(tensor) and name in (linear or ()) else self.dtype
            edits, wanted = fused.get(name, terms), format if name in chosen.names else None
            plan.jobs.extend(plan_jobs(name, tensor, edits, wanted, dtype, self.fast_matmul))
        plan.notes.extend(job_notes(plan.jobs))
        if self.fast_matmul and not format:
            plan.notes.append("fast_matmul has no effect without a format")
        return plan

    def stream(
        self, progress: Progress | None = None, device: torch.device | str | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each finished tensor in turn, on the CPU; the arithmetic runs on `device`, by default a GPU if there is one.

        A quantized weight comes with its `weight_scale` and `comfy_quant`, as in ComfyUI's files.
        """
        plan = self.plan()
        plan.stack.check_values()
        return (item for result in Pass(device).run_all(plan.jobs, progress) for item in result.tensors().items())

    def record(self, plan: Plan) -> dict[str, Any]:
        """The recipe as it goes into a baked file's header: names, and no paths."""
        layers = KeyFilter(self.quantize_include, self.quantize_exclude)
        loras = zip(self._loras(), plan.stack.coverage, strict=True)
        return {
            "source": plan.weights.label,
            "loras": [
                {"file": seen.file.label, "strength": lora.strength, "blocks": lora.blocks} for lora, seen in loras
            ],
            "format": self.format,
            "include": list(map(spelled, layers.include)),
            "exclude": list(map(spelled, layers.exclude)),
            "fast_matmul": self.fast_matmul,
        }

    def _stack(self, weights: Weights) -> Stack:
        return plan_stack(self._loras(), Target(weights.shapes), strict=self.strict, mmap=self.mmap)

    def _loras(self) -> list[Lora]:
        given = [self.loras] if isinstance(self.loras, (str, os.PathLike, Lora, Mapping)) else self.loras or ()
        return [x if isinstance(x, Lora) else Lora(*x) if isinstance(x, tuple) else Lora(x) for x in given]


def as_recipe(source: Recipe | Source) -> Recipe:
    return source if isinstance(source, Recipe) else Recipe(source)


def job_notes(jobs: Sequence[Job]) -> list[str]:
    """What a reader should know about weights that were quantized before these jobs."""
    notes = []
    if folded := sum(job.stochastic for job in jobs):
        notes.append(f"LoRAs are folded into {text.count(folded, 'quantized layer')} with unbiased stochastic rounding")
    if widened := sum(not job.format and is_rescaled(job.source) for job in jobs):
        notes.append(
            f"{text.count(widened, 'layer')} with scales that ComfyUI cannot run: widened, with the scales applied"
        )
    return notes
