"""The words that a LoRA's header says to put in the prompt."""

import re
from collections.abc import Mapping
from contextlib import suppress

from ..checkpoint import safe_json
from ..common import WeightliftError, text

TRIGGER_PHRASE = "modelspec.trigger_phrase"
_ENTRIES = (
    *(TRIGGER_PHRASE, "trigger_words", "trigger_word", "trigger_phrase", "ss_trigger_words"),
    *("activation_text", "instance_prompt"),
)
_MOST_WORDS = 32


def trigger_words(metadata: Mapping[str, str]) -> list[str]:
    given = next(filter(None, map(metadata.get, _ENTRIES)), "") or _only_tag(metadata.get("ss_tag_frequency", "{}"))
    words = (word.strip() for word in re.split(r"[,\n]", given[:10_000]))
    if given.startswith("["):
        with suppress(WeightliftError):
            listed = safe_json.parse_object(f'{{"words": {given}}}', "trigger words")["words"]
            words = (word.strip() for word in listed if isinstance(word, str))
    return list(dict.fromkeys(text.printable(word) for word in words if word))[:_MOST_WORDS]


def _only_tag(frequencies: str) -> str:
    """ai-toolkit gives its trigger word as the only tag. Among kohya's many tags, nothing marks one."""
    try:
        folders = safe_json.parse_object(frequencies, "ss_tag_frequency").values()
    except WeightliftError:
        return ""
    tags = {tag for counts in folders if isinstance(counts, dict) for tag in counts}
    return str(tags.pop()) if len(tags) == 1 else ""
