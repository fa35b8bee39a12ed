"""Which files of one folder belong together, told from their names and indexes."""

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from ..common import WeightliftError, text
from . import limits
from .index import Index

SAFETENSORS = (".safetensors", ".sft")
PICKLES = (".pt", ".pth", ".tar", ".ckpt", ".bin")
GGUF = ".gguf"
REST_FILE = "non_block"

_WEIGHTS = re.compile(r"(?s)(?P<stem>.+?)(?P<ext>\.(?:safetensors|sft|pth\.tar|pth|pt|tar|ckpt|bin|gguf))", re.I)
_NUMBERED = re.compile(r"(?s)(?P<head>.*?)(?<![0-9])(?P<n>[0-9]{1,9})[-_]of[-_](?P<total>[0-9]{1,9})(?P<tail>.*)", re.I)
_BLOCK = re.compile(rf"(?s)(?:block_(?P<n>[0-9]{{1,9}})|{REST_FILE})(?P<tail>(?:[. ].*)?)", re.I)
_INDEX = re.compile(r"(?s)(?P<head>.*)\.index(?P<tail>.*)\.json", re.I)


@dataclass(frozen=True)
class Group:
    """One checkpoint's files, by their names in the folder."""

    name: str
    """What the files' names share, with any variant and without numbers, as in `model.fp16`."""
    files: tuple[str, ...]
    index: Index | None = None
    other_indexes: tuple[str, ...] = ()
    numbered: bool = False
    fault: str | None = None
    """Why the group cannot be opened, with the remedy."""

    @property
    def is_safetensors(self) -> bool:
        return all(file.lower().endswith(SAFETENSORS) for file in self.files)

    @property
    def is_gguf(self) -> bool:
        return bool(self.files) and all(file.lower().endswith(GGUF) for file in self.files)

    def is_variant(self, variant: str) -> bool:
        """A GGUF's name ends in its quantization, as in `flux1-dev-Q4_K_S`; its whole name may be given too."""
        if not self.is_gguf:
            return self.name.endswith(f".{variant}")
        ending = re.escape(variant.lower().removesuffix(GGUF))
        return re.search(rf"(?:^|[-_. ]){ending}$", self.name.lower()) is not None

    @property
    def indexes(self) -> tuple[str, ...]:
        return (*([self.index.name] if self.index else []), *self.other_indexes)


def is_weights(name: str) -> bool:
    return name.lower().endswith((*SAFETENSORS, *PICKLES, GGUF)) and not name.startswith("._")


def is_tower(name: str) -> bool:
    """Whether a file is named as a language model's vision tower, which is loaded with that model."""
    return name.lower().endswith(GGUF) and "mmproj" in name.lower() and not name.startswith("._")


def is_index(name: str) -> bool:
    return _INDEX.fullmatch(name) is not None and not name.startswith("._")


def group_files(names: Iterable[str], read_index: Callable[[str], Index]) -> list[Group]:
    """The checkpoints among the files of one folder. One that is not whole is listed too, with its fault."""
    listed = sorted(names, key=text.natural)
    groups = _Groups(_by_name([name for name in listed if is_weights(name)]))
    for name in sorted(filter(is_index, listed), key=len):
        try:
            _add_index(groups, read_index(name))
        except WeightliftError as error:
            _add_broken_index(groups, name, str(error))
    return list(groups)


class _Groups:
    """Groups in their order, to be found by file or by name: a folder may have thousands."""

    def __init__(self, groups: Iterable[Group]) -> None:
        self._groups: dict[int, Group] = {}
        self._numbers: dict[object, list[int]] = defaultdict(list)
        self._added = itertools.count()
        for group in groups:
            self.swap([], group)

    def __iter__(self) -> Iterator[Group]:
        return iter(self._groups.values())

    def find(self, keys: Iterable[object]) -> list[Group]:
        """By a file's name in lower case, or by a group's name with whether it is a safetensors one."""
        numbers = {number for key in keys for number in self._numbers.get(key, ())}
        return [self._groups[number] for number in sorted(numbers) if number in self._groups]

    def swap(self, old: list[Group], new: Group) -> None:
        for group in old:
            del self._groups[self._numbers[id(group)][-1]]
        self._groups[number := next(self._added)] = new
        for key in (id(new), (new.name, new.is_safetensors), *map(str.lower, new.files)):
            self._numbers[key].append(number)


