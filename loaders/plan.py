"""The one planner: decide for each weight of a component whether to view, cast, merge, quantize or give it sidecars.

It works from headers, and every refusal that they can show comes from here.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch

from .calibration.calibration import Calibration
from .calibration.match import match_calibration
from .calibration.moments import Moments
from .checkpoint.filters import KeyFilter
from .checkpoint.gguf_tensor import is_gguf_quantized
from .checkpoint.lazy import FileTensor, HeldTensor, LazyTensor
from .checkpoint.spec import Spec, is_wide_float, values_per_element
from .common import WeightliftError, text
from .lora.fused_dora import normalise_fused_doras
from .lora.merge import merge_whole
from .lora.patch import Patches, WeightPatch, WeightPatches, patched_shape, weight_patches
from .model.component import Component
from .model.gguf_formats import convert_layers
from .model.host import Host
from .model.runnable import NO_KERNEL
from .model.selection import NO_MATCH, is_conversion, select_layers
from .quant import gguf_error
from .quant.codec import DATA, INPUT_SMOOTHING, OPTIONS, Codec, Parts, options_tensor
from .quant.error import FORMAT_DB, Errors, percent
from .quant.weight import QuantizedWeight, has_scales, is_quantized, pieces, runs_fast, stored_codec

Action = Literal["view", "cast", "merge", "quantize", "sidecar"]


@dataclass(frozen=True)
class Policy:
    keys: KeyFilter = field(default_factory=KeyFilter)
    """Which tensors come out."""
    dtype: torch.dtype | None = None
    """For the floats that are not quantized."""
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)
    """For single tensors, in its place. One that is stored quantized is dequantized."""
    codec: Codec | None = None
    layers: KeyFilter = field(default_factory=KeyFilter)
    """Which linear layers get `codec`."""
    fast_matmul: bool = False
    max_error: float = 0.0
    """In percent of a weight's norm. A layer over it stays in full precision; 0 sets no limit."""
    size_gb: float = 0.0
    """The result's size at most, with `codec` as the floor; 0 sets no limit."""
    lora_mode: str = "merge"
    """`auto` gives quantized linear layers sidecars, and `runtime` all linear layers."""
    host_merges: bool = False
    """Whether the merges are left to ComfyUI, which can also compute with the formats that no codec decodes."""
    calibration: Calibration | None = None
    auto: Host | None = None
    """With it, `codec` is only where the most exact mix that fits starts from; see `automatic`."""
    gguf: Host | None = None
    """Without a `codec`, a GGUF's quantized layers go to the formats that this has. Without either, to 16 bits."""
    codecs: Mapping[str, Codec] = field(default_factory=dict)
    """For single weights, with their fast matmul if it is in `fast`."""
    fast: Collection[str] = ()

    def automatic(self, host: Host) -> "Policy":
        """The policy for the format `auto`. A size that is asked for outranks speed, and stands in for the card's."""
        *narrow, widest = host.ladder(with_slow=bool(self.size_gb))
        floor = next((own for own in narrow if percent(FORMAT_DB[own.name]) <= (self.max_error or 100)), widest)
        return replace(self, auto=host, codec=floor, fast_matmul=self.fast_matmul or floor in host.fast)


