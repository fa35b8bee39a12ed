"""Files are written from front to back, and let go of when their job ends. Windows needs both."""

import gc
import os

import pytest
import torch
from safetensors.torch import load_file

from support import answers, disk, files, toy
from weightlift import Calibration, Checkpoint, Recipe, WeightliftError, bake, load_into, offload_blocks
from weightlift.__main__ import main
from weightlift.loaders.checkpoint import writer
from weightlift.loaders.quant import CODECS

SPLITS = {"out.safetensors": {}, "by_size": {"max_shard_size": "200KB"}, "by_block": {"per_block": True}}


@pytest.mark.parametrize("format", [None, *CODECS])
@pytest.mark.parametrize("out", SPLITS)
@pytest.mark.each_value
def test_a_bake_writes_each_byte_once(tmp_path, monkeypatch, format, out):
    writes = disk.watch_writes(monkeypatch)
    baked = bake(Recipe(toy.weights(width=256), [toy.lora(width=256)], format), tmp_path / out, **SPLITS[out])
    disk.assert_front_to_back(writes, baked.files)


def test_so_do_the_cache_and_a_calibration(tmp_path, monkeypatch, cache_dir):
    writes = disk.watch_writes(monkeypatch)
    load_into(toy.empty(), Recipe(toy.weights(), format="fp8_e4m3fn"), storage="disk")
    saved = toy.calibration().save(tmp_path / "calibration.safetensors")
    disk.assert_front_to_back(writes, [saved, *cache_dir.glob("*.weightlift")])


def test_tensors_that_go_last_may_be_larger_than_what_is_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "_MOST_HELD", 1000)
    writes, shapes = disk.watch_writes(monkeypatch), [(3,), (101, 7), (64, 64), (0,), (33, 33), (16,), (1,)]
    tensors = {f"layer{number}.weight": torch.randn(shape) for number, shape in enumerate(shapes)}
    (path,) = bake(tensors, tmp_path / "out.safetensors").files
    disk.assert_front_to_back(writes, [path])
    answers.assert_same(load_file(path), tensors)
    assert list(tmp_path.iterdir()) == [path]


def into_a_model(recipe, then=lambda model: None, **options):
    load_into(model := toy.empty(), recipe, **options)
    then(model)
    model(toy.inputs())


def failing(job):
    def run(*arguments):
        try:
            job(*arguments)
        except (WeightliftError, ZeroDivisionError):
            return
        pytest.fail("it did not fail")

    return run


def with_a_changed_file(model, lora):
    load_into(module := toy.empty(), model)
    with offload_blocks(module, "cpu", resident_blocks=0, source="disk"):
        os.utime(model, (1, 1))
        module(toy.inputs())
    Checkpoint("absent")  # a pickle's weights are not checked


def cancel(done, total):
    return 1 / (2 * done < total)


JOBS = {
    "bake": lambda model, lora: bake(Recipe(model, [lora], "int8", size_gb=1), "out.safetensors"),
    "stream": lambda model, lora: dict(Recipe(model, [lora]).stream()),
    "half a stream": lambda model, lora: next(iter(Recipe(model, [lora]).stream())),
    "inspect": lambda model, lora: main(["inspect", model, "--lora", lora]),
    "checkpoint": lambda model, lora: dict(Checkpoint(model)),
    "load_into": lambda model, lora: into_a_model(Recipe(model, [lora])),
    "from the cache": lambda model, lora: into_a_model(Recipe(model, [lora], "int8"), storage="disk"),
    "offloaded": lambda model, lora: into_a_model(
        Recipe(model, [lora]), lambda module: offload_blocks(module, "cpu", resident_blocks=1, source="disk").remove()
    ),
    "calibration": lambda *_: Calibration.load(toy.calibration().save("calibration.safetensors")),
    "a cancelled bake": failing(lambda model, lora: bake(Recipe(model, [lora]), "out.safetensors", progress=cancel)),
    "a cancelled load": failing(lambda model, lora: into_a_model(Recipe(model, [lora]), progress=cancel)),
    "a failed step": failing(with_a_changed_file),
    "a refused LoRA": failing(lambda model, lora: bake(Recipe({"x.weight": torch.eye(2)}, [lora]), "out.safetensors")),
    "a refused model": failing(lambda model, lora: load_into(toy.empty(width=8), Recipe(model, [lora]))),
}


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("kind", ["safetensors", "pt"])
def test_no_file_stays_open_or_mapped_after_its_job(tmp_path, monkeypatch, no_collector, job, kind):
    monkeypatch.chdir(tmp_path)
    for name, tensors in (("model", toy.weights()), ("lora", toy.lora())):
        path = tmp_path / f"{name}.{kind}"
        torch.save(tensors, path) if kind == "pt" else files.save(path, tensors)
    JOBS[job](f"model.{kind}", f"lora.{kind}")
    assert disk.held(tmp_path) == set()


def test_a_model_that_is_kept_holds_its_own_file_and_not_its_loras(tmp_path, no_collector):
    lora = files.save(tmp_path / "lora.safetensors", toy.lora())
    recipe = Recipe(files.save(tmp_path / "model.safetensors", toy.weights()), [lora])
    load_into(model := toy.empty(), recipe)
    assert disk.held(tmp_path) == {"model.safetensors"}
    del model
    assert disk.held(tmp_path) == set()
