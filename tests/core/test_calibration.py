"""Recording a module's inputs, and rounding with them. Layers are decoded by comfy-kitchen, and judged in float64."""

import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

from support import answers, diffusers_models, files, kitchen, toy
from support.answers import assert_same, refused
from weightlift import Calibration, Checkpoint, Recipe, bake, calibrate, load_into
from weightlift.__main__ import main
from weightlift.loaders.calibration.moments import bytes_for

SIZE = {"width": 256, "depth": 2}
WEIGHTS, LORA = toy.weights(**SIZE), toy.lora(**SIZE, strength_of_weight=0.5)
NAME = "blocks.0.fc"


@pytest.fixture(scope="module")
def calibration():
    return toy.calibration(**SIZE)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def correlated(rows, columns, seed):
    return noise(rows, 24, seed=seed) @ noise(24, columns, seed=99) + 0.3 * noise(rows, columns, seed=seed + 50)


def one_layer(rows, columns):
    model = nn.ModuleDict({"blocks": nn.ModuleList([nn.ModuleDict({"fc": nn.Linear(columns, rows, bias=False)})])})
    model.load_state_dict({f"{NAME}.weight": noise(rows, columns, seed=7)})
    return model.requires_grad_(False)


def recorded(model, inputs, memory_gb=3):
    with calibrate(model, memory_gb) as made:
        model.get_submodule(NAME)(inputs)
    return made


def output_error(tensors, weights=WEIGHTS):
    found, expected = (toy.holding({n: t.float() for n, t in own.items()}, **SIZE) for own in (tensors, weights))
    return answers.error(found.double()(toy.inputs(200, 5).double()), expected.double()(toy.inputs(200, 5).double()))


@settings(max_examples=25)
@given(
    columns=st.integers(2, 90),
    width=st.sampled_from([16, 32, 128]),
    calls=st.lists(st.integers(0, 40), min_size=1, max_size=3),
)
def test_the_blocks_are_those_of_the_second_moment_of_what_was_not_kept_aside(columns, width, calls):
    model, inputs = one_layer(3, columns), [noise(2, 7 + rows, columns, seed=rows) for rows in calls]
    with calibrate(model, bytes_for(columns, width) / 1e9) as made:
        for x in inputs:
            model.get_submodule(NAME)(x)
    used = torch.cat([x[:, torch.arange(x.shape[1]) % 13 != 6].flatten(0, 1) for x in inputs]).double()
    whole, record = used.T @ used, made.layers[NAME].moments
    assert (record.count, record.width) == (len(used), min(width, columns))
    for start in range(0, columns, width):
        block = whole[start : start + width, start : start + width]
        assert answers.error(record.blocks[start : start + width, : len(block)], block) < 1e-5


@pytest.mark.parametrize("format", ["nvfp4", "w4a8", "w6a8", "int8_convrot"])
@settings(max_examples=5)
@given(
    columns=st.sampled_from([192, 256, 768]),
    width=st.sampled_from([128, 512, 4096]),
)
def test_feedback_lowers_a_layers_output_error_on_unseen_inputs_as_much_as_the_report_says(format, columns, width):
    columns = columns if format in ("nvfp4", "int8_convrot") else max(columns, 256)
    model = one_layer(48, columns)
    made = recorded(model, correlated(1000, columns, 1), bytes_for(columns, width) / 1e9)
    exact, unseen = model.get_submodule(NAME).weight.double(), correlated(500, columns, 2).double()
    plain, fed = (dict(Recipe(model.state_dict(), format=format, calibration=own).stream()) for own in (None, made))
    assert {name: (t.shape, t.dtype) for name, t in fed.items()} == {n: (t.shape, t.dtype) for n, t in plain.items()}
    assert kitchen.options_of(fed, f"{NAME}.weight") == kitchen.options_of(plain, f"{NAME}.weight")
    before, after = (
        answers.error(unseen @ kitchen.decoded(own)[f"{NAME}.weight"].double().T, unseen @ exact.T)
        for own in (plain, fed)
    )
    assert after < 0.7 * before
    report = load_into(model, Recipe(model.state_dict(), format=format, calibration=made), storage="ram")
    said = map(float, re.search(r"([\d.]+)% on average in the layers' outputs, and ([\d.]+)%", report).group(2, 1))
    assert list(said) == pytest.approx([100 * before, 100 * after], rel=0.15)