@dataclass(frozen=True, eq=False)
class Step:
    """What becomes of one weight."""

    name: str
    source: LazyTensor
    patches: Patches = ()
    """Those to merge."""
    dtype: torch.dtype | None = None
    """The result's, if it is not quantized. None keeps the source's."""
    codec: Codec | None = None
    """The result's."""
    fast_matmul: bool = False
    max_error: float = 0.0
    sidecars: WeightPatches = ()
    moments: Moments | None = None
    """What a calibration has of its layer's inputs."""
    sensitivity: float | None = None
    """How much the model's output depends on it, by a calibration's probes."""

    @property
    def action(self) -> Action:
        if self.codec and not self.keeps_codec:
            return "quantize"
        if self.patches or self.sidecars:
            return "merge" if self.patches else "sidecar"
        return "view" if self.keeps_codec or self.is_view else "cast"

    @cached_property
    def spec(self) -> Spec:
        """The result's logical shape, and the dtype of its data."""
        dtype = self.codec.dtype if self.codec else self.dtype or self.source.spec.dtype
        return Spec(patched_shape(self.source.spec.shape, self.patches), dtype)

    @property
    def keeps_codec(self) -> bool:
        return isinstance(self.source, QuantizedWeight) and self.source.codec is self.codec

    @property
    def is_copy(self) -> bool:
        """Whether reading is all there is to do. A cast to fp16 can overflow, so it is checked like a merge."""
        safe = self.spec.dtype == self.source.spec.dtype or self.spec.dtype != torch.float16
        return safe and not self.patches and self.codec is None

    @property
    def is_view(self) -> bool:
        """Whether the source's own bytes are the result."""
        return self.is_copy and self.spec == self.source.spec and isinstance(self.source, (FileTensor, HeldTensor))

    @property
    def stochastic(self) -> bool:
        """Whether LoRAs go into a weight that is already on a coarse grid, where nearest rounding erases them."""
        coarse = isinstance(self.source, QuantizedWeight) or not is_wide_float(self.source.spec.dtype)
        stored = stored_codec(self.source)
        # The levels of another format have nothing to do with the old ones, so nearest rounding has no bias there.
        other = self.codec is not None and is_conversion(self.source, self.codec)
        return bool(self.patches) and (coarse or bool(stored)) and not other and not is_wide_float(self.spec.dtype)

    @property
    def calibrated(self) -> bool:
        """Whether its output's error is measured as it is quantized, which takes the whole weight."""
        return bool(self.moments and self.moments.aside and self.action == "quantize" and not self.stochastic)

    @property
    def feedback(self) -> bool:
        """Whether rounding with error feedback is tried."""
        return bool(
            self.calibrated and self.moments and self.moments.is_enough and self.codec and self.codec.takes_feedback
        )

    @property
    def lacks_kernel(self) -> bool:
        """Whether `fast_matmul` would throw on a GPU, and so is not written."""
        return self.fast_matmul and self.codec is not None and not self.codec.has_kernel(self.spec.shape)

    @property
    def options(self) -> dict[str, Any]:
        """The result's `comfy_quant`."""
        return self.codec.options(self.fast_matmul and not self.lacks_kernel) if self.codec else {}

    def unquantized(self) -> "Step":
        """The step with the weight left in the format that it is stored in."""
        codec = stored_codec(self.source)
        return replace(self, codec=codec, fast_matmul=runs_fast(self.source), max_error=0.0)

    def tasks(self) -> list["Step"]:
        """The step as the executor runs it: each stored part that does not change is a plain copy of its own."""
        if not (self.keeps_codec and isinstance(self.source, QuantizedWeight)):
            return [self]
        unchanged = self.source.extras if self.patches else self.source.for_host()
        copies = [Step(self.part_name(suffix), part) for suffix, part in unchanged.items()]
        return [self, *copies] if self.patches else copies

    def part_name(self, suffix: str) -> str:
        return self.name if suffix == DATA else self.name.removesuffix(DATA) + suffix

    def parts(self, rows: int | None = None) -> dict[str, Spec]:
        """The parts that the executor computes, for all of the result's rows or for this many."""
        shape = self.spec.shape if rows is None or not self.spec.shape else (rows, *self.spec.shape[1:])
        return self.codec.parts(shape) if self.codec else {DATA: Spec(shape, self.spec.dtype)}

    def packed(self, parts: Parts) -> dict[str, torch.Tensor]:
        """Computed parts as the tensors of a ComfyUI file."""
        if self.codec is None:
            return {self.name: parts[DATA]}
        tensors = {self.part_name(suffix): self.codec.pack(suffix, part) for suffix, part in parts.items()}
        return tensors | {self.part_name(OPTIONS): options_tensor(self.options)}

    def identity(self) -> object:
        options = self.options or None
        calibration = (self.moments.digest, self.feedback) if self.moments and self.calibrated else None
        rounding = options, self.max_error > 0, calibration
        return self.name, self.source.identity(), self.patches, self.spec, self.codec, rounding


