"""What FP8 and int8 share: one value to a byte, times a scale for the whole weight, for a row or for a tile."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint.spec import Spec
from ..common import text
from .codec import DATA, SCALE, Codec, MismatchError, Parts
from .e4m3 import upcast_into

_USUAL_TILES = (128, 64, 32, 16, 256)


class Scaled(Codec):
    respelled = (SCALE,)
    host_looks_up_rows = True

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> Codec | None:
        data = stored[DATA]
        as_bytes = data.dtype == torch.uint8 and options.get("format") == self.host_name  # as older files have it
        if data.dtype != self.dtype and not as_bytes:
            return None
        tile = tile_shape(data, stored[SCALE])
        return (
            self if len(data.shape) == 2 and self.host_runs(tile, data) else Tiled(self.name, "", self.dtype, tile=tile)
        )

    def host_runs(self, tile: tuple[int, int], data: Spec) -> bool:
        return tile == data.shape

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        return upcast_into(parts[DATA], out).mul_(parts[SCALE])

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return finite(stored).reshape(() if stored.numel() == 1 else (-1, 1))


@dataclass(frozen=True)
class Tiled(Codec):
    """Scales that ComfyUI cannot run. Such a weight is only read."""

    tile: tuple[int, int] = (1, 1)
    runs_in_host = False

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        scales = parts[SCALE]
        if scales.shape[1] > 1:
            scales = scales.repeat_interleave(self.tile[1], dim=1)[:, : out.shape[1]]
        return upcast_into(parts[DATA], out).mul_(scales)

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        grid = finite(stored).reshape(-(-shape[0] // self.tile[0]), -1)
        return grid[torch.arange(shape[0], device=grid.device) // self.tile[0]]


def tile_shape(data: Spec, scale: Spec) -> tuple[int, int]:
    """How many rows and columns share one scale."""
    if scale.rows * scale.columns == 1:
        return data.rows, data.columns
    height, width = _tile_side(data.rows, scale.rows), _tile_side(data.columns, scale.columns)
    if not height or not width or (len(scale.shape) == 1 and scale.rows != data.rows):
        raise MismatchError(f"has a scale of {text.dims(scale.shape)}, which does not fit it")
    return height, width


def _tile_side(length: int, tiles: int) -> int | None:
    if tiles and length % tiles == 0:
        return length // tiles
    return next((side for side in _USUAL_TILES if -(-length // side) == tiles), None)


def finite(scale: torch.Tensor) -> torch.Tensor:
    """A scale in fp32. On a device, where this would wait, a bad one shows in the weight's amax instead."""
    if scale.is_cpu and not scale.float().isfinite().all():
        raise MismatchError("has a scale that is NaN or infinite")
    return scale.float()
