"""int8 convrot, nvfp4, w4a8 and w6a8, judged by comfy-kitchen and by float64."""

import re
import subprocess
import sys

import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support import answers, diffusers_models, files, kitchen, toy
from support.answers import refused
from weightlift import Recipe, bake, load_into, offload_blocks
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.lora import merge

SIZE = {"width": 256, "depth": 1}
NAME, LAYER = "blocks.0.up.weight", "blocks.0.up"
WEIGHTS = toy.weights(**SIZE)
ONE = {NAME: WEIGHTS[NAME]}


def lora_of(size, shape=(1024, 256)):
    return samples.random_lora({NAME: shape}, [LAYER], 16, 1, None, size)


def streamed(*arguments, **options):
    return dict(Recipe(*arguments, **options).stream())


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setattr(merge, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(merge, "_CHUNK_ROWS", 400)


@pytest.mark.parametrize("format", kitchen.FORMATS)
def test_a_merged_weight_is_rounded_as_the_library_rounds_it(tmp_path, format):
    lora = lora_of(0.3)
    baked = bake(Recipe(ONE, [lora], format), tmp_path / "out.safetensors")
    stored, exact = load_file(baked.files[0]), answers.merged(ONE, (lora, 1.0))
    theirs = kitchen.encoded(exact, format, [NAME])
    assert {k: (t.shape, t.dtype) for k, t in stored.items() if "weight" in k} == {
        k: (t.shape, t.dtype) for k, t in theirs.items() if "weight" in k
    }
    assert (stored[NAME] == theirs[NAME]).float().mean() > 0.999
    found, expected = (answers.decibels(kitchen.decoded(own)[NAME], exact[NAME]) for own in (stored, theirs))
    assert found > expected - 0.001
    assert float(re.search(r"error (.*)% on average", baked.report)[1]) == pytest.approx(
        100 / 10 ** (found / 20), 0.035
    )


@pytest.mark.parametrize("format", kitchen.FORMATS)
@pytest.mark.parametrize("fast", [False, True])
def test_the_formats_of_the_int8_kernel_always_run_on_it(format, fast):
    options = kitchen.options_of(streamed(ONE, format=format, fast_matmul=fast), NAME)
    assert options.get("full_precision_matrix_mult", False) == (format == "nvfp4" and not fast)


@pytest.mark.parametrize("variant", kitchen.VARIANTS)
def test_the_librarys_files_are_copied_and_run(variant):
    tensors, model, lora = kitchen.encoded(WEIGHTS, variant, [NAME]), toy.empty(**SIZE), lora_of(0.1)
    tensors[f"{LAYER}.input_scale"] = torch.tensor(0.5)
    answers.assert_same(*({k: t for k, t in own.items() if "comfy" not in k} for own in (streamed(tensors), tensors)))
    assert "computed at each step" in load_into(model, Recipe(tensors, [lora]))
    expected = toy.holding(
        {k: t.float() for k, t in answers.merged(kitchen.decoded(tensors), (lora, 1.0)).items()}, **SIZE
    )
    assert answers.error(model(toy.inputs()), expected(toy.inputs())) < 1e-5
    assert model.blocks[0].up.weight.nbytes == tensors[NAME].nbytes
    answers.assert_close(
        kitchen.decoded(model.blocks[0].up.state_dict(prefix=f"{LAYER}.")),
        {name: kitchen.decoded(tensors)[name] for name in (NAME, f"{LAYER}.bias")},
    )


@pytest.mark.parametrize("format", kitchen.FORMATS)
def test_load_into_quantizes_and_the_offloader_streams_it(format):
    model, recipe = toy.empty(**SIZE), Recipe(WEIGHTS, [toy.lora(**SIZE)], format)
    load_into(model, recipe, storage="disk")
    expected, found = toy.holding(kitchen.decoded(dict(recipe.stream())), **SIZE)(toy.inputs()), model(toy.inputs())
    assert answers.error(found, expected) < 1e-5
    offload_blocks(model, "cpu", resident_blocks=0, source="disk")
    assert torch.equal(model(toy.inputs()), found)


@pytest.mark.parametrize("variant", kitchen.VARIANTS)
@pytest.mark.parametrize("size", [pytest.param(0.002, marks=pytest.mark.slow), 0.05, 1.0])
def test_a_lora_is_merged_in_without_bias_or_a_whole_second_rounding(variant, size):
    shape = (2048, 1024) if size < 0.01 else (512, 256)  # enough values for the weak one to show through the noise
    weight = samples.random_weights({NAME: shape})
    tensors, lora = kitchen.encoded(weight, variant, [NAME]), lora_of(size, shape)
    base, merged = kitchen.decoded(tensors), streamed(tensors, [lora])
    found, expected = kitchen.decoded(merged)[NAME], answers.merged(base, (lora, 1.0))[NAME]
    assert answers.surviving_share(found, base[NAME], expected) == pytest.approx(1, abs=0.03)
    first_rounding = answers.error(base[NAME], weight[NAME])
    assert answers.error(found, expected) < first_rounding * (1 if size == 0.002 else 2)
    assert {k: t.shape for k, t in merged.items() if "weight" in k} == {
        k: t.shape for k, t in tensors.items() if "weight" in k
    }


def test_a_lora_goes_into_a_smoothed_layer_at_its_own_scale():
    smoothing, lora = torch.logspace(-1, 1, 256), lora_of(0.5)
    tensors = kitchen.encoded({NAME: ONE[NAME] / smoothing}, "nvfp4", [NAME])
    tensors |= {f"{LAYER}.pre_quant_scale": smoothing, f"{LAYER}.input_scale": torch.tensor(0.25)}
    base, merged = kitchen.decoded(tensors), streamed(tensors, [lora])
    expected = answers.merged(base, (lora, 1.0))[NAME]
    assert answers.surviving_share(kitchen.decoded(merged)[NAME], base[NAME], expected) == pytest.approx(1, abs=0.03)
    assert merged[f"{LAYER}.input_scale"] == 0.25


@pytest.mark.parametrize("variant", ["nvfp4", "int8_convrot"])
def test_a_bank_of_experts_stays_quantized_and_takes_a_change(variant):
    experts = [kitchen.encoded({NAME: weight}, variant, [NAME]) for weight in ONE[NAME].chunk(4)]
    bank = {name: torch.stack([expert[name] for expert in experts]) for name in experts[0]}
    bank[f"{LAYER}.comfy_quant"] = kitchen.marker(**kitchen.VARIANTS[variant][2], num_experts=4)
    answers.assert_same(streamed(bank), bank)
    base = torch.stack([kitchen.decoded(expert)[NAME] for expert in experts])
    change = 0.01 * torch.randn(base.shape, generator=torch.Generator().manual_seed(0))
    merged = streamed(bank, [{f"diffusion_model.{LAYER}.diff": change}])
    assert kitchen.options_of(merged, NAME)["num_experts"] == 4
    apart = [{name: t[number] if "weight" in name else t for name, t in merged.items()} for number in range(4)]
    found = torch.stack([kitchen.decoded(expert)[NAME] for expert in apart])
    assert answers.surviving_share(found, base, base + change) == pytest.approx(1, abs=0.03)


def test_a_rotated_embedding_is_dequantized_for_a_torch_module():
    tensors = kitchen.encoded({"0.weight": ONE[NAME]}, "int8_convrot", ["0.weight"])
    model = torch.nn.Sequential(torch.nn.Embedding(1024, 256, device="meta"))
    load_into(model, Recipe(tensors, dtype=torch.float32))
    assert answers.error(model[0].weight, kitchen.decoded(tensors)["0.weight"]) < 1e-6


@pytest.mark.parametrize(
    ("format", "columns", "becomes", "marked", "least"),
    [
        ("int8_convrot", 576, "int8_convrot in groups of 64", {"convrot": True, "convrot_groupsize": 64}, 40),
        ("int8_convrot", 40, "int8:", {"format": "int8_tensorwise"}, 40),
        ("w4a8", 576, "int8_convrot in groups of 64", {"convrot": True, "convrot_groupsize": 64}, 40),
        ("w6a8", 576, "int8_convrot in groups of 64", {"convrot": True, "convrot_groupsize": 64}, 40),
        ("w4a8", 24576, "int8_convrot:", {"convrot": True, "convrot_groupsize": 256}, 40),
        ("w4a8", 40, "int8:", {"format": "int8_tensorwise"}, 40),
        ("nvfp4", 40, "fp8_e4m3fn", {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}, 31),
    ],
)
def test_a_width_that_does_not_fit_takes_the_nearest_format(tmp_path, format, columns, becomes, marked, least):
    weights = samples.random_weights({NAME: (64, columns), "blocks.0.down.weight": (64, 256)})
    baked = bake(Recipe(weights, format=format), tmp_path / "out.safetensors")
    stored = load_file(baked.files[0])
    assert f"1 layer to {becomes}" in baked.report
    assert kitchen.options_of(stored, NAME).items() >= marked.items()
    assert answers.decibels(kitchen.decoded(stored)[NAME], weights[NAME]) > least


@pytest.mark.parametrize("format", ["int8", "int8_convrot"])
def test_rows_that_the_int8_kernel_throws_on_stay_in_full_precision(format):
    weights = samples.random_weights({NAME: (18, 256)})
    answers.assert_same(streamed(weights, format=format), weights)


@pytest.mark.parametrize("variant", kitchen.NOT_ON_A_GPU)
def test_a_rotation_that_no_gpu_takes_is_baked_as_the_same_weight_in_int8(tmp_path, variant):
    weights, lora = samples.random_weights({NAME: (1000, 576)}), lora_of(0.1, (1000, 576))
    tensors = kitchen.encoded(weights, variant, [NAME])
    baked = bake(Recipe(files.save(tmp_path / "old.safetensors", tensors)), tmp_path / "new.safetensors")
    stored, base = load_file(baked.files[0]), kitchen.decoded(tensors)
    assert "in groups of 64, which a GPU cannot run: now int8_convrot" in baked.report
    assert kitchen.options_of(stored, NAME) == {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
    assert torch.equal(kitchen.decoded(stored)[NAME], base[NAME])
    merged, expected = streamed(tensors, [lora]), answers.merged(base, (lora, 1.0))[NAME]
    assert kitchen.options_of(merged, NAME)["format"] == "int8_tensorwise"
    assert answers.error(kitchen.decoded(merged)[NAME], expected) < 0.015
    scales = torch.full_like(tensors[f"{NAME}_s_rel"], torch.nan)
    with refused("nan.safetensors", NAME, "NaN"):
        streamed(files.save(tmp_path / "nan.safetensors", tensors | {f"{NAME}_s_rel": scales}))


def test_a_torch_module_keeps_such_a_rotation_in_4_bits():
    tensors, model = kitchen.encoded(WEIGHTS, "w4a8, rotated in 64s", [NAME]), toy.empty(**SIZE)
    load_into(model, Recipe(tensors))
    assert model.blocks[0].up.weight.nbytes == tensors[NAME].nbytes


def test_q_k_and_v_in_such_a_rotation_are_fused_in_int8():
    parts, name = [f"transformer_blocks.0.attn.to_{x}.weight" for x in "qkv"], "double_blocks.0.img_attn.qkv.weight"
    apart = kitchen.encoded(diffusers_models.build("flux").state_dict(), "w4a8, rotated in 64s", parts)
    fused, expected = streamed(apart, layout="comfy"), torch.cat([kitchen.decoded(apart)[part] for part in parts])
    assert kitchen.options_of(fused, name)["format"] == "int8_tensorwise"
    assert answers.error(kitchen.decoded(fused)[name], expected) < 0.01


@pytest.mark.parametrize("stored", ["int8_convrot", "fp8", "unscaled", "w6a8"])
def test_a_smaller_format_rounds_again_and_says_so(tmp_path, stored):
    plain = {"fp8": streamed(ONE, format="fp8_e4m3fn"), "unscaled": {NAME: ONE[NAME].to(torch.float8_e4m3fn)}}
    tensors, lora = plain.get(stored) or kitchen.encoded(ONE, stored, [NAME]), lora_of(0.05)
    baked = bake(Recipe(tensors, [lora], "w4a8"), tmp_path / "out.safetensors")
    assert "1 layer already quantized: this is their second rounding" in baked.report
    base, found = kitchen.decoded(tensors), kitchen.decoded(load_file(baked.files[0]))[NAME]
    expected = answers.merged(base, (lora, 1.0))[NAME]
    assert 22.5 < answers.decibels(found, expected) < 23.5
    assert answers.surviving_share(found, base[NAME], expected) == pytest.approx(1, abs=0.03)
    answers.assert_same(streamed(baked.files[0], format="int8_convrot"), load_file(baked.files[0]))
    kept = streamed(tensors, format="w4a8", max_error=5)
    answers.assert_same({NAME: kept[NAME]}, {NAME: tensors[NAME]})


@pytest.mark.parametrize(("format", "least"), [("fp8_e4m3fn", 30), ("int8", 90), ("int8_convrot", 90), ("nvfp4", 25)])
def test_fusing_quantized_q_k_and_v_keeps_their_format(format, least):
    apart = streamed(diffusers_models.build("flux").state_dict(), format=format)
    fused, name = streamed(apart, layout="comfy"), "double_blocks.0.img_attn.qkv.weight"
    parts = [f"transformer_blocks.0.attn.to_{x}.weight" for x in "qkv"]
    assert fused[name].nbytes == sum(apart[part].nbytes for part in parts)
    assert kitchen.options_of(fused, name) == kitchen.options_of(apart, parts[0])
    expected = torch.cat([kitchen.decoded(apart)[part] for part in parts])
    assert answers.decibels(kitchen.decoded(fused)[name], expected) > least


def test_a_lora_on_a_layer_that_is_split_off_runs_as_a_sidecar():
    fused = streamed(diffusers_models.build("flux").state_dict(), format="int8_convrot", layout="comfy")
    layer, model, x = "transformer_blocks.0.attn.to_k", diffusers_models.empty("flux"), torch.eye(128)
    lora = samples.random_lora({f"{layer}.weight": (128, 128)}, [layer], 4, 0, None, 0.002)
    load_into(model, Recipe(fused, [lora]))
    base = {f"{layer}.weight": kitchen.decoded(fused)["double_blocks.0.img_attn.qkv.weight"][128:256]}
    found = model.get_submodule(layer)(x) - model.get_submodule(layer).bias
    assert answers.error(found.T, answers.merged(base, (lora, 1.0))[f"{layer}.weight"]) < 1e-5


@pytest.mark.parametrize("variant", [*kitchen.FORMATS, "convrot_w4a4"])
def test_a_damaged_layer_is_refused_by_name(tmp_path, variant):
    tensors = kitchen.encoded(ONE, variant, [NAME])
    scale = max((name for name in tensors if name.startswith(f"{NAME}_")), key=lambda name: tensors[name].numel())
    with refused("short.safetensors", NAME, "does not fit"):
        Recipe(files.save(tmp_path / "short.safetensors", tensors | {scale: tensors[scale][:5]})).plan()
    with refused(f"{scale} is missing"):
        Recipe({name: tensor for name, tensor in tensors.items() if name != scale}).plan()
    path = files.save(tmp_path / "nan.safetensors", tensors | {scale: torch.full_like(tensors[scale], torch.nan)})
    with refused("nan.safetensors", NAME, "NaN"):
        streamed(path, [lora_of(0.1)])


@pytest.mark.parametrize("format", kitchen.FORMATS)
def test_zeros_stay_zeros_and_take_a_lora(format):
    tensors, lora = streamed({NAME: torch.zeros(1024, 256)}, format=format), lora_of(0.1)
    assert kitchen.decoded(tensors)[NAME].abs().max() < 1e-6
    expected = answers.merged({NAME: torch.zeros(1024, 256)}, (lora, 1.0))[NAME]
    assert answers.error(kitchen.decoded(streamed(tensors, [lora]))[NAME], expected) < 0.2
    with refused(NAME, "NaN"):
        streamed({NAME: torch.full((16, 256), torch.nan)}, format=format)


@pytest.mark.parametrize("format", kitchen.FORMATS)
@pytest.mark.parametrize("size", [1e-4, 1e15])
def test_tiny_and_huge_weights(format, size):
    weight = ONE[NAME][:64] * size
    assert answers.error(kitchen.decoded(streamed({NAME: weight}, format=format))[NAME], weight) < 0.1


@settings(max_examples=40)
@given(
    rows=st.integers(1, 40),
    format=st.sampled_from(kitchen.FORMATS),
    stored=st.booleans(),
    cut=st.one_of(st.floats(0, 1), st.sampled_from([0.002, 0.998])),
)
def test_any_share_of_rows_has_the_bits_of_the_whole(rows, format, stored, cut):
    shape = (16 * rows, 256)
    weights, amaxes, row = samples.random_weights({NAME: shape}), [], round(cut * 16 * rows)
    source = kitchen.encoded(weights, format, [NAME]) if stored else weights
    (task,) = Recipe(source, [lora_of(0.1, shape)], format).plan().tasks
    whole = next(Executor("cpu", lambda amax: amaxes.append(amax) or amax).run([task])).parts
    for share in ((0, row), (row, shape[0])):
        own = next(Executor("cpu", lambda _: amaxes[0]).run([task], rows=lambda _, share=share: share)).parts
        answers.assert_same(own, task.codec.rows(whole, slice(*share)))


WITHOUT_THE_LIBRARY = """
import sys
sys.modules["comfy_kitchen"] = None
from weightlift.__main__ import main
print([main(arguments.split()) for arguments in (
    "bake plain.safetensors --format w4a8 -o a.safetensors",
    "bake packed.safetensors --lora lora.safetensors -o b.safetensors",
    "bake packed.safetensors -o copied.safetensors",
    "bake plain.safetensors --format int8 -o int8.safetensors",
    "inspect packed.safetensors",
)])
"""


def test_without_the_library_only_its_formats_are_refused(tmp_path, child_env):
    for name, tensors in (("plain", ONE), ("packed", kitchen.encoded(ONE, "nvfp4", [NAME])), ("lora", lora_of(0.1))):
        files.save(tmp_path / f"{name}.safetensors", tensors)
    command = [sys.executable, "-c", WITHOUT_THE_LIBRARY]
    done = subprocess.run(command, cwd=tmp_path, env=child_env, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[1, 1, 0, 0, 0]", done.stderr
    assert "plain.safetensors: writing w4a8 needs comfy-kitchen, which is not installed. Run: pip" in done.stderr
    assert "packed.safetensors is stored as nvfp4, and reading that needs comfy-kitchen" in done.stderr
