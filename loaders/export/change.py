"""What a weight's patches do to those of its rows that a file has as one layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch.utils._pytree import tree_leaves

from ..checkpoint.lazy import LazyTensor
from ..lora.adapters import LowRank
from ..lora.merge import merge_whole
from ..lora.patch import OpaquePatch, Patches, Span, WeightPatch, WeightPatches, patched_shape, weight_patches
from ..quant.weight import QuantizedWeight, pieces
from .factors import Factors, exact_factors, exact_rank

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Change:
    source: LazyTensor
    """The weight before its patches. It is read only for those that depend on it."""
    all_patches: Patches
    rows: Sequence[Span]
    """The weight's first row, the layer's first row, and how many rows."""

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The layer's, with any input channels that a control LoRA adds."""
        whole = patched_shape(self.source.spec.shape, self.all_patches)
        return (sum(length for _, _, length in self.rows), *whole[1:]) if whole else ()

    @property
    def sides(self) -> tuple[int, int]:
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])

    @property
    def is_widened(self) -> bool:
        return self.shape[1:] != self.source.spec.shape[1:]

    @cached_property
    def patches(self) -> Patches:
        """Those that reach the layer, with spans in its rows."""
        moved = (
            (own if isinstance(own, OpaquePatch) else replace(own, spans=tuple(self._moved(own.spans))), strength)
            for own, strength in self.all_patches
        )
        return [(own, strength) for own, strength in moved if isinstance(own, OpaquePatch) or own.spans]

    def _moved(self, spans: Sequence[Span]) -> Iterator[Span]:
        for adapters, weights, length in spans:
            for first, layers, rows in self.rows:
                low, high = max(weights, first), min(weights + length, first + rows)
                if low < high:
                    yield adapters + low - weights, layers + low - first, high - low

    @cached_property
    def rank(self) -> int | None:
        """That of its exact factors, if it has any."""
        ranks = [exact_rank(own.adapter) if isinstance(own, WeightPatch) else None for own, _ in self.patches]
        return None if None in ranks else sum(filter(None, ranks))

    @property
    def is_plain(self) -> bool:
        return all(isinstance(own, WeightPatch) and isinstance(own.adapter, LowRank) for own, _ in self.patches)

    @cached_property
    def dtypes(self) -> set[torch.dtype]:
        """Those that its adapters are stored in."""
        held = (
            own.adapter.tensors() if isinstance(own, WeightPatch) else tree_leaves(own.identity)
            for own, _ in self.patches
        )
        return {t.dtype for tensors in held for t in tensors if isinstance(t, torch.Tensor) and t.numel() > 1}

    def factors(self, patches: WeightPatches | None = None) -> Factors:
        """The factors of its patches, or of these, side by side in fp32."""
        (rows, columns), ups, downs = self.sides, [], []
        for patch, strength in weight_patches(self.patches) if patches is None else patches:
            up, down = exact_factors(patch.adapter.upcast(CPU))
            ups.append(up.new_zeros(rows, len(down)))
            for first, layers, length in patch.spans:
                torch.mul(up[first : first + length], strength, out=ups[-1][layers : layers + length])
            downs.append(torch.nn.functional.pad(down, (0, columns - down.shape[1])))
        return Factors(torch.cat(ups, 1), torch.cat(downs))

    def difference(self) -> torch.Tensor:
        """The whole change as an fp32 matrix."""
        if all(isinstance(own, WeightPatch) and own.additive for own, _ in self.patches):
            zeros = torch.zeros(self.shape, dtype=torch.float32, device="cpu")
            return merge_whole(zeros, self.patches).reshape(self.sides)
        before = self._weight()
        after = merge_whole(before.clone(), self.all_patches)
        after[tuple(map(slice, before.shape))] -= before
        return self._own_rows(after)

    def before(self) -> torch.Tensor:
        """The layer's weight without its patches, as an fp32 matrix."""
        return self._own_rows(self._weight())

    def _weight(self) -> torch.Tensor:
        spec = self.source.spec
        for piece in pieces(self.source):
            if isinstance(piece, QuantizedWeight):
                piece.check_decodes()
        weight = torch.empty(spec.shape, dtype=torch.float32, device="cpu")
        self.source.read_rows(0, weight.view(spec.rows, spec.columns))
        return weight

    def _own_rows(self, weight: torch.Tensor) -> torch.Tensor:
        matrix, in_order = weight.reshape(self.source.spec.rows, -1), sorted(self.rows, key=lambda span: span[1])
        parts = [matrix[first : first + length] for first, _, length in in_order]
        return parts[0] if len(parts) == 1 else torch.cat(parts)
