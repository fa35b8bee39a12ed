"""What a MODEL remembers of the files that it came from, and of what was done to it."""

from collections.abc import Sequence
from pathlib import Path

from ....loaders.lora.stack import Stack
from ....loaders.lora.triggers import trigger_words
from ....loaders.model.source import Source
from ..contract import Patcher

LORAS = "weightlift_loras"
"""An attachment: the rows of the stacks that changed the model."""
LORA_DIGESTS = "weightlift_lora_digests"
"""An attachment: their names, by their digests."""
CHANGED_CLIP = "weightlift_changed_clip"
"""An attachment, there if a stack has changed a CLIP along with it."""
FORMAT = "weightlift_format"
"""An attachment: the format that the model or the text encoder was given."""
DEQUANTIZED = "weightlift_dequantized"
"""An attachment: how many of the model's layers were quantized in its files."""
OFFLOAD = "weightlift_offload"
"""An attachment: the settings of Block Offload Loader."""
TRIGGER_WORDS, LORA_SETTINGS = "weightlift_trigger_words", "weightlift_lora_settings"
"""Attachments: those of all the stacks so far."""
HEADERS, TEXT_PARTS = "weightlift_headers", "weightlift_text_parts"
"""Attachments: the headers so far as one, which stock's loader leaves alone; and the LoRAs with a text-encoder part."""
MERGED_BY = "weightlift_merged_by"
"""An attachment: the first node that has merged LoRAs into the weights, and the names of those that a stack gave."""
LORA_HEADER = "lora_metadata"  # stock's attachment, which Get IC-LoRA Parameters reads
_ATTACHMENT, _KEPT = "weightlift_source", "weightlift_kept"


def remember(patcher: Patcher, source: Source) -> None:
    patcher.set_attachments(_ATTACHMENT, source)


def note_loras(clone: Patcher, stack: Stack, is_clip: bool) -> None:
    attached = clone.attachments
    stock_words = trigger_words(attached.get(LORA_HEADER) or {})
    clone.set_attachments(LORAS, (*attached.get(LORAS, ()), *stack.record(not is_clip, is_clip)))
    # Stock keeps the last LoRA's header alone. In a stack, no node can read an earlier one's in between.
    if header := stack.header():
        clone.set_attachments(LORA_HEADER, header | (attached.get(LORA_HEADER) or {}) | header)
    clone.set_attachments(HEADERS, headers_of(clone))
    earlier = (*attached.get(TRIGGER_WORDS, ()), *stock_words)
    clone.set_attachments(TRIGGER_WORDS, (*earlier, *stack.trigger_words()))
    if not is_clip:
        clone.set_attachments(LORA_SETTINGS, attached.get(LORA_SETTINGS, {}) | stack.settings)
        clone.set_attachments(LORA_DIGESTS, attached.get(LORA_DIGESTS, {}) | stack.digests())
        with_text = (own.file.name for own in stack.active if own.has_text_part)
        clone.set_attachments(TEXT_PARTS, (*attached.get(TEXT_PARTS, ()), *with_text))
        if stack.text:
            clone.set_attachments(CHANGED_CLIP, True)


def headers_of(patcher: Patcher) -> dict[str, str]:
    return {**patcher.attachments.get(HEADERS, {}), **(patcher.attachments.get(LORA_HEADER) or {})}


def note_merged(patcher: Patcher, node: str) -> None:
    if MERGED_BY not in patcher.attachments:
        patcher.set_attachments(MERGED_BY, (node, [row["file"] for row in patcher.attachments.get(LORAS, ())]))


def source_of(patcher: Patcher) -> Source:
    """Stock's loaders keep the path of their file, in order to load it again."""
    if isinstance(source := patcher.attachments.get(_ATTACHMENT), Source):
        return source
    arguments = patcher.cached_patcher_init[1] if patcher.cached_patcher_init else ()
    return Source.of_file(Path(arguments[0])) if arguments and isinstance(arguments[0], str) else Source()


def keep_with(patcher: Patcher, files: Sequence[object]) -> None:
    """Keep these for as long as the patcher or a clone of it lives."""
    patcher.set_attachments(_KEPT, (*patcher.attachments.get(_KEPT, ()), *files))
