"""Writing a LoRA file, with its header and its report."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ..checkpoint.spec import Spec
from ..common import Meter, Progress, WeightliftError, text
from ..execute.files import Destination, opened
from ..execute.world import World
from ..lora.adapters import DoRA
from ..lora.scales import STOCK
from ..lora.summary import MERGED
from ..lora.triggers import TRIGGER_PHRASE
from .layers import JOINED, SHRUNK, SMALL, TABLE, WHOLE, Layer
from .names import LORA_LAYOUTS, LoraLayout

# What ComfyUI reads from a header, which of Wan 2.2's experts it is for, and the terms. Nothing about its scale.
_NEEDED, _CARRIED = ("reference_", "modelspec.timestep_range"), ("license",)


@dataclass(frozen=True)
class About:
    """What a file says besides its layers."""

    header: Mapping[str, str]
    """Its LoRAs' headers, as one."""
    trigger_words: Sequence[str]
    loras: Sequence[Mapping[str, object]] | None
    """The rows that went into it; None where a file is to name no other."""
    settings: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """For ComfyUI's attention modules, by their names in the model."""

    def metadata(self) -> dict[str, str]:
        kept = _NEEDED if self.loras is None else (*_NEEDED, *_CARRIED)
        carried = {key: value for key, value in self.header.items() if any(part in key for part in kept)}
        words = {TRIGGER_PHRASE: ", ".join(self.trigger_words)} if self.trigger_words else {}
        return {"format": "pt", **carried, **words, MERGED: json.dumps({"loras": list(self.loras or ())})}


def check_options(max_rank: object, layout: object) -> None:
    if type(max_rank) is not int or max_rank < 0:
        raise WeightliftError(f"max_rank is {max_rank!r}. Give a whole number such as 64, or 0 to lose nothing.")
    if layout not in LORA_LAYOUTS:
        raise WeightliftError(f"'{layout}' is not a LoRA's layout. Choose one of {', '.join(LORA_LAYOUTS)}.")


def write_lora(
    layers: Sequence[Layer], about: About, layout: LoraLayout, destination: Destination, progress: Progress | None
) -> list[str]:
    """Write one layer at a time, and give the lines of a report."""
    settings = {f"diffusion_model.{name}": t for name, t in about.settings.items() if layout != "diffusers"}
    specs = {name: spec for layer in layers for name, spec in layer.specs.items()}
    specs |= {name: Spec.of(tensor) for name, tensor in settings.items()}
    meter = Meter(progress, sum(spec.nbytes for layer in layers for spec in layer.specs.values()))
    losses, total = dict[str, tuple[float, float]](), 0.0
    with opened(destination, specs, about.metadata(), World(None, alone=True)) as output:
        for layer in layers:
            made = layer.make()
            for name, tensor in made.tensors.items():
                output.write(name, tensor)
            total += made.total
            if layer.kind == SHRUNK:
                losses[layer.stem] = made.lost, made.total
            meter.advance(sum(spec.nbytes for spec in layer.specs.values()))
        for name, tensor in settings.items():
            output.write(name, tensor)
    stems = len({layer.stem for layer in layers})
    lines = [f"wrote {destination.path.name}: {text.size(output.size)}, {text.count(stems, 'layer')}"]
    ranks = {spec.rows for name, spec in specs.items() if name.endswith((".lora_A.weight", ".lora_down.weight"))}
    lines[0] += f", rank {' to '.join(map(str, sorted({min(ranks), max(ranks)})))}" if ranks else ""
    lines += [_loss(losses, total), *_forms(layers, layout)]
    if layout == "diffusers" and len(ranks) > 1:
        lines.append("load it with diffusers 0.40 or later: earlier ones give layers of another rank a wrong strength")
    lines += ["its attention settings are left out: only ComfyUI has them"] if about.settings and not settings else []
    return lines + ([f"trigger words: {', '.join(about.trigger_words)}"] if about.trigger_words else [])


def _loss(losses: Mapping[str, tuple[float, float]], total: float) -> str:
    """As a share of the change's norm."""
    if not losses:
        return "nothing is lost"
    shares = {stem: 100 * math.sqrt(lost / own) if own else 0.0 for stem, (lost, own) in losses.items()}
    share = 100 * math.sqrt(sum(lost for lost, _ in losses.values()) / total) if total else 0.0
    worst = max(shares, key=shares.__getitem__)
    return (
        f"max_rank shrank {text.count(len(losses), 'layer')}, which loses {share:.1f}% of the change; the most, "
        f"{shares[worst]:.1f}%, in {text.printable(worst)}"
    )


def _forms(layers: Sequence[Layer], layout: LoraLayout) -> list[str]:
    kinds = Counter(layer.kind for layer in layers if layer.kind not in (JOINED, SHRUNK, SMALL, TABLE, WHOLE))
    lines = [f"{text.count(number, 'layer')} kept as {kind}" for kind, number in kinds.items()]
    if DoRA.kind in kinds and layout != "diffusers":
        lines.append(f"{STOCK} and Apply LoRA Stack differ on some DoRAs: load it as you loaded the original")
    if tables := [layer.stem for layer in layers if layer.kind == TABLE]:
        lines.append(f"load it with Apply LoRA Stack: {STOCK} may leave out {text.some(tables, 1)}")
    if whole := [layer for layer in layers if layer.kind == WHOLE]:
        size = text.size(sum(spec.nbytes for layer in whole for spec in layer.specs.values()))
        lines.append(
            f"{text.count(len(whole), 'layer')} exact only at full size ({size}): set max_rank for a small file"
        )
    return lines
