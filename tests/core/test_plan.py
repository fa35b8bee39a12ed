"""What the planner decides, as every way into the library shows it."""

import json

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, diffusers_models, files, toy
from support.answers import refused
from weightlift import Recipe, bake, load_broadcast, load_into
from weightlift.__main__ import main

WEIGHTS = toy.weights()


def baked(recipe, folder):
    return load_file(bake(recipe, folder / "out.safetensors", overwrite=True).files[0])


def test_each_action():
    tensors = dict(Recipe(WEIGHTS, format="int8", quantize_include="blocks.0.up", quantize_exclude="_blocks").stream())
    recipe = Recipe(tensors, [toy.lora(part="side_blocks.1")], "fp8_e4m3fn", quantize_include="*.down")
    actions = {step.name: step.action for step in recipe.plan().steps}
    names = ("embed", "blocks.0.up", "side_blocks.1.up", "side_blocks.1.down", "blocks.2.down")
    assert [actions[f"{name}.weight"] for name in names] == ["view", "view", "merge", "quantize", "quantize"]
    assert {step.action for step in Recipe(WEIGHTS, dtype=torch.bfloat16).plan().steps} == {"cast"}


@pytest.mark.parametrize("stored", ["fp8_e4m3fn", "int8", "unscaled", None])
def test_a_lora_that_expands_an_input_layer_runs_through_load_into(stored):
    tensors = WEIGHTS | {"embed.weight": WEIGHTS["embed.weight"].to(torch.float8_e4m3fn)} if stored else WEIGHTS
    if stored in ("fp8_e4m3fn", "int8"):
        tensors = dict(Recipe(WEIGHTS, format=stored, quantize_include="embed").stream())
    generator = torch.manual_seed(0)
    up, down, x = (torch.randn(shape, generator=generator) for shape in ((32, 2), (2, 12), (50, 12)))
    lora = {"embed.lora_up.weight": up, "embed.lora_down.weight": down, "embed.reshape_weight": torch.tensor([32, 12])}
    model = toy.empty()
    load_into(model, Recipe(tensors, [(lora, 0.2)]))
    weight = (
        torch.nn.functional.pad(answers.dequantized(tensors)["embed.weight"], (0, 5))
        + 0.2 * up.double() @ down.double()
    )
    assert model.embed.in_features == 12
    assert answers.error(model.embed(x), x.double() @ weight.T + WEIGHTS["embed.bias"]) < (0.05 if stored else 1e-6)
    assert model(x).isfinite().all()


def test_a_lora_that_expands_a_weight_beyond_its_format_is_refused():
    tensors = dict(Recipe(WEIGHTS, format="mxfp8").stream())
    lora = {
        "lora_up.weight": torch.ones(128, 2),
        "lora_down.weight": torch.ones(2, 40),
        "reshape_weight": torch.ones(2),
    }
    with refused("blocks.0.up.weight is 128x40 with its LoRAs", "mxfp8"):
        Recipe(tensors, [{f"blocks.0.up.{name}": tensor for name, tensor in lora.items()}]).plan()


@pytest.mark.parametrize("doras", [1, 2])
def test_bake_merges_a_column_dora_on_to_qkv_of_a_model_that_never_fuses(tmp_path, doras):
    base = diffusers_models.build("wan").state_dict()
    expected, loras = torch.cat([base[f"blocks.1.attn1.to_{x}.weight"] for x in "qkv"]).double(), []
    for seed in range(doras):
        generator = torch.manual_seed(seed)
        up, down, lengths = (torch.rand(shape, generator=generator) for shape in ((288, 2), (2, 96), (1, 96)))
        parts = {"lora_B.weight": up, "lora_A.weight": down, "dora_scale": lengths}
        loras.append(({f"transformer.blocks.1.attn1.to_qkv.{name}": t for name, t in parts.items()}, 0.7))
        moved = expected + up.double() @ down.double()
        expected = expected.lerp(moved * lengths / moved.norm(dim=0), 0.7)
    found = baked(Recipe(base, loras, strict=True), tmp_path)
    assert answers.error(torch.cat([found[f"blocks.1.self_attn.{x}.weight"] for x in "qkv"]), expected) < 1e-6
    (only_k,) = dict(Recipe(base, loras, include="blocks.1.attn1.to_k.weight").stream()).values()
    assert answers.error(only_k, expected[96:192]) < 1e-6


