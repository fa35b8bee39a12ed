"""Matching a LoRA's modules to a model's weights, with every shape checked."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise

import torch

from ..common import WeightliftError, text
from ..families import FAMILIES
from ..families.links import Link
from ..families.names import has_effect, is_input_layer, weights_among
from .adapters import Adapter, MalformedError, Transform
from .blocks import BlockStrengths
from .mismatch import made_for
from .parse import LoraFile, Module
from .patch import WeightPatch
from .repeats import Placed, find_repeats
from .target import Target

_MOST_SPANS = 4


@dataclass
class Matched:
    patches: dict[str, list[tuple[WeightPatch, float]]] = field(default_factory=lambda: defaultdict(list))
    matched: list[Module] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    """The weights that those are for, whatever their strengths."""
    unmatched: list[Module] = field(default_factory=list)
    repeated: list[Module] = field(default_factory=list)
    """Modules that the file also holds under another name."""
    mismatches: list[tuple[Module, str]] = field(default_factory=list)
    """Modules that are for a layer of another shape, each with both shapes in words."""
    padded: list[Module] = field(default_factory=list)
    """Those for an input layer with fewer channels than the model's."""

    @property
    def partial(self) -> bool:
        """Whether some change is left out."""
        return bool(self.unmatched or self.mismatches)


def match_modules(
    lora: LoraFile, modules: Iterable[Module], target: Target, strength: float, blocks: str = ""
) -> Matched:
    """The patches for each weight. Modules that the model lacks, or a few that do not fit, are listed."""
    result, factors = Matched(), BlockStrengths(blocks, target.shapes, target.family, lora.label)
    placements = [(module, _placed(lora, module, target)) for module in modules]
    repeats = find_repeats(lora.label, {module.stem: placed for module, placed in placements})
    for module, placed in placements:
        if module.stem in repeats:
            result.repeated.append(module)
        elif not any(places for _, _, places in placed):
            result.unmatched.append(module)
        elif mismatch := _mismatch(lora, module, placed, target, result):
            result.mismatches.append((module, mismatch))
        else:
            result.matched.append(module)
            for _, adapter, places in placed:
                result.reached.update(places)
                for name, found in places.items():
                    if scaled := strength * factors.of(name):
                        result.patches[name].append((_patch(adapter, found), scaled))
    _check_rest_counts(lora, result, target)
    return result


def _placed(lora: LoraFile, module: Module, target: Target) -> Placed:
    """Each change with the tensors that it goes into, and the rows that it takes in each."""
    placed: Placed = []
    for suffix, adapter in module.changes:
        table = ".modulation" if suffix == "modulation" else ""
        named = target.find(module.stem + table, module.name + table, adapter.shape) or []
        found = target.in_trainers_order(named, module.per_head, module.gate_first) if named else []
        places: dict[str, list[Link]] = defaultdict(list)
        for link in found:
            if name := target.tensor_name(link.source, "bias" if suffix == "bias" else "weight"):
                places[name].append(link)
        try:
            adapter = adapter.transposed() if any(map(target.is_transposed, places)) else adapter
            adapter = adapter.fitted(_expected(places, target)) if places else adapter
        except MalformedError as error:
            raise WeightliftError(f"{lora.label}: {text.printable(module.stem)} {error}. Use another file.") from None
        placed.append((suffix, adapter, places))
    return placed


def _expected(places: dict[str, list[Link]], target: Target) -> tuple[int, ...]:
    return sum(link.length for found in places.values() for link in found), *target.shapes[next(iter(places))][1:]