def _by_name(names: list[str]) -> list[Group]:
    numbered: dict[tuple[str, int, str, str], list[tuple[int, str]]] = defaultdict(list)
    blocks: dict[tuple[str, str], list[tuple[int, str]]] = defaultdict(list)
    groups = []
    for name in names:
        parts = _WEIGHTS.fullmatch(name)
        stem, extension = (parts["stem"], parts["ext"].lower()) if parts else (name, "")
        if shard := _NUMBERED.fullmatch(stem):
            numbered[shard["head"], int(shard["total"]), shard["tail"], extension].append((int(shard["n"]), name))
        elif block := _BLOCK.fullmatch(stem):
            blocks[block["tail"], extension].append((int(block["n"] or -1), name))
        else:
            groups.append(Group(stem, (name,)))
    for (head, total, tail, _), members in numbered.items():
        files = tuple(name for _, name in sorted(members))
        groups.append(Group(head.rstrip("-_. ") + tail, files, numbered=True, fault=_shard_fault(members, total)))
    for (tail, extension), members in blocks.items():
        files = tuple(name for _, name in sorted(members))
        groups.append(Group("block" + tail, files, numbered=True, fault=_block_fault(members, tail + extension)))
    return groups


def _shard_fault(members: list[tuple[int, str]], total: int) -> str | None:
    example = members[0][1]
    numbers = {number for number, _ in members}
    if total > limits.SHARDS:
        return f"{example} claims {total:,} shards, over the limit of {limits.SHARDS:,}. Check its name."
    if len(numbers) < len(members) or max(numbers) > total:
        return f"the numbers of {text.some(n for _, n in members)} repeat or pass {total}. Move the stray file away."
    missing = [n for n in (range(total) if 0 in numbers else range(1, total + 1)) if n not in numbers]
    if not missing:
        return None
    shard = _NUMBERED.fullmatch(example)
    assert shard is not None
    before, after = example[: shard.start("n")], example[shard.end("n") :]
    files = text.some(before + str(n).zfill(len(shard["n"])) + after for n in missing)
    if len(missing) == 1:
        fault = f"shard {missing[0]} of {total} is missing ({files}). Download it into the same folder."
    else:
        fault = f"shards {text.some(missing, 8)} of {total} are missing ({files}). Download them into the same folder."
    alone = len(members) == 1 and len(shard["total"]) < 3
    return fault + (" If this file is a whole model, take the numbers out of its name." if alone else "")


def _block_fault(members: list[tuple[int, str]], ending: str) -> str | None:
    numbers = {number for number, _ in members}
    if max(numbers) > limits.SHARDS:
        return f"{max(members)[1]} is numbered over the limit of {limits.SHARDS:,}. Check its name."
    gaps = [n for n in range(0 if 0 in numbers or max(numbers) < 0 else 1, max(*numbers, 0) + 1) if n not in numbers]
    missing = [f"block_{n}{ending}" for n in gaps] + ([] if -1 in numbers else [REST_FILE + ending])
    return f"{text.some(missing)} is missing. Download it into the same folder." if missing else None


def _described(index_name: str) -> tuple[str, bool]:
    """The group that an index is named after, and whether that is a safetensors one."""
    parts = _INDEX.fullmatch(index_name)
    assert parts is not None
    weights = _WEIGHTS.fullmatch(parts["head"])
    stem = weights["stem"] if weights else parts["head"]
    return stem + parts["tail"], not parts["head"].lower().endswith(PICKLES)


def _namesake(groups: _Groups, index_name: str) -> Group | None:
    found = [group for group in groups.find([_described(index_name)]) if group.index is None and not group.is_gguf]
    return min(found, key=lambda group: (not group.numbered, group.fault is not None), default=None)


def _add_index(groups: _Groups, index: Index) -> None:
    shards = index.shards
    if len(shards) > limits.SHARDS:
        raise WeightliftError(
            f"{index.name} lists more than the limit of {limits.SHARDS:,} shards. Check that it is a model's index."
        )
    named = groups.find(map(str.lower, shards))
    if twin := next((group for group in named if group.index), None):
        return groups.swap([twin], replace(twin, other_indexes=(*twin.other_indexes, index.name)))
    namesake = _namesake(groups, index.name)
    numbered = [group for group in named if group.numbered]
    if namesake and namesake.numbered and (namesake in numbered or not namesake.fault):
        # An index keeps to the set that shares its name, even where its entries are stale.
        numbered = [namesake]
    loose = [group for group in named if not group.numbered]
    if numbered:
        files = (*numbered[0].files, *(group.files[0] for group in loose))
        return groups.swap([numbered[0], *loose], replace(numbered[0], files=files, index=index))
    if namesake and not named:
        return groups.swap([namesake], replace(namesake, index=index))
    spelled = {group.files[0].lower(): group.files[0] for group in loose}
    files = tuple(spelled.get(shard.lower(), shard) for shard in shards)
    return groups.swap(loose, Group(_described(index.name)[0], files, index))


def _add_broken_index(groups: _Groups, name: str, fault: str) -> None:
    namesake = _namesake(groups, name)
    if namesake is None:
        return groups.swap([], Group(_described(name)[0], (), other_indexes=(name,), fault=fault))
    return groups.swap([namesake], replace(namesake, other_indexes=(name,), fault=fault))
