"""Pointing objects that hold a model's layers at other layers."""

import copy
import gc
import types
import weakref
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

_DEPTH = 12
_ENDS = (type, types.ModuleType, types.FrameType, torch.Tensor)


def holds(value: Any, layers: Collection[int], opaque: tuple[type, ...] = (), ends: Collection[int] = ()) -> bool:
    """Whether a value leads to one of these modules, other than through `opaque` types or `ends`. All are ids."""
    return bool(_search(value, layers, ends, (*_ENDS, *opaque))[1])


def pointed_at(value: Any, new: Mapping[int, nn.Module], opaque: tuple[type, ...], ends: Collection[int] = ()) -> Any:
    """A value with the new modules for the old ones, whose ids are the keys. Only what leads to them is copied.

    Methods, containers and plain objects can be copied. A closure cannot, and still holds the old ones.
    """
    seen, leading = _search(value, new, ends, (*_ENDS, *opaque))
    try:
        return copy.deepcopy(value, {key: own for key, own in seen.items() if key not in leading} | dict(new))
    except (TypeError, AttributeError, RecursionError):  # an object that does not let itself be copied
        return value


def attributes(module: nn.Module) -> dict[str, Any]:
    """Those of a module's attributes that could lead to another. Most are numbers, or empty tables of hooks."""
    found = ((name, value) for name, value in vars(module).items() if gc.is_tracked(value))
    return {name: value for name, value in found if not isinstance(value, (dict, set, list)) or value}


def _search(
    value: Any, wanted: Collection[int], ends: Collection[int], end_types: tuple[type, ...]
) -> tuple[dict[int, Any], set[int]]:
    """Everything that a value holds, by id, and the ids of what leads to the wanted."""
    seen, holders, level = {id(value): value}, defaultdict(list), [value]
    for _ in range(_DEPTH):
        opened = [own for own in level if not (id(own) in wanted or id(own) in ends or isinstance(own, end_types))]
        level = []
        for holder in opened:
            for part in _parts(holder):
                holders[id(part)].append(id(holder))
                level += [] if id(part) in seen else [part]
                seen[id(part)] = part
    leading, waiting = set(), [key for key in seen if key in wanted]
    while waiting:
        leading.add(key := waiting.pop())
        waiting += holders.pop(key, ())
    return seen, leading


def _parts(value: Any) -> list[Any]:
    if isinstance(value, types.FunctionType):  # without its globals
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return [value()] if isinstance(value, weakref.ref) else gc.get_referents(value)
