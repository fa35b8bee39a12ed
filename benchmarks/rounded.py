"""A model's linear layers rounded by us or by a peer, and put back as plain weights, so that only rounding differs."""

import copy
import importlib
import math
from typing import Any

import torch
from environment import import_pack
from formats import by_library
from torch import nn

PEER = "comfy-kitchen"


def linear_layers(model: nn.Module) -> dict[str, nn.Linear]:
    return {name: layer for name, layer in model.named_modules() if type(layer) is nn.Linear}


def by_us(model: nn.Module, format: str, **options: Any) -> nn.Module:
    pack, quantized, plain = import_pack(), copy.deepcopy(model), copy.deepcopy(model)
    layers = linear_layers(plain)
    recipe = pack.Recipe(model.state_dict(), format=format, quantize_include=[f"{n}.weight" for n in layers], **options)
    pack.load_into(quantized, recipe, storage="ram")
    for name, layer in layers.items():
        theirs: Any = quantized.get_submodule(name)
        theirs.bias = None
        layer.weight.copy_(theirs(torch.eye(layer.in_features)).T)
    return plain


def by_peer(model: nn.Module, format: str) -> nn.Module:
    """By comfy-kitchen, or for a format such as Q4_0 by gguf."""
    plain = copy.deepcopy(model)
    for weight in (layer.weight for layer in linear_layers(plain).values()):
        if format.startswith("Q"):
            gguf = importlib.import_module("gguf")
            kind = gguf.GGMLQuantizationType[format]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
        else:
            weight.copy_(by_library(weight, format).dequantize())
    return plain


def percent(found: torch.Tensor, expected: torch.Tensor) -> float:
    return 100 * float((found - expected).norm() / expected.norm())


def decibels(error: float, other: float) -> str:
    return f"{20 * math.log10(other / error):+.1f} dB"
