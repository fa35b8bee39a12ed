import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, diffusers_models, files, toy
from support.answers import assert_same, refused
from weightlift import Checkpoint, Lora, Recipe, bake, load_into
from weightlift.loaders.checkpoint import lazy
from weightlift.loaders.checkpoint.writer import FileLayout, Writer

WEIGHTS = toy.weights(torch.bfloat16) | {"steps": torch.tensor([3])}
SPLITS = {"out.safetensors": {}, "by_size": {"max_shard_size": "10KB"}, "by_block": {"per_block": True}}


@pytest.fixture
def recipe(tmp_path):
    samples.write_shards(tmp_path / "source", WEIGHTS, 3)
    return Recipe(tmp_path / "source", [(files.save(tmp_path / "lora.safetensors", toy.lora()), 0.5)])


def read(path):
    return {name: t for file in (sorted(path.glob("*.safetensors")) or [path]) for name, t in load_file(file).items()}


def tree(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", SPLITS)
def test_every_split_keeps_dtypes_and_reads_back(tmp_path, recipe, name):
    baked = bake(recipe, tmp_path / "new" / name, **SPLITS[name])
    found = read(tmp_path / "new" / name)
    assert {key: t.dtype for key, t in found.items()} == {key: t.dtype for key, t in WEIGHTS.items()}
    answers.assert_close(found, answers.merged(WEIGHTS, (toy.lora(), 0.5)), 3e-3)
    checkpoint = Checkpoint(baked.files[-1])
    assert_same(checkpoint, found)
    assert checkpoint.notes == []
    for file in baked.files if name != "out.safetensors" else ():
        own = load_file(file)
        assert len(own) == 1 or sum(t.nbytes for t in own.values()) <= 10_000 or name == "by_block"
        assert (
            name == "by_size"
            or file.stem == "non_block"
            or len({key.rsplit(".", 2)[0].removesuffix(".") for key in own if key.count(".") == 3}) == 1
        )


def test_framepack_keeps_its_own_names(tmp_path):
    model = diffusers_models.build("framepack")
    model.save_pretrained(tmp_path / "source")
    bake(tmp_path / "source", tmp_path / "out", max_shard_size="1MB")
    assert_same(read(tmp_path / "out"), model.state_dict())


def test_a_full_checkpoint_stays_one(tmp_path):
    full = {f"model.diffusion_model.{name}": t for name, t in WEIGHTS.items()} | {"vae.x": torch.ones(3)}
    bake(Recipe(full, [toy.lora()], "int8"), tmp_path / "out.safetensors")
    found = read(tmp_path / "out.safetensors")
    assert {"vae.x", "model.diffusion_model.blocks.0.up.weight_scale"} <= found.keys()


@pytest.mark.parametrize("name", SPLITS)
def test_never_overwrites_unasked_or_its_input(tmp_path, recipe, name):
    out = tmp_path / name
    first = bake(recipe, out, **SPLITS[name]).files[0]
    before = tree(tmp_path)
    with refused(name, "already exists", "--overwrite"):
        bake(recipe, out, **SPLITS[name])
    with refused("own input"):
        bake(first, out, overwrite=True, **SPLITS[name])
    with refused("own input", "lora.safetensors"):
        bake(recipe, tmp_path / "lora.safetensors", overwrite=True)
    assert tree(tmp_path) == before
    bake(recipe.source, out, overwrite=True, **({"max_shard_size": "1GB"} if SPLITS[name] else {}))
    assert_same(read(out), WEIGHTS)


@pytest.mark.parametrize("name", SPLITS)
@pytest.mark.parametrize("fault", ["write", "rename", "space"])
def test_a_full_disk_harms_nothing(tmp_path, recipe, monkeypatch, name, fault):
    bake(recipe.source, tmp_path / name, **SPLITS[name])
    before, calls = tree(tmp_path), []

    def failing(real, at):
        def call(*arguments):
            calls.append(None)
            if len(calls) == at:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*arguments)

        return call

    if fault == "write":
        monkeypatch.setattr(Writer, "write", failing(Writer.write, 20))
    elif fault == "rename":
        monkeypatch.setattr(type(tmp_path), "replace", failing(type(tmp_path).replace, 14 if SPLITS[name] else 1))
    else:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 1000))
    with refused("space"):
        bake(recipe, tmp_path / name, overwrite=True, **SPLITS[name])
    assert tree(tmp_path) == before


KILLED = """
import os, pathlib, sys, weightlift
real, left = pathlib.Path.replace, [int(sys.argv[3])]
def replace(*arguments):
    left[0] -= 1
    return os._exit(9) if left[0] < 0 else real(*arguments)
pathlib.Path.replace = replace
weightlift.bake(sys.argv[1], sys.argv[2], per_block=True)
"""


