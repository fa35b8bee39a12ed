"""LoRAs that run beside a linear layer, where merging would round a weak one away."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import nn

from ..checkpoint import lazy
from .adapters import LowRank
from .merge import Term

_BUFFER = "weightlift_lora_"


class Beside:
    """Adds terms to a linear layer's output until it is removed.

    The factors become buffers of the layer, so they go wherever the layer goes: to a device, or through
    an offload slot.
    """

    def __init__(self, layer: nn.Module, terms: Sequence[Term], device: torch.device | None = None) -> None:
        self._terms = terms
        self._buffers = layer._buffers
        self._names: list[str] = []
        for tensor in (tensor for term in terms for tensor in term.adapter.tensors()):
            lazy.check(tensor)
            self._names.append(f"{_BUFFER}{len(self._names)}")
            layer.register_buffer(self._names[-1], tensor.to(device), persistent=False)
        self._hook = layer.register_forward_hook(self, prepend=True)

    def remove(self) -> None:
        self._hook.remove()
        for name in self._names:
            self._buffers.pop(name, None)

    def __call__(self, layer: nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        x = inputs[0]
        held = (getattr(layer, name).to(x.device, x.dtype) for name in self._names)
        terms = [replace(term, adapter=term.adapter.map(lambda _: next(held))) for term in self._terms]
        everywhere = ((0, 0, output.shape[-1]),)
        ups, downs = [], []
        for term in terms:
            if isinstance(term.adapter, LowRank) and term.spans == everywhere:
                up, down = term.adapter.factors()
                ups.append(up[: output.shape[-1]] * (term.strength * term.adapter.scale))
                downs.append(down)
                continue
            for source, target, length in term.spans:
                change = term.adapter.project(x, source, source + length)
                output[..., target : target + length].add_(change, alpha=term.strength)
        if ups:
            low = nn.functional.linear(x, torch.cat(downs))
            output += nn.functional.linear(low, torch.cat(ups, dim=1))
        return output


def is_side_buffer(name: str) -> bool:
    return name.startswith(_BUFFER)
