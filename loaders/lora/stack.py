"""A stack of LoRAs, matched to a model and its text encoders."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from ..checkpoint.batches import released_in_batches
from ..checkpoint.mapping import Checkpoint, Source
from ..common import Meter, Progress, WeightliftError, text
from .blocks import remarks
from .encoders import for_encoders, is_for_encoder
from .experts import for_expert
from .match import Matched, match_modules
from .mismatch import made_for, shallower_base
from .parse import LoraFile, parse_lora
from .patch import WeightPatch
from .row_order import with_row_order
from .scales import STOCK
from .target import Target
from .triggers import trigger_words

_WIDEST_COLUMN = 24  # a longer name would make every line of a node's report wrap


@dataclass(frozen=True)
class Lora:
    """A LoRA to apply. `blocks` multiplies the strength per block, as in `"0-9:0, single_blocks:0.5"`."""

    source: Source
    strength: float = 1.0
    blocks: str = ""
    clip_strength: float | None = None
    """For its text-encoder part; the same as `strength` if None."""


@dataclass(frozen=True)
class Coverage:
    """How much of one LoRA found its place."""

    file: LoraFile
    strength: float
    blocks: str
    matched: int
    unmatched: list[str]
    notes: list[str]
    patches: dict[str, list[tuple[WeightPatch, float]]]
    changes_text: bool
    has_text_part: bool
    """Applied or not, unless its strength for the CLIP is 0."""
    clip_strength: float | None = None
    """Where there is a CLIP to take it."""

    def magnitudes(self) -> dict[str, float]:
        """The size of its change to each of the model's weights, estimated from a sample."""
        patches = self.patches
        names = released_in_batches(
            patches, lambda name: (t for own, _ in patches[name] for t in own.adapter.tensors())
        )
        return {name: math.hypot(*(strength * patch.norm() for patch, strength in patches[name])) for name in names}

    def lines(self, name_width: int = 0) -> list[str]:
        total = self.matched + len(self.unmatched)
        counts = f"{self.matched}/{total} layers"
        strengths = f"x{self.strength:.2f}" + (
            "" if self.clip_strength is None else f", CLIP x{self.clip_strength:.2f}"
        )
        head = f"{self.file.label:{name_width}}   {strengths}   {counts}   {self.file.description}"
        words = trigger_words(self.file.metadata)
        return [
            head,
            *(f"  {note}" for note in self.notes),
            *([f"  trigger words: {', '.join(words)}"] if words else []),
        ]


@dataclass
class Stack:
    model: dict[str, list[tuple[WeightPatch, float]]] = field(default_factory=lambda: defaultdict(list))
    text: dict[str, list[tuple[WeightPatch, float]]] = field(default_factory=lambda: defaultdict(list))
    coverage: list[Coverage] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, torch.Tensor]:
        """Those of the LoRAs that are on; a later one's win."""
        return {name: value for entry in self.coverage if entry.strength for name, value in entry.file.settings.items()}

    @property
    def active(self) -> list[Coverage]:
        return [own for own in self.coverage if own.patches or own.changes_text]

    def lines(self) -> list[str]:
        width = max((len(e.file.label) for e in self.coverage if len(e.file.label) <= _WIDEST_COLUMN), default=0)
        return [line for entry in self.coverage for line in entry.lines(width)]

    def record(self, model: bool = True, text_encoders: bool = True) -> list[dict[str, object]]:
        """The rows that change these parts, for the header of a saved file."""
        return [
            {"file": own.file.name, "strength": own.strength if model else own.clip_strength, "blocks": own.blocks}
            | ({"layers_left_out": len(own.unmatched)} if own.unmatched else {})
            for own in self.coverage
            if (model and own.patches) or (text_encoders and own.changes_text)
        ]

    def trigger_words(self) -> list[str]:
        return list(dict.fromkeys(word for entry in self.active for word in trigger_words(entry.file.metadata)))

    def header(self) -> dict[str, str]:
        """Its LoRAs' headers as one. Later ones win, and come first for a reader that searches."""
        entries: dict[str, str] = {}
        for own in reversed(self.active):
            entries |= {key: value for key, value in own.file.metadata.items() if key not in entries}
        return entries

    def digests(self) -> dict[str, str]:
        """The names of the LoRAs that change the model, by their digests."""
        return {own.file.digest: own.file.name for own in self.coverage if own.patches}

    def check_values(self, progress: Progress | None = None) -> None:
        """Read every LoRA that has any effect, and refuse one with NaN or infinite values."""
        active = [entry.file for entry in self.coverage if entry.patches or self.text]
        meter = Meter(progress, len(active))
        for file in active:
            file.check_values()
            meter.advance(1)


