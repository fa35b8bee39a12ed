"""fp32 to e4m3 on a CPU in vector instructions, where torch's cast takes one value at a time.

Half precision has e4m3's exponents, subnormals included, once values are divided by 256. So they are cut down to
half precision, and half a step is added to their bits before the last seven are dropped. That is rounding to nearest,
with ties away from zero where torch's go to even.
"""

import threading
from typing import Any

import numpy as np
import torch

_TILE = 3 << 16  # values for each thread: its scratch stays in cache through the seven steps
_HALF_BITS = -(1 << 13)
_HALF_STEP = 1 << 6
_SIGN_MOVE = 1 << 14
_local = threading.local()


def scale_into(values: torch.Tensor, factor: float, out: torch.Tensor) -> None:
    """`out = values * factor`, for contiguous tensors whose products lie within e4m3's range."""
    threads = torch.get_num_threads()
    tile = min(_TILE * threads, values.numel())
    if getattr(_local, "tile", 0) < tile:
        with torch.inference_mode(False):
            _local.tile, _local.scratch = tile, torch.empty(4, tile + tile % 2, dtype=torch.int16, device="cpu")
    # The same steps in either library: numpy's calls cost less, and torch's use every thread.
    library: Any = np if threads == 1 else torch
    source, target = (_array(tensor.view(-1), library) for tensor in (values, out.view(torch.int8)))
    length = 0
    for start in range(0, len(source), tile):
        part = source[start : start + tile]
        if len(part) != length:
            length, scratch = len(part), _local.scratch
            wide, half, code = (
                scratch[:2].view(-1).view(torch.float32)[:length],
                scratch[2, :length],
                scratch[3, :length],
            )
            floats, bits, half_bits, codes = (_array(t, library) for t in (wide, wide.view(torch.int32), half, code))
            narrow = half.view(torch.float16)
        library.multiply(part, factor / 256, out=floats)
        bits &= _HALF_BITS
        narrow.copy_(wide)
        # What is added also moves the sign down a bit. A value under half a step is doubled, and still comes to zero.
        torch.clamp(half, _HALF_STEP - _SIGN_MOVE, _HALF_STEP, out=code)
        codes += half_bits
        codes >>= 7
        target[start : start + tile] = codes


def _array(tensor: torch.Tensor, library: Any) -> Any:
    return tensor.numpy() if library is np else tensor
