"""ConvRot: integers with one scale per row, after a rotation that spreads each outlier over a group of columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from ..checkpoint.spec import Spec
from . import kitchen
from .codec import DATA, SCALE, SMALLEST_SCALE, Codec, Grid, Parts, Rounding, check_shapes
from .grid import packed
from .int8 import INT8, LARGEST
from .scaled import finite


@dataclass(frozen=True)
class ConvRot(Codec):
    group: int = 256

    known_options: ClassVar[tuple[str, ...]] = ("convrot",)
    respelled = (SCALE,)
    always_fast = True
    host_ignores_exact_matmul = True
    host_looks_up_rows = True
    takes_feedback = True

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        if options.get("format") != self.host_name or not options.get("convrot"):
            return None
        return self._variant(stored, options)

    def _variant(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> "ConvRot | None":
        data, group = stored[DATA], options.get("convrot_groupsize", 256)
        if len(data.shape) != 2 or data.dtype != self.dtype:
            return None
        if not kitchen.is_rotation(group, self.logical_shape(stored)[1]):
            return None
        if stored[SCALE].rows * stored[SCALE].columns != 1:
            check_shapes(stored, {SCALE: Spec((data.rows, 1), torch.float32)})
        return self if group == self.group else replace(self, group=group)

    @property
    def title(self) -> str:
        return self.name if self.group == 256 else f"{self.name} in groups of {self.group}"

    def check_available(self) -> None:
        kitchen.function("dequantize_int8_convrot_weight")

    def fits(self, shape: tuple[int, ...]) -> bool:
        return super().fits(shape) and shape[1] % self.group == 0

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        return INT8.has_kernel(shape)

    def fallback(self) -> Codec | None:
        return replace(self, group=64) if self.group > 64 else INT8

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        return INT8.parts(shape)

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        for rows in kitchen.row_slices(values):
            noise = None if rounding.noise is None else rounding.noise[rows]
            self._round(kitchen.rotated(values[rows], self.group), self.rows(out, rows), noise)

    def _round(self, rotated: torch.Tensor, out: Parts, noise: torch.Tensor | None) -> None:
        INT8.encode(rotated, out, Rounding(noise=noise))

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        return out.copy_(kitchen.rotated(INT8.decode(parts, out), self.group))

    def grid(self, parts: Parts) -> Grid:
        """A row keeps its scale, so a group is only the columns that are rounded between two matrix products."""
        levels = torch.arange(-LARGEST, LARGEST + 1, dtype=torch.float32, device=parts[SCALE].device)
        return Grid(parts[SCALE].flatten(), levels, min(self.group, 16), torch.float32, (), self.group)

    def store(self, indices: torch.Tensor, scales: torch.Tensor, out: Parts) -> None:
        out[DATA].copy_((indices - LARGEST).view(self.dtype))

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return INT8.unpack(name, stored, shape)

    def options(self, fast_matmul: bool) -> dict[str, Any]:
        return super().options(fast_matmul) | {"convrot": True, "convrot_groupsize": self.group}


@dataclass(frozen=True)
class ConvRot4(ConvRot):
    """Four bits to a value. It is too coarse to offer, so it is only read, and merged into."""

    linear_dtype: str = "int4"
    """What ComfyUI rounds the layer's inputs to."""

    known_options = ("convrot", "linear_dtype")
    host_looks_up_rows = False
    takes_feedback = False

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        found = replace(self, linear_dtype=str(options.get("linear_dtype", self.linear_dtype)))
        return found._variant(stored, options) if options.get("format") == self.host_name else None

    def check_available(self) -> None:
        kitchen.function("dequantize_convrot_w4a4_weight")

    def logical_shape(self, stored: Mapping[str, Spec]) -> tuple[int, ...]:
        return stored[DATA].rows, 2 * stored[DATA].columns

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        return {DATA: Spec((shape[0], shape[1] // 2), self.dtype), SCALE: Spec(shape[:1], torch.float32)}

    def _round(self, rotated: torch.Tensor, out: Parts, noise: torch.Tensor | None) -> None:
        scale = out[SCALE].copy_(rotated.abs().amax(1)).div_(7).clamp_(min=SMALLEST_SCALE)
        codes = rotated.div_(scale[:, None]).add_(0.5 if noise is None else noise).floor_().clamp_(-7, 7)
        out[DATA].copy_(packed(codes.to(self.dtype) & 15, 4))

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        stored = (kitchen.in_whole_tiles(parts[name]) for name in (DATA, SCALE))
        return out.copy_(kitchen.function("dequantize_convrot_w4a4_weight")(*stored, self.group)[: len(out)])

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return finite(stored).flatten().expand(shape[0]).contiguous()

    def options(self, fast_matmul: bool) -> dict[str, Any]:
        return Codec.options(self, fast_matmul) | {"convrot_groupsize": self.group, "linear_dtype": self.linear_dtype}


INT8_CONVROT = ConvRot("int8_convrot", "int8_tensorwise", torch.int8)
W4A4 = ConvRot4("convrot_w4a4", "convrot_w4a4", torch.int8, bits=4)
