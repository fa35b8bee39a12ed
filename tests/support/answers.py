"""Right answers in float64, and comparisons. Nothing here uses the code under test."""

import math
import re

import pytest
import torch

from weightlift import WeightliftError


def merged(weights, *loras):
    """Weights with (tensors, strength) LoRAs from `samples.random_lora`, in float64."""
    result = {name: tensor.double() for name, tensor in weights.items()}
    for tensors, strength in loras:
        for name in weights:
            module = name.removesuffix(".weight")
            kohya = "lora_unet_" + module.replace(".", "_")
            if f"{kohya}.alpha" in tensors:
                up, down = tensors[f"{kohya}.lora_up.weight"], tensors[f"{kohya}.lora_down.weight"]
                scale = float(tensors[f"{kohya}.alpha"]) / len(down)
            elif f"diffusion_model.{module}.lora_A.weight" in tensors:
                up, down, scale = *(tensors[f"diffusion_model.{module}.lora_{x}.weight"] for x in "BA"), 1.0
            else:
                continue
            change = up.double().flatten(1) @ down.double().flatten(1)
            result[name] = result[name] + strength * scale * change.view(result[name].shape)
    return result


def dequantized(tensors):
    """A state dict in ComfyUI's FP8 or int8 format as float64 weights."""
    kept = {name: t.double() for name, t in tensors.items() if not name.endswith(("weight_scale", "comfy_quant"))}
    return {
        name: t * tensors[f"{name}_scale"].double() if f"{name}_scale" in tensors else t for name, t in kept.items()
    }


def alike(found, expected, rounds_inputs=False):
    """Equal but for the last bits: a CPU adds up in another order where a view of a file is not aligned.

    Layers that round their inputs to int8 turn a few such bits into whole steps.
    """
    return error(found, expected) < (0.01 if rounds_inputs else 1e-5)


def error(found, expected):
    """The difference's norm as a share of the answer's."""
    assert found.shape == expected.shape
    return float((found.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30))


def decibels(found, expected):
    return -20 * math.log10(max(error(found, expected), 1e-30))


def assert_close(found, expected, tolerance=1e-6):
    assert found.keys() == expected.keys()
    worst = max(expected, key=lambda name: error(found[name], expected[name]))
    assert error(found[worst], expected[worst]) <= tolerance, worst


def assert_same(found, expected):
    """The same names, dtypes, shapes and bits."""
    assert set(found) == set(expected)
    for name in expected:
        ours, theirs = found[name], expected[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert torch.equal(
            *(t.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in (ours, theirs))
            if ours.numel()
            else (ours.float(), theirs.float())
        ), name


def surviving_share(found, base, expected):
    """How much of the change from `base` to `expected` is in `found`."""
    change = (expected.double() - base.double()).flatten()
    return float((found.double() - base.double()).flatten() @ change / (change @ change))


def refused(*parts, kind=WeightliftError):
    """Expect our error, with all of these in its message."""
    return pytest.raises(kind, match="(?s)" + "".join(f"(?=.*{re.escape(str(part))})" for part in parts))
