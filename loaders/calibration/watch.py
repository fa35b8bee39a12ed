"""Seeing the inputs of a module's linear layers, whether they are called or only have their weights read."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..checkpoint.spec import is_wide_float
from ..common import arguments
from ..common.torch_arguments import check_module
from .calibration import PROBE_VALUES, Calibration
from .recorder import Recorder

DEFAULT_GB = 3.0
_PROBES = 16
# Functions whose result is the weight that they are given first, or that with a LoRA; and those that transpose it.
_KEEPING = {
    "to",
    "type",
    "type_as",
    "float",
    "half",
    "bfloat16",
    "contiguous",
    "clone",
    "detach",
    "dequantize",
    "addmm",
}
_TRANSPOSING = {"t", "transpose", "T", "mT"}
_PRODUCTS = {"linear": False, "matmul": True, "mm": True}
"""Each with whether it takes the weight transposed."""


@contextmanager
def calibrate(module: nn.Module, memory_gb: float = DEFAULT_GB) -> Iterator[Calibration]:
    """Record what a module's linear layers get while the body runs it. The calibration is filled when the body ends.

    `memory_gb` limits its size, and so sets the width of the blocks that are kept.
    """
    check_module("module", module)
    layers = linear_layers(module)
    with InputTracker(layers, memory_gb).recording() as calibration:
        yield calibration
    for name in probed(calibration):
        weight: Any = layers[name]._parameters["weight"]
        is_plain = type(weight) is nn.Parameter and not weight.is_meta and is_wide_float(weight.dtype)
        if is_plain and weight.ndim == 2 and weight.numel():
            calibration.probes[name] = weight.detach()[0, :PROBE_VALUES].to("cpu", torch.float32, copy=True)


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """By the names of their weights' modules. Under PEFT, that is the layer without its adapter's own."""
    found: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        is_linear = all(isinstance(getattr(layer, side, None), int) for side in ("in_features", "out_features"))
        if is_linear and "weight" in layer._parameters and ".lora_" not in name:
            found[name.removesuffix(".base_layer")] = layer
    return found


def probed(calibration: Calibration) -> list[str]:
    names = list(calibration.layers)
    return names[:: len(names) // _PROBES + 1]


class InputTracker(TorchFunctionMode):
    """Records what layers are called with, and what their weights are multiplied with outside a call."""

    def __init__(self, layers: Mapping[str, nn.Module], memory_gb: float) -> None:
        super().__init__()
        arguments.expect(
            "memory_gb", memory_gb, isinstance(memory_gb, (int, float)) and 0 < memory_gb < 1e6, "GB, such as 3"
        )
        self._layers, self._recorder = layers, Recorder(round(memory_gb * 1e9))
        self._weights: Any = WeakIdKeyDictionary()
        self._owners: dict[int, str] = {}
        self._in_call = 0

    @contextmanager
    def recording(self) -> Iterator[Calibration]:
        calibration = Calibration()
        with ExitStack() as stack:
            for name, layer in self._layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            # Compiled code would skip the hooks, or trace the recording. There is none until dynamo is imported.
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                yield calibration
        calibration.layers = self._recorder.layers
        self._recorder = Recorder(0)

    def note_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Take this tensor for that layer's weight."""
        self._weights[weight] = name, False
        return weight

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._in_call += 1
        self._add(name, args[0] if args else next(iter(kwargs.values())))

    def _leave(self, *_: Any) -> None:
        self._in_call -= 1

    def _add(self, name: str, inputs: Any) -> None:
        layer: Any = self._layers[name]
        if isinstance(inputs, torch.Tensor) and inputs.ndim and not inputs.is_nested:
            self._recorder.add(name, layer.out_features, inputs)

    def _whose(self, tensor: Any) -> tuple[str, bool] | None:
        """The layer that a tensor is the weight of, and whether it is transposed."""
        if not isinstance(tensor, torch.Tensor):
            return None
        if (found := self._weights.get(tensor)) or type(tensor) is torch.Tensor:
            return found  # type: ignore[no-any-return]
        name = self._owner(tensor) if tensor.ndim == 2 else None
        return (name, False) if name else None

    def _owner(self, tensor: torch.Tensor) -> str | None:
        """Layers may be given other weights during the run, as the host loads them."""
        name = self._owners.get(id(tensor))
        if name is None or self._layers[name]._parameters.get("weight") is not tensor:
            self._owners = {id(own._parameters.get("weight")): name for name, own in reversed([*self._layers.items()])}
        return self._owners.get(id(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._in_call or not args:
            return result
        # A property, such as `T`, comes as its descriptor's `__get__`.
        kind = getattr(func, "__name__", "")
        kind = getattr(func.__self__, "__name__", "") if kind == "__get__" else kind.strip("_")
        if kind in _PRODUCTS:
            found = self._whose(args[1] if args[1:] else (kwargs or {}).get("weight"))
            if found and found[1] == _PRODUCTS[kind]:
                self._add(found[0], args[0])
        elif kind in _KEEPING | _TRANSPOSING and isinstance(result, torch.Tensor) and (found := self._whose(args[0])):
            self._weights[result] = found[0], found[1] != (kind in _TRANSPOSING)
        return result
