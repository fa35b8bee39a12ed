"""What a LoRA is, from its header alone: the model that it is for, who made it, and what it changes."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import groupby
from typing import Any, NamedTuple

from ..checkpoint import safe_json
from ..common import WeightliftError, text
from ..families import FAMILIES
from ..families.experts import expert_named, expert_trained
from ..families.guess import flatten, guess_families
from ..families.names import is_adapter_key
from ..families.table import Family, hidden_width
from .adapters import RANKED
from .dialects import parse_key
from .triggers import trigger_words

Shapes = Mapping[str, Sequence[int]]
MERGED = "weightlift_merged"
"""In the header of a LoRA that this pack wrote."""

_KINDS = {"down": "LoRA", "embedding": "LoRA", "lokr": "LoKr", "hada": "LoHa", "oft": "OFT", "glora": "GLoRA"}
_KINDS |= {"dora": "DoRA", "magnitude": "DoRA", "diff": "differences", "set": "whole tensors", "unsupported": "unknown"}
_TRAINERS = {MERGED: "Weightlift", "ot_revision": "OneTrainer", "ss_sd_scripts_commit_hash": "kohya's sd-scripts"}
_BLOCK = re.compile(r"(.*?(?:blocks?|layers?|refiner))_([0-9]{1,6})(?:_|$)")
_REMEMBERED = 64  # lists of names
_MEASURED = 48  # layers, which are enough to tell a model's width


@dataclass(frozen=True)
class Summary:
    file: str
    bytes: int
    families: list[str]
    """The likeliest first. Some share every name that a LoRA has."""
    made_for: str
    width: int | None
    expert: str | None
    trainer: str
    kinds: list[str]
    ranks: list[int]
    layers: int
    text_encoder_layers: int
    blocks: dict[str, str]
    """For each block list, the numbers of those that it changes, as in "0-9, 20"."""
    trigger_words: list[str]

    def as_json(self) -> dict[str, Any]:
        return {"type": "lora", "family": next(iter(self.families), None), **asdict(self)}

    def line(self) -> str:
        rank = [f"rank {' to '.join(map(str, sorted({min(self.ranks), max(self.ranks)})))}"] if self.ranks else []
        words = f"; trigger words: {', '.join(self.trigger_words)}" if self.trigger_words else ""
        parts = [f"{' + '.join(self.kinds)} for {self.made_for}", *rank, self.trainer, text.size(self.bytes)]
        return f"{self.file}: {', '.join(parts)}{words}"

    def lines(self) -> list[str]:
        lines = [self.line()]
        if self.layers:
            where = "; ".join(f"{text.printable(name)} {numbers}" for name, numbers in self.blocks.items())
            lines.append(f"it changes {text.count(self.layers, 'layer')}{f', in {where}' if where else ''}")
        if self.text_encoder_layers:
            lines.append(f"it changes {text.count(self.text_encoder_layers, 'layer')} of the text encoder")
        return lines


class _Names(NamedTuple):
    """What follows from the names alone, which most files of one trainer have in common."""

    families: list[Family]
    dialect: str
    kinds: list[str]
    ranked: list[str]
    measured: list[dict[str, str]]
    layers: int
    text_encoder_layers: int
    blocks: dict[str, str]


@lru_cache(maxsize=_REMEMBERED)
def is_lora(names: tuple[str, ...]) -> bool:
    return 3 * sum(map(is_adapter_key, names)) > len(names)


def summarise(label: str, nbytes: int, shapes: Shapes, metadata: Mapping[str, str]) -> Summary:
    names = _by_names(tuple(shapes))
    width = hidden_width(_sides({role: shapes[name] for role, name in own.items()}) for own in names.measured)
    families = [family for family in names.families if width in family.published] or names.families
    expert = (expert_named(label) or expert_trained(metadata)) if any(f.name == "wan" for f in families) else ""
    made_for = " or ".join(f"{family.title} {family.widths.get(width, '')}".strip() for family in families)
    if families and families[0].published and width and width not in families[0].published:
        made_for += f" of width {width}"
    unknown = "an unknown model" + (f" of width {width}" if width else "") if names.layers else "a text encoder"
    return Summary(
        label,
        nbytes,
        [family.name for family in families],
        (made_for or unknown) + (f" ({expert.replace('_', ' ')})" if expert else ""),
        width or None,
        expert or None,
        _trainer(metadata) or f"{names.dialect} names",
        names.kinds,
        sorted({shapes[name][0] for name in names.ranked if shapes[name]}),
        names.layers,
        names.text_encoder_layers,
        names.blocks,
        trigger_words(metadata),
    )


@lru_cache(maxsize=_REMEMBERED)
def _by_names(names: tuple[str, ...]) -> _Names:
    keys = {name: key for name in names if (key := parse_key(name))}
    roles = defaultdict[str, dict[str, str]](dict)
    for name, key in keys.items():
        roles[key.stem][key.role] = name
    of_model = {key.stem: key for key in keys.values() if not key.for_text}
    modules = {key.module + ".modulation" * (key.role == "diff_m") for key in keys.values() if not key.for_text}
    kinds = Counter(kind for key in keys.values() if (kind := _KINDS.get(key.role.partition("_")[0])))
    dialects = Counter(key.dialect for key in (of_model or keys).values())
    stems = list(of_model)
    return _Names(
        guess_families(modules) if modules else [],
        dialects.most_common(1)[0][0] if dialects else "unknown",
        [kind for kind, _ in kinds.most_common() if kind != "LoRA" or "DoRA" not in kinds] or ["an adapter"],
        [name for own in roles.values() for name in [own[role] for role in RANKED if role in own][:1]],
        [roles[stem] for stem in stems[:: len(stems) // _MEASURED | 1]],
        len(of_model),
        len(roles) - len(of_model),
        _blocks(modules),
    )


def _sides(shapes: Shapes) -> tuple[int, ...]:
    """The rows and columns of a layer's weight, from its adapter's tensors by role; or nothing."""

    def part(whole: str, up: str, down: str) -> tuple[int, ...]:
        rows, columns = shapes.get(whole) or shapes.get(up), shapes.get(whole) or shapes.get(down)
        return (rows[0], math.prod(columns[1:])) if rows and columns and columns[1:] else ()

    first, second = (part(f"lokr_w{n}", f"lokr_w{n}_a", f"lokr_w{n}_b") for n in (1, 2))
    both = tuple(one * other for one, other in zip(first, second, strict=False))
    return part("diff", "up", "down") or part("", "hada_w1_a", "hada_w1_b") or both


def _blocks(modules: Iterable[str]) -> dict[str, str]:
    numbers = defaultdict(set)
    for found in filter(None, (_BLOCK.match(flatten(module)) for module in modules)):
        numbers[found[1]].add(int(found[2]))
    return {_dotted(name): _runs(sorted(numbers[name])) for name in sorted(numbers)}


def _dotted(flat: str) -> str:
    lists = (name for family in FAMILIES for names in family.block_lists.values() for name in names)
    return next((name for name in lists if flatten(name) == flat), flat)


def _runs(numbers: list[int]) -> str:
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda own: own[1] - own[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _trainer(metadata: Mapping[str, str]) -> str:
    """As the header says. ai-toolkit names itself, and musubi-tuner has kohya's entries without his commit."""
    with suppress(WeightliftError):
        if name := safe_json.parse_object(metadata.get("software", "{}"), "software").get("name"):
            return text.printable(name)
    by_key = next((name for key, name in _TRAINERS.items() if key in metadata), "")
    return by_key or ("musubi-tuner or another of kohya's kind" if "ss_network_module" in metadata else "")
