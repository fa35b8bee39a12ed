"""The one executor: read a weight, merge all its LoRAs in fp32, and round it once, by the driver for a device."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

import torch

from ..common import Meter, Progress, pinning
from ..common.torch_arguments import as_device
from ..plan import Plan, Step
from ..quant.error import Errors
from . import cpu, gpu, sizing
from .arithmetic import Agree, Result, Rows
from .workers import can_split
from .world import World


def _all_rows(step: Step) -> Rows:
    return 0, step.spec.rows


class Executor:
    """Runs a plan's tasks on one device, by default a GPU if there is one; the results are on the CPU.

    An application that manages VRAM and pinned memory gives `room` and `register`.
    """

    def __init__(
        self,
        device: torch.device | str | None = None,
        agree: Agree | None = None,
        room: gpu.Room = gpu.half_of_free,
        register: pinning.Register = pinning.register,
    ) -> None:
        self._device = as_device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
        if self._device.type == "cuda" and self._device.index is None:  # each thread has a current device of its own
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._agree, self._room, self._register = agree, room, register

    def run(
        self, tasks: Sequence[Step], progress: Progress | None = None, rows: Callable[[Step], Rows] = _all_rows
    ) -> Iterator[Result]:
        """Each task's result in turn: the whole of it, or only these rows."""
        shares = [(task, rows(task)) for task in tasks]
        if self._device.type == "cuda":
            return _metered(gpu.run_all(shares, self._device, self._agree, self._room, self._register), tasks, progress)
        return _metered(cpu.CpuDriver(self._agree, self._device).run_all(shares), tasks, progress)

    def run_in_workers(self, tasks: Sequence[Step], progress: Progress | None = None) -> Iterator[Result]:
        """As `run`, but faster on a CPU, for the memory of one more weight in fp32."""
        if self._device.type != "cpu" or len(tasks) < 2 or not can_split():
            return self.run(tasks, progress)
        return _metered(cpu.run_in_workers([(task, _all_rows(task)) for task in tasks]), tasks, progress)

    def measured(
        self, plan: Plan, progress: Progress | None = None, world: World | None = None, reserved: int = 0
    ) -> Plan:
        """The plan within its `max_error`, by trial runs, and within its size limit, less `reserved` bytes.

        A sink that lays out its results ahead needs this.
        """
        world = world or World(None, alone=True)

        def errors(steps: Sequence[Step]) -> Errors:
            own = Errors()
            with world.together():
                for result in self.run(world.share(steps), progress):
                    own.update(result.errors)
            return world.joined(own)

        if plan.size_limit and plan.size_limit.is_asked:
            sizing.check_size(plan, reserved)
        plan = plan.within_max_error(errors([step for step in plan.steps if step.max_error]).decisive_db)
        return sizing.filled(plan, reserved) if plan.size_limit else plan


def _metered(
    results: Generator[Result, None, None], tasks: Sequence[Step], progress: Progress | None
) -> Iterator[Result]:
    meter = Meter(progress if tasks else None, sum(task.source.spec.nbytes for task in tasks))
    meter.advance(0)
    with closing(results):  # a cancelled job's traceback would keep the driver's threads and buffers
        for task in tasks:
            yield next(results)
            meter.advance(task.source.spec.nbytes)
