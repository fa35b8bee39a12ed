"""What a MODEL remembers of the files that it came from, and of its LoRAs."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...loaders.checkpoint.filters import KeyFilter
from ...loaders.checkpoint.lazy import LazyTensor
from ...loaders.checkpoint.mapping import Checkpoint
from ...loaders.common import WeightliftError
from ...loaders.families.experts import expert_named
from ...loaders.lora.stack import Stack
from ...loaders.model.stored import StoredComponent, expert_of
from ...loaders.quant.unmarked import assumed_packing
from .contract import Patcher

LORAS = "weightlift_loras"
"""An attachment: the rows of the stacks that changed the model."""
LORA_DIGESTS = "weightlift_lora_digests"
"""An attachment: their names, by their digests."""
CHANGED_CLIP = "weightlift_changed_clip"
"""An attachment, there if a stack has changed a CLIP along with it."""
_LORA_HEADER = "lora_metadata"  # stock's attachment, which Get IC-LoRA Parameters reads
_ATTACHMENT = "weightlift_source"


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


def remember(patcher: Patcher, source: Source) -> None:
    patcher.set_attachments(_ATTACHMENT, source)


def note_loras(clone: Patcher, stack: Stack, is_clip: bool) -> None:
    attached = clone.attachments
    clone.set_attachments(LORAS, (*attached.get(LORAS, ()), *stack.record(not is_clip, is_clip)))
    # Stock keeps the last LoRA's header alone. In a stack, no node can read an earlier one's in between.
    if header := stack.header():
        clone.set_attachments(_LORA_HEADER, header | (attached.get(_LORA_HEADER) or {}) | header)
    if not is_clip:
        clone.set_attachments(LORA_DIGESTS, attached.get(LORA_DIGESTS, {}) | stack.digests())
        if stack.text:
            clone.set_attachments(CHANGED_CLIP, True)


def source_of(patcher: Patcher) -> Source:
    """Stock's loaders keep the path of their file, in order to load it again."""
    if isinstance(source := patcher.attachments.get(_ATTACHMENT), Source):
        return source
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    if not (arguments and isinstance(arguments[0], str)):
        return Source()
    path = Path(arguments[0])
    source = Source(path.name, expert=expert_named(path.name))
    with suppress(WeightliftError):
        if path.suffix.lower() in (".safetensors", ".sft") and path.is_file():
            checkpoint = Checkpoint(path)
            source = Source(path.name, checkpoint.metadata, expert_of(checkpoint))
            # Stock has taken the rows as they are, whatever order the file shows.
            whole = Source.of(StoredComponent.of(checkpoint), KeyFilter())
            source = replace(source, others=whole.others, prefix=whole.prefix)
    return source