@dataclass(frozen=True)
class SizeLimit:
    nbytes: int
    label: str
    auto: Host | None = None
    is_asked: bool = True
    """Whether it is `size_gb`, which must be met, and not a card's room."""
    is_hemmed_in: bool = False
    """Whether the filters or `max_error` keep layers from `auto`."""


@dataclass(frozen=True)
class Plan:
    steps: Sequence[Step]
    notes: Sequence[str] = ()
    size_limit: SizeLimit | None = None
    """One that `Executor.measured` has yet to meet."""

    @cached_property
    def tasks(self) -> list[Step]:
        return [task for step in self.steps for task in step.tasks()]

    def format_written(self, asked: str | None) -> str | None:
        """The format that was asked for if any weight has it, and otherwise the one that most were given instead."""
        if any(step.codec and step.codec.name == asked for step in self.steps):
            return asked
        rounded = (
            step for step in self.steps if step.action == "quantize" and (asked or is_gguf_quantized(step.source))
        )
        given = Counter(step.codec.name for step in rounded if step.codec)
        return given.most_common(1)[0][0] if given else None

    def gguf_error(self, errors: Errors) -> list[str]:
        """For a report: what rounding has added to the error that a GGUF had."""
        return gguf_error.report({step.name: step.source for step in self.steps}, errors.snr_db)

    def error_lines(self, errors: Errors) -> list[str]:
        """For a report. Without a calibration, a GGUF's error counts what it had already."""
        return ([] if errors.final_output_db else self.gguf_error(errors)) or errors.lines()

    def within_max_error(self, snr_db: Mapping[str, float]) -> "Plan":
        """The plan without quantizing the layers whose measured error is over their limit."""
        over = {s.name: s for s in self.steps if s.name in snr_db and 0 < s.max_error < percent(snr_db[s.name])}
        steps = [step.unquantized() if step.name in over else step for step in self.steps]
        worst = sorted(over, key=snr_db.__getitem__)
        notes = [
            f"{text.count(len(over), 'layer')} over {over[name].max_error:g}% error, left "
            f"{'as stored' if is_quantized(over[name].source) else 'in full precision'}: {text.some(worst)}"
            for name in worst[:1]
        ]
        return replace(self, steps=steps, notes=[*self.notes, *notes])


def output_specs(tasks: Sequence[Step]) -> dict[str, Spec]:
    """The tensors that tasks make, by name."""
    packed = (task.packed({suffix: spec.empty("meta") for suffix, spec in task.parts().items()}) for task in tasks)
    return {name: Spec.of(tensor) for tensors in packed for name, tensor in tensors.items()}


