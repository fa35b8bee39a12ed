"""How much a model's output depends on each layer's weight, from a few passes with noise on many weights at once.

Each layer gets the same noise in two passes, and no other layer has that pair. Unrelated errors are nearly at right
angles, so the product of those two passes' errors is the square of that layer's. 400 layers take 29 passes.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import combinations
from random import Random
from statistics import fmean, median

import torch

from ..common import Meter, Progress, text
from ..families.blocks import block_of
from .watch import LayerWatcher

_MOST_PASSES = 32
_MOST_VALUES = 1 << 20  # of an output
_NOISE = 0.1  # of a weight's norm: about that of 4 bits, and well over the rounding of 16-bit activations
_NOISE_RANK = 64


class Prober:
    def __init__(self, watcher: LayerWatcher) -> None:
        self._watcher, self._kinds = watcher, _kinds(watcher.layers)
        self._errors = defaultdict[str, float](float)
        self._reached: set[str] = set()
        self._inputs = 0

    def probe(self, run: Callable[[], torch.Tensor], progress: Progress | None = None) -> None:
        """`run` gives the model's output for one input, and is called up to 33 times. Several inputs add up."""
        self._inputs += 1
        if not (sharing := _pairs([name for names in self._kinds for name in names], Random(self._inputs))):
            return
        passes = 1 + max(map(max, sharing))
        meter = Meter(progress, passes + 1)

        def output(noisy: Iterable[str]) -> torch.Tensor:
            seeds = {name: self._inputs << 16 | number for number, name in enumerate(self._watcher.layers)}
            with self._watcher.changing(partial(self._with_noise, {name: seeds[name] for name in noisy})):
                found = run().flatten()
            meter.advance(1)
            return found[:: len(found) // _MOST_VALUES | 1].to("cpu", torch.float64, copy=True)

        exact = output(())
        found = [output(name for pair, own in sharing.items() if n in pair for name in own) for n in range(passes)]
        if any(own.shape != exact.shape for own in found):
            return
        errors = torch.stack(found).sub_(exact)
        # Each value has one vote, or the few huge ones that language models have would drown the rest.
        errors = errors.div_(errors.norm(dim=0)).nan_to_num_(0, 0, 0)
        products = (errors @ errors.T).tolist()
        for (one, other), names in sharing.items():
            for name in names:
                self._errors[name] += products[one][other] / len(names)

    def sensitivities(self) -> dict[str, float]:
        """By layer, the output's squared error for a given share of error in its weight. They average 1."""
        if not (errors := {name: error for name, error in self._errors.items() if name in self._reached}):
            return {}
        shared = max(sorted(errors.values())[len(errors) // 10], 0) if len(errors) >= 10 else 0  # the model's rounding
        errors, found = {name: max(error - shared, 0) for name, error in errors.items()}, dict[str, float]()
        for names in self._kinds:
            own = {name: errors[name] for name in names if name in errors}
            usual = median(own.values() or [0])  # one layer's figure is rough, and that of its kind steadies it
            found |= {name: error + usual for name, error in own.items()}
        mean = fmean(found.values())
        return {name: error / mean for name, error in found.items()} if mean else {}

    def _with_noise(
        self, seeds: dict[str, int], name: str, inputs: torch.Tensor, weight: torch.Tensor, product: torch.Tensor
    ) -> torch.Tensor:
        """Noise of a low rank is as large on average as any, and far cheaper to draw."""
        if name not in seeds:
            return product
        self._reached.add(name)
        (rows, columns), generator = weight.shape, torch.Generator().manual_seed(seeds[name])
        drawn = torch.randn(rows + columns, _NOISE_RANK, generator=generator, dtype=torch.float32, device="cpu")
        up, down = drawn.to(weight.device, non_blocking=True).split([rows, columns])
        up = up * torch.linalg.vector_norm(weight, dim=1, keepdim=True) * (_NOISE / _NOISE_RANK**0.5)
        change: torch.Tensor = (inputs @ (down / columns**0.5).to(inputs.dtype)) @ up.T.to(inputs.dtype)
        return product + change.to(product.dtype)


def _kinds(names: Collection[str]) -> list[list[str]]:
    """The layers inside blocks, by their place in a block."""
    kinds = defaultdict(list)
    for name in sorted(names, key=text.natural):
        if block := block_of(f"{name}.weight"):
            kinds[block.rpartition(".")[0], name.removeprefix(block)].append(name)
    return list(kinds.values())


def _pairs(names: list[str], chance: Random) -> dict[tuple[int, int], list[str]]:
    """Each pair of passes with its layer; or, where there are too many, with a few neighbours of one kind."""
    each = math.ceil(len(names) / math.comb(_MOST_PASSES, 2)) or 1
    groups = [names[start : start + each] for start in range(0, len(names), each)]
    passes = next(count for count in range(_MOST_PASSES + 1) if math.comb(count, 2) >= len(groups))
    return dict(zip(chance.sample(list(combinations(range(passes), 2)), len(groups)), groups, strict=True))
