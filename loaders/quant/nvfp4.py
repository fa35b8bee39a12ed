"""NVFP4: 4-bit floats, with an e4m3 scale for every 16 values of a row and one more scale for the whole weight."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..checkpoint.spec import Spec
from . import kitchen
from .codec import DATA, INPUT_SMOOTHING, SCALE, SMALLEST_SCALE, Codec, Grid, Parts, Rounding, check_shapes
from .fp8 import E4M3
from .grid import packed, stochastic_codes
from .scaled import finite
from .swizzle import swizzled, swizzled_bytes, unswizzled

_OUTER = "weight_scale_2"
_GROUP = 16
_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_SIGN = 8
_LARGEST = _MAGNITUDES[-1] * torch.finfo(torch.float8_e4m3fn).max


@dataclass(frozen=True)
class Nvfp4(Codec):
    smoothed_columns: int = 0
    """The width of a layer whose inputs are multiplied by `pre_quant_scale` (AWQ). Decoding includes that."""

    needs_amax = True
    takes_feedback = True
    working_copies = 20
    swizzled = (SCALE,)
    shared = (INPUT_SMOOTHING,)
    fast_matmul_check = "supports_nvfp4_compute"

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        data, shape = stored[DATA], self.logical_shape(stored)
        if options.get("format") != self.host_name or len(data.shape) != 2 or data.dtype != self.dtype:
            return None
        if not self.fits(shape) or stored[SCALE].dtype.itemsize != 1:
            return None
        expected = {SCALE: (swizzled_bytes(shape[0], shape[1] // _GROUP),), _OUTER: (), INPUT_SMOOTHING: shape[1:]}
        check_shapes(stored, {name: Spec(own, torch.uint8) for name, own in expected.items()})
        if INPUT_SMOOTHING not in stored:
            return self
        return replace(self, required=(*self.required, INPUT_SMOOTHING), smoothed_columns=shape[1])

    def is_evident(self, stored: Mapping[str, Spec]) -> bool:
        return stored[DATA].dtype == self.dtype

    def check_available(self) -> None:
        kitchen.function("quantize_nvfp4")

    def logical_shape(self, stored: Mapping[str, Spec]) -> tuple[int, ...]:
        return stored[DATA].rows, 2 * stored[DATA].columns

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(length + -length % _GROUP for length in shape)

    def fits(self, shape: tuple[int, ...]) -> bool:
        return super().fits(shape) and self.padded(shape) == shape and self.smoothed_columns in (0, shape[1])

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        return self.padded(shape)[1] % (2 * _GROUP) == 0

    def fallback(self) -> Codec | None:
        return E4M3

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        rows, columns = shape
        return {
            DATA: Spec((rows, columns // 2), self.dtype),
            SCALE: Spec((rows, columns // _GROUP), torch.float8_e4m3fn),
            _OUTER: Spec((), torch.float32),
        } | ({INPUT_SMOOTHING: Spec((columns,), torch.float32)} if self.smoothed_columns else {})

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        amax, previous, noise = rounding.amax, rounding.previous, rounding.noise
        assert amax is not None
        if self.smoothed_columns:
            smoothing = out[INPUT_SMOOTHING]
            smoothing.copy_(previous[INPUT_SMOOTHING]) if previous else smoothing.fill_(1)
            divisor = smoothing.masked_fill(smoothing == 0, 1)
            values, amax = values.div_(divisor), amax / divisor.abs().min()
        outer = out[_OUTER].copy_(amax / torch.full_like(amax, _LARGEST)).clamp_(min=SMALLEST_SCALE)
        if previous:  # a power of two more leaves every level where it was
            before = previous[_OUTER].clamp(min=SMALLEST_SCALE)
            growth = (outer / before).log2_().ceil_().clamp_(min=0).exp2_()
            out[SCALE].copy_(previous[SCALE].float() / growth)
            outer.copy_(before * growth)
        for rows in kitchen.row_slices(values):
            own = self.rows(out, rows)
            if not previous:
                data, scales = kitchen.function("quantize_nvfp4")(values[rows].contiguous(), outer)
                own[DATA].copy_(data)
                own[SCALE].copy_(self.unpack(SCALE, scales, tuple(values[rows].shape)))
            if noise is not None:
                _round_stochastically(values[rows] / outer, own, noise[rows])

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        for rows in kitchen.row_slices(out):
            stored = parts[DATA][rows], parts[_OUTER], swizzled(parts[SCALE][rows])
            out[rows] = kitchen.function("dequantize_nvfp4")(*stored, torch.float32)
        return out.mul_(parts[INPUT_SMOOTHING]) if self.smoothed_columns else out

    def grid(self, parts: Parts) -> Grid:
        """A larger scale puts a group's largest value on 4, where the levels are closer."""
        outer = parts[_OUTER]
        return Grid(outer, _levels(outer.device), _GROUP, torch.float8_e4m3fn, (1, 0.92, 1.09, 1.2, 1.35, 1.5))

    def store(self, indices: torch.Tensor, scales: torch.Tensor, out: Parts) -> None:
        _store(indices, scales, out)

    def pack(self, name: str, part: torch.Tensor) -> torch.Tensor:
        return swizzled(part) if name == SCALE else part

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if name == SCALE:
            return unswizzled(stored, shape[0], shape[1] // _GROUP).view(torch.float8_e4m3fn)
        return finite(stored).reshape(self.parts(shape)[name].shape)


def _round_stochastically(values: torch.Tensor, out: Parts, noise: torch.Tensor) -> None:
    """`values` are in units of the outer scale, and `out` has the group scales to start from."""
    groups, levels = values.unflatten(1, (-1, _GROUP)), _levels(values.device)
    needed = groups.abs().amax(2) / _MAGNITUDES[-1]
    found, scales = stochastic_codes(groups, out[SCALE], needed, lambda s: s[..., None] * levels, noise.view_as(groups))
    _store(found.flatten(1), scales, out)


def _store(indices: torch.Tensor, scales: torch.Tensor, out: Parts) -> None:
    steps = indices.to(torch.int8) - (len(_MAGNITUDES) - 1)
    codes = (steps.abs() + _SIGN * (steps < 0)).to(torch.uint8)
    out[DATA].copy_(packed(codes.unflatten(1, (-1, 2)).flip(2).flatten(1), 4))  # the first is in the high bits
    out[SCALE].copy_(scales)


@cache
def _levels(device: torch.device) -> torch.Tensor:
    return torch.tensor([*(-level for level in _MAGNITUDES[:0:-1]), *_MAGNITUDES], dtype=torch.float32, device=device)


NVFP4 = Nvfp4("nvfp4", "nvfp4", torch.uint8, (DATA, SCALE, _OUTER), ("input_scale", INPUT_SMOOTHING), bits=4.5)
