"""FP8 with one scale per weight, which is all that ComfyUI's FP8 layers take."""

import torch

from ..checkpoint.spec import Spec
from .codec import DATA, SCALE, SMALLEST_SCALE, Parts, Rounding
from .e4m3 import scale_into, scale_on_device
from .scaled import Scaled

_EXPONENT_BITS = 0x7F800000


class Fp8(Scaled):
    needs_amax = True
    fast_matmul_check = "supports_fp8_compute"

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        """ComfyUI rounds a layer's inputs to its weight's dtype, and torch has no product of two e5m2 matrices."""
        return self.dtype != torch.float8_e5m2 and not any(length % 16 for length in shape)

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        return {DATA: Spec(shape, self.dtype), SCALE: Spec((), torch.float32)}

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        assert rounding.amax is not None
        # CUDA divides by a number through its reciprocal, which can differ in the last bit.
        largest = torch.full_like(rounding.amax, torch.finfo(self.dtype).max)
        factor = out[SCALE].copy_(rounding.amax / largest).clamp_(min=SMALLEST_SCALE).reciprocal()
        if self.dtype != torch.float8_e4m3fn or not rounding.any_ties:
            round_into(values.mul_(factor), out[DATA], rounding.noise)
        elif values.is_cpu:
            scale_into(values, float(factor), out[DATA])
        else:
            scale_on_device(values, factor, out[DATA])


def round_into(values: torch.Tensor, out: torch.Tensor, noise: torch.Tensor | None) -> None:
    """Round fp32 `values`, which lie within the range of the floating-point `out`. It may overwrite them."""
    if noise is not None:
        limits = torch.finfo(out.dtype)
        step = (values.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        step.clamp_(min=limits.smallest_normal).mul_(limits.eps)
        values.div_(step).add_(noise).floor_().mul_(step).clamp_(limits.min, limits.max)
    out.copy_(values)


E4M3 = Fp8("fp8_e4m3fn", "float8_e4m3fn", torch.float8_e4m3fn)
E5M2 = Fp8("fp8_e5m2", "float8_e5m2", torch.float8_e5m2)
