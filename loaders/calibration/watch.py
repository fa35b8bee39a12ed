"""Seeing the inputs of a module's linear layers, whether they are called or only have their weights read."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ..checkpoint.spec import is_wide_float

Record = Callable[[str, int, torch.Tensor], None]
"""Takes a layer's name, its weight's rows and its inputs."""
Change = Callable[[str, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
"""Takes a layer's name, its inputs, its weight and their product, and gives the product to go on with."""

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


def linear_layers(module: nn.Module) -> dict[str, nn.Module]:
    """By the names of their weights' modules. Under PEFT, that is the layer without its adapter's own."""
    found: dict[str, nn.Module] = {}
    for name, layer in module.named_modules():
        is_linear = all(isinstance(getattr(layer, side, None), int) for side in ("in_features", "out_features"))
        if is_linear and "weight" in layer._parameters and ".lora_" not in name:
            found[name.removesuffix(".base_layer")] = layer
    return found


class LayerWatcher(TorchFunctionMode):
    """Sees what layers are called with, and what their weights are multiplied with outside a call."""

    def __init__(self, layers: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self.layers = layers
        self._weights: Any = WeakIdKeyDictionary()
        self._owners: dict[int, str] = {}
        self._called: list[str] = []
        self._record: Record | None = None
        self._change: Change | None = None

    @contextmanager
    def watching(self, record: Record) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._enter, name), with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(self._leave, always_call=True))
            # Compiled code would skip the hooks, or trace the recording. There is none until dynamo is imported.
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            self._record = record
            stack.callback(setattr, self, "_record", None)
            with self:
                yield

    @contextmanager
    def changing(self, change: Change) -> Iterator[None]:
        """Within `watching`: nothing is recorded, and each product with a weight goes through `change`."""
        self._change = change
        try:
            yield
        finally:
            self._change = None

    def note_weight(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Take this tensor for that layer's weight."""
        self._weights[weight] = name, False
        return weight

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        self._called.append(name)
        self._add(name, args[0] if args else next(iter(kwargs.values())))

    def _leave(self, *_: Any) -> None:
        del self._called[-1:]

    def _add(self, name: str, inputs: Any) -> None:
        layer: Any = self.layers[name]
        if self._record and not self._change and _has_rows(inputs):
            self._record(name, layer.out_features, inputs)

    def _changed(self, name: str, inputs: Any, weight: Any, is_transposed: bool, product: Any) -> Any:
        """A layer's call may have other products too, such as a LoRA's."""
        layer: Any = self.layers[name]
        if not (self._change and _has_rows(inputs) and type(weight) in (torch.Tensor, nn.Parameter)):
            return product
        weight = weight.mT if is_transposed and weight.ndim == 2 else weight
        is_its_own = weight.shape == (layer.out_features, layer.in_features) and is_wide_float(weight.dtype)
        return self._change(name, inputs, weight, product) if is_its_own else product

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
        if name is None or self.layers[name]._parameters.get("weight") is not tensor:
            self._owners = {id(own._parameters.get("weight")): name for name, own in reversed([*self.layers.items()])}
        return self._owners.get(id(tensor))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not args or (self._called and not self._change):
            return result
        # A property, such as `T`, comes as its descriptor's `__get__`.
        kind = getattr(func, "__name__", "")
        kind = getattr(func.__self__, "__name__", "") if kind == "__get__" else kind.strip("_")
        if kind in _PRODUCTS:
            weight = args[1] if args[1:] else (kwargs or {}).get("weight")
            found = (self._called[-1], _PRODUCTS[kind]) if self._called else self._whose(weight)
            if found and found[1] == _PRODUCTS[kind]:
                self._add(found[0], args[0])
                return self._changed(found[0], args[0], weight, found[1], result)
        elif kind in _KEEPING | _TRANSPOSING and isinstance(result, torch.Tensor) and (found := self._whose(args[0])):
            self._weights[result] = found[0], found[1] != (kind in _TRANSPOSING)
        return result


def _has_rows(inputs: Any) -> bool:
    return isinstance(inputs, torch.Tensor) and inputs.ndim > 0 and not inputs.is_nested
