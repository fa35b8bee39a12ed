"""A linear layer that holds its weight in 8 bits, for torch models outside ComfyUI."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .format import Format, options_tensor


class QuantizedLinear(nn.Module):
    """Widens its weight for each call, on any device. Its state dict is in ComfyUI's format.

    The data is kept as int8 whatever its format: models cast their activations to `weight.dtype` unless that
    is int8, and `Module.to(dtype)` leaves integers alone.
    """

    weight_scale: torch.Tensor

    def __init__(self, format: Format, data: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.format = format
        self.out_features, self.in_features = data.shape
        self.weight = nn.Parameter(data.view(torch.int8), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        self.register_buffer("weight_scale", format.unpack(scale, tuple(data.shape)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.format.rescale(self.weight.view(self.format.dtype).float(), self.weight_scale)
        return nn.functional.linear(x, weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.format.name}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantizedLinear":
        scale = self.weight_scale
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self.weight_scale = scale.to(self.weight.device)  # a scale in half precision would cost accuracy
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}weight"] = self.weight.detach().view(self.format.dtype)
        destination[f"{prefix}weight_scale"] = self.format.pack(self.weight_scale)
        destination[f"{prefix}comfy_quant"] = options_tensor(self.format.options(fast_matmul=False))