@pytest.mark.parametrize("renames", [0, 10])
def test_a_kill_leaves_no_set_that_looks_whole(tmp_path, recipe, child_env, renames):
    out = tmp_path / "out"
    assert (
        subprocess.run(
            [sys.executable, "-c", KILLED, recipe.source, out, str(renames)], env=child_env, cwd=tmp_path
        ).returncode
        == 9
    )
    visible = [path for path in out.iterdir() if not path.name.startswith(".")]
    assert len(visible) == renames
    for path in (out, *visible):
        with refused("non_block.safetensors", "missing") if renames else refused("out", "no weight files"):
            Checkpoint(path)
    bake(recipe.source, out, per_block=True, overwrite=bool(renames))
    assert not [name for name in os.listdir(out) if name.startswith(".")]


@pytest.mark.parametrize("where", ["out.safetensors", "by_size", "cache"])
def test_a_file_that_safetensors_cannot_open_never_gets_its_name(tmp_path, recipe, monkeypatch, cache_dir, where):
    def with_wrong_offsets(self, *arguments, init=FileLayout.__init__):
        init(self, *arguments)
        self.header = self.header.replace(b'"data_offsets":[0,', b'"data_offsets":[1,')

    monkeypatch.setattr(FileLayout, "__init__", with_wrong_offsets)
    before = tree(tmp_path) | {cache_dir: False}
    with refused("safetensors", "cannot open it"):
        if where == "cache":
            load_into(toy.empty(), Recipe(toy.weights(), [toy.lora()]), storage="disk")
        bake(recipe, tmp_path / where, **SPLITS[where])
    assert tree(tmp_path) | {cache_dir: False} == before


MEASURED = """
import re, sys, weightlift
def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
for size in ("small", "large"):
    before = peak()
    recipe = weightlift.Recipe(f"{size}.safetensors", [f"{size}_lora.safetensors"], sys.argv[1] or None)
    weightlift.bake(recipe, f"{size}_out.safetensors")
print(peak() - before)
"""


@pytest.mark.skipif(lazy.written(torch.zeros(1)) is None, reason="needs Linux's count of peak memory")
@pytest.mark.parametrize("format", ["", "fp8_e4m3fn"])
def test_peak_memory_is_under_three_times_the_largest_tensor(tmp_path, child_env, format):
    for size, side in (("small", 256), ("large", 3072)):
        shapes = {f"blocks.{n}.fc.weight": (side, side) for n in range(12)}
        files.write_hollow(tmp_path / f"{size}.safetensors", shapes, dict.fromkeys(shapes, "F32"))
        files.save(
            tmp_path / f"{size}_lora.safetensors", samples.random_lora(shapes, samples.block_linears(shapes), 4, 0)
        )
    grown = subprocess.run(
        [sys.executable, "-c", MEASURED, format], env=child_env, cwd=tmp_path, capture_output=True, check=True
    ).stdout
    (tmp_path / "large_out.safetensors").unlink()
    assert int(grown) < 3 * 4 * 3072**2


def test_the_header_records_the_recipe_without_paths(tmp_path, recipe):
    bake(recipe, tmp_path / "out.safetensors")
    metadata = Checkpoint(tmp_path / "out.safetensors").metadata
    record = json.loads(metadata["weightlift"])
    assert (record["format_version"], record["source"]) == (1, "diffusion_pytorch_model")
    assert record["loras"] == [{"file": "lora.safetensors", "strength": 0.5, "blocks": ""}]
    assert tmp_path.name not in json.dumps(metadata)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"dtype": torch.int8}, "to quantize, set format"),
        ({"dtype": "bfloat16"}, "torch.bfloat16"),
        ({"layout": "comfyui"}, "comfy, original, diffusers"),
        ({"include": "nothing"}, "leave no tensor"),
        ({"loras": Lora(toy.lora(), "0.8")}, "not a finite number"),
        ({"loras": [Lora(toy.lora(), blocks=[0])]}, "blocks are not text"),
    ],
)
def test_settings_that_make_no_model_are_refused(tmp_path, options, cause):
    with refused(cause):
        bake(Recipe(toy.weights(), **options), tmp_path / "out.safetensors")
    assert not (tmp_path / "out.safetensors").exists()


def test_the_report_gives_the_layout_of_the_source(tmp_path):
    baked = bake(diffusers_models.build("wan").state_dict(), tmp_path / "out.safetensors")
    assert "Wan, diffusers layout" in baked.report