@pytest.mark.parametrize("format", ["nvfp4", "w4a8", "int8_convrot"])
def test_it_rounds_after_the_loras_and_the_same_each_time(calibration, format):
    merged = answers.merged(WEIGHTS, (LORA, 1.0))
    plain, fed, again = (
        dict(Recipe(WEIGHTS, [LORA], format, calibration=own).stream())
        for own in (None, calibration, toy.calibration(**SIZE))
    )
    assert_same(again, fed)
    before, after = (output_error(kitchen.decoded(own), merged) for own in (plain, fed))
    assert after < 0.7 * before < output_error(WEIGHTS, merged) / 2


def test_layers_in_int8_get_feedback_when_they_are_raised_or_too_narrow_for_4_bits():
    for columns, size_gb in ((256, 0.00015), (192, 0)):
        model = one_layer(480, columns)
        made, unseen = recorded(model, correlated(1000, columns, 1)), correlated(500, columns, 2).double()
        expected, errors = unseen @ model.get_submodule(NAME).weight.double().T, []
        for own in (None, made):
            found = dict(Recipe(model.state_dict(), format="w4a8", size_gb=size_gb, calibration=own).stream())
            assert kitchen.options_of(found, f"{NAME}.weight")["format"] == "int8_tensorwise"
            errors.append(answers.error(unseen @ kitchen.decoded(found)[f"{NAME}.weight"].double().T, expected))
        assert errors[1] < 0.7 * errors[0]


def test_feedback_in_int8_keeps_a_row_of_zeros_and_never_wraps_around():
    model = one_layer(48, 256)
    weight = model.get_submodule(NAME).weight
    weight[0], weight[1:] = 0, 0.01 * weight[1:] + torch.eye(256)[:47]  # rotated, nearly every value is at the limit
    plain, fed = (
        dict(Recipe(model.state_dict(), format="int8_convrot", calibration=own).stream())
        for own in (None, recorded(model, correlated(1000, 256, 1)))
    )
    codes, decoded = fed[f"{NAME}.weight"], kitchen.decoded(fed)[f"{NAME}.weight"]
    assert not torch.equal(codes, plain[f"{NAME}.weight"]) and (codes.min(), codes.max()) == (-127, 127)
    assert not decoded[0].any() and answers.error(decoded, weight) < 0.02


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.later, self.read, self.multiplied, self.idle = (
            nn.Linear(32, 32) for _ in range(7)
        )

    def forward(self, x, other):
        x = x.clone()
        self.q(x), self.k(input=x.clone()), self.v(other)
        x.mul_(2)
        self.later(x)
        return nn.functional.linear(x + 1, self.read.weight.to(x.dtype)), (x + 2) @ self.multiplied.weight.T


def test_layers_share_a_record_only_while_they_share_their_input_and_uncalled_ones_are_seen():
    model, (x, y, z) = Shared(), (noise(9, 32, seed=seed) for seed in range(3))
    with torch.inference_mode(), calibrate(model) as made:
        model(x, x)
        model(y, z)
    records = {name: layer.moments for name, layer in made.layers.items()}
    assert records["q"] is records["k"] and len(made.records) == 5 and "idle" not in records
    both = torch.cat([x, y])
    for name, inputs in {
        "q": both,
        "v": z,
        "later": 2 * both,
        "read": 2 * both + 1,
        "multiplied": 2 * both + 2,
    }.items():
        used = inputs[torch.arange(len(inputs)) % 9 != 6]  # the seventh token is kept aside
        assert answers.error(records[name].blocks, used.T @ used) < 1e-5, name
    assert not any(layer._forward_pre_hooks or layer._forward_hooks for layer in model.modules())