def plan(
    component: Component, patches: Mapping[str, Patches], policy: Policy, pending: Mapping[str, Patches] | None = None
) -> Plan:
    """`pending` patches come before these, and are another plan's to apply."""
    pending = pending or {}

    def read(name: str) -> torch.Tensor:
        tensor = component.tensors[name]
        _check_readable(Step(name, tensor, patches[name]))
        weight = torch.empty(tensor.spec.shape, dtype=torch.float32, device="cpu")
        tensor.read_rows(0, weight.flatten(1))
        return merge_whole(weight, pending.get(name, ()))

    patches = normalise_fused_doras(patches, read)  # the one case in which planning reads weights
    kept = replace(
        component, tensors={name: t for name, t in component.tensors.items() if component.is_kept(name, policy.keys)}
    )
    chosen, notes = _chosen(kept, patches, policy)
    recorded = match_calibration(policy.calibration, component) if policy.calibration and policy.codec else {}
    steps = []
    for name, tensor in kept.tensors.items():
        own, is_linear = patches.get(name, ()), name in (component.linear or ())
        shape = patched_shape(tensor.spec.shape, pending.get(name, ()))
        step = _without_patches(name, tensor, policy, chosen.get(name), is_linear)
        step = replace(step, dtype=None) if name in component.buffers and name not in policy.dtypes else step
        if own and is_linear and _suits_sidecars(step, own, policy) and shape == tensor.spec.shape:
            step = replace(step, sidecars=weight_patches(own))
        elif own:
            step = replace(step, patches=own)
        if name in recorded and recorded[name].moments.columns == step.spec.columns:
            step = replace(step, moments=recorded[name].moments, sensitivity=recorded[name].sensitivity)
        (_check_host_can_merge if policy.host_merges else _check_readable)(step)
        steps.append(step)
    limit = SizeLimit(round(policy.size_gb * 1e9), component.label, policy.auto) if policy.size_gb else None
    if policy.auto and not limit:
        if not policy.auto.room:
            raise WeightliftError(
                f"{component.label}: the format auto has no card to ask here. Give the size to fit, as in --size-gb 10."
            )
        limit = SizeLimit(
            policy.auto.room, component.label, policy.auto, False, bool(policy.layers or policy.max_error)
        )
    return Plan(steps, [*notes, *_notes(steps, policy), *_calibration_notes(steps, policy)], limit)


def _without_patches(name: str, tensor: LazyTensor, policy: Policy, codec: Codec | None, is_linear: bool) -> Step:
    dtype, quantized = policy.dtypes.get(name), is_quantized(tensor)
    step = Step(name, tensor).unquantized() if dtype is None else Step(name, tensor, dtype=dtype)
    if dtype is None and not step.codec and tensor.spec.dtype.is_floating_point and not (is_linear and quantized):
        step = replace(step, dtype=policy.dtype)
    if name in policy.codecs:
        return replace(step, codec=policy.codecs[name], fast_matmul=name in policy.fast)
    if codec is None:
        return step
    # A fallback runs in the graph as stock will run it from a file.
    fast = policy.fast_matmul or codec.always_fast or (codec != policy.codec and codec.host_ignores_exact_matmul)
    return replace(step, codec=codec, fast_matmul=fast, max_error=policy.max_error)


def _suits_sidecars(step: Step, patches: Patches, policy: Policy) -> bool:
    """Merging into a quantized weight rounds it again, while a sidecar keeps a LoRA's full effect."""
    coarse = is_quantized(step.source) or not is_wide_float(policy.dtypes.get(step.name, torch.float32))
    columns = step.source.spec.columns
    if not all(isinstance(p, WeightPatch) and p.additive and p.columns == columns for p, _ in patches):
        return False
    if policy.lora_mode == "runtime" or (policy.host_merges and _is_smoothed(step.source)):
        return True
    stored = stored_codec(step.source)
    if policy.host_merges and stored and (stored.dtype, stored.bits) == (torch.int8, 8):
        return False  # its levels are close enough to keep the effect, and a sidecar would make each step slower
    return policy.lora_mode == "auto" and coarse and step.codec in (None, stored)


def _is_smoothed(tensor: LazyTensor) -> bool:
    return isinstance(tensor, QuantizedWeight) and INPUT_SMOOTHING in tensor.parts


def _check_host_can_merge(step: Step) -> None:
    if step.patches and _is_smoothed(step.source):
        raise WeightliftError(
            f"{step.source.label}: {text.printable(step.name)} has a {INPUT_SMOOTHING}, which ComfyUI leaves out when "
            "it merges a DoRA. Use the model's bf16 or fp16 version, or merge the DoRA with `weightlift bake`."
        )


