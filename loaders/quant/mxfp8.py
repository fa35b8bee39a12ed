"""MXFP8: e4m3 with a power-of-two scale for every 32 values of a row."""

from collections.abc import Mapping
from typing import Any

import torch

from ..checkpoint.spec import Spec
from ..common import text
from .codec import DATA, SCALE, SMALLEST_SCALE, Codec, MismatchError, Parts, Rounding
from .e4m3 import upcast_into
from .fp8 import round_into
from .swizzle import swizzled, unswizzled

_GROUP = 32
_BIAS = 127


class Mxfp8(Codec):
    swizzled = (SCALE,)
    fast_matmul_check = "supports_mxfp8_compute"

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        if options.get("format") != self.host_name or not self.fits(stored[DATA].shape):
            return None
        if stored[SCALE].nbytes != self.pack(SCALE, self.parts(stored[DATA].shape)[SCALE].empty("meta")).nbytes:
            raise MismatchError(f"has a scale of {text.dims(stored[SCALE].shape)}, which does not fit it")
        return self

    def is_evident(self, stored: Mapping[str, Spec]) -> bool:
        scale = stored[SCALE].dtype
        return stored[DATA].dtype == self.dtype and text.dtype_name(scale) in ("uint8", "float8_e8m0fnu")

    def fits(self, shape: tuple[int, ...]) -> bool:
        return super().fits(shape) and all(length % _GROUP == 0 for length in shape)

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        return {DATA: Spec(shape, self.dtype), SCALE: Spec((shape[0], shape[1] // _GROUP), torch.uint8)}

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        groups = values.unflatten(1, (-1, _GROUP))
        needed = groups.abs().amax(2).div_(torch.finfo(self.dtype).max).clamp_(min=SMALLEST_SCALE)
        fraction, exponent = torch.frexp(needed)
        groups.div_(_as_floats(out[SCALE].copy_(exponent - (fraction == 0.5).int() + _BIAS)))
        round_into(values, out[DATA], rounding.noise)

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        upcast_into(parts[DATA], out).unflatten(1, (-1, _GROUP)).mul_(_as_floats(parts[SCALE]))
        return out

    def pack(self, name: str, part: torch.Tensor) -> torch.Tensor:
        return swizzled(part) if name == SCALE else part

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return unswizzled(stored, shape[0], shape[1] // _GROUP)


def _as_floats(scale: torch.Tensor) -> torch.Tensor:
    return (scale.int() << 23).view(torch.float32).unsqueeze(-1)


MXFP8 = Mxfp8("mxfp8", "mxfp8", torch.float8_e4m3fn)