def test_the_memory_limit_sets_the_width_and_one_that_is_too_small_is_refused(calibration):
    narrow = toy.calibration(memory_gb=0.003, **SIZE)
    assert 1_500_000 < narrow.nbytes <= 3_000_000 < calibration.nbytes
    record, whole = (own.layers["blocks.0.up"].moments for own in (narrow, calibration))
    assert torch.allclose(record.blocks[-record.width :], whole.blocks[-record.width :, -record.width :], atol=1e-3)
    with refused("memory_gb", "Raise it"):
        toy.calibration(memory_gb=1e-4, **SIZE)


def test_calibrations_add_up_as_one_run_of_both_would(calibration):
    model = toy.holding(WEIGHTS, **SIZE)
    with calibrate(model, 0.003) as both:
        model(toy.inputs(600, 0)), model(toy.inputs(300, 1))
    before = calibration.layers["head"].moments.blocks.clone()
    added = calibration + toy.calibration(300, 1, 0.003, **SIZE)
    for name, layer in both.layers.items():
        assert answers.error(added.layers[name].moments.blocks, layer.moments.blocks) < 1e-5
        assert added.layers[name].moments.count == layer.moments.count
    assert torch.equal(calibration.layers["head"].moments.blocks, before)
    with refused("another model"):
        calibration + toy.calibration()


def test_layers_with_too_few_inputs_none_or_no_gain_keep_plain_rounding_and_it_is_said(tmp_path):
    model = one_layer(48, 256)
    aside = torch.arange(1000) % 13 == 6
    misleading = torch.where(aside[:, None], noise(1000, 256), correlated(1000, 256, 1))
    model["other"] = nn.Linear(4, 4)
    with calibrate(model) as unused:
        model["other"](noise(200, 4))
    plain = dict(Recipe(model.state_dict(), format="w4a8").stream())
    for made, cause in (
        (recorded(model, correlated(40, 256, 1)), f"cannot help 1 layer that had too few inputs .{NAME}"),
        (unused, f"cannot help 1 layer that had no input .{NAME}"),
        (recorded(model, misleading), "the calibration helped no layer"),
    ):
        baked = bake(
            Recipe(model.state_dict(), format="w4a8", calibration=made), tmp_path / "o.safetensors", overwrite=True
        )
        assert re.search(cause, baked.report)
        assert_same(load_file(baked.files[0]), plain)


def test_padding_is_never_kept_aside_and_a_batch_of_short_sequences_is():
    model, tokens = one_layer(48, 256), correlated(2000, 256, 1)
    for length, aside in ((5, 0), (6, 0), (7, 1), (40, 3)):
        padded = torch.cat([tokens[:length], tokens[-1].expand(512 - length, -1)])
        record = recorded(model, padded[None]).layers[NAME].moments
        assert (record.aside, record.count) == (aside, 512 - aside)
    assert recorded(model, tokens[:, None]).layers[NAME].moments.aside == 154


def test_a_calibration_in_other_names_or_a_bad_file_gets_its_own_cause(tmp_path, calibration):
    with refused("no layer's name in common", "two layouts"):
        calibration + recorded(one_layer(48, 256), noise(200, 256))
    saved = calibration.save(tmp_path / "mine.safetensors")
    saved.write_bytes(saved.read_bytes()[:-9])
    with refused("mine.safetensors is cut short", "calibrate again"):
        Calibration.load(saved)
    with refused("calibration is ''", "path of a file"):
        Calibration.load("")


