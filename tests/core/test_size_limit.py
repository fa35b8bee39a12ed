"""`size_gb`, and the sizes that `inspect` foretells."""

import json
import re

import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support import answers, files, kitchen, toy
from support.answers import refused
from weightlift import Recipe, WeightliftError, bake, load_into
from weightlift.__main__ import main
from weightlift.loaders.checkpoint.lazy import HeldTensor
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.quant import CODECS

NAMES = [f"blocks.{number}.fc.weight" for number in range(8)]
WEIGHTS = samples.random_weights(dict.fromkeys([*NAMES, "head.weight"], (256, 256)), torch.bfloat16)


def bits(tensors):
    return [tensors[name].nbytes * 8 // 256**2 for name in NAMES]


@settings(max_examples=20)
@given(size=st.integers(700_000, 1_300_000), format=st.sampled_from(["w4a8", "nvfp4", "w6a8", "fp8_e4m3fn"]))
def test_the_file_fills_the_size_and_never_passes_it(tmp_path_factory, size, format):
    (path,) = bake(Recipe(WEIGHTS, format=format, size_gb=size / 1e9), tmp_path_factory.mktemp("size") / "m.sft").files
    assert path.stat().st_size <= size
    assert size - path.stat().st_size < 75_000 or bits(load_file(path)) == [16] * 8


def test_layers_rise_to_8_bits_before_any_to_16_and_the_error_falls():
    results = [dict(Recipe(WEIGHTS, format="w4a8", size_gb=size / 1e3).stream()) for size in (0.45, 0.56, 0.68, 0.82)]
    assert [sorted(set(bits(tensors))) for tensors in results] == [[4], [4, 8], [8], [8, 16]]
    errors = [sum(answers.error(kitchen.decoded(own)[name], WEIGHTS[name]) for name in NAMES) for own in results]
    assert errors == sorted(errors, reverse=True)


def test_without_probes_the_smallest_rise_first_spread_over_the_blocks_and_no_weight_is_read(monkeypatch):
    small = samples.random_weights({f"blocks.{n}.k.weight": (64, 256) for n in range(8)}, torch.bfloat16)
    recipe = Recipe(WEIGHTS | small, format="w4a8", size_gb=0.0007)
    found = dict(recipe.stream())
    assert {found[name].nbytes for name in small} == {64 * 256}
    assert [bits(found)[half : half + 4].count(8) for half in (0, 4)] == [2, 2]
    monkeypatch.setattr(HeldTensor, "read_rows", None)
    assert Executor("cpu").measured(recipe.plan()).size_limit is None


def test_a_size_that_cannot_be_met_is_refused_with_the_least(tmp_path):
    path = files.save(tmp_path / "big.safetensors", WEIGHTS, {"thumbnail": "x" * 20_000})
    with pytest.raises(WeightliftError, match=r"big\.safetensors: size_gb is 0\.0001") as error:
        bake(Recipe(path, format="nvfp4", size_gb=0.0001), tmp_path / "out.safetensors")
    least = float(re.search(r"at least ([\d.]+\d)", str(error.value))[1])
    (out,) = bake(Recipe(path, format="nvfp4", size_gb=least), tmp_path / "out.safetensors").files
    assert 0.97 * least < out.stat().st_size / 1e9 <= least
    with refused("auto has no card to ask", "--size-gb"):
        Recipe(path, format="auto").plan()
    for bad in (-1, float("nan"), float("inf"), "8"):
        with refused("size_gb is"):
            Recipe(path, size_gb=bad)


def test_a_quantized_model_keeps_what_the_size_allows_as_it_is_stored():
    stored = kitchen.encoded(WEIGHTS, "int8_convrot", NAMES)
    found = dict(Recipe(stored, format="w4a8", size_gb=0.00056).stream())
    kept = [name for name, own in zip(NAMES, bits(found), strict=True) if own == 8]
    assert 0 < len(kept) < 8
    answers.assert_same(*({name: tensors[name] for name in kept} for tensors in (found, stored)))


@pytest.mark.parametrize(("size", "expected"), [(0.5, [4, 8]), (0.68, [8]), (0.82, [8, 16]), (9, [16])])
def test_a_size_alone_gives_the_most_exact_mix_that_the_oldest_comfyui_reads(tmp_path, capsys, size, expected):
    source, out = files.save(tmp_path / "in.safetensors", WEIGHTS), tmp_path / "out.safetensors"
    assert main(["bake", str(source), "--size-gb", str(size / 1e3), "-o", str(out)]) == 0
    found = load_file(out)
    assert sorted(set(bits(found))) == expected
    assert out.stat().st_size <= size * 1e6
    formats = {kitchen.options_of(found, name)["format"] for name in NAMES if f"{name}_scale" in found}
    assert formats <= {"nvfp4", "int8_tensorwise"}
    assert "the most exact mix within size_gb" in capsys.readouterr().out
    again = bake(Recipe(source, format="auto", size_gb=size / 1e3), tmp_path / "again.safetensors").files[0]
    assert again.read_bytes() == out.read_bytes()


def test_the_error_limit_is_met_first_and_then_the_size():
    weights = WEIGHTS | {NAMES[5]: WEIGHTS[NAMES[5]].index_fill(1, torch.tensor(0), 2.0)}
    assert bits(dict(Recipe(weights, format="int8", max_error=2, size_gb=0.00075).stream())).count(16) == 1
    with refused("need at least"):
        Recipe(weights, format="int8", max_error=2, size_gb=0.0007).stream()


def test_load_into_keeps_to_it():
    size = {"width": 256, "depth": 2}
    model = toy.empty(**size)
    report = load_into(model, Recipe(toy.weights(**size), format="w4a8", size_gb=0.002))
    assert "size_gb left room for 7 layers in 16 bits, 1 layer in 8 bits;" in report
    assert 1.8e6 < sum(tensor.nbytes for tensor in model.state_dict().values()) <= 2.0e6


def test_inspect_foretells_each_formats_size(tmp_path, capsys):
    path = files.save(tmp_path / "toy.safetensors", toy.weights(torch.bfloat16, width=256, depth=1))
    assert main(["inspect", str(path), "--json"]) == 0
    foretold = json.loads(capsys.readouterr().out)["bytes_by_format"]
    made = {format: Recipe(path, format=format).stream() for format in CODECS}
    assert foretold == {format: sum(t.nbytes for k, t in own if "comfy_quant" not in k) for format, own in made.items()}
    assert main(["bake", str(path), "--format", "w4a8", "--size-gb", "0.0009", "-o", str(tmp_path / "o.sft")]) == 0
    assert 0.8e6 < (tmp_path / "o.sft").stat().st_size <= 0.9e6


def test_an_fp32_module_runs_with_layers_raised_to_16_bits(tmp_path):
    size = {"width": 256, "depth": 2}
    recipe = Recipe(toy.weights(**size), format="int8", size_gb=0.0032)
    expected = toy.holding(toy.weights(**size), **size)(toy.inputs())
    for source in (
        recipe,
        Recipe(toy.weights(**size), format="int8", size_gb=1),
        *bake(recipe, tmp_path / "baked.safetensors").files,
    ):
        load_into(model := toy.empty(**size), source)
        assert {torch.bfloat16, torch.float32} <= {parameter.dtype for parameter in model.parameters()}
        assert answers.error(model(toy.inputs()), expected) < 0.02
