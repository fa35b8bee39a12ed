"""Linear layers that hold their weights quantized or in 16 bits, for torch models outside ComfyUI."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .codec import DATA, OPTIONS, Codec, Parts, options_tensor


class CastLinear(nn.Linear):
    """Casts its weight to its input's dtype for each call."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        bias = None if self.bias is None else self.bias.to(input.dtype)
        return nn.functional.linear(input, self.weight.to(input.dtype), bias)


class QuantizedLinear(nn.Module):
    """Dequantizes its weight for each call, on any device. Its state dict is in ComfyUI's format.

    The data is kept as int8 whatever its format: models cast their activations to `weight.dtype` unless that
    is int8, and `Module.to(dtype)` leaves integers alone.
    """

    def __init__(self, codec: Codec, shape: tuple[int, ...], stored: Parts, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.codec, self._scales = codec, [name for name in codec.required if name != DATA]
        self.out_features, self.in_features = shape
        self.weight = nn.Parameter(stored[DATA].view(torch.int8), requires_grad=False)
        self.bias = None if bias is None else nn.Parameter(bias, requires_grad=False)
        for name in self._scales:
            self.register_buffer(name, codec.unpack(name, stored[name], shape))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weight = self.weight.new_empty(self.out_features, self.in_features, dtype=torch.float32)
        self.codec.decode(self._parts(), weight)
        return nn.functional.linear(x, weight.to(x.dtype), None if self.bias is None else self.bias.to(x.dtype))

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, {self.codec.name}"

    def _parts(self) -> Parts:
        return {DATA: self.weight.detach().view(self.codec.dtype)} | {n: getattr(self, n) for n in self._scales}

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "QuantizedLinear":
        before = self._parts()
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        for name in self._scales:  # a scale in half precision would cost accuracy
            setattr(self, name, before[name].to(self.weight.device))
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: self.codec.pack(name, part) for name, part in self._parts().items()})
        fast = self.codec.always_fast and self.codec.has_kernel((self.out_features, self.in_features))
        destination[prefix + OPTIONS] = options_tensor(self.codec.options(fast))
