"""Calibrating and rounding with feedback on a GPU."""

import pytest
import torch
from torch import nn

from support import answers, gpu, host
from support.calibrating import assert_alike, calibrated, sensitivity_error
from support.matrix import cases
from support.simulated_gpu import card
from weightlift import Recipe, calibrate


@pytest.mark.parametrize(("format", "mode"), cases(("int8_convrot", "runtime"), full=[("bf16", "auto")]))
def test_a_model_that_does_not_fit_gives_the_calibration_of_one_that_does(format, mode):
    model = host.stack(host.load(gpu.model_file(gpu.DEEP, format)), (gpu.lora(gpu.DEEP)[0], 1.0), mode=mode)
    before, expected = gpu.sample(model), calibrated(model, steps=1)
    assert "blocks.5.ffn.2" in expected.layers
    assert not any(record.blocks.is_cuda for record in expected.records)
    assert torch.equal(gpu.sample(model), before)
    assert_alike(calibrated(host.offload(model, 0), steps=1), expected, 0.02)
    if gpu.SIMULATED and gpu.VRAM != "high":
        with gpu.small_card(12_000_000):
            assert_alike(calibrated(model, steps=1), expected, 0.02)


def test_an_offloaded_int8_model_is_probed_as_the_16_bit_one_is():
    wide, small = (host.load(gpu.model_file(format=format)) for format in ("bf16", "int8_convrot"))
    found, expected = (calibrated(own, steps=1, probe=True) for own in (host.offload(small, 0), wide))
    assert sensitivity_error(found, expected) < 0.2


@pytest.mark.vram("dynamic")
def test_an_int8_model_is_rounded_better_with_its_calibration():
    model = host.load(gpu.model_file(format="int8_convrot"))
    expected, calibration = gpu.sample(model), calibrated(model, 1, calibration=calibrated(model))
    plain, fed = (gpu.sample(host.fp8(model, format="nvfp4", calibration=own)) for own in (None, calibration))
    assert answers.error(fed, expected) < 0.85 * answers.error(plain, expected)


@pytest.mark.counted
@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("format", ["nvfp4", "w4a8", "w6a8", "int8_convrot"])
def test_host_waits_do_not_grow_with_a_layers_width_and_the_result_is_the_cpus(format):
    waits = []
    for columns in (256, 256, 1024):  # the first also uploads the format's tables
        torch.manual_seed(0)
        model = nn.ModuleDict({"blocks": nn.ModuleList([nn.Linear(columns, 32, bias=False)])}).requires_grad_(False)
        weights, inputs = dict(model.state_dict()), (torch.randn(300, 16) @ torch.randn(16, columns)).cuda()
        model.cuda()
        card.take_counts()
        with calibrate(model, 0.002) as calibration:
            model["blocks"][0](inputs)
        recipe = Recipe(weights, format=format, calibration=calibration)
        found = dict(recipe.stream(device="cuda"))
        waits.append(card.take_counts().of("wait"))
    assert waits[1] == waits[2] < 12
    answers.assert_same(found, dict(recipe.stream(device="cpu")))
    assert not torch.equal(found["blocks.0.weight"], dict(Recipe(weights, format=format).stream())["blocks.0.weight"])
