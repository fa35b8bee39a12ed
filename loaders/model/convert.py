"""A checkpoint's tensors under another layout's names."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ..checkpoint.lazy import HeldTensor, JoinedTensor, LazyTensor
from ..common import WeightliftError, text
from ..families import modules_of
from ..families.links import Link, links
from ..families.table import Config, Family, Layout, module_shapes, split_suffix


def convert(
    tensors: Mapping[str, LazyTensor], family: Family, layout: Layout, other: Layout, config: Config
) -> dict[str, LazyTensor]:
    """Rename, fuse, split and reorder. A tensor that the table does not know keeps its name."""
    shapes = {name: tensor.spec.shape for name, tensor in tensors.items()}
    matches, by_module = family.find_all(modules_of(shapes), layout), defaultdict[str, list[Link]](list)
    biases = {name.removesuffix(".bias"): shape for name, shape in shapes.items() if name.endswith(".bias")}
    for link in links(matches, other, biases | module_shapes(shapes)):
        by_module[link.source].append(link)
    parts: dict[str, list[tuple[Link, LazyTensor]]] = defaultdict(list)
    in_diffusers, label = other == "diffusers", next(iter(tensors.values())).label
    for name, tensor in tensors.items():
        module, suffix = split_suffix(name)
        if module not in by_module:
            parts[name].append((Link(name, 0, name, 0, tensor.spec.rows), tensor))
            continue
        mapping, own = matches[module].mapping, by_module[module]
        if sum(link.length for link in own) != tensor.spec.rows:
            raise _mismatch(name, tensor)
        if mapping.computed and in_diffusers:
            continue
        if mapping.shapes:
            tensor = _reshaped(name, tensor, mapping.shapes[in_diffusers])
            own = [replace(own[0], length=tensor.spec.rows)]
        if suffix != ".bias" and (suffix or "" in mapping.suffixes):
            suffix = mapping.suffixes[in_diffusers]
        for link in own:
            parts[link.target + suffix].append((link, tensor))
    joined = {name: _join(name, sorted(own, key=lambda piece: piece[0].target_row)) for name, own in parts.items()}
    buffers = {
        m.comfy: m.computed for m in family.mappings if m.computed and m.comfy not in joined and not in_diffusers
    }
    return joined | {name: HeldTensor(compute(config), label) for name, compute in buffers.items()}


def _reshaped(name: str, tensor: LazyTensor, shape: tuple[int, ...]) -> LazyTensor:
    """Only small tables and biases differ in shape, so they are read."""
    try:
        return HeldTensor(tensor.read().reshape(shape), tensor.label)
    except RuntimeError:
        raise _mismatch(name, tensor) from None


def _join(name: str, pieces: list[tuple[Link, LazyTensor]]) -> LazyTensor:
    first, position = pieces[0][1], 0
    for link, tensor in pieces:
        if link.target_row != position or tensor.spec.shape[1:] != first.spec.shape[1:]:
            raise _mismatch(name, tensor)
        position += link.length
    if len(pieces) == 1 and position == first.spec.rows:
        return first
    return JoinedTensor([(tensor, link.source_row, link.length) for link, tensor in pieces])


def _mismatch(name: str, tensor: LazyTensor) -> WeightliftError:
    return WeightliftError(
        f"{tensor.label}: {text.printable(name)} ({text.dims(tensor.spec.shape)}) does not fit the tensors it "
        "belongs with. Check that all the files are of one model."
    )