def _chosen(component: Component, patches: Mapping[str, Patches], policy: Policy) -> tuple[dict[str, Codec], list[str]]:
    """The weights to quantize, and notes."""
    shapes = {name: patched_shape(shape, patches.get(name, ())) for name, shape in component.shapes.items()}
    if policy.codec is None:
        chosen, notes = convert_layers(component, shapes, policy.gguf, policy.layers) if policy.gguf else ({}, [])
        options = ("calibration",) if chosen else ("fast_matmul", "max_error", "calibration")
        unused = (name for name in options if getattr(policy, name))
        notes[:1] = [f"before max_error, {note}" if chosen and policy.max_error else note for note in notes[:1]]
        _check_available(set(chosen.values()), component.label)
        return chosen, [*notes, *(f"{name} has no effect without a format" for name in unused)]
    _check_available([policy.codec], component.label)
    final = not (policy.size_gb or policy.max_error)
    chosen, notes = select_layers(component, shapes, policy.codec, policy.layers, final)
    return chosen, [note for note in notes if not policy.auto or note.startswith(NO_MATCH)]  # the rest is for the floor


def _check_available(codecs: Collection[Codec], label: str) -> None:
    for codec in codecs:
        try:
            codec.check_available()
        except WeightliftError as error:
            raise WeightliftError(f"{label}: writing {codec.name} {error}") from None


def _check_readable(step: Step) -> None:
    source, label = step.source, f"{step.source.label}: {text.printable(step.name)}"
    for piece in pieces(source) if step.patches or not step.keeps_codec else ():
        if isinstance(piece, QuantizedWeight):
            piece.check_decodes()
    if values_per_element(source.spec.dtype) > 1 and not step.is_view:
        raise WeightliftError(
            f"{label} holds packed 4-bit values in no format that is known, so it can only be copied. "
            "Use the model's bf16 or fp16 version."
        )
    if step.patches and not source.spec.dtype.is_floating_point:
        raise WeightliftError(
            f"{label} holds integers and has no scale, so no LoRA can be merged into it. "
            "Use the model's bf16 or fp16 version."
        )
    if step.patches and step.codec and not step.codec.fits(step.spec.shape):
        raise WeightliftError(
            f"{label} is {text.dims(step.spec.shape)} with its LoRAs, which {step.codec.name} cannot hold. "
            "Use the model's bf16 or fp16 version."
        )


def _notes(steps: Sequence[Step], policy: Policy) -> list[str]:
    dequantized = 0 if policy.host_merges else sum(not step.codec and has_scales(step.source) for step in steps)
    why = "" if policy.dtype else " that cannot be run as they are"
    fused = sum(s.action == "quantize" and s.codec == stored_codec(s.source) != policy.codec for s in steps)
    return _counted(
        (fused, "{} fused from or split into quantized weights: rounded again, in the same format"),
        (
            sum(bool(step.sidecars) for step in steps),
            "in {}, LoRAs are computed at each step, so they keep their full effect",
        ),
        (
            sum(step.stochastic for step in steps),
            "in {}, LoRAs are merged into quantized weights, which adds some noise",
        ),
        (sum(step.lacks_kernel for step in steps if step.action == "quantize"), NO_KERNEL),
        (dequantized, f"{{}} with scales{why}: dequantized, with the scales applied"),
    )


def _calibration_notes(steps: Sequence[Step], policy: Policy) -> list[str]:
    if not (policy.calibration and policy.codec):
        return []
    if not policy.codec.takes_feedback:
        return [f"the calibration does not improve {policy.codec.name}; it is for int8_convrot, and for 4 and 6 bits"]
    plain = [s for s in steps if s.action == "quantize" and s.codec and s.codec.takes_feedback and not s.feedback]
    causes = {
        "too few inputs": [step.name for step in plain if step.moments],
        "no input": [step.name for step in plain if not step.moments],
    }
    unchecked = (
        []
        if policy.calibration.samples
        else ["the calibration fits by shapes alone: make sure that it is this model's"]
    )
    if (policy.size_gb or policy.auto) and not policy.calibration.is_probed:
        unchecked.append("the calibration does not say which layers matter most: make it again, with probe on")
    return unchecked + [
        f"the calibration cannot help {text.count(len(names), 'layer')} that had {cause} ({text.some(names, 2)})"
        for cause, names in causes.items()
        if names
    ]


def _counted(*notes: tuple[int, str]) -> list[str]:
    return [note.format(text.count(layers, "layer")) for layers, note in notes if layers]
