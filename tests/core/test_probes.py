"""Finding how much a model's output depends on each layer, judged by noise on one weight at a time, in float64."""

import copy
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from support import files
from support.answers import refused
from weightlift import Calibration, Recipe, calibrate

WIDTH = 64


class Branches(nn.Module):
    """The output depends on each block by the square of its gain."""

    def __init__(self, gains, how=lambda layer, x: layer(x)):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in gains).requires_grad_(False)
        self.gains, self.how, self.calls = gains, how, 0

    def forward(self, x, cache=None):
        self.calls += 1
        return {"sample": sum(gain * self.how(layer, x) for gain, layer in zip(self.gains, self.blocks, strict=True))}


def inputs(seed=0):
    return torch.randn(300, WIDTH, generator=torch.Generator().manual_seed(seed))


def probed(model, **options):
    with calibrate(model, **options) as made:
        model(inputs())
    return made


def sensitivities(calibration):
    return [layer.sensitivity for layer in calibration.layers.values()]


def raised(model, calibration, size_gb):
    found = Recipe(model.state_dict(), format="nvfp4", size_gb=size_gb, calibration=calibration).stream()
    return [int(name.split(".")[1]) for name, t in found if name.endswith("weight") and t.dtype != torch.uint8]


@settings(max_examples=15)
@given(gains=st.lists(st.sampled_from([0.0, 1.0, 3.0]), min_size=2, max_size=24).filter(any))
def test_a_layer_that_counts_for_more_is_more_sensitive(gains):
    found = sensitivities(probed(Branches(gains)))
    strong = [own for own, gain in zip(found, gains, strict=True) if gain == max(gains)]
    assert min(strong) > max([own for own, gain in zip(found, gains, strict=True) if gain < max(gains)], default=0)


def test_a_transformers_layers_are_ranked_as_by_noise_on_each_alone():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=200, initializer_range=0.08, **sizes))
    words = torch.randint(200, (4, 40))
    with calibrate(model.requires_grad_(False)) as made:
        model(words)
    exact, errors = model.double()(words).last_hidden_state, []
    for name in made.layers:
        weight = (noisy := copy.deepcopy(model)).get_submodule(name).weight
        weight += 0.1 * weight.std() * torch.randn_like(weight)
        errors.append(float((noisy(words).last_hidden_state - exact).norm()) ** 2)
    assert torch.corrcoef(torch.tensor([errors, sensitivities(made)]))[0, 1] > 0.9


@pytest.mark.parametrize("how", [lambda layer, x: layer(x), lambda layer, x: x @ layer.weight.T])
@pytest.mark.parametrize("strong", [0, 3])
def test_size_gb_raises_that_layer_also_from_a_file_and_a_sum(tmp_path, strong, how):
    model = Branches([4.0 if number == strong else 1.0 for number in range(4)], how)
    made = probed(model)
    for own in (made, made.save(tmp_path / "c.safetensors"), probed(model, probe=False) + made):
        assert raised(model, own, 0.000019) == [strong]


def test_the_time_is_bounded_however_many_layers_and_calls_there_are():
    model = Branches([1.0] * 300 + [5.0] * 300)
    with calibrate(model) as made:
        for seed in range(6):
            model(inputs(seed)[:8])
    assert model.calls <= 6 + 2 * 33
    assert sum(sensitivities(made)[300:]) > 1.5 * sum(sensitivities(made)[:300])


def test_probing_changes_nothing_that_the_caller_sees():
    def run(probe):
        torch.manual_seed(0)
        blocks = nn.Sequential(nn.ReLU(True), nn.Linear(WIDTH, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        model = nn.Sequential()
        model.add_module("blocks", blocks)
        with calibrate(model, probe=probe) as made, torch.autocast("cpu"):
            output = model(inputs())
        output.sum().backward()
        assert made.is_probed == probe
        return [output, blocks[2].running_mean, blocks[1].weight.grad, made.records[0].blocks, torch.rand(1)]

    assert all(map(torch.equal, run(True), run(False)))


def test_a_module_that_draws_numbers_takes_gradients_or_gives_a_loss_first_is_probed_too():
    def how(layer, x):
        x = (x + torch.randn_like(x)).requires_grad_()
        return torch.autograd.grad(layer(x).square().sum(), x)[0] * 0 + layer(x)

    class WithLoss(Branches):
        def forward(self, x):
            sample = super().forward(x)["sample"]
            return sample.mean(), sample.detach().to_sparse(), sample

    found = [(probed(WithLoss([1.0, 4.0, 1.0], how), probe=probe), torch.rand(1)) for probe in (True, False)]
    assert torch.equal(found[0][1], found[1][1])
    first, second, third = sensitivities(found[0][0])
    assert second > 3 * max(first, third)


def test_a_call_with_a_cache_is_not_repeated_and_an_output_of_nan_gives_no_probes():
    model = Branches([1.0, 2.0])
    with calibrate(model) as made:
        model(inputs(), cache=object())
    assert (model.calls, made.is_probed) == (1, False)
    assert not probed(Branches([1.0, torch.nan])).is_probed


@pytest.mark.parametrize("bad", [[1], {"blocks.0": -1}, {"blocks.0": "much"}, {"blocks.0": None}])
def test_damaged_sensitivities_are_refused(tmp_path, bad):
    path = probed(Branches([1.0, 2.0])).save(tmp_path / "c.safetensors")
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["weightlift_calibration"]) | {"sensitivities": bad}
    damaged = files.save(tmp_path / "bad.safetensors", load_file(path), {"weightlift_calibration": json.dumps(header)})
    with refused("bad.safetensors is damaged", "calibrate again"):
        Calibration.load(damaged)
