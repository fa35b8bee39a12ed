"""Calibrating a torch module while it runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch import nn
from torch.utils import _pytree as pytree

from ..checkpoint.spec import is_wide_float
from ..common import arguments
from ..common.torch_arguments import check_module
from .calibration import SAMPLE_VALUES, Calibration, Layer
from .probes import Prober
from .recorder import Recorder
from .watch import LayerWatcher, linear_layers

DEFAULT_GB = 3.0
_SAMPLED_WEIGHTS = 16
_PROBED_CALLS = (1, 4)
_REPEATABLE = (torch.Tensor, int, float, str, type(None))  # another argument may be a cache, which a call changes


@contextmanager
def calibrate(module: nn.Module, memory_gb: float = DEFAULT_GB, probe: bool = True) -> Iterator[Calibration]:
    """Record what a module's linear layers get while the body runs it. The calibration is filled when the body ends.

    `memory_gb` limits its size, and so sets the width of the blocks that are kept. With `probe`, the module's first
    and fourth calls are each run up to 33 more times, to find the layers that `size_gb` should spend its bytes on.
    """
    check_module("module", module)
    watcher = LayerWatcher(linear_layers(module))
    with recording(watcher, memory_gb) as (calibration, prober), ExitStack() as stack:
        if probe:
            stack.enter_context(module.register_forward_pre_hook(_Repeater(prober), prepend=True, with_kwargs=True))
        yield calibration
    for name in sampled_layers(calibration):
        weight: Any = watcher.layers[name]._parameters["weight"]
        is_plain = type(weight) is nn.Parameter and not weight.is_meta and is_wide_float(weight.dtype)
        if is_plain and weight.ndim == 2 and weight.numel():
            calibration.samples[name] = weight.detach()[0, :SAMPLE_VALUES].to("cpu", torch.float32, copy=True)


@contextmanager
def recording(watcher: LayerWatcher, memory_gb: float) -> Iterator[tuple[Calibration, Prober]]:
    """What the body runs is recorded, unless it is through the prober."""
    is_size = isinstance(memory_gb, (int, float)) and 0 < memory_gb < 1e6
    arguments.expect("memory_gb", memory_gb, is_size, "GB, such as 3")
    calibration, recorder, prober = Calibration(), Recorder(round(memory_gb * 1e9)), Prober(watcher)
    with watcher.watching(recorder.add):
        yield calibration, prober
    found = prober.sensitivities()
    calibration.layers = {name: Layer(own.rows, own.moments, found.get(name)) for name, own in recorder.layers.items()}


def sampled_layers(calibration: Calibration) -> list[str]:
    names = list(calibration.layers)
    return names[:: len(names) // _SAMPLED_WEIGHTS + 1]


class _Repeater:
    """A hook that probes from inside the caller's call, and so under the caller's autocast and the like."""

    def __init__(self, prober: Prober) -> None:
        self._prober, self._calls, self._is_probing = prober, 0, False

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._is_probing or not all(isinstance(own, _REPEATABLE) for own in pytree.tree_leaves((args, kwargs))):
            return
        self._calls += 1
        if self._calls not in _PROBED_CALLS:
            return

        def run() -> torch.Tensor:
            own_args, own_kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (args, kwargs))
            with torch.random.fork_rng(list(range(torch.cuda.device_count() * torch.cuda.is_initialized()))):
                outputs = pytree.tree_leaves(module(*own_args, **own_kwargs))
            return next(filter(_is_output, outputs), torch.zeros(())).detach()

        training = [own for own in module.modules() if own.training]
        try:
            self._is_probing = True
            for own in training:  # no dropout, and no running statistics
                own.training = False
            self._prober.probe(run)
        finally:
            self._is_probing = False
            for own in training:
                own.training = True


def _is_output(value: object) -> TypeGuard[torch.Tensor]:
    """Not a loss, which is one number."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_nested:
        return False
    return value.is_floating_point() and value.numel() > 1
