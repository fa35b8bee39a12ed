"""8-bit integers with one scale per row: about 10 dB closer to the weights than FP8, at the same size."""

import torch

from ..checkpoint.spec import Spec
from .codec import DATA, SCALE, SMALLEST_SCALE, Parts, Rounding
from .scaled import Scaled

LARGEST = 127


class Int8(Scaled):
    host_ignores_exact_matmul = True

    def host_runs(self, tile: tuple[int, int], data: Spec) -> bool:
        return tile in (data.shape, (1, data.columns))

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        return not any(length % 4 for length in shape)

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        return {DATA: Spec(shape, self.dtype), SCALE: Spec((shape[0], 1), torch.float32)}

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        amax = torch.maximum(values.amax(1, keepdim=True), values.amin(1, keepdim=True).neg_())
        values.div_(out[SCALE].copy_(amax).div_(LARGEST).clamp_(min=SMALLEST_SCALE))
        if rounding.noise is None:
            out[DATA].copy_(values.round_())
        else:
            out[DATA].copy_(values.add_(rounding.noise).floor_().clamp_(-LARGEST, LARGEST))


INT8 = Int8("int8", "int8_tensorwise", torch.int8)
