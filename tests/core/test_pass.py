"""The one pass, against float64."""

import shutil
from functools import partial

import comfy_kitchen
import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from support import answers, kitchen, toy
from support.answers import refused
from weightlift import Checkpoint, Recipe
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.lora import merge
from weightlift.loaders.quant import CODECS, e4m3

NAME = "blocks.0.fc.weight"


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(merge, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(merge, "_CHUNK_ROWS", 32)


CASES = {
    "shape": st.tuples(st.integers(1, 150), st.integers(1, 70)),
    "loras": st.lists(
        st.tuples(st.integers(1, 6), st.floats(-2, 2, width=16), st.sampled_from([None, 1.0])), max_size=4
    ),
    "dtype": st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
}


def case(shape, loras, dtype):
    weights = samples.random_weights({NAME: shape}, dtype)
    made = [
        (samples.random_lora({NAME: shape}, ["blocks.0.fc"], rank, n, alpha), strength)
        for n, (rank, strength, alpha) in enumerate(loras)
    ]
    return weights, made, answers.merged(weights, *made)[NAME]


@given(**CASES)
def test_merged_weights_are_rounded_once(small_chunks, shape, loras, dtype):
    weights, made, exact = case(shape, loras, dtype)
    found = dict(Recipe(weights, made).stream())[NAME]
    assert found.dtype == dtype
    assert ((found - exact).abs() <= (exact.to(dtype) - exact).abs() + 1e-6).all()


@given(**CASES, format=st.sampled_from(["fp8_e4m3fn", "fp8_e5m2", "int8"]))
def test_quantized_weights_are_the_nearest_to_the_float64_merge(small_chunks, shape, loras, dtype, format):
    shape = tuple(length + -length % 4 for length in shape) if format == "int8" else shape
    weights, made, exact = case(shape, loras, dtype)
    found = dict(Recipe(weights, made, format).stream())
    stored, scale = found[NAME].dtype, found[f"{NAME}_scale"]
    assert scale.dtype == torch.float32
    amax = exact.abs().amax(1, keepdim=True) / 127 if format == "int8" else exact.abs().max() / torch.finfo(stored).max
    assert scale.shape == amax.shape
    assert torch.allclose(scale.double(), amax, atol=1e-8, rtol=1e-4)
    nearest = (exact / scale).round() if format == "int8" else (exact / scale).to(stored).double()
    assert ((answers.dequantized(found)[NAME] - exact).abs() <= (nearest * scale - exact).abs() + 2e-6).all()


@given(**CASES, format=st.sampled_from([None, *CODECS]), cut=st.floats(0, 1))
def test_any_share_of_rows_has_the_same_bits_as_the_whole(small_chunks, shape, loras, dtype, format, cut):
    shape = (32 * (shape[0] % 4 + 1), 64) if format == "mxfp8" else shape
    shape = tuple(length + -length % 4 for length in shape) if format == "int8" else shape
    weights, made, _ = case(shape, loras, dtype)
    (task,), amaxes = Recipe(weights, made, format).plan().tasks, []
    whole, row = next(Executor("cpu", lambda amax: amaxes.append(amax) or amax).run([task])), round(cut * shape[0])
    parts = [
        next(Executor("cpu", lambda _: amaxes[0]).run([task], rows=lambda _, own=own: own))
        for own in ((0, row), (row, shape[0]))
    ]
    assert torch.equal(
        torch.cat([part.parts["weight"].view(torch.uint8) for part in parts if part.parts["weight"].numel()]),
        whole.parts["weight"].view(torch.uint8),
    )


@pytest.mark.parametrize("format", [format for format in CODECS if format not in kitchen.FORMATS])
def test_zero_tiny_and_huge_weights(format):
    for size in (0.0, 1e-30, 1e30):
        weight = torch.randn(32, 64) * size
        stored = dict(Recipe({NAME: weight}, format=format).stream())
        if format == "mxfp8":
            scales = stored[f"{NAME}_scale"].view(torch.float8_e8m0fnu)
            found = comfy_kitchen.dequantize_mxfp8(stored[NAME], scales, torch.float32)
        else:
            found = answers.dequantized(stored)[NAME]
        assert answers.error(found, weight) < 0.06


@pytest.mark.parametrize("threads", [1, 2])
def test_the_vector_cast_agrees_with_torchs_but_for_ties(monkeypatch, request, threads):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    monkeypatch.setattr(e4m3, "_TILE", 1001)
    grid = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (grid[1:] + grid[:-1]) / 2
    # Under the smallest normal, half precision rounds first, by at most 1/256 of a step.
    nearby = torch.where(ties < 2**-6, 2**-16, ties * 2**-22)
    spread = 2 ** (torch.rand(50_001, generator=torch.manual_seed(0)) * 14.8 - 6)
    values = torch.cat([grid, ties - nearby, ties + nearby, spread, torch.tensor([448.0001, 1e-30])])
    for signed, expected in ((values, values), (-values, -values), (ties, grid[1:])):
        found = torch.empty_like(signed, dtype=torch.float8_e4m3fn)
        e4m3.scale_into(signed / 4, 4.0, found)
        assert torch.equal(found.view(torch.uint8), expected.to(found.dtype).view(torch.uint8))


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("with_nan", [None, 0x7F, 0xFF])
def test_the_vector_upcast_agrees_with_torchs_on_every_code(monkeypatch, request, threads, with_nan):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    monkeypatch.setattr(e4m3, "_TILE", 101)
    codes = [code for code in range(256) if code & 0x7F != 0x7F] + [with_nan] * bool(with_nan)
    data = torch.tensor(codes, dtype=torch.uint8).view(torch.float8_e4m3fn)
    found = e4m3.upcast_into(data, torch.empty(len(codes)))
    assert torch.equal(found.view(torch.int32), data.float().view(torch.int32))


def test_values_that_cannot_be_kept_are_refused():
    for value in (torch.nan, torch.inf):
        with refused(NAME, "NaN or infinite values in the file"):
            dict(Recipe({NAME: torch.full((2, 2), value)}, format="fp8_e5m2").stream())
    with refused(NAME, "too large for float16"):
        dict(Recipe({NAME: torch.full((2, 2), 1e6)}, dtype=torch.float16).stream())


@pytest.mark.parametrize("asked", ["fp8_e4m3fn", "int8"])
@pytest.mark.parametrize("format", ["fp8_e4m3fn", "fp8_e5m2", "int8", "unscaled"])
def test_a_weak_lora_survives_being_folded_into_quantized_weights(format, asked):
    weights = samples.random_weights({NAME: (1024, 1024)})
    stored = (
        {NAME: weights[NAME].to(torch.float8_e4m3fn)}
        if format == "unscaled"
        else dict(Recipe(weights, format=format).stream())
    )
    lora = samples.random_lora({NAME: (1024, 1024)}, ["blocks.0.fc"], 16, 0, size=0.005)
    recipe, base = Recipe(stored, [lora], asked), answers.dequantized(stored)
    found = dict(recipe.stream())
    assert found[NAME].dtype == (torch.int8 if asked == "int8" else stored[NAME].dtype)
    share = answers.surviving_share(
        answers.dequantized(found)[NAME], base[NAME], answers.merged(base, (lora, 1.0))[NAME]
    )
    assert share == pytest.approx(1, abs=0.05)
    notes, converted = " ".join(recipe.plan().notes), found[NAME].dtype != stored[NAME].dtype
    assert "already quantized" in notes
    assert ("second rounding, and" if converted else "merged into quantized weights") in notes
    answers.assert_same(dict(recipe.stream()), found)


def test_progress_reaches_the_total_and_cancels():
    calls = []
    dict(Recipe(toy.weights(), [toy.lora()]).stream(lambda *call: calls.append(call)))
    assert calls == sorted(calls)
    assert calls[-1] == (sum(tensor.nbytes for tensor in toy.weights().values()),) * 2
    stream = Recipe(toy.weights()).stream(lambda done, _: 1 / (not done))
    next(stream)
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_trained_weights_are_read_exactly_and_keep_31_decibels(flan_t5, tmp_path):
    from transformers import T5ForConditionalGeneration

    T5ForConditionalGeneration.from_pretrained(flan_t5).save_pretrained(tmp_path, max_shard_size="200MB")
    theirs = {name: tensor for path in tmp_path.glob("*.safetensors") for name, tensor in load_file(path).items()}
    checkpoint = Checkpoint(tmp_path)
    assert len(checkpoint.files) >= 4
    answers.assert_same(checkpoint, theirs)
    means = {}
    for format in ("fp8_e4m3fn", "int8"):
        found = dict(Recipe(checkpoint, format=format, include=".block.").stream())
        layers = [name for name in theirs if f"{name}_scale" in found]
        assert len(layers) == 12 * 7 + 12 * 11
        means[format] = sum(answers.decibels(found[n].double() * found[f"{n}_scale"], theirs[n]) for n in layers) / len(
            layers
        )
    assert means["fp8_e4m3fn"] >= 31
    assert means["int8"] >= means["fp8_e4m3fn"] + 9.5
    del theirs, checkpoint, found  # Windows deletes no file that is mapped
    shutil.rmtree(tmp_path)
