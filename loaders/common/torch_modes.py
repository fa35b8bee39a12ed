"""Modes for running another program's torch code in, on this thread only."""

import math
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_LARGE_VALUES = 1 << 16


class FirstError(TorchFunctionMode):
    """Notes the first exception that a torch function raises on this thread, whoever catches it."""

    error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, MemoryError) as error:
            self.error = self.error or error
            raise


class Unallocated(TorchFunctionMode):
    """Builds large empty parameters on the meta device: Windows charges for memory that is never touched."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.empty and args:
            shape = args[0] if isinstance(args[0], (tuple, list)) else args
            if math.prod(shape) >= _LARGE_VALUES:
                kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **(kwargs or {}))
