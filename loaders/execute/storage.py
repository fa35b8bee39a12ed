"""The sink that keeps results for use: in RAM, or in a cache file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from ..checkpoint.lazy import FileTensor, origin
from ..checkpoint.spec import Spec
from ..common import Meter, Progress, WeightliftError, memory, text
from ..common.memory import STORAGES
from ..plan import Plan, Step, output_specs
from ..quant.error import Errors
from .cache import Cache, key_of
from .executor import Executor


@dataclass(frozen=True)
class Stored:
    tensors: dict[str, torch.Tensor]
    where: str
    errors: Errors
    replaces_other_strengths: bool = False
    """Whether a cache file was written although one was there for the same LoRAs at other strengths."""


def store(
    specs: Mapping[str, Spec],
    make: Callable[[Errors], Iterable[tuple[str, torch.Tensor]]],
    key_parts: Callable[[], object],
    storage: str,
    cache: Cache,
    series_parts: Callable[[], object] | None = None,
) -> Stored:
    """Keep the tensors that `make` yields, and the errors that it notes in what it is given.

    `auto` goes to the cache when they would take over a quarter of free RAM. There, an entry with the
    same `key_parts` saves making them. Entries with the same `series_parts` take turns, and do not pile up.
    """
    if storage not in STORAGES:
        raise WeightliftError(f"'{storage}' is not a place for weights. Choose one of {', '.join(STORAGES)}.")
    errors = Errors()
    fits = storage == "auto" and 4 * sum(spec.nbytes for spec in specs.values()) <= memory.free_ram()
    if not specs or storage == "ram" or fits:
        return Stored(dict(make(errors)), "in RAM", errors)
    key = key_of(key_parts())
    if entry := cache.get(key):
        return Stored(entry[0], "on disk, in a cache file that was reused", Errors(**entry[1]))
    series = key_of(series_parts()) if series_parts else ""
    replaces_other_strengths = bool(series) and cache.thin_out(series, key)
    tensors, _ = cache.put(key, specs, make(errors), vars(errors), series)
    return Stored(tensors, "on disk, in a new cache file", errors, replaces_other_strengths)


def store_plan(
    plan: Plan, storage: str, cache: Cache, executor: Executor, progress: Progress | None
) -> tuple[Plan, Stored]:
    """Execute a plan into a storage. Layers over their `max_error` are made again, so the plan comes back too."""
    plan = executor.measured(plan, progress) if plan.size_limit else plan
    first = _store_tasks(plan.tasks, storage, cache, executor, progress)
    final = plan.within_max_error(first.errors.decisive_db)
    again = []
    for before, after in zip(plan.steps, final.steps, strict=True):
        if after is not before:
            again.append(after)
            first.errors.forget(before.name)
            for name in output_specs([before]):
                del first.tensors[name]
    first.tensors.update(_store_tasks(Plan(again).tasks, storage, cache, executor, progress).tensors)
    return final, first


def _store_tasks(
    tasks: Sequence[Step], storage: str, cache: Cache, executor: Executor, progress: Progress | None
) -> Stored:
    """Tasks that change nothing give views."""
    work, viewed = [task for task in tasks if not task.is_view], [task for task in tasks if task.is_view]

    def make(errors: Errors) -> Iterator[tuple[str, torch.Tensor]]:
        for result in executor.run_in_workers(work, progress):
            errors.update(result.errors)
            yield from result.tensors().items()

    def without_strengths() -> object:
        return [replace(t, patches=[(patch, 1.0) for patch, _ in t.patches], moments=None).identity() for t in work]

    series = without_strengths if any(task.patches for task in work) else None
    made = store(output_specs(work), make, lambda: [task.identity() for task in work], storage, cache, series)
    views, meter = {}, Meter(progress, sum(task.spec.nbytes for task in viewed))
    for task in viewed:
        views[task.name] = cache.view(task.source)
        if isinstance(task.source, FileTensor) and not origin(views[task.name]):  # a plain read, which takes time
            meter.advance(task.spec.nbytes)
    return replace(made, tensors=views | made.tensors)


def whereabouts(tasks: Sequence[Step], tensors: Mapping[str, torch.Tensor], mmap: bool) -> str:
    """Where a loaded model's weights really are, since a file may have refused to be mapped."""
    stored = [tensors[task.name] for task in tasks if task.is_view and isinstance(task.source, FileTensor)]
    read = sum(tensor.nbytes for tensor in stored if not origin(tensor))
    how = "used straight from the files" + (f", but for {text.size(read)} that could not be mapped" if read else "")
    if not mmap or 2 * read > sum(tensor.nbytes for tensor in stored):
        how = "read into RAM, because the files could not be mapped" if mmap else "read into RAM"
    converted = sum(task.spec.nbytes for task in tasks if not task.is_view)
    return f"weights are {how}" + (f", except {text.size(converted)} that were converted" if converted else "")
