"""The sink that writes results to safetensors files, from one process or from several ranks."""

import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..checkpoint.output import Output
from ..checkpoint.spec import Spec
from ..common import Progress, arguments, text
from ..plan import Plan, output_specs
from ..quant.error import Errors
from .cache import key_of
from .executor import Executor
from .world import World


@dataclass(frozen=True)
class Destination:
    """With `max_shard_size` or `per_block`, `path` is a folder."""

    path: Path
    max_shard_size: str | int | None = None
    per_block: bool = False
    overwrite: bool = False
    inputs: Sequence[Path] = ()
    """Files that must not be replaced."""
    config: Mapping[str, Any] | None = None
    """For a folder's config.json."""

    @classmethod
    def of(
        cls, out: str | os.PathLike[str], max_shard_size: str | int | None, per_block: bool, overwrite: bool
    ) -> "Destination":
        """From the library's arguments."""
        arguments.path("out", out)
        arguments.switches(per_block=per_block, overwrite=overwrite)
        return cls(Path(out), max_shard_size, per_block, overwrite)


def write_plan(
    plan: Plan,
    destination: Destination,
    header: Callable[[Plan], Mapping[str, str]],
    executor: Executor,
    progress: Progress | None,
    world: World | None = None,
) -> tuple[list[Path], list[str]]:
    """Execute a plan into files, and return them with the lines of a report.

    `header` gives their metadata for the plan as its limits have left it.
    """
    world = world or World(None, alone=True)
    plan, errors = executor.measured(plan, progress, world, len(json.dumps(dict(header(plan))))), Errors()
    with opened(destination, output_specs(plan.tasks), header(plan), world) as output, world.together():
        output.check_shared()
        for result in executor.run(world.share(plan.tasks), progress):
            errors.update(result.errors)
            for name, tensor in result.tensors().items():
                output.write(name, tensor)
            del result, tensor  # one weight at a time
    written = f"wrote {text.count(len(output.files), 'file')}, {text.size(output.size)}: {destination.path.name}"
    errors = world.joined(errors)
    return output.files, [*plan.notes, *plan.error_lines(errors), written]


@contextmanager
def opened(
    destination: Destination, specs: Mapping[str, Spec], metadata: Mapping[str, str], world: World
) -> Iterator[Output]:
    """An output that the first rank begins, and commits if the body succeeds on all."""
    world.check_same(key_of(list(specs.items())), str(destination.path))
    token = world.exchange(uuid.uuid4().hex[:8])[0]
    split = destination.max_shard_size, destination.per_block
    output = Output(destination.path, specs, metadata, token, *split, destination.config)
    try:
        with world.together():
            if world.rank == 0:
                output.begin(destination.inputs, destination.overwrite)
        yield output
        with world.together():
            output.finish()
        with world.together():
            if world.rank == 0:
                output.commit(destination.overwrite)
    except BaseException:
        output.discard()
        raise
