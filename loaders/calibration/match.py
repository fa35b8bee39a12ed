"""Finding each weight's record in a calibration that may have other names for it."""

from collections import defaultdict
from contextlib import suppress

import torch

from ..common import WeightliftError, text
from ..families.links import Link
from ..lora.target import Target
from ..model.component import Component
from .calibration import FILL_IT, SAMPLE_VALUES, Calibration, Layer, are_related

_REMEDY = "Calibrate the model that you quantize."


def match_calibration(calibration: Calibration, model: Component) -> dict[str, Layer]:
    """The record of each weight that has one. A calibration for another model is refused."""
    if not calibration.layers:
        raise WeightliftError(f"{calibration.label} is empty. {FILL_IT}")
    calibration.check_finite()
    shapes, found, mismatches, pairs = model.shapes, dict[str, Layer](), [], []
    sensitivities = defaultdict[str, float](float)
    for name, links in _links(calibration, model).items():
        layer = calibration.layers[name]
        shape = sum(link.length for link in links), shapes[f"{links[0].source}.weight"][-1] if links else 0
        if shape != (layer.rows, layer.moments.columns):
            theirs = f"is {text.dims(shape)} here" if links else "is not in this one"
            mismatches.append(f"{text.printable(name)} ({text.dims((layer.rows, layer.moments.columns))}) {theirs}")
            continue
        found |= {f"{link.source}.weight": layer for link in links}
        for link in links if layer.sensitivity is not None else ():  # either may be a part of the other
            sensitivities[f"{link.source}.weight"] += (layer.sensitivity or 0) * link.length / layer.rows
        if name in calibration.samples:
            first = min(links, key=lambda link: link.target_row)
            if (sample := sample_of(model, first.source, first.source_row)) is not None:
                pairs.append((calibration.samples[name], sample))
    # A CLIP may have had a second encoder, a wrapper a head, and a control LoRA widens an input layer.
    if 4 * len(mismatches) > len(calibration.layers) and 4 * len(found) <= 3 * len(model.linear_weights()):
        unmapped = "" if model.family and model.family.mappings else ", or for this one in another layout"
        raise WeightliftError(f"{calibration.label} is for another model{unmapped}: its {mismatches[0]}. {_REMEDY}")
    if not are_related(pairs):
        raise WeightliftError(
            f"{calibration.label} is for another model, with these shapes and other weights. {_REMEDY}"
        )
    kept = {name: layer for name, layer in found.items() if not layer.moments.is_blank}
    return {name: Layer(shapes[name][0], layer.moments, sensitivities.get(name)) for name, layer in kept.items()}


def sample_of(model: Component, module: str, row: int = 0) -> torch.Tensor | None:
    with suppress(WeightliftError):  # a format that only ComfyUI decodes
        weight = model.tensors[f"{module}.weight"]
        values = torch.empty(1, weight.spec.columns, dtype=torch.float32, device="cpu")
        weight.read_rows(row, values)
        return values[0, :SAMPLE_VALUES].clone()
    return None


def _links(calibration: Calibration, model: Component) -> dict[str, list[Link]]:
    """As for a LoRA, in any layout; or else by the one name that differs only by the modules around it."""
    shapes = model.shapes
    matrices = {name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith(".weight")}
    target, by_ending = Target(shapes, layout=model.layout), defaultdict(list)
    for module in matrices:
        for ending in _endings(module):
            by_ending[ending].append(module)
    found = {}
    for name, layer in calibration.layers.items():
        near = by_ending.get(name) or [ending for ending in _endings(name) if ending in matrices][:1]
        fitting = [module for module in near if matrices[module] == (layer.rows, layer.moments.columns)]
        only = [Link(module, 0, name, 0, layer.rows) for module in fitting if len(fitting) == 1]
        found[name] = [link for link in target.find(name, name) or () if link.source in matrices] or only
    return found


def _endings(name: str) -> list[str]:
    return [name.split(".", cut)[-1] for cut in range(name.count(".") + 1)]
