"""What a running model remembers of the files that it came from, so that saving it loses nothing."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..checkpoint import safe_json
from ..checkpoint.filters import KeyFilter
from ..checkpoint.lazy import LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError, text
from ..families.experts import expert_named
from ..quant.unmarked import assumed_packing
from .pipeline import V_PREDICTION, ZERO_TERMINAL_SNR
from .stored import TEXT_ENCODER_PREFIXES, StoredComponent, expert_of


@dataclass(frozen=True)
class Source:
    name: str | None = None
    metadata: Mapping[str, str] = field(default_factory=dict)
    expert: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)
    others: Mapping[str, LazyTensor] = field(default_factory=dict)
    """The rest of a full checkpoint, in which the model's names have `prefix`."""
    prefix: str = ""
    assumed_packing: str = ""

    @classmethod
    def of(cls, model: StoredComponent, keys: KeyFilter) -> "Source":
        named = model.checkpoint.name, model.metadata, expert_of(model.checkpoint)
        return cls(*named, model.facts(), model.kept_others(keys), model.stock_prefix, assumed_packing(model.tensors))

    @classmethod
    def of_file(cls, path: Path) -> "Source":
        """For a model from another loader, which has taken the rows as they are, whatever order the file shows."""
        source = cls(path.name, expert=expert_named(path.name))
        with suppress(WeightliftError):
            if path.suffix.lower() in (".safetensors", ".sft") and path.is_file():
                checkpoint = Checkpoint(path)
                source = cls(path.name, checkpoint.metadata, expert_of(checkpoint))
                whole = cls.of(StoredComponent.of(checkpoint), KeyFilter())
                source = replace(source, others=whole.others, prefix=whole.prefix)
        return source

    def others_to_save(self, clip_differs: bool) -> tuple[dict[str, LazyTensor], list[str]]:
        """The rest of a full checkpoint, and notes. Its markers of how to sample may no longer hold."""
        rest = {n: t for n, t in self.others.items() if not n.startswith((V_PREDICTION, ZERO_TERMINAL_SNR, "edm_"))}
        kept = {name: t for name, t in rest.items() if not (clip_differs and name.startswith(TEXT_ENCODER_PREFIXES))}
        parts = sorted({name.partition(".")[0] for name in kept if "." in name})
        notes = [f"kept from the checkpoint, as stored: {text.some(parts, 8)}"] if parts else []
        if len(kept) < len(rest):
            notes.append("the checkpoint's text encoders are left out: the clip input saves those, with their LoRAs")
        return kept, notes

    def with_settings(self, built: Mapping[str, Any]) -> "Source":
        """With the settings that the model was built with in its header's config."""
        try:
            config = safe_json.parse_object(self.metadata.get("config", "{}"), "Its config")
        except WeightliftError:  # it is not one that ComfyUI reads
            return self
        plain = {key: own for key, own in built.items() if isinstance(own, (str, int, float, list, tuple, type(None)))}
        return replace(
            self, metadata={**self.metadata, "config": json.dumps(config | {"transformer": plain}, default=str)}
        )
