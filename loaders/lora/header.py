"""What a LoRA's header says about its scale, and whether that still holds for its factors."""

import re
from collections.abc import Mapping
from typing import Any

_NUMBER = re.compile(r"\s*\+?(?:[0-9]{1,9}\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?0?[0-9])?\s*")
# Not `ss_network_alpha`: converters multiply alpha into the factors and leave that entry as it was.
_ALPHA_ENTRIES = ("alpha", "lora_alpha", "network_alpha")
_RANK_ENTRIES = ("rank", "r", "dim", "lora_rank", "lora_dim", "network_rank", "network_dim", "ss_network_dim")
# kohya's `ss_` entries are settings of the training, such as how pictures were resized.
_REWRITTEN_ENTRY = re.compile(
    r"(?i)(?!ss_(?!merged)).*?(?:bake|fold(?!er)|absorb|multiplied|prescal|resiz|conver[ts]|merge|fused|extract)"
)
_SCALE, _INCLUDED = r"\b(?:alphas?|scal(?:es?|ing))\b", r"\b(?:pre-?)?(?:baked|folded|absorbed|multiplied)"
_REWRITTEN_TEXT = re.compile(
    r"(?i)\b(?:dimension|dim|rank|lora)(?: is| was)? resized\b|\bdynamic resize\b|\bresized \w+ (?:rank|dim)"
    rf"|{_SCALE}[^.;]{{0,60}}{_INCLUDED} in(?:to)?\b|{_INCLUDED}(?: in)?[^.;,]{{0,20}}{_SCALE}"
)
_ABOUT_PICTURES = re.compile(r"(?i)tag|caption|prompt|trigger|word|dataset")
_LONGEST_REMARK = 2000
_NO = ("", "0", "false", "no", "none", "null")


def positive_numbers(*entries: str | None) -> list[float]:
    values = (float(entry) for entry in entries if entry and _NUMBER.fullmatch(entry))
    return [value for value in values if value]


def plain_config(metadata: Mapping[str, str]) -> dict[str, Any]:
    """A header's own alpha and rank as a PEFT config. Entries that disagree give none."""
    alphas, ranks = (set(positive_numbers(*map(metadata.get, keys))) for keys in (_ALPHA_ENTRIES, _RANK_ENTRIES))
    if len(alphas) != 1 or len(ranks) > 1:
        return {}
    stabilised = metadata.get("use_rslora", "").lower() in ("true", "1")
    return {"lora_alpha": alphas.pop(), "r": next(iter(ranks), None), "use_rslora": stabilised}


def was_rewritten(metadata: Mapping[str, str]) -> bool:
    """Whether it says that the file was resized, converted or merged. Such tools keep the trainer's entries."""
    return metadata.get("ss_network_dim") == "Dynamic" or any(
        (_REWRITTEN_ENTRY.match(key) and value.strip().lower() not in _NO)
        or _REWRITTEN_TEXT.search(value[:_LONGEST_REMARK])
        for key, value in metadata.items()
        if not _ABOUT_PICTURES.search(key)
    )
