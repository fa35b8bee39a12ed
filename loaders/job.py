"""The plan for one weight, and what comes of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from . import text
from .checkpoint.lazy import FileTensor, HeldTensor, LazyTensor
from .checkpoint.spec import Spec, is_wide_float
from .errors import WeightliftError
from .lora.merge import Edit, edited_shape
from .quant.format import Format, options_tensor
from .quant.stored import QuantizedWeight


@dataclass(frozen=True, eq=False)
class Job:
    name: str
    source: LazyTensor
    edits: Sequence[Edit] = ()
    format: Format | None = None
    dtype: torch.dtype | None = None
    """For a weight that is not quantized; the source's if None."""
    fast_matmul: bool = False
    exact_error: bool = False
    """Whether the error is measured on every row, and not on a sample."""

    def __post_init__(self) -> None:
        if isinstance(self.source, QuantizedWeight):
            self.source.check_readable()
        if self.edits and not self.source.spec.dtype.is_floating_point:
            raise WeightliftError(
                f"{self.source.who}: {text.printable(self.name)} holds integers and has no scale, so no LoRA can be "
                "merged into it. Use the model's bf16 or fp16 version."
            )

    @cached_property
    def spec(self) -> Spec:
        dtype = self.format.dtype if self.format else self.dtype or self.source.spec.dtype
        return Spec(edited_shape(self.source.spec.shape, self.edits), dtype)

    @property
    def is_copy(self) -> bool:
        """Whether reading is all there is to do. A cast to fp16 can overflow, so it is checked like a merge."""
        safe = self.spec.dtype == self.source.spec.dtype or self.spec.dtype != torch.float16
        return safe and not self.edits and self.format is None

    @property
    def is_view(self) -> bool:
        """Whether the source's own bytes are the result."""
        return self.is_copy and self.spec == self.source.spec and isinstance(self.source, (FileTensor, HeldTensor))

    @property
    def stochastic(self) -> bool:
        """Whether LoRAs go into a weight that is already on a coarse grid, where nearest rounding erases them."""
        coarse = isinstance(self.source, QuantizedWeight) or not is_wide_float(self.source.spec.dtype)
        return bool(self.edits) and coarse and not is_wide_float(self.spec.dtype)

    @property
    def options(self) -> dict[str, Any]:
        return self.format.options(self.fast_matmul) if self.format else {}

    def outputs(self) -> dict[str, Spec]:
        """The tensors that the job makes, by name."""
        scale = self.format.scale_spec(self.spec.shape).empty("meta") if self.format else None
        return {name: Spec.of(t) for name, t in Result(self, self.spec.empty("meta"), scale).tensors().items()}

    def identity(self) -> object:
        return self.name, self.source.identity(), self.edits, self.spec, self.options, self.exact_error


@dataclass(frozen=True)
class Result:
    job: Job
    data: torch.Tensor
    scale: torch.Tensor | None = None
    decibels: float | None = None
    """The quantized weight's signal-to-noise ratio."""

    def tensors(self) -> dict[str, torch.Tensor]:
        """The result in ComfyUI's format: the weight, and its `weight_scale` and `comfy_quant` if it is quantized."""
        job = self.job
        if job.format is None or self.scale is None:
            return {job.name: self.data}
        layer = job.name.removesuffix("weight")
        return {
            job.name: self.data,
            f"{layer}weight_scale": job.format.pack(self.scale),
            f"{layer}comfy_quant": options_tensor(job.options),
        }


def plan_jobs(
    name: str,
    source: LazyTensor,
    edits: Sequence[Edit] = (),
    format: Format | None = None,
    dtype: torch.dtype | None = None,
    fast_matmul: bool = False,
) -> list[Job]:
    """The jobs for one weight. One that ComfyUI can run quantized stays in its format, with or without LoRAs."""
    if not (isinstance(source, QuantizedWeight) and source.native):
        wanted = dtype if source.spec.dtype.is_floating_point else None
        return [Job(name, source, edits, format, wanted, fast_matmul)]
    layer = name.removesuffix("weight")
    if not edits:
        return [Job(layer + leaf, part) for leaf, part in source.parts().items()]
    fast = bool(source.options) and not source.options.get("full_precision_matrix_mult")
    extras = [Job(layer + leaf, part) for leaf, part in source.extras.items()]
    return [Job(name, source, edits, source.format, None, fast), *extras]


def output_specs(jobs: Sequence[Job]) -> Mapping[str, Spec]:
    return {name: spec for job in jobs for name, spec in job.outputs().items()}
