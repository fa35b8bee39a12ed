"""The record of one input: diagonal blocks of its second moment, and a sketch of the inputs that were kept aside."""

import hashlib
import math
from dataclasses import dataclass
from functools import cached_property

import torch

from ..checkpoint import lazy
from ..checkpoint.spec import as_buffer

SKETCH_ROWS = 64
NARROWEST = 16
_FEWEST, _FEWEST_ASIDE = 100, 6
_TELLING_ROWS = 16  # a sum with random signs may be zero by chance, but not this many


@dataclass(frozen=True, eq=False)
class Moments:
    blocks: torch.Tensor
    """For each input channel, its row of the diagonal block that it is in. A last block that is short has zeros."""
    sketch: torch.Tensor
    """Sums with random signs of the inputs kept aside. A matrix's error on these is, on average, its error on those."""
    count: int
    """The inputs that `blocks` sums."""
    aside: int = 0

    @property
    def columns(self) -> int:
        return self.blocks.shape[0]

    @property
    def width(self) -> int:
        return self.blocks.shape[1]

    @property
    def nbytes(self) -> int:
        return self.blocks.nbytes + self.sketch.nbytes

    @property
    def is_enough(self) -> bool:
        """Whether there are inputs enough to round by, and to check that with."""
        return self.count >= _FEWEST and self.aside >= _FEWEST_ASIDE

    @cached_property
    def is_finite(self) -> bool:
        extremes: list[torch.Tensor] = []
        for tensor in (self.blocks, self.sketch):
            lazy.check(tensor)
            extremes += torch.aminmax(tensor)
            lazy.release(tensor)
        return all(map(math.isfinite, extremes))

    @cached_property
    def is_blank(self) -> bool:
        """Whether the inputs kept aside are zeros, on which any rounding would seem exact."""
        return self.aside > 0 and not bool(self.sketch[-_TELLING_ROWS:].any())

    @property
    def contradicts_itself(self) -> bool:
        """Whether one of its two parts has inputs where the other has zeros, as in a file that was not all written."""
        channels = torch.arange(self.columns)
        seen = self.blocks[channels, channels % self.width] > 0
        if self.is_blank:
            return self.aside >= _FEWEST_ASIDE and bool(seen.any())
        # A channel that is mostly zero may show only in the few inputs kept aside, but not a long run of channels.
        unseen = (self.sketch.any(0) & ~seen)[-max(self.columns // 4, NARROWEST) :]
        return self.count >= _FEWEST and bool(unseen.all())

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(f"{self.width} {self.count} {self.aside}".encode())
        for tensor in (self.blocks, self.sketch):
            lazy.check(tensor)
            digest.update(as_buffer(tensor))
            lazy.release(tensor)
        return digest.hexdigest()

    def narrowed(self, width: int) -> "Moments":
        """With blocks of a smaller power of two, which lie inside the present ones."""
        if width >= self.width:
            return self
        blocks = self.blocks.new_zeros(self.columns, width)
        for start in range(0, self.columns, width):
            part = self.blocks[start : start + width, start % self.width :][:, :width]
            blocks[start : start + width, : part.shape[1]] = part
        return Moments(blocks, self.sketch, self.count, self.aside)

    def __add__(self, other: "Moments") -> "Moments":
        ours, theirs = self.narrowed(other.width), other.narrowed(self.width)
        counts = self.count + other.count, self.aside + other.aside
        return Moments(ours.blocks + theirs.blocks, self.sketch + other.sketch, *counts)


def bytes_for(columns: int, width: int) -> int:
    return columns * (min(width, columns) + SKETCH_ROWS) * torch.float32.itemsize


def add_second_moment(blocks: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
    """Add these rows of fp32 inputs to `blocks`, in place."""
    columns, width = blocks.shape
    whole = columns // width * width
    grouped, rest = inputs[:, :whole].reshape(len(inputs), whole // width, width).transpose(0, 1), inputs[:, whole:]
    blocks[:whole].view(-1, width, width).baddbmm_(grouped.mT, grouped)
    if whole < columns:
        blocks[whole:, : columns - whole].addmm_(rest.T, rest)
    return blocks


def square_blocks(blocks: torch.Tensor, multiple: int) -> torch.Tensor:
    """`blocks` as a batch of matrices whose width is a `multiple`, padded with zeros."""
    columns, width = blocks.shape
    squares: torch.Tensor = torch.nn.functional.pad(blocks, (0, 0, 0, -columns % width)).unflatten(0, (-1, width))
    if width % multiple == 0:
        return squares
    joined = multiple // width
    squares = torch.nn.functional.pad(squares, (0, 0, 0, 0, 0, -len(squares) % joined)).unflatten(0, (-1, joined))
    return torch.diag_embed(squares.permute(0, 2, 3, 1)).permute(0, 3, 1, 4, 2).reshape(-1, multiple, multiple)