@pytest.mark.parametrize("vae", ["vae.x", "first_stage_model.x"])
@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({}, "VAE CLIP"),
        ({"exclude": "vae"}, "CLIP"),
        ({"exclude": "text_encoder"}, "VAE"),
        ({"include": "blocks."}, ""),
    ],
)
def test_bake_and_stream_keep_the_same_parts_of_a_full_checkpoint(tmp_path, vae, filters, kept):
    parts = {"VAE": vae, "CLIP": "text_encoders.t5.x"}
    full = {f"model.diffusion_model.{name}": t for name, t in WEIGHTS.items()}
    recipe = Recipe(full | dict.fromkeys(parts.values(), torch.ones(3)), [toy.lora()], **filters)
    streamed, written = dict(recipe.stream()), baked(recipe, tmp_path)
    assert [part for part, name in parts.items() if name in written] == kept.split()
    answers.assert_same(streamed, {name.removeprefix("model.diffusion_model."): t for name, t in written.items()})
    answers.assert_same(load_broadcast(recipe), streamed)


def test_a_filter_excuses_only_the_missing_tensors_that_it_leaves_out():
    wan = diffusers_models.build("wan").state_dict()
    del wan["blocks.1.ffn.net.2.weight"]
    with refused("incomplete", "blocks.1.ffn.net.2.weight"):
        Recipe(wan, exclude="vae").plan()
    assert len(dict(Recipe(wan, include="blocks.0.").stream())) == sum("blocks.0." in name for name in wan)


@pytest.mark.parametrize("way", ["stream", "bake", "command", "load_into", "load_into on disk", "broadcast"])
def test_max_error_keeps_the_worst_layer_everywhere(tmp_path, way, capsys):
    weights, name = dict(WEIGHTS), "blocks.2.up.weight"
    weights[name] = weights[name].clone()
    weights[name][1::4, 0] = 5.0  # rows that a sample would miss
    source = files.save(tmp_path / "toy.safetensors", weights)
    recipe, model, report = Recipe(source, format="int8", max_error=0.9), toy.empty(), None
    if way in ("stream", "broadcast"):
        found = dict(recipe.stream()) if way == "stream" else load_broadcast(recipe)
    elif way.startswith("load_into"):
        report, found = load_into(model, recipe, storage="disk" if "disk" in way else "ram"), model.state_dict()
    else:
        out = tmp_path / "out.safetensors"
        if way == "command":
            assert main(["bake", str(source), "--format", "int8", "--max-error", "0.9", "-o", str(out)]) == 0
        report = bake(recipe, out).report if way == "bake" else capsys.readouterr().out
        found = load_file(out)
        assert main(["inspect", str(out), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["recipe"]["max_error"] == 0.9
    assert torch.equal(found[name], weights[name])
    quantized = [key.removesuffix("_scale") for key in found if key.endswith("weight_scale")]
    suited = [f"{module}.weight" for module in samples.block_linears(toy.shapes()) if "single" not in module]
    assert sorted([name, *quantized]) == sorted(suited)  # the single blocks' widths are odd, which int8 does not take
    assert all(answers.error(answers.dequantized(found)[key], weights[key]) <= 0.009 for key in quantized)
    assert report is None or f"1 layer over 0.9% error, left in full precision: {name}" in report


@pytest.mark.parametrize("value", [-1, float("nan"), "3"])
def test_a_max_error_that_is_no_percentage_is_refused(value):
    with refused("max_error", "percentage"):
        Recipe(WEIGHTS, format="int8", max_error=value)
