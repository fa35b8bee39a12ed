"""Sidecars: LoRAs that are computed beside a layer at each call, where merging would round a weak one away."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import nn

from .adapters import LowRank
from .adapters.base import uploaded
from .merge import Product, joined_products, merge_in_place
from .patch import WeightPatch, WeightPatches
from .schedule import Schedule, level_of

Factors = Sequence[torch.Tensor]
"""A sidecar's `factors`, or copies of them on any device."""

_BUFFER = "weightlift_lora_"


class Sidecar:
    """One weight's patches, cast once. Plain LoRAs on the same rows are joined; a lone one stays a view of its file."""

    def __init__(self, patches: WeightPatches, dtype: torch.dtype) -> None:
        self.additive = all(patch.additive for patch, _ in patches)
        """Whether it can be added to a linear layer's output. Otherwise it can only be added to the weight."""
        groups = defaultdict[tuple[Schedule | None, object], list[tuple[WeightPatch, float]]](list)
        self._others: list[tuple[WeightPatch, float]] = []
        for patch, strength in patches:
            is_plain = self.additive and isinstance(patch.adapter, LowRank)
            (groups[patch.schedule, patch.spans] if is_plain else self._others).append((patch, strength))
        self._products: list[tuple[int, float, Schedule | None]] = []
        self.factors: list[torch.Tensor] = []
        for (schedule, _), group in groups.items():
            products, scale = _products(group)
            self._products += [(first, scale, schedule) for first, _, _ in products]
            self.factors += [factor.to(dtype) for _, *pair in products for factor in pair]
        for patch, _ in self._others:
            self.factors += [tensor.to(dtype) if _is_cast(patch) else tensor for tensor in patch.adapter.tensors()]

    def attach(self, layer: nn.Module, name: str = "weight") -> Callable[[], Factors]:
        """Make the factors buffers of a layer, so that they move with it. The result gives them where they are."""
        names, buffers = [f"{_BUFFER}{name}_{number}" for number in range(len(self.factors))], layer._buffers
        for own, factor in zip(names, self.factors, strict=True):
            layer.register_buffer(own, factor, persistent=False)
        return lambda: [buffers[own] for own in names]  # type: ignore[misc]

    def hook_into(self, layer: nn.Module) -> None:
        """Attach copies for good, and add to the output of every call of the layer."""
        self.factors = [factor.clone() for factor in self.factors]
        self.attach(layer)
        self.factors = []  # the layer's are the ones that move
        layer.register_forward_hook(self._hook, prepend=True)

    def added_to_output(self, factors: Factors, x: torch.Tensor, output: torch.Tensor) -> torch.Tensor:
        products, others = self._active(factors, x)
        output = output.contiguous()
        rows = output.view(-1, output.shape[-1])
        for (first, up, down), scale in products:
            low = nn.functional.linear(x, down).reshape(len(rows), len(down)).to(rows.dtype)
            rows[:, first : first + len(up)].addmm_(low, up.T.to(rows.dtype), alpha=scale)
        for patch, strength in others:
            for source, target, length in patch.spans:
                change = patch.adapter.map(lambda factor: factor.to(x.dtype)).project(x, source, source + length)
                output[..., target : target + length].add_(change, alpha=strength)
        return output

    def added_to_weight(self, factors: Factors, weight: torch.Tensor) -> torch.Tensor:
        """A copy of a full-precision weight with the LoRAs in it, or the weight itself if none is on at this step."""
        products, others = self._active(factors, weight)
        weight = weight.clone(memory_format=torch.contiguous_format) if products or others else weight
        for (first, up, down), scale in products:
            weight.flatten(1)[first : first + len(up)].addmm_(up, down, alpha=scale)
        return merge_in_place(weight, others) if others else weight

    def _hook(self, layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        factors = [factor for name, factor in layer.named_buffers(remove_duplicate=False) if is_sidecar_buffer(name)]
        return self.added_to_output(factors, inputs[0], output)

    def _active(self, factors: Factors, like: torch.Tensor) -> tuple[list[tuple[Product, float]], WeightPatches]:
        """The products and the other patches that count at this step, on a tensor's device, with their multipliers."""
        held, products, others = iter(factors), [], []
        for first, scale, schedule in self._products:
            pair = next(held), next(held)
            if level := level_of(schedule):
                up, down = (_beside(factor, like).to(like.dtype) for factor in pair)
                products.append(((first, up, down), scale * level))
        for patch, strength in self._others:
            adapter = patch.adapter.map(lambda _: next(held))
            if level := level_of(patch.schedule):
                moved = adapter.map(lambda factor: _beside(factor, like))
                others.append((replace(patch, adapter=moved), strength * level))
        return products, others


def _beside(factor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """On a tensor's device. Where another LoRA is being trained, autograd needs it made outside inference mode."""
    moved = uploaded(factor, like.device)
    return moved.clone() if like.requires_grad and moved.is_inference() else moved


def _is_cast(patch: WeightPatch) -> bool:
    """Only what is multiplied with a layer's input needs its dtype. The rest is merged in fp32."""
    return patch.additive and len(patch.adapter.shape) == 2


def _products(group: list[tuple[WeightPatch, float]]) -> tuple[list[Product], float]:
    """Plain LoRAs on the same rows, and a scale. It is kept out of the factors, where fp16 would lose a weak LoRA."""
    scales = [strength * patch.adapter.scale for patch, strength in group if isinstance(patch.adapter, LowRank)]
    (patch, _), scale = group[0], max(scales, key=abs) or 1.0
    if len(group) == 1 and isinstance(patch.adapter, LowRank) and patch.adapter.core is None:
        up, down = patch.adapter.factors()
        return [(target, up[source : source + length], down) for source, target, length in patch.spans], scales[0]
    return joined_products([(patch, strength / scale) for patch, strength in group], torch.device("cpu")), scale


def factor_sizes(patches: WeightPatches, dtype: torch.dtype) -> Iterator[int]:
    """The bytes of each factor that these patches would have in a sidecar if none were joined."""
    for patch, _ in patches:
        if patch.additive and isinstance(patch.adapter, LowRank):
            values = [side * patch.adapter.up.shape[1] for *_, rows in patch.spans for side in (rows, patch.columns)]
            yield from (count * dtype.itemsize for count in values)
        else:
            yield from (t.numel() * dtype.itemsize if _is_cast(patch) else t.nbytes for t in patch.adapter.tensors())


def is_sidecar_buffer(name: str) -> bool:
    return name.startswith(_BUFFER)
