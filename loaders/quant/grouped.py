"""W4A8 and W6A8: rotated rows of 4- or 6-bit codes with a scale for each group, which decode to int8 for its kernel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from ..checkpoint.spec import Spec
from . import kitchen
from .codec import DATA, Codec, Grid, Parts, Rounding, check_shapes
from .convrot import INT8_CONVROT
from .grid import packed, stochastic_codes
from .scaled import finite

_GROUP_SCALE, ROW_SCALE, _CODEBOOK = "weight_s_rel", "weight_s_channel", "weight_codebook"
_SCALED = (DATA, _GROUP_SCALE, ROW_SCALE)
_QUANTIZE = "quantize_w4a8_int8_weight"
_LARGEST = 127
_KERNEL_ROTATION = 256
_KERNEL_COLUMNS = 23040  # a row of inputs must fit an RTX card's 99 KB of shared memory, in fp32 and with 8 KB more


@dataclass(frozen=True)
class Grouped(Codec):
    code_bits: int = 4
    group: int = 16
    rotation: int = _KERNEL_ROTATION
    scale_dtype: torch.dtype = torch.float8_e4m3fn

    known_options = ("convrot",)
    shared = (_CODEBOOK,)
    takes_feedback = True
    working_copies = 28
    oldest_card = (8, 0)
    always_fast = True
    host_ignores_exact_matmul = True

    def claims(self, names: set[str]) -> bool:
        """Without a codebook, 4-bit levels are evenly spaced."""
        return super().claims(names) or super().claims(names | {_CODEBOOK})

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        data, group, rotation = stored[DATA], options.get("group_size", 16), options.get("convrot_groupsize", 256)
        if options.get("format") != self.host_name or len(data.shape) != 2 or data.dtype != self.dtype:
            return None
        shape, scale_dtype = self.logical_shape(stored), stored[_GROUP_SCALE].dtype
        if group not in (4, 8, 16, 32, 64, 128, 256) or not kitchen.is_rotation(rotation, shape[1]):
            return None
        found = replace(
            self,
            required=tuple(name for name in self.required if name in stored),
            group=int(group),
            rotation=rotation,
            scale_dtype=torch.float8_e4m3fn if scale_dtype.itemsize == 1 else torch.float32,
        )
        check_shapes(stored, found.parts(shape))
        return found if found.fits(shape) else None

    def is_evident(self, stored: Mapping[str, Spec]) -> bool:
        """The default groups of 16 values take as many bytes as a value has bits, twice over."""
        return stored[DATA].columns == 2 * self.code_bits * stored[_GROUP_SCALE].columns

    @property
    def title(self) -> str:
        return self.name if self.runs_on_gpu else f"{self.name} in groups of {self.rotation}"

    @property
    def runs_on_gpu(self) -> bool:
        """comfy-kitchen's CUDA kernels throw on any other rotation, even to dequantize."""
        return self.rotation == _KERNEL_ROTATION

    def check_available(self) -> None:
        kitchen.function(_QUANTIZE, "codebook_tensor", *self._width)

    def logical_shape(self, stored: Mapping[str, Spec]) -> tuple[int, ...]:
        return stored[DATA].rows, stored[DATA].columns * 8 // self.code_bits

    def fits(self, shape: tuple[int, ...]) -> bool:
        return super().fits(shape) and not any(shape[1] % size for size in (32, self.group, self.rotation))

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        return shape[1] <= _KERNEL_COLUMNS

    def fallback(self) -> Codec | None:
        return INT8_CONVROT

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        rows, columns = shape
        specs = {
            DATA: Spec((rows, columns * self.code_bits // 8), self.dtype),
            _GROUP_SCALE: Spec((rows, columns // self.group), self.scale_dtype),
            ROW_SCALE: Spec((rows,), torch.float32),
            _CODEBOOK: Spec((1 << self.code_bits,), torch.float32),
        }
        return {name: specs[name] for name in self.required}

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        previous, noise = rounding.previous, rounding.noise
        if _CODEBOOK in out:
            out[_CODEBOOK].copy_(previous[_CODEBOOK] if previous else _usual_codebook(values.device))
        for rows in kitchen.row_slices(values, 1 if self.code_bits == 4 else 4):
            own = self.rows(out, rows)
            if not previous:
                self._round(values[rows], own)
            if noise is not None:
                start = self.rows(previous, rows) if previous else own
                self._round_stochastically(kitchen.rotated(values[rows], self.rotation), start, own, noise[rows])

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        dequantize, sizes = kitchen.function("dequantize_w4a8_int8_weight"), (self.group, self.rotation)
        for rows in kitchen.row_slices(out):
            data, scales, row_scale = (kitchen.in_whole_tiles(parts[name][rows]) for name in _SCALED)
            scales = scales.float()
            row_scale = row_scale + 0 * scales.amax(1)  # or a NaN would be lost on the way through int8
            made = dequantize(data, scales, row_scale, parts.get(_CODEBOOK), None, *sizes, torch.float32)
            out[rows] = made[: len(out[rows])]
        return out

    def decode_to_int8(self, parts: Parts) -> torch.Tensor:
        """The rotated rows that its kernel multiplies by. With the row scales, they are int8 convrot."""
        planes, scales = parts[DATA].view(torch.uint8), finite(parts[_GROUP_SCALE])
        half = scales.shape[1] * self.group // 2
        codes = _unpacked(planes[:, :half], 4)
        if self.code_bits == 6:
            codes |= _unpacked(planes[:, half:], 2) << 4
        levels = parts[_CODEBOOK][codes.int()] if _CODEBOOK in parts else codes.float() - (1 << self.code_bits - 1)
        groups: torch.Tensor = levels.unflatten(1, (-1, self.group)).mul_(scales[..., None])
        return groups.round_().clamp_(-_LARGEST, _LARGEST).flatten(1).to(torch.int8)

    def grid(self, parts: Parts) -> Grid:
        factors = (1, 0.92, 0.85, 1.09) if self.code_bits == 4 else (1, 0.92, 1.09)
        return Grid(
            parts[ROW_SCALE], self._levels(parts), self.group, self.scale_dtype, factors, self.rotation, _LARGEST
        )

    def store(self, indices: torch.Tensor, scales: torch.Tensor, out: Parts) -> None:
        codes = indices + self._first_code
        planes = [packed(codes & 15, 4), *([packed(codes >> 4, 2)] if self.code_bits == 6 else [])]
        out[DATA].copy_(torch.cat(planes, 1).view(self.dtype))
        out[_GROUP_SCALE].copy_(scales)

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        spec = self.parts(shape)[name]
        return (stored.view(spec.dtype) if spec.dtype.itemsize == 1 else finite(stored)).reshape(spec.shape)

    def options(self, fast_matmul: bool) -> dict[str, Any]:
        return super().options(fast_matmul) | {"group_size": self.group, "convrot_groupsize": self.rotation}

    @property
    def _width(self) -> dict[str, int]:
        """The argument for other widths than four bits, which older versions of the library lack."""
        return {} if self.code_bits == 4 else {"bits": self.code_bits}

    @property
    def _first_code(self) -> int:
        return int(self.code_bits == 6)  # 6-bit levels are symmetric

    def _levels(self, parts: Parts) -> torch.Tensor:
        half, device = 1 << self.code_bits - 1, parts[DATA].device
        return parts.get(_CODEBOOK, torch.arange(self._first_code - half, half, dtype=torch.float32, device=device))

    def _round(self, values: torch.Tensor, out: Parts) -> None:
        made = kitchen.function(_QUANTIZE)(
            kitchen.in_whole_tiles(values.nan_to_num_(0, 0, 0)),  # it would crash on what is refused afterwards
            self.group,
            self.rotation,
            scale_dtype=self.scale_dtype,
            codebook=_CODEBOOK in out,
            codebook_tensor=out.get(_CODEBOOK),
            **self._width,
        )
        for name, part in zip(_SCALED, made, strict=False):
            out[name].copy_(part[: len(values)])

    def _round_stochastically(self, rotated: torch.Tensor, start: Parts, out: Parts, noise: torch.Tensor) -> None:
        table = self._levels(out)
        row_scale = torch.maximum(start[ROW_SCALE], rotated.abs().amax(1) / _LARGEST).clamp_(min=1e-30)
        groups = rotated.div_(row_scale[:, None]).clamp_(-_LARGEST, _LARGEST).unflatten(1, (-1, self.group))
        needed = torch.maximum(groups.amax(2).ceil_() / table[-1], groups.amin(2).floor_() / table[0])

        def levels_of(scales: torch.Tensor) -> torch.Tensor:
            return (scales[..., None] * table).round_().clamp_(-_LARGEST, _LARGEST)

        codes, scales = stochastic_codes(groups, start[_GROUP_SCALE], needed, levels_of, noise.view_as(groups))
        self.store(codes.flatten(1), scales, out)
        out[ROW_SCALE].copy_(row_scale)


def _unpacked(plane: torch.Tensor, bits: int) -> torch.Tensor:
    """The reverse of `packed`."""
    return torch.stack([(plane >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)], 2).flatten(1)


@cache
def _usual_codebook(device: torch.device) -> torch.Tensor:
    """The levels that the library gives any weight that is Gaussian once rotated, and that its fastest kernels need.

    To have it test each weight would make the host wait for the device.
    """
    gaussian = torch.randn(64, 256, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    codebook: torch.Tensor = kitchen.function(_QUANTIZE)(gaussian)[-1]
    return codebook.to(device)


W4A8 = Grouped("w4a8", "asym_w4a8_int8", torch.int8, (*_SCALED, _CODEBOOK), host_version="0.33.0 or later", bits=4.5)
W6A8 = Grouped("w6a8", "w6a8_int8", torch.int8, _SCALED, host_version="0.38.0 or later", bits=6.5, code_bits=6)
