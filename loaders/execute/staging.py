"""A step's stored bytes and its result, laid out in one region of a buffer that the host and a device both have."""

from dataclasses import dataclass, replace

import torch

from ..checkpoint import lazy
from ..checkpoint.lazy import LazyTensor, Stage
from ..checkpoint.spec import Spec
from ..lora.merge import chunk_rows
from ..lora.patch import WeightPatch, needs_whole
from ..plan import Step
from ..quant.codec import Codec
from ..quant.weight import stored_codec
from . import calibrated
from .arithmetic import STATISTICS, Rows

_ALIGNMENT = 256
_PIECE_BYTES = 8 << 20  # what one thread reads before it starts an upload
_WHOLE_COPIES = 4  # fp32 temporaries the size of the weight, for a patch that needs all of it


@dataclass(frozen=True)
class Read:
    """Rows of a stored tensor from `start`, in its own dtype, and their offset in the region."""

    source: LazyTensor
    start: int
    spec: Spec
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.spec.nbytes


class Layout:
    def __init__(self, step: Step, rows: Rows) -> None:
        self.step, self.rows, self.nbytes = step, rows, 0
        self._whole = step.calibrated or needs_whole(step.source.spec.shape, step.patches)
        self._reads: list[Read] = []
        self._staged(self._note)
        self.results_at = self.nbytes
        self._parts = {suffix: (spec, self._reserve(spec)) for suffix, spec in step.parts(rows[1] - rows[0]).items()}
        self._statistics_at = self._reserve(STATISTICS)

    @property
    def working_bytes(self) -> int:
        """The most that the arithmetic takes on the device, beside the region."""
        spec = self.step.spec
        copies = max(
            codec.working_copies for codec in (Codec, self.step.codec, stored_codec(self.step.source)) if codec
        )
        whole, moments = needs_whole(self.step.source.spec.shape, self.step.patches), self.step.moments
        feedback = calibrated.working_values(spec, moments) if moments and self.step.calibrated else 0
        rows = spec.rows * (_WHOLE_COPIES if whole else 1) + copies * min(chunk_rows(spec), spec.rows)
        factors = sum(read.spec.rows * read.spec.columns for read in self._reads) - spec.rows * spec.columns
        return torch.float32.itemsize * (rows * spec.columns + max(factors, 0) + feedback)

    def pieces(self) -> list[list[Read]]:
        """The reads, cut and grouped into neighbours of about one size."""
        pieces: list[list[Read]] = []
        for read in self._reads:
            row_bytes = read.spec.columns * read.spec.dtype.itemsize
            length = max(_PIECE_BYTES // max(row_bytes, 1), 1)
            for row in range(0, read.spec.rows, length):
                spec = Spec((min(length, read.spec.rows - row), read.spec.columns), read.spec.dtype)
                part = Read(read.source, read.start + row, spec, read.offset + row * row_bytes)
                if not pieces or part.end - pieces[-1][0].offset > _PIECE_BYTES:
                    pieces.append([])
                pieces[-1].append(part)
        return pieces

    def step_over(self, region: torch.Tensor) -> Step:
        """The step, reading its weight and its LoRAs from a region that holds them."""
        views = (read.spec.over(region, read.offset) for read in self._reads)
        return self._staged(lambda *_: next(views))

    def results_over(self, region: torch.Tensor) -> tuple[dict[str, torch.Tensor], torch.Tensor]:
        """The result's parts and its statistics."""
        parts = {suffix: spec.over(region, offset) for suffix, (spec, offset) in self._parts.items()}
        return parts, STATISTICS.over(region, self._statistics_at)

    def _staged(self, stage: Stage) -> Step:
        def factor(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor
            stored = lazy.wrap(tensor, "A LoRA")
            return stage(stored, 0, stored.spec.rows).view(tensor.shape)

        step = self.step
        source = step.source.staged(*((0, step.source.spec.rows) if self._whole else self.rows), stage)
        patches = [
            (replace(patch, adapter=patch.adapter.map(factor)) if isinstance(patch, WeightPatch) else patch, strength)
            for patch, strength in step.patches
        ]
        moments = step.moments
        if moments and step.calibrated:
            blocks = factor(moments.blocks) if step.feedback else moments.blocks
            moments = replace(moments, blocks=blocks, sketch=factor(moments.sketch))
        return replace(step, source=source, patches=patches, moments=moments)

    def _note(self, source: LazyTensor, start: int, stop: int) -> torch.Tensor:
        spec = Spec((stop - start, source.spec.columns), source.spec.dtype)
        self._reads.append(Read(source, start, spec, self._reserve(spec)))
        return spec.empty("meta")

    def _reserve(self, spec: Spec) -> int:
        offset, self.nbytes = self.nbytes, self.nbytes + spec.nbytes + -spec.nbytes % _ALIGNMENT
        return offset