def match_stack(
    loras: Sequence[Lora], model: Target, text_encoder: Target | None = None, strict: bool = False, mmap: bool = True
) -> Stack:
    """Match every LoRA from its header. With `strict`, one that does not apply in full is refused."""
    stack = Stack()
    for lora in loras:
        file, warnings = for_expert(parse_lora(Checkpoint(lora.source, mmap=mmap)), model)
        file = with_row_order(for_encoders(file, model, text_encoder), model)
        clip_strength = lora.strength if lora.clip_strength is None else lora.clip_strength
        if not isinstance(lora.blocks, str):
            raise WeightliftError(f"{file.label}: its blocks are not text. Give them as in '0-9:0, 20:0.5'.")
        if not all(hasattr(value, "__float__") and math.isfinite(value) for value in (lora.strength, clip_strength)):
            raise WeightliftError(f"{file.label}: its strength is not a finite number. Give one such as 0.8.")
        for_text = [module for module in file.modules if module.for_text]
        ours = match_modules(file, (m for m in file.modules if not m.for_text), model, lora.strength, lora.blocks)
        if text_encoder is not None:
            theirs = match_modules(file, for_text, text_encoder, clip_strength)
        elif len(for_text) == len(file.modules):
            ours, theirs = match_modules(file, for_text, model, lora.strength, lora.blocks), Matched()
        else:
            theirs = Matched(unmatched=for_text)
        coverage = _coverage(file, lora, ours, theirs, model, text_encoder is not None)
        if strict and (ours.partial or (theirs.partial and clip_strength)):
            raise WeightliftError(
                f"{file.label}: {'; '.join(coverage.notes)}. Use a LoRA made for this model, or allow unmatched layers."
            )
        if model.held and (held := model.held.get(file.digest) or model.held.get(file.label)) and ours.patches:
            warnings.append(
                f"warning: this model was saved with it merged in ({text.printable(held)}), so it counts twice"
            )
        on_clip = None if text_encoder is None else clip_strength
        stack.coverage.append(replace(coverage, notes=[*coverage.notes, *warnings], clip_strength=on_clip))
        for merged, matched in ((stack.model, ours), (stack.text, theirs)):
            for name, patches in matched.patches.items():
                merged[name] += patches
    return stack


def _coverage(file: LoraFile, lora: Lora, ours: Matched, theirs: Matched, model: Target, has_clip: bool) -> Coverage:
    trained = [module for module in ours.matched if not module.is_replacement]
    if not trained and (ours.unmatched or not (ours.matched or theirs.matched)):
        for_text = "It is for a text encoder; connect the CLIP that it was made for."
        remedy = for_text if is_for_encoder(file) else made_for(file, model)
        raise WeightliftError(f"{file.label} matches nothing in this model. {remedy}")
    notes = []
    if absent := [module.name for module in ours.unmatched]:
        what, hint, variant = "layer", text.some(absent, 2), model.family.variant_layers if model.family else None
        if variant and all(re.search(variant[0], name) for name in absent):
            what, hint = variant[1], f"made for {variant[2]}?"
        notes.append(f"{_are(len(absent), what)} not in this model ({hint})")
    if mismatches := [*ours.mismatches, *theirs.mismatches]:
        module, how = mismatches[0]
        notes.append(
            f"{_are(len(mismatches), 'layer')} of another shape, and skipped: {text.printable(module.name)} {how}"
        )
    if ours.padded:
        notes.append(
            f"this model's {text.printable(ours.padded[0].name)} has more input channels; those stay as they are"
        )
    if whole := [module.name for module in ours.matched if module.replaces]:
        notes.append(f"it replaces {text.count(len(whole), 'layer')} whole, at any strength ({text.some(whole, 1)})")
    notes += [*filter(None, [shallower_base(ours.reached, model)]), *file.notes]
    if theirs.unmatched:
        why = (
            f"not in this CLIP ({text.some((m.stem for m in theirs.unmatched), 1)})"
            if has_clip
            else "not applied: there is no CLIP to take them"
        )
        notes.append(f"{_are(len(theirs.unmatched), 'text-encoder layer')} {why}")
    if repeated := [module.name for module in (*ours.repeated, *theirs.repeated)]:
        notes.append(
            f"{_are(len(repeated), 'layer')} in the file twice, and applied once ({text.some(repeated, 1)}); "
            f"{STOCK} may add both"
        )
    if file.settings:
        notes.append(f"it has {text.count(len(file.settings), 'attention setting')}, which only ComfyUI uses")
    if file.strays:
        notes.append(f"{_are(len(file.strays), 'tensor')} no part of an adapter ({text.some(file.strays, 2)})")
    blocks = text.printable(lora.blocks.strip())
    if blocks and lora.strength and (left := len(ours.reached) - len(ours.patches)):
        notes.append(f"its blocks ({blocks}) leave out {left:,} of {text.count(len(ours.reached), 'weight')}")
    elif blocks:
        notes += remarks(lora.blocks) or [f"its strength is multiplied by block: {blocks}"]
    if not ours.patches and not theirs.patches:
        notes.append("off: its strength is zero")
    unmatched = [module.stem for module in (*ours.unmatched, *theirs.unmatched, *(module for module, _ in mismatches))]
    matched = len(ours.matched) + len(theirs.matched)
    has_text = bool(theirs.patches or (theirs.unmatched and lora.clip_strength != 0))
    return Coverage(
        file, lora.strength, lora.blocks, matched, unmatched, notes, ours.patches, bool(theirs.patches), has_text
    )


def _are(number: int, noun: str) -> str:
    return f"{text.count(number, noun)} {'is' if number == 1 else 'are'}"