def _mismatch(lora: LoraFile, module: Module, placed: Placed, target: Target, result: Matched) -> str:
    """How a module's shape differs from its layer's, if it does. One that cannot be for any variant is refused."""
    label = f"{lora.label}: {text.printable(module.stem)}"
    for suffix, adapter, places in placed:
        if not places and any(bool(tensor.float().any()) for tensor in adapter.tensors()):
            raise WeightliftError(
                f"{label} changes a {suffix} that this model's layer does not have. {made_for(lora, target)}"
            )
        for name, found in places.items():
            given, expected = adapter.shape, (_expected(places, target)[0], *target.shapes[name][1:])
            expandable = module.may_expand or (
                target.family is not None and found[0].source in target.family.expandable
            )
            if _fits(given, expected) or (expandable and _has_more_channels(given, expected)):
                if isinstance(adapter, Transform) and any(link.length % adapter.mixed_rows for link in found):
                    raise WeightliftError(
                        f"{label} rotates rows that this layout of the model keeps apart. Apply it to the model in the "
                        "layout that it was trained on."
                    )
            elif is_input_layer(name) and WeightPatch(adapter, ()).additive and _has_more_channels(expected, given):
                result.padded.append(module)
            else:
                mismatch = f"is for a weight of {text.dims(given)}, and this model's is {text.dims(expected)}"
                if given[:2] == expected[1::-1] and given[0] != expected[0]:
                    raise _wrong_shape(lora, module, f"{mismatch}. It seems transposed", target)
                return mismatch
    return ""


def _check_rest_counts(lora: LoraFile, result: Matched, target: Target) -> None:
    """Refuse a LoRA that is mostly for other shapes, or whose whole tensors would be applied in part."""
    mismatches = [module for module, _ in result.mismatches]
    whole = [module for module in result.matched if module.is_replacement]
    if mismatches and (len(mismatches) > len(result.matched) - len(whole) or not _has_models_width(lora, target)):
        raise _wrong_shape(lora, *result.mismatches[0], target)
    left = [module.stem for module in mismatches if module.replaces or module.may_expand]
    absent = (module for module in result.unmatched if module.is_replacement and has_effect(module.name))
    left += [module.stem for module in absent if whole or (result.matched and _is_models_weight(module))]
    if left:
        raise WeightliftError(
            f"{lora.label} replaces whole tensors, and {text.some(left)} would be left out: this model has none of "
            "that name and shape. It is for another variant, or needs a newer ComfyUI or its makers' nodes. "
            "If only its training used them, ComfyUI's Load LoRA applies the rest."
        )


def _is_models_weight(module: Module) -> bool:
    """Whether a whole tensor belongs to some model, as opposed to a trainer's counter or a text encoder."""
    shapes = {module.name: module.changes[0][1].shape}
    is_named_so = not module.is_bare or any(family.find(module.name, "comfy") for family in FAMILIES)
    return not module.for_text and is_named_so and bool(weights_among(shapes))


def _has_models_width(lora: LoraFile, target: Target) -> bool:
    """Whether the length that most of its layers have on some side is one that the model's have."""
    shapes = (adapter.shape for module in lora.modules if not module.for_text for _, adapter in module.changes)
    lengths = Counter(length for shape in shapes if len(shape) == 2 for length in shape).most_common(1)
    return not lengths or any(lengths[0][0] in shape for shape in target.shapes.values())


def _wrong_shape(lora: LoraFile, module: Module, mismatch: str, target: Target) -> WeightliftError:
    return WeightliftError(
        f"{lora.label}: {text.printable(module.stem)} has the wrong shape: it {mismatch}. {made_for(lora, target)}"
    )


def _patch(adapter: Adapter, found: list[Link]) -> WeightPatch:
    """Rows that come head by head are put in the weight's order, so that they stay one product."""
    found = sorted(found, key=lambda link: link.source_row) if len(found) > _MOST_SPANS else found
    spans = tuple((link.target_row, link.source_row, link.length) for link in found)
    if len(spans) > _MOST_SPANS and all(a[1] + a[2] == b[1] for a, b in pairwise(spans)):
        rows = torch.cat([torch.arange(first, first + length, device="cpu") for first, _, length in spans])
        if reordered := adapter.reordered(rows):
            return WeightPatch(reordered, ((0, spans[0][1], len(rows)),))
    return WeightPatch(adapter, spans)


def _fits(given: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    same_kernel = len(given) <= 2 or [n for n in given[1:] if n != 1] == [n for n in expected[1:] if n != 1]
    return given[0] == expected[0] and same_kernel and math.prod(given) == math.prod(expected)


def _has_more_channels(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return len(one) == len(other) > 1 and one[0] == other[0] and one[1] > other[1] and one[2:] == other[2:]
