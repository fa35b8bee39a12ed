"""What a checkpoint and its LoRAs are, from their headers."""

import json
from collections.abc import Sequence
from typing import Any

from . import text
from .checkpoint.filters import KeyFilter
from .checkpoint.mapping import Checkpoint, Source
from .lora.stack import Lora, plan_stack
from .lora.target import Target
from .provenance import recorded_recipe
from .quant.layers import choose_layers
from .quant.plan import is_quantized
from .quant.stored import is_rescaled
from .weights import Weights


class Inspection:
    def __init__(self, source: Source, loras: Sequence[Lora] = ()) -> None:
        self.weights = Weights.of(Checkpoint(source))
        self.weights.check_is_model()
        self.missing = self.weights.missing()
        self.stack = plan_stack(loras, Target(self.weights.shapes)) if loras and not self.missing else None
        self.recipe = recorded_recipe(self.weights.metadata, self.weights.label)

    @property
    def fp8_bytes(self) -> int:
        """The model's size with the default layers in 8 bits."""
        tensors = self.weights.tensors
        matrices = (name for name, t in tensors.items() if len(t.spec.shape) == 2 and name.endswith(".weight"))
        specs = (
            tensors[name].spec
            for name in choose_layers(matrices, KeyFilter())
            if not is_quantized(tensors[name]) and not is_rescaled(tensors[name])
        )
        return sum(self.weights.census().values()) - sum(spec.nbytes - spec.rows * spec.columns for spec in specs)

    def as_json(self) -> dict[str, Any]:
        weights, checkpoint = self.weights, self.weights.checkpoint
        return {
            "family": weights.family.name if weights.family else None,
            "layout": weights.layout if weights.family and weights.family.rows else None,
            "files": [path.name for path in checkpoint.files],
            "bytes": checkpoint.nbytes,
            "tensors": len(checkpoint),
            "complete": not self.missing,
            "missing": self.missing,
            "bytes_by_dtype": weights.census(),
            "fp8_bytes": self.fp8_bytes,
            "notes": checkpoint.notes,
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
        checked = "" if weights.family and weights.family.rows else " as far as its files show; its family has no table"
        lines = [
            weights.summary(),
            f"incomplete: {text.some(self.missing)} missing" if self.missing else f"complete{checked}",
            f"as FP8: {text.size(self.fp8_bytes)}",
            *weights.checkpoint.notes,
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
