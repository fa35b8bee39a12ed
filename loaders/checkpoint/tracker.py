"""Following tensors through another program's loader, to spare their copies and to see which parameters got none."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

# Other buffers are tables that the model computes for itself, and that files may lack.
_STATISTICS = re.compile(r"\.(?:(?:std|mean)-of-means|running_(?:mean|var)|layer_scalar)$")


class LoadTracker(TorchFunctionMode):
    """Active on this thread only, for one load. A parameter takes a tensor of its own kind without a copy."""

    def __init__(self, sources: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self._loaded: dict[int, torch.UntypedStorage] = {}  # held, so that no address is used twice
        for tensor in sources:
            self._note(tensor)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.copy_ and isinstance(args[0], nn.Parameter) and self._knows(args[1]):
            target, source = args[:2]
            if (target.shape, target.dtype, target.device) == (source.shape, source.dtype, source.device):
                target.data = source
                return target
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            inputs = (item for arg in args for item in (arg if isinstance(arg, (list, tuple)) else [arg]))
            if any(map(self._knows, inputs)):
                self._note(result)
        return result

    def unfilled(self, model: nn.Module) -> list[str]:
        """The model's parameters and learnt statistics that came from none of the sources."""
        learnt = [(key, tensor) for key, tensor in model.named_buffers() if _STATISTICS.search(key)]
        saved = model.state_dict().keys() if learnt else ()
        needed = [*model.named_parameters(), *((key, tensor) for key, tensor in learnt if key in saved)]
        return [key for key, tensor in needed if _is_plain(tensor) and not self._knows(tensor)]

    def filled(self, model: nn.Module) -> list[str]:
        """The model's plain parameters that came from the sources."""
        return [key for key, tensor in model.named_parameters() if self._knows(tensor)]

    def _knows(self, value: object) -> bool:
        return (
            isinstance(value, torch.Tensor) and _is_plain(value) and value.untyped_storage().data_ptr() in self._loaded
        )

    def _note(self, tensor: torch.Tensor) -> None:
        if _is_plain(tensor):
            self._loaded[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.numel() > 0
