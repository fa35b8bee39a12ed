"""Calibrating small models through the nodes."""

import torch

from support import answers, host


def inputs(model, seed=0):
    """A prompt of 128 tokens that are alike, as real ones are, and a latent of 128."""
    ((text, extras),), latent = host.BlankInputs().make(model, 16)
    generator = torch.Generator().manual_seed(seed)
    return [[torch.randn(1, 128, 8, generator=generator) @ text[0] / 3, extras]], latent


def calibrated(model, seed=0, **options):
    return host.call("Calibrate", model, *inputs(model, seed), **{"steps": 2, "probe": False} | options)[0]


def assert_alike(found, expected, tolerance):
    assert found.layers.keys() == expected.layers.keys()
    for name, layer in expected.layers.items():
        assert found.layers[name].moments.count == layer.moments.count, name
        assert answers.error(found.layers[name].moments.blocks, layer.moments.blocks) < tolerance, name


def sensitivity_error(found, expected):
    names = [name for name, layer in expected.layers.items() if layer.sensitivity is not None]
    return answers.error(*(torch.tensor([own.layers[name].sensitivity for name in names]) for own in (found, expected)))
