"""What a checkpoint and its LoRAs are, from their headers."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from ..checkpoint.filters import KeyFilter
from ..checkpoint.gguf_tensor import is_gguf_quantized
from ..checkpoint.mapping import Checkpoint, Source
from ..checkpoint.provenance import recorded_recipe
from ..common import text
from ..lora.stack import Lora, match_stack
from ..model.gguf_formats import convert_layers
from ..model.host import Host
from ..model.pipeline import lacks_second_folder, with_second_folder
from ..model.selection import select_layers
from ..model.stored import StoredComponent
from ..model.targets import encoders_target, target_of
from ..quant import CODECS, DEFAULT
from ..quant.weight import stored_bytes


class Inspection:
    def __init__(self, source: Source, loras: Sequence[Lora] = ()) -> None:
        self.weights = with_second_folder(StoredComponent.of(Checkpoint(source)), mmap=True)
        self.weights.check_is_model()
        self.missing = self.weights.missing()
        self.stack = None
        if loras and not self.missing:
            self.stack = match_stack(loras, target_of(self.weights), encoders_target(self.weights, KeyFilter()))
        self.recipe = recorded_recipe(self.weights.metadata, self.weights.label)

    @property
    def notes(self) -> list[str]:
        weights, notes = self.weights, list(self.weights.notes)
        notes += convert_layers(weights, weights.shapes, Host())[1]
        if unknown := weights.unknown_weights():
            notes.append(f"its family's table does not have {text.some(unknown)}")
        if weights.family and weights.family.second_folder and lacks_second_folder(weights):
            name, title = weights.family.second_folder
            notes.append(f"ComfyUI also needs its {title}, from the pipeline's `{name}` folder")
        return notes

    @cached_property
    def bytes_by_format(self) -> dict[str, int]:
        """The model's size with the default layers in each format."""
        weights = self.weights
        # What a GGUF has quantized, and no format takes, comes out in 16 bits.
        plain = {n: t.spec.nbytes if is_gguf_quantized(t) else stored_bytes(t) for n, t in weights.tensors.items()}
        stored = sum(plain.values())
        if not weights.layers_to_quantize(KeyFilter()):
            return dict.fromkeys(CODECS, stored)
        shapes, sizes = weights.shapes, {}
        for format, codec in CODECS.items():
            chosen = select_layers(weights, shapes, codec, KeyFilter())[0].items()
            gains = (plain[name] - own.nbytes(shapes[name]) for name, own in chosen)
            sizes[format] = stored - sum(gains)
        return sizes

    def as_json(self) -> dict[str, Any]:
        weights, checkpoint = self.weights, self.weights.checkpoint
        return {
            "family": weights.family.name if weights.family else None,
            "layout": weights.layout if weights.has_table else None,
            "files": [path.name for path in weights.files],
            "bytes": checkpoint.nbytes,
            "tensors": len(checkpoint),
            "complete": not self.missing,
            "missing": self.missing,
            "bytes_by_dtype": weights.census(),
            "fp8_bytes": self.bytes_by_format[DEFAULT.name],
            "bytes_by_format": self.bytes_by_format,
            "notes": self.notes,
            "recipe": self.recipe,
            "loras": [
                {
                    "file": entry.file.label,
                    "matched": entry.matched,
                    "unmatched": entry.unmatched,
                    "strength": entry.strength,
                    "dialect": entry.file.dialect,
                    "ranks": entry.file.ranks,
                }
                for entry in (self.stack.coverage if self.stack else ())
            ],
        }

    def lines(self) -> list[str]:
        weights = self.weights
        checked = "" if weights.has_table else " as far as its files show; its family has no table"
        lines = [
            weights.summary(),
            f"incomplete: {text.some(self.missing)} missing" if self.missing else f"complete{checked}",
            f"as FP8: {text.size(self.bytes_by_format[DEFAULT.name])}",
            "by format: " + ", ".join(f"{name} {text.size(n)}" for name, n in self.bytes_by_format.items()),
            *self.notes,
        ]
        if weights.others:
            lines.append(
                f"text encoders, VAE and the rest: {text.size(sum(t.spec.nbytes for t in weights.others.values()))}"
            )
        if self.recipe:
            lines += [
                "baked from this recipe:",
                *(f"  {text.printable(k)}: {json.dumps(v)}" for k, v in self.recipe.items()),
            ]
        return lines + (self.stack.lines() if self.stack else [])
