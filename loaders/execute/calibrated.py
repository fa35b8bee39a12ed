"""Rounding a whole merged weight that has a calibration, and measuring its output's error on the inputs kept aside."""

import torch

from ..calibration.moments import Moments, square_blocks
from ..checkpoint.spec import Spec, as_bytes
from ..lora.merge import chunk_rows
from ..quant.codec import Codec, Parts, Rounding
from ..quant.feedback import factorise, round_with_feedback

_SLAB_VALUES = {True: 1 << 22, False: 1 << 24}  # by whether it is a CPU; a GPU is bound by the number of its kernels
_WORTHWHILE = 0.99


def working_values(spec: Spec, moments: Moments) -> int:
    """The most fp32 values that `encode` holds at once on a GPU, beside the weight and the codec's own."""
    padded = spec.columns + -spec.columns % max(moments.width, 256)
    return 4 * min(_SLAB_VALUES[False], spec.rows * padded) + 5 * padded * max(moments.width, 256) + spec.rows * padded


def encode(
    weight: torch.Tensor, codec: Codec, rounding: Rounding, moments: Moments, feedback: bool
) -> tuple[Parts, torch.Tensor]:
    """The parts; and the norms of the weight, its error, its output, and that one's error before and after feedback."""
    spec, sketch = Spec.of(weight), moments.sketch.to(weight.device)
    plain = {suffix: part.empty(weight.device) for suffix, part in codec.parts(spec.shape).items()}
    for rows in _slices(spec.rows, chunk_rows(spec)):
        codec.encode(weight[rows].clone(), codec.rows(plain, rows), rounding)
    before = after = _errors(weight, codec, plain, sketch)
    if feedback:
        parts = _with_feedback(weight, codec, plain, moments)
        errors = _errors(weight, codec, parts, sketch)
        gains = errors[1] < _WORTHWHILE * before[1]  # which is false for NaN, as from a factorisation that failed
        for suffix, part in plain.items():
            torch.where(gains, as_bytes(parts[suffix]), as_bytes(part), out=as_bytes(part))
        after = torch.where(gains, errors, before)
    return plain, torch.stack([weight.norm(), after[0], (weight @ sketch.T).norm(), before[1], after[1]])


def _with_feedback(weight: torch.Tensor, codec: Codec, plain: Parts, moments: Moments) -> Parts:
    parts, (length, columns) = {suffix: part.clone() for suffix, part in plain.items()}, weight.shape
    grid = codec.grid(parts)
    factors = factorise(square_blocks(moments.blocks.to(weight.device), grid.rotation), columns, grid)
    for rows in _slices(length, max(_SLAB_VALUES[weight.is_cpu] // factors.order.numel(), 16)):
        own = codec.rows(parts, rows)
        codec.store(*round_with_feedback(weight[rows], factors, codec.grid(own)), own)
    return parts


def _errors(weight: torch.Tensor, codec: Codec, parts: Parts, sketch: torch.Tensor) -> torch.Tensor:
    norms = weight.new_zeros(2)
    for rows in _slices(len(weight), chunk_rows(Spec.of(weight))):
        error = codec.decode(codec.rows(parts, rows), torch.empty_like(weight[rows])).sub_(weight[rows])
        norms = torch.hypot(norms, torch.stack([error.norm(), (error @ sketch.T).norm()]))
    return norms


def _slices(length: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, length, step)]
