"""Some files hold each change twice, fused and split, so as to load anywhere. The split one counts."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from ..common import WeightliftError, text
from ..families.links import Link
from .adapters import Adapter, DoRA, Transform

_PROBES = 8
_TOLERANCE = 0.02  # a converter may have rounded the factors again

Placed = list[tuple[str, Adapter, dict[str, list[Link]]]]
"""A module's changes: each with what it changes, and the rows that it takes in each of the model's tensors."""


class _Claim(NamedTuple):
    name: str
    adapter: Adapter
    link: Link

    @property
    def at(self) -> tuple[str, str]:
        return self.name, self.adapter.kind

    def shared_with(self, other: "_Claim") -> range:
        a, b = self.link, other.link
        return range(max(a.source_row, b.source_row), min(a.source_row + a.length, b.source_row + b.length))

    def sketch(self, rows: range) -> list[torch.Tensor]:
        """What these rows of the change make of fixed random inputs, and a DoRA's lengths for them."""
        start = rows.start - self.link.source_row + self.link.target_row
        adapter, stop = self.adapter.upcast(torch.device("cpu")), start + len(rows)
        if isinstance(adapter, Transform):
            return [torch.cat([tensor.flatten() for tensor in adapter.tensors()])]
        columns, generator = math.prod(adapter.shape[1:]), torch.Generator().manual_seed(0)
        probes = torch.randn(_PROBES, columns, generator=generator, dtype=torch.float32, device="cpu")
        if not isinstance(adapter, DoRA):
            return [adapter.project(probes, start, stop)]
        lengths = adapter.magnitude.reshape(-1, 1)[start:stop] if adapter.by_row else adapter.magnitude.flatten()
        return [adapter.inner.project(probes, start, stop), lengths]


def find_repeats(label: str, modules: Mapping[str, Placed]) -> set[str]:
    """The modules whose rows others have taken. Copies with different values are refused."""
    claims = {
        stem: [_Claim(name, adapter, link) for _, adapter, places in placed for name in places for link in places[name]]
        for stem, placed in modules.items()
    }
    rows = {stem: sum(claim.link.length for claim in own) for stem, own in claims.items()}
    taken: dict[tuple[str, str], list[_Claim]] = defaultdict(list)
    repeats = set()
    for stem in sorted(claims, key=lambda stem: (rows[stem], -len(stem), stem)):
        pairs = [(claim, other) for claim in claims[stem] for other in taken[claim.at] if claim.shared_with(other)]
        if not pairs:
            for claim in claims[stem]:
                taken[claim.at].append(claim)
            continue
        is_covered = sum(len(claim.shared_with(other)) for claim, other in pairs) == rows[stem]
        if not (is_covered and all(_agree(*pair) for pair in pairs)):
            how = "with different values" if is_covered else "in part"
            raise WeightliftError(
                f"{label}: {text.printable(stem)} is in the file a second time, {how}, and it is not clear which one "
                "counts. Export it again, with one name for each layer."
            )
        repeats.add(stem)
    return repeats


def _agree(one: _Claim, other: _Claim) -> bool:
    rows = one.shared_with(other)
    if any(c.link.target_row + c.link.length > c.adapter.shape[0] for c in (one, other)):
        return False
    return all(
        first.shape == second.shape and bool((first - second).norm() <= _TOLERANCE * second.norm())
        for first, second in zip(one.sketch(rows), other.sketch(rows), strict=True)
    )