def test_max_error_goes_by_the_output_and_tokens_may_come_one_at_a_time():
    model = one_layer(48, 256)
    with calibrate(model) as made:
        for token in correlated(400, 256, 1):
            model.get_submodule(NAME)(token)
    for own, dtype in ((sum([made]), torch.int8), (None, torch.float32)):
        recipe = Recipe(model.state_dict(), format="w4a8", max_error=5, calibration=own)
        assert dict(recipe.stream())[f"{NAME}.weight"].dtype == dtype


def test_one_of_two_encoders_takes_the_calibration_of_both():
    both = nn.ModuleDict({"clip": nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), "t5": one_layer(48, 256)})
    with calibrate(both) as made:
        both["clip"](noise(200, 8)), both["t5"].get_submodule(NAME)(correlated(400, 256, 1))
    assert "helped 1 layer" in load_into(both["t5"], Recipe(both["t5"].state_dict(), format="w4a8", calibration=made))


def test_a_saved_one_gives_the_same_file_in_the_command_and_keys_the_cache_by_its_content(
    tmp_path, calibration, capsys
):
    source, saved = files.save(tmp_path / "toy.safetensors", WEIGHTS), calibration.save(tmp_path / "c.safetensors")
    assert json.loads(Checkpoint(saved).metadata["weightlift_calibration"])["format_version"] == 1
    out = tmp_path / "out.safetensors"
    assert main(["bake", str(source), "--format", "nvfp4", "--calibration", str(saved), "-o", str(out)]) == 0
    assert "which helped" in capsys.readouterr().out
    assert_same(load_file(out), dict(Recipe(source, format="nvfp4", calibration=calibration).stream()))
    reports = []
    for own, runs in ((calibration, True), (saved, False), (toy.calibration(seed=1, **SIZE), True), (None, True)):
        calls, recipe = [], Recipe(source, format="nvfp4", calibration=own)
        reports.append(
            load_into(toy.empty(**SIZE), recipe, storage="disk", progress=lambda *call, calls=calls: calls.append(call))
        )
        assert bool(calls) == runs
    assert reports[0] == reports[1] != reports[2]


def test_one_recorded_in_diffusers_layout_serves_comfyuis_fused_weights(tmp_path):
    model = diffusers_models.build("flux")
    with calibrate(model) as made:
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer(correlated(200, layer.in_features, 1))
    report = bake(Recipe(model.state_dict(), format="nvfp4", calibration=made), tmp_path / "flux.safetensors").report
    assert "which helped" in report and "cannot help" not in report


def test_one_for_another_model_or_with_nan_is_refused_by_name(tmp_path, calibration):
    def quantized(weights, own):
        return Recipe(weights, format="nvfp4", calibration=own).plan()

    saved = calibration.save(tmp_path / "mine.safetensors")
    with refused("mine.safetensors is for another model", "256x7", "32x7 here"):
        quantized(toy.weights(), saved)
    with refused("mine.safetensors is for another model", "other weights"):
        quantized({name: noise(*t.shape, seed=3) for name, t in WEIGHTS.items()}, saved)
    assert quantized(dict(Recipe(WEIGHTS, [LORA], "int8").stream()), saved)
    tensors, header = load_file(saved), Checkpoint(saved).metadata
    damaged = tensors | {"records.1.blocks": tensors["records.1.blocks"].index_fill(0, torch.tensor(2), torch.nan)}
    newer = {key: value.replace('"format_version": 1', '"format_version": 2') for key, value in header.items()}
    for own, metadata, cause in (
        (damaged, header, "NaN"),
        (tensors, newer, "Update Weightlift"),
        (WEIGHTS, None, "is not a calibration"),
        ({name: t for name, t in tensors.items() if "records.1." not in name}, header, "does not fit its tensors"),
    ):
        with refused("bad.safetensors", cause):
            Calibration.load(files.save(tmp_path / "bad.safetensors", own, metadata))
    with refused(NAME, "NaN or infinite inputs"):
        recorded(one_layer(4, 4), torch.full((3, 4), torch.nan))
    with refused("is empty"):
        quantized(WEIGHTS, Calibration())
