"""A checkpoint, its LoRAs and its quantization, as the inputs of the planner."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import torch

from ..calibration.calibration import Calibration
from ..checkpoint.discover import ShardSet
from ..checkpoint.filters import KeyFilter, Patterns, spelled
from ..checkpoint.mapping import Checkpoint, Source, check_source
from ..common import Progress, WeightliftError, arguments
from ..execute.executor import Executor
from ..families.table import LAYOUTS, Layout
from ..lora.stack import Lora, Stack, match_stack
from ..model.host import Host
from ..model.pipeline import with_second_folder
from ..model.runnable import runnable
from ..model.stored import TEXT_ENCODER_PREFIXES, StoredComponent
from ..model.targets import bundled_encoders, encoders_target, target_of
from ..plan import Plan, Policy, Step, plan
from ..quant import AUTO, codec_named


@dataclass(frozen=True)
class Recipe:
    """A checkpoint with LoRAs merged in and linear layers quantized. Making one reads nothing.

    `include` and `exclude` choose the tensors that come out; `quantize_include` and `quantize_exclude` the
    layers that get `format`. `dtype` is for all other floats, and `layout` renames a known family's tensors.
    With `strict`, a LoRA that does not apply in full is refused. A layer whose error is over `max_error` percent
    stays in full precision. With `size_gb`, the result is at most that size, and `format` is the floor;
    without one, or with `auto`, it is the most exact mix of that size that ComfyUI 0.30.0 reads.
    With a `calibration`, or the path of one, int8 convrot and the 4- and 6-bit formats are rounded with error feedback.
    Without `format`, a GGUF's quantized layers get the narrowest formats that keep their error, unless `dtype` is set.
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
    max_error: float = 0.0
    size_gb: float = 0.0
    calibration: Calibration | str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        check_source("source", self.source)
        is_calibration = self.calibration is None or isinstance(self.calibration, (Calibration, str, os.PathLike))
        arguments.expect(
            "calibration", self.calibration, is_calibration, "what `calibrate` gave, or a saved one's path"
        )
        arguments.texts(format=self.format or "")
        arguments.switches(fast_matmul=self.fast_matmul, strict=self.strict, mmap=self.mmap)
        for name in ("include", "exclude", "quantize_include", "quantize_exclude"):
            if not isinstance(patterns := getattr(self, name), (str, Iterator)):
                arguments.patterns(name, patterns or ())
        if self.dtype is not None and not (isinstance(self.dtype, torch.dtype) and self.dtype.is_floating_point):
            raise WeightliftError(
                f"dtype is {self.dtype!r}. Give a floating-point one such as torch.bfloat16; to quantize, set format."
            )
        if self.layout not in (None, *LAYOUTS):
            raise WeightliftError(f"'{self.layout}' is not a layout. Choose one of {', '.join(LAYOUTS)}.")
        if not (isinstance(self.max_error, (int, float)) and self.max_error >= 0):
            raise WeightliftError(f"max_error is {self.max_error!r}. Give a percentage such as 3, or 0 for no limit.")
        if not (isinstance(self.size_gb, (int, float)) and 0 <= self.size_gb < 1e9):
            raise WeightliftError(f"size_gb is {self.size_gb!r}. Give a size such as 10.5, or 0 for no limit.")

    @property
    def keys(self) -> KeyFilter:
        return KeyFilter(self.include, self.exclude)

    def open(self, unwrap: bool | None = None) -> StoredComponent:
        return StoredComponent.of(Checkpoint(self.source, mmap=self.mmap), unwrap)

    def stack(self, model: StoredComponent) -> Stack:
        """Match the LoRAs to a model, and check their values."""
        encoders = None if model.linear else encoders_target(model, self.keys)  # a torch module is the model alone
        stack = match_stack(self._loras(), target_of(model), encoders, self.strict, self.mmap)
        stack.check_values()
        return stack

    def plan(self) -> Plan:
        """The plan for the whole checkpoint, with the model's tensors under their names in it."""
        model = self.open()
        if self.layout in ("comfy", "original"):
            model = with_second_folder(model, self.mmap)
        model.check_complete(self.keys)
        model = model.in_layout(self.layout) if self.layout else model
        prefix = model.prefix if model.tensors.keys() & model.others.keys() else ""
        stack = self.stack(model)
        return self.with_others(self.plan_model(model, stack), model, stack, prefix)

    def plan_model(self, model: StoredComponent, stack: Stack, dtypes: Mapping[str, torch.dtype] | None = None) -> Plan:
        """LoRAs can be sidecars only where the model names its linear layers."""
        given = self.calibration
        policy = Policy(
            keys=self.keys,
            dtype=self.dtype or model.one_dtype,
            gguf=None if self.dtype or (self.layout == "diffusers" and model.linear is None) else Host(),
            dtypes=dtypes or {},
            codec=None if self.format in (None, "", AUTO) else codec_named(str(self.format)),
            layers=KeyFilter(self.quantize_include, self.quantize_exclude),
            fast_matmul=self.fast_matmul,
            max_error=self.max_error,
            size_gb=self.size_gb,
            lora_mode="auto",
            calibration=Calibration.load(given, self.mmap) if isinstance(given, (str, os.PathLike)) else given,
        )
        if self.format == AUTO or (self.size_gb and not self.format):
            policy = policy.automatic(Host())
        # A torch module, which is what names the linear layers, decodes its weights without ComfyUI's kernels.
        component, changes = (model, []) if model.linear else runnable(model)
        made = plan(component, stack.model, policy)
        return replace(made, notes=[model.summary(), *stack.lines(), *model.notes, *changes, *made.notes])

    def with_others(self, made: Plan, model: StoredComponent, stack: Stack, prefix: str) -> Plan:
        """The plan under a prefix, and then the text encoders and VAE that the filters keep, with their LoRAs."""
        steps, others = [replace(step, name=prefix + step.name) for step in made.steps], model.kept_others(self.keys)
        if stack.text:
            encoders = plan(bundled_encoders(model, self.keys), stack.text, Policy())
            others = {name: tensor for name, tensor in others.items() if not name.startswith(TEXT_ENCODER_PREFIXES)}
            made = replace(made, notes=[*made.notes, *(f"text encoders: {note}" for note in encoders.notes)])
            steps += encoders.steps
        return replace(made, steps=[*steps, *(Step(name, tensor) for name, tensor in others.items())])

    def stream(
        self, progress: Progress | None = None, device: torch.device | str | None = None
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Each finished tensor in turn, on the CPU; the arithmetic runs on `device`, by default a GPU if there is one.

        A quantized weight comes with its `weight_scale` and `comfy_quant`, as in ComfyUI's files.
        """
        executor = Executor(device)
        tasks = executor.measured(self.plan(), progress).tasks
        return (item for result in executor.run(tasks, progress) for item in result.tensors().items())

    def record(self, model: StoredComponent, stack: Stack, made: Plan) -> dict[str, Any]:
        """What the plan does of the recipe, as it goes into a baked file's header: files' names, and no folder's."""
        layers, format = (
            KeyFilter(self.quantize_include, self.quantize_exclude),
            made.format_written(self.format or (AUTO if self.size_gb else None)),
        )
        rounded = [step for step in made.steps if step.action == "quantize"]
        return {
            "source": model.checkpoint.name,
            "loras": stack.record(),
            "format": format,
            "include": list(map(spelled, layers.include)) if rounded else [],
            "exclude": list(map(spelled, layers.exclude)) if rounded else [],
            "fast_matmul": self.fast_matmul and bool(rounded),
            **{
                name: getattr(self, name)
                for name in ("max_error", "size_gb")
                if getattr(self, name) and (self.format or self.size_gb or rounded)
            },
            **({"calibrated": True} if any(step.feedback for step in rounded) else {}),
            **model.facts(),
        }

    def _loras(self) -> list[Lora]:
        given = [self.loras] if isinstance(self.loras, (str, os.PathLike, Lora, Mapping)) else self.loras or ()
        arguments.expect(
            "loras", given, isinstance(given, Iterable), "a list of paths, Loras or (path, strength) pairs"
        )
        return [_as_lora(f"loras[{number}]", item) for number, item in enumerate(given)]


def _as_lora(name: str, item: Any) -> Lora:
    is_pair = isinstance(item, (tuple, list)) and 0 < len(item) <= len(fields(Lora))
    lora = item if isinstance(item, Lora) else Lora(*item) if is_pair else Lora(item)
    fits = isinstance(lora.source, (str, os.PathLike, ShardSet, Mapping))
    arguments.expect(
        name, lora.source, fits, "a path, a dict of tensors, a Lora, or a (path, strength) pair in the list"
    )
    return lora


def as_recipe(source: Recipe | Source) -> Recipe:
    return source if isinstance(source, Recipe) else Recipe(source)
