"""Finding a model's blocks, and the tensors in them."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..checkpoint import lazy
from ..families.blocks import block_of

Place = tuple[dict[str, Any], str, torch.Tensor]
"""A module's table of parameters or buffers, a name in it, and the tensor there."""

_PRIVATE_SHARE = 16
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


def find_blocks(module: nn.Module) -> dict[str, nn.Module]:
    """A module's blocks by name, with each of its ModuleLists as a block list.

    A block that is only a container gives its members instead, since models often walk those without calling them.
    """
    paths = dict(module.named_modules())
    lists = {path for path, inner in paths.items() if isinstance(inner, nn.ModuleList if path else _CONTAINERS)}
    blocks = (path for path in paths if block_of(f"{path}.", lists) == path)
    parts = (part for path in blocks for part in _members(path, paths[path]))
    # A shared one counts under its first name.
    return {path: inner for path, inner in parts if paths.get(path) is inner and next(places(inner), None)}


def _members(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, _CONTAINERS):
        for name, child in module.named_children():
            yield from _members(f"{path}.{name}", child)
    else:
        yield path, module


def places(module: nn.Module) -> Iterator[Place]:
    return _places_in(module.modules())


def places_outside(module: nn.Module, blocks: Iterable[nn.Module]) -> list[Place]:
    """The places that the module reaches without going through one of these blocks."""
    seen, found, waiting = set(map(id, blocks)), [], [module]
    while waiting:
        if id(inner := waiting.pop()) not in seen:
            seen.add(id(inner))
            found.append(inner)
            waiting += inner.children()
    return list(_places_in(found))


def _places_in(modules: Iterable[nn.Module]) -> Iterator[Place]:
    for inner in modules:
        tables: tuple[dict[str, Any], ...] = (inner._parameters, inner._buffers)
        for table in tables:
            yield from ((table, name, tensor) for name, tensor in table.items() if tensor is not None)


def sharing(blocks: Mapping[str, nn.Module], outside: Iterable[Place]) -> set[str]:
    """The blocks with a layer that another block, or the rest of the model, also has."""
    tables = {name: {id(table) for table, _, _ in places(block)} for name, block in blocks.items()}
    owners = Counter(table for own in (*tables.values(), {id(table) for table, _, _ in outside}) for table in own)
    return {name for name, own in tables.items() if any(owners[table] > 1 for table in own)}


def plain_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain tensors that make up a tensor: itself, or a quantized one's data and scales."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    return [part for name in tensor.__tensor_flatten__()[0] for part in plain_tensors(getattr(tensor, name))]


def map_plain(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A new tensor or parameter like this one, over other plain tensors."""
    changed: torch.Tensor
    if hasattr(tensor, "__tensor_flatten__"):
        names, context = tensor.__tensor_flatten__()
        inner = {name: map_plain(getattr(tensor, name), change) for name in names}
        changed = tensor.__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())  # type: ignore[attr-defined]
    else:
        changed = change(tensor).detach()
    return as_parameter(changed) if isinstance(tensor, nn.Parameter) else changed


def as_parameter(tensor: torch.Tensor) -> torch.Tensor:
    """A frozen parameter over the same memory. nn.Parameter would call a subclass's `detach`, which may copy."""
    if type(tensor) in (torch.Tensor, nn.Parameter):
        return nn.Parameter(tensor.detach(), requires_grad=False)
    tensor._is_param = True
    return tensor


def module_tensors(module: nn.Module) -> list[torch.Tensor]:
    """A module's plain tensors, with tied ones counted once."""
    return list({id(part): part for _, _, tensor in places(module) for part in plain_tensors(tensor)}.values())


def is_in_files(block: nn.Module) -> bool:
    """Whether all but a small part of a block is views of files."""
    held = module_tensors(block)
    return _PRIVATE_SHARE * sum(t.nbytes for t in held if not lazy.is_file_backed(t)) <= sum(t.nbytes for t in held)
