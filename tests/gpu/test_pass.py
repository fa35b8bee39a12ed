"""The pass on a GPU: the CPU's result, with the copies overlapped and the memory bounded."""

import threading

import pytest
import samples
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support import answers, disk, files, gpu, toy
from support.simulated_gpu import card
from weightlift import Recipe, bake
from weightlift.loaders.execute import gpu as driver
from weightlift.loaders.execute import staging
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.lora import merge
from weightlift.loaders.quant import CODECS

pytestmark = pytest.mark.vram("dynamic")  # it does not involve ComfyUI
SIZE = {"width": 256, "depth": 2}
NAME = "blocks.0.fc.weight"
WITHOUT_WAITS = ("int8_convrot", "nvfp4", "w4a8")  # for 6 bits, comfy-kitchen uploads a constant at each call


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Several chunks and pieces to a weight, and a ring that wraps around."""
    monkeypatch.setattr(merge, "_CHUNK_VALUES", 1)
    monkeypatch.setattr(merge, "_CHUNK_ROWS", 96)
    monkeypatch.setattr(staging, "_PIECE_BYTES", 50_000)
    monkeypatch.setattr(driver, "_RING_BYTES", 1)


@pytest.fixture
def paths(tmp_path):
    loras = [{key: t.half() for key, t in toy.lora(seed, **SIZE).items()} for seed in (1, 2, 3)]
    tensors = [toy.weights(torch.bfloat16, **SIZE), *loras]
    return [files.save(tmp_path / f"{number}.safetensors", own) for number, own in enumerate(tensors)]


def assert_as_on_the_cpu(recipe):
    found, expected = (dict(recipe.stream(device=device)) for device in ("cuda", "cpu"))
    if gpu.SIMULATED:
        answers.assert_same(found, expected)
    else:  # a real GPU adds a product up in another order, and draws other noise
        plain = [{k: t for k, t in tensors.items() if t.dtype != torch.uint8} for tensors in (found, expected)]
        answers.assert_close(*({k: t.float() for k, t in tensors.items()} for tensors in plain), 0.1)


@pytest.mark.parametrize("format", [None, *CODECS])
@pytest.mark.parametrize("loras", [0, 3])
@pytest.mark.each_value
def test_the_result_is_the_cpus(paths, format, loras):
    assert_as_on_the_cpu(Recipe(paths[0], paths[1 : 1 + loras], format, dtype=torch.float16))


@pytest.mark.parametrize("format", CODECS)
def test_results_come_in_the_order_of_their_file(paths, tmp_path, monkeypatch, format):
    writes = disk.watch_writes(monkeypatch)
    baked = bake(Recipe(paths[0], paths[1:2], format), tmp_path / "out.safetensors", device="cuda")
    disk.assert_front_to_back(writes, baked.files)


@pytest.mark.parametrize(("format", "least"), [(None, 55), ("fp8_e4m3fn", 31), ("int8", 39)])
def test_the_result_and_its_reported_error_match_float64(tmp_path, format, least):
    weights, lora = toy.weights(torch.bfloat16, **SIZE), toy.lora(**SIZE)
    recipe = Recipe(weights, [lora], format)
    found = answers.dequantized(dict(recipe.stream(device="cuda")))
    for name, expected in answers.merged(weights, (lora, 1.0)).items():
        assert answers.decibels(found[name], expected) > least, name
    reports = [bake(recipe, tmp_path / "out.safetensors", device=on, overwrite=True).report for on in ("cuda", "cpu")]
    assert reports[0] == reports[1] or not gpu.SIMULATED


@pytest.mark.parametrize("stored", ["fp8_e4m3fn", "int8", "mxfp8", *WITHOUT_WAITS])
def test_loras_fold_into_quantized_files_without_a_wait(paths, tmp_path, stored):
    source = files.save(tmp_path / "stored.safetensors", dict(Recipe(paths[0], format=stored).stream(device="cpu")))
    assert_as_on_the_cpu(Recipe(source, paths[1:]))
    card.take_counts()  # the first use uploads a format's tables
    assert dict(Recipe(source, paths[1:]).stream(device="cuda"))
    assert card.take_counts().drains <= 2  # unpinning the ring, once


def test_loras_fold_into_6_bits_as_on_the_cpu(paths):
    assert_as_on_the_cpu(Recipe(dict(Recipe(paths[0], format="w6a8").stream(device="cpu")), paths[1:2]))


@pytest.mark.counted
@pytest.mark.parametrize("format", WITHOUT_WAITS)
def test_packed_formats_are_written_without_a_wait(paths, format):
    for _ in range(2):  # the first use uploads the format's tables
        card.take_counts()
        assert dict(Recipe(paths[0], paths[1:], format).stream(device="cuda"))
    assert card.take_counts().drains <= 2


def test_every_kind_of_adapter_and_a_fused_weight():
    pytest.importorskip("diffusers")
    from support import diffusers_models

    def drawn(**shapes):
        return {
            f"transformer.transformer_blocks.0.{k.replace('__', '.')}": torch.randn(s) * 0.1 for k, s in shapes.items()
        }

    torch.manual_seed(0)
    weights = diffusers_models.build("flux").state_dict()
    width = weights["transformer_blocks.0.attn.to_q.weight"].shape[0]
    up, down = (width, 2), (2, width)
    lora = drawn(attn__to_q__lora_A__weight=down, attn__to_q__lora_B__weight=up, attn__to_q__dora_scale=(width, 1))
    lora |= drawn(
        attn__to_k__lokr_w1=(2, 2), attn__to_k__lokr_w2=(width // 2, width // 2), attn__to_v__diff=(width, width)
    )
    lora |= drawn(**{f"attn__add_q_proj__hada_w{n}_{x}": s for n in "12" for x, s in (("a", up), ("b", down))})
    out = "attn__to_add_out__"
    lora |= drawn(**{f"{out}lora_A__weight": down, f"{out}lora_B__weight": up, f"{out}dora_scale": (1, width)})
    recipe = Recipe(weights, [lora], "fp8_e4m3fn", layout="comfy", strict=True)
    assert_as_on_the_cpu(recipe)
    assert card.take_counts().drains <= 2


@pytest.mark.counted
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 70)),
    format=st.sampled_from([None, "fp8_e4m3fn", "fp8_e5m2", "int8"]),
    cut=st.floats(0, 1),
)
def test_any_share_of_rows_has_the_bits_of_the_whole_on_the_cpu(shape, format, cut):
    shape = tuple(length + -length % 4 for length in shape) if format == "int8" else shape
    lora = samples.random_lora({NAME: shape}, ["blocks.0.fc"], 3, 0)
    (task,), amaxes = Recipe(samples.random_weights({NAME: shape}, torch.half), [lora], format).plan().tasks, []
    whole, row = next(Executor("cpu", lambda amax: amaxes.append(amax) or amax).run([task])), round(cut * shape[0])
    parts = [
        next(Executor("cuda", lambda _: amaxes[0]).run([task], rows=lambda _, own=own: own))
        for own in ((0, row), (row, shape[0]))
    ]
    assert torch.equal(torch.cat([part.parts["weight"].float() for part in parts]), whole.parts["weight"].float())


@pytest.mark.counted
@pytest.mark.parametrize("format", [None, "fp8_e4m3fn", "int8"])
def test_raw_bytes_go_once_through_pinned_memory_and_no_stream_is_drained(paths, format):
    tasks = Recipe(paths[0], paths[1:], format).plan().tasks
    readers, read = set(), staging.Read.end.fget
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(staging.Read, "end", property(lambda self: readers.add(threading.get_ident()) or read(self)))
        results = [result for result in Executor("cuda").run(tasks) if not result.step.is_copy]
    counts = card.take_counts()
    assert counts.drains <= 2 < len(results) == counts["wait.event"]
    assert 0.9 < counts["up.pinned"] / sum(path.stat().st_size for path in paths) <= 1.0
    assert counts["down.pinned"] <= 1.05 * sum(result.parts["weight"].nbytes for result in results)
    assert counts["up.pageable"] == counts["down.pageable"] == card.pinned == 0
    assert len(readers) > 2


@pytest.mark.counted
@pytest.mark.parametrize(
    ("allowed", "on_gpu"), [(1 << 30, "all"), (8_000_000, "all"), (3_000_000, "some"), (0, "none")]
)
def test_vram_is_bounded_and_what_does_not_fit_runs_on_the_cpu(paths, monkeypatch, allowed, on_gpu):
    monkeypatch.setattr(driver, "_RING_BYTES", 1 << 28)
    tasks = [task for task in Recipe(paths[0], paths[1:], "fp8_e4m3fn").plan().tasks if not task.is_copy]
    before = card.peak = card.used
    found = {r.step.name: r.parts["weight"] for r in Executor("cuda", room=lambda *_: allowed).run(tasks)}
    assert card.peak - before <= allowed
    assert {0: "none", len(tasks): "all"}.get(card.take_counts()["wait.event"], "some") == on_gpu
    answers.assert_same(found, {r.step.name: r.parts["weight"] for r in Executor("cpu").run(tasks)})


@pytest.mark.counted
def test_the_result_is_right_when_nothing_can_be_pinned(paths, monkeypatch):
    monkeypatch.setattr(card, "pin_limit", 0)
    assert_as_on_the_cpu(Recipe(paths[0], paths[1:], "int8"))


def test_bad_values_and_a_cut_file_are_named(paths):
    weights = toy.weights(**SIZE)
    for value, options, cause in ((torch.nan, {"format": "int8"}, "NaN"), (1e6, {"dtype": torch.half}, "too large")):
        weights["blocks.1.up.weight"][700, 3] = value
        with answers.refused("blocks.1.up.weight", cause):
            dict(Recipe(weights, **options).stream(device="cuda"))
    stream = Recipe(paths[0], format="int8").stream(device="cuda")
    files.cut(paths[0], 1000)
    with answers.refused("0.safetensors", "changed"):
        dict(stream)


def test_cancelling_leaves_no_thread_and_no_pin(paths):
    threads, pinned = set(threading.enumerate()), card.pinned
    with pytest.raises(ZeroDivisionError) as _traceback:
        dict(Recipe(paths[0], paths[1:], "int8").stream(lambda done, total: 1 / (done < total / 3), "cuda"))
    assert set(threading.enumerate()) <= threads
    assert card.pinned == pinned
