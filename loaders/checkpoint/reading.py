"""Reading the headers of a set, and holding them against its index."""

import json
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from ..common import WeightliftError, text
from ..families import describes_any
from . import limits, safe_json, sniff
from .discover import ShardSet
from .files import WeightFile
from .gguf_set import read_gguf, whole_set
from .header import check_count, read_header
from .index import Index
from .lazy import FileTensor, HeldTensor, LazyTensor
from .pickles import read_pickle

QUANT_METADATA = "_quantization_metadata"

Read = tuple[dict[str, LazyTensor], dict[str, str], list[str]]
"""What the reader of any container gives: a file's tensors, its metadata and notes."""


@dataclass
class Contents:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    files: list[WeightFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    stored_names: Collection[str] = ()

    @property
    def is_gguf(self) -> bool:
        return any(file.is_gguf for file in self.files)


def read_set(found: ShardSet, mmap: bool) -> Contents:
    """Every tensor of a set, unread. A set that is not whole is refused."""
    group, label = found.group, found.label
    if group.index:
        group.index.check_confined()
    if group.fault:
        raise WeightliftError(f"{label}: {group.fault}")
    if len(group.files) > limits.SHARDS:
        raise WeightliftError(f"{label} has more than the limit of {limits.SHARDS:,} files. Pick one model's folder.")
    contents = Contents(notes=list(found.notes))
    holders: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
    for number, (name, path) in enumerate(zip(group.files, found.files, strict=True), 1):
        shard = f"{label}: shard {number} of {len(group.files)} ({text.printable(name)})"
        file = WeightFile(path, label if label.endswith(name) else shard, mmap)
        tensors, metadata, notes = read_file(file, mmap)
        contents.notes += [note for note in notes if note not in contents.notes]
        for key, tensor in tensors.items():
            holders[key][name] = tensor
        check_count(len(holders), label)
        _add_metadata(contents.metadata, metadata, file.label)
        contents.files.append(file)
    set_bytes = sum(file.size for file in contents.files)
    for file in contents.files:
        file.set_bytes = set_bytes
    if not holders:
        raise WeightliftError(f"{label} holds no tensors. Pick the file with the model's weights.")
    contents.tensors = {key: _decide(key, held, found) for key, held in holders.items()}
    if contents.is_gguf:
        contents.tensors = whole_set(contents.tensors, contents.metadata, len(contents.files), label)
    contents.stored_names = list(holders)
    if twice := [key for key, held in holders.items() if len(held) > 1]:
        contents.notes.append(f"in two shards, and taken from the one that the index names: {text.some(twice)}")
    if group.index:
        contents.notes += _against_index(group.index, holders, contents.tensors, found)
    return contents


def read_file(file: WeightFile, mmap: bool) -> Read:
    with file.open() as stream:
        container = sniff.container(stream.read(sniff.SNIFF_BYTES), file.label)
    return _READERS[container](file, mmap)


def _read_safetensors(file: WeightFile, mmap: bool) -> Read:
    with file.open() as stream:
        header = read_header(stream, file.size, file.label)
    return {name: FileTensor(file, *place) for name, place in header.tensors.items()}, header.metadata, []


def _read_pickle(file: WeightFile, mmap: bool) -> Read:
    tensors, notes = read_pickle(file.path, file.label, mmap)
    return {name: HeldTensor(tensor, file.label) for name, tensor in tensors.items()}, {}, notes


_READERS = {"safetensors": _read_safetensors, "pickle": _read_pickle, "gguf": read_gguf}


def _add_metadata(merged: dict[str, str], metadata: dict[str, str], label: str) -> None:
    """The first shard's value stands, except that each shard may list its own quantized layers."""
    for key, value in metadata.items():
        if merged.setdefault(key, value) != value and key == QUANT_METADATA:
            layers = {**quantized_layers(value, label), **quantized_layers(merged[key], label)}
            merged[key] = json.dumps({"layers": layers})


def quantized_layers(value: str, label: str) -> dict[str, Any]:
    layers = safe_json.parse_object(value, f"{label}: its {QUANT_METADATA}").get("layers")
    if not isinstance(layers, dict):
        raise WeightliftError(f"{label}: its {QUANT_METADATA} lists no layers. Use the model's bf16 or fp16 version.")
    return layers


def _decide(key: str, held: dict[str, LazyTensor], found: ShardSet) -> LazyTensor:
    if len(held) == 1:
        return next(iter(held.values()))
    chosen = found.group.index.shard_of.get(key) if found.group.index else None
    if chosen in held:
        return held[chosen]
    remedy = "Pick a file of the model that you want." if found.loose else "Download the set again, with its index."
    raise WeightliftError(
        f"{found.label}: {text.printable(key)} is in more than one file ({text.some(held)}), "
        f"and no index says which to use. {remedy}"
    )


def _against_index(
    index: Index, holders: dict[str, dict[str, LazyTensor]], tensors: dict[str, LazyTensor], found: ShardSet
) -> list[str]:
    absent = [key for key in index.shard_of if key not in tensors]
    unlisted = [key for key in tensors if key not in index.shard_of]
    moved = [key for key, shard in index.shard_of.items() if key in tensors and shard not in holders[key]]
    if absent and not (found.group.numbered and _only_stale(index, absent, unlisted, tensors)):
        raise WeightliftError(
            f"{found.label}: {text.some(absent)} should be in {text.printable(index.shard_of[absent[0]])}, "
            f"says {index.name}, but is missing. Download that file again."
        )
    faults = (("names {} that no shard has", absent), ("omits {}", unlisted), ("has a stale file name for {}", moved))
    return [
        f"the index {fault.format(text.count(len(keys), 'tensor'))} ({text.some(keys, 1)}); the headers are used"
        for fault, keys in faults
        if keys
    ]


def _only_stale(index: Index, absent: list[str], unlisted: list[str], tensors: dict[str, LazyTensor]) -> bool:
    """Whether names that only the index has are leftovers, as opposed to tensors that went missing."""
    belong = describes_any(tensors, absent)
    if belong is not None:
        return not belong
    return len(unlisted) >= len(absent) or index.total_size == sum(t.spec.nbytes for t in tensors.values())
