"""Offload storage: where blocks are kept between uses."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from ..checkpoint import lazy
from ..checkpoint.spec import Spec, storable
from ..common import Meter, Progress
from ..execute.cache import Cache
from ..execute.storage import Stored, store
from .blocks import Place, is_in_files, map_plain, module_tensors, places, plain_tensors


def spill(blocks: Iterable[nn.Module], cache: Cache, progress: Progress | None) -> None:
    """Move blocks that are in RAM to a cache file."""
    private = [block for block in blocks if not is_in_files(block)]
    moving = [t for block in private for t in module_tensors(block) if t.is_contiguous() and not lazy.is_file_backed(t)]
    base = {str(number): part for number, part in enumerate(moving)}
    stored = store_changed(base, base.__getitem__, lambda: moving, "disk", cache, progress).tensors
    _replace([place for block in private for place in places(block)], {id(base[key]): stored[key] for key in base})


def store_changed(
    base: Mapping[str, torch.Tensor],
    changed: Callable[[str], torch.Tensor],
    key_parts: Callable[[], object],
    storage: str,
    cache: Cache,
    progress: Progress | None,
) -> Stored:
    """Keep what `changed` gives for each of these tensors, which may be quantized, in that tensor's form."""
    names = {key: [f"{key}/{number}" for number in range(len(plain_tensors(own)))] for key, own in base.items()}
    old = {name: part for key, own in base.items() for name, part in zip(names[key], plain_tensors(own), strict=True)}
    meter = Meter(progress, sum(part.nbytes for part in old.values()))

    def make(_: object) -> Iterator[tuple[str, torch.Tensor]]:
        for key in base:
            for name in names[key]:
                lazy.check(old[name])
            for name, new in zip(names[key], plain_tensors(changed(key)), strict=True):
                yield name, storable(new.cpu().to(old[name].dtype).reshape(old[name].shape))
                lazy.release(old[name])
            meter.advance(sum(old[name].nbytes for name in names[key]))

    stored = store({name: Spec.of(storable(part)) for name, part in old.items()}, make, key_parts, storage, cache)

    def rebuilt(key: str) -> torch.Tensor:
        made = iter(names[key])
        return map_plain(base[key], lambda part: stored.tensors[next(made)].view(part.dtype))

    return replace(stored, tensors={key: rebuilt(key) for key in base})


def leave_files(resident: list[Place]) -> None:
    """Read weights that stay on a CPU device into RAM, where a file that is cut short cannot kill the process."""
    views = {id(part): part for _, _, tensor in resident for part in plain_tensors(tensor) if lazy.origin(part)}
    _replace(resident, {key: lazy.wrap(part, "").read() for key, part in views.items()})


@contextmanager
def releasing(resident: list[Place]) -> Iterator[None]:
    """Around a move to the device, which reads these weights through mappings that the streamed blocks keep alive."""
    views = [part.detach() for _, _, tensor in resident for part in plain_tensors(tensor) if lazy.origin(part)]
    for view in views:
        lazy.check(view)
    yield
    for view in views:
        lazy.release(view)


def _replace(held: list[Place], new: dict[int, torch.Tensor]) -> None:
    made: dict[int, torch.Tensor] = {}
    for table, name, tensor in held:
        if id(tensor) not in made and any(id(part) in new for part in plain_tensors(tensor)):
            made[id(tensor)] = map_plain(tensor, lambda part: new.get(id(part), part))
        table[name] = made.get(id(tensor), tensor)
