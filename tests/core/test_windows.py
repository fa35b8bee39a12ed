"""What only Windows does to files."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import samples
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import load_file

from support import answers, disk, files, hub, toy
from support.answers import refused
from weightlift import Checkpoint, Recipe, bake, load_into
from weightlift.loaders.checkpoint.discover import SCHEDULER_JSON, find_set, list_sets
from weightlift.loaders.checkpoint.spec import Spec
from weightlift.loaders.execute.cache import Cache

pytestmark = disk.on_windows
WEIGHTS, LORA = toy.weights(), toy.lora()
MERGED = answers.merged(WEIGHTS, (LORA, 1.0))
SPLITS = {"out.safetensors": {}, "set": {"per_block": True}}


def no_work(*_):
    pytest.fail("the work was begun")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("how", disk.HOLDERS)
@pytest.mark.parametrize("out", SPLITS)
def test_a_file_in_use_is_refused_before_any_work(tmp_path, how, out):
    taken, before = bake(WEIGHTS, tmp_path / out, **SPLITS[out]).files[-1], contents(tmp_path)
    with disk.held_elsewhere(taken, how), refused(taken.name, "is in use by", "Close that program"):
        bake(Recipe(WEIGHTS, [LORA]), tmp_path / out, overwrite=True, progress=no_work, **SPLITS[out])
    assert contents(tmp_path) == before
    bake(Recipe(WEIGHTS, [LORA]), tmp_path / out, overwrite=True, **SPLITS[out])
    answers.assert_close(Checkpoint(tmp_path / out), MERGED)


@pytest.mark.parametrize("out", SPLITS)
def test_a_file_that_comes_into_use_meanwhile_stays_whole(tmp_path, out):
    taken, before, held = bake(WEIGHTS, tmp_path / out, **SPLITS[out]).files[-1], contents(tmp_path), []

    def load_it(*_):
        held[:] = [load_file(taken)]

    with refused(taken.name, "is in use by this program"):
        bake(Recipe(WEIGHTS, [LORA]), tmp_path / out, overwrite=True, progress=load_it, **SPLITS[out])
    assert contents(tmp_path) == before


def test_a_namesake_in_use_in_another_folder_does_not_count(tmp_path):
    held = load_file(files.save(tmp_path / "other" / "out.safetensors", WEIGHTS))
    out = files.save(tmp_path / "out.safetensors", held)
    answers.assert_close(load_file(bake(Recipe(WEIGHTS, [LORA]), out, overwrite=True).files[0]), MERGED)


def test_a_read_only_file_is_refused_before_any_work(tmp_path):
    (out := files.save(tmp_path / "out.safetensors", WEIGHTS)).chmod(stat.S_IREAD)
    with refused("out.safetensors is read-only"):
        bake(WEIGHTS, out, overwrite=True, progress=no_work)


def test_a_lora_can_be_replaced_and_deleted_after_its_job(tmp_path):
    lora = files.save(tmp_path / "lora.safetensors", LORA)
    load_into(model := toy.empty(), Recipe(WEIGHTS, [lora]))
    bake(Recipe(WEIGHTS, [lora]), tmp_path / "out.safetensors")
    os.replace(files.save(tmp_path / "new.safetensors", toy.lora(2)), lora)
    lora.unlink()
    answers.assert_close(model.state_dict(), MERGED)


def test_eviction_passes_over_an_entry_that_another_server_has(monkeypatch, cache_dir):
    monkeypatch.setenv("WEIGHTLIFT_CACHE_GB", "0.00025")
    cache, tensor = Cache(), torch.ones(25_000)

    def put(key):
        cache.put(key, {"x": Spec.of(tensor)}, [("x", tensor)], {})
        os.utime(cache_dir / f"{key}.weightlift-record", (ord(key), ord(key)))
        return sorted(path.stem for path in cache_dir.glob("*.weightlift"))

    assert [put("a"), put("b")][-1] == ["a", "b"]
    with disk.held_elsewhere(cache_dir / "a.weightlift", "mapped"):
        assert put("c") == ["a", "c"]
        assert torch.equal(cache.get("a")[0]["x"], tensor)
    os.utime(cache_dir / "a.weightlift-record", (1, 1))
    assert put("d") == ["c", "d"]


def test_an_entry_that_must_be_made_again_while_it_is_mapped(cache_dir):
    recipe = Recipe(WEIGHTS, [LORA])
    load_into(first := toy.empty(), recipe, storage="disk")
    next(cache_dir.glob("*.weightlift-record")).unlink()
    load_into(second := toy.empty(), recipe, storage="disk")
    for model in (first, second):
        answers.assert_close(model.state_dict(), MERGED)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("con.safetensors", "'con' for a device"),
        ("NUL.v2.safetensors", "'NUL' for a device"),
        ("aux/out.safetensors", "'aux' for a device"),
        ("com1 .safetensors", "'com1' for a device"),
        ("wan:fp8.safetensors", "no ':'"),
        ("what?.safetensors", "no '?'"),
        ("v1./out.safetensors", "dot or space"),
        ("new /out.safetensors", "dot or space"),
    ],
)
def test_a_name_that_windows_does_not_take_is_refused_before_any_work(tmp_path, name, cause):
    with refused(Path(name).name, cause, "another name"):
        bake(WEIGHTS, tmp_path / name, progress=no_work)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["console.safetensors", "con_1.safetensors", "a/../b.con.safetensors", "模型 é.sft"])
def test_names_that_only_look_like_those_are_taken(tmp_path, name):
    bake(WEIGHTS, tmp_path / name)
    answers.assert_same(Checkpoint(tmp_path / name), WEIGHTS)


@pytest.mark.parametrize("name", ["con", "nul", "con.safetensors"])
def test_a_device_is_not_read_as_a_model(tmp_path, name):
    with refused(name):
        Checkpoint(tmp_path / name)


def test_a_set_in_capitals_is_the_same_set(tmp_path):
    for path in bake(WEIGHTS, tmp_path / "set", per_block=True).files[0].parent.iterdir():
        path.rename(path.with_name(path.name.upper()))
    with refused("already exists"):
        bake(Recipe(WEIGHTS, [LORA]), tmp_path / "SET", per_block=True, progress=no_work)
    bake(Recipe(WEIGHTS, [LORA]), tmp_path / "SET", max_shard_size="1GB", overwrite=True)
    answers.assert_close(Checkpoint(tmp_path / "Set"), MERGED)
    assert len(list((tmp_path / "set").iterdir())) == 2


def test_an_input_is_not_overwritten_under_another_spelling(tmp_path):
    with refused("own input"):
        bake(files.save(tmp_path / "toy.safetensors", WEIGHTS), tmp_path / "TOY.SafeTensors", overwrite=True)


@pytest.mark.parametrize("typed", ["UNet", "MODEL_INDEX.JSON", f"UNET/{samples.shard_name(2, 3).upper()}"])
def test_a_pipeline_is_found_whole_however_it_is_typed(tmp_path, typed):
    samples.write_shards(tmp_path / "unet", WEIGHTS, 3)
    for name in ("model_index.json", SCHEDULER_JSON):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("{}")
    answers.assert_same(Checkpoint(tmp_path / typed), WEIGHTS)
    assert find_set(tmp_path / typed).beside(SCHEDULER_JSON) == tmp_path / SCHEDULER_JSON


@pytest.mark.parametrize("length", [175, 215, 240, 400])
def test_paths_of_over_260_characters(tmp_path, monkeypatch, length):
    folder = disk.deep_folder(tmp_path, length)
    samples.write_shards(tmp_path / "made" / "transformer", WEIGHTS, 3)
    files.save(tmp_path / "made" / "lora.safetensors", LORA)
    shutil.copytree(tmp_path / "made", f"\\\\?\\{folder}", dirs_exist_ok=True)
    monkeypatch.setenv("WEIGHTLIFT_CACHE_DIR", str(folder / "cache"))
    disk.limit_paths(monkeypatch)
    assert os.path.exists(folder / "transformer" / samples.shard_name(1, 3)) == (length == 175)
    assert len(list(list_sets(tmp_path))) == 4
    recipe = Recipe(folder / "transformer", [folder / "lora.safetensors"])
    load_into(model := toy.empty(), recipe, storage="disk")
    answers.assert_close(model.state_dict(), MERGED)
    for out, split in [*SPLITS.items()] * 2:
        bake(recipe, folder / out, overwrite=True, **split)
        answers.assert_close(Checkpoint(folder / out), MERGED)


@pytest.fixture
def site(tmp_path, monkeypatch):
    samples.write_shards(tmp_path / "site" / "owner" / "model" / "transformer", WEIGHTS, 3)
    with hub.serving(tmp_path, monkeypatch) as running:
        yield running


def test_a_download_is_kept_once_and_huggingface_hub_finds_it(site, tmp_path):
    found = Checkpoint("owner/model")
    answers.assert_same(found, WEIGHTS)
    site.sent.clear()
    for path in found.files:
        assert Path(hf_hub_download("owner/model", f"transformer/{path.name}")).samefile(path)
    assert site.sent == []
    stored = [path for path in tmp_path.glob("hub/**/*") if path.is_file() and not path.is_symlink()]
    assert sum(path.stat().st_size for path in stored) < 1.1 * found.nbytes


def test_a_new_commit_comes_while_the_old_one_is_mapped(site):
    old, newer = dict(Checkpoint("owner/model")), {name: tensor + 1 for name, tensor in WEIGHTS.items()}
    samples.write_shards(site.root / "owner" / "model" / "transformer", newer, 3)
    answers.assert_same(Checkpoint("owner/model"), newer)
    answers.assert_same(old, WEIGHTS)


@pytest.mark.parametrize("length", [130, 300])
def test_a_deep_hub_cache(site, tmp_path, monkeypatch, length):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(disk.deep_folder(tmp_path, length)))
    disk.limit_paths(monkeypatch)
    answers.assert_same(Checkpoint("owner/model"), WEIGHTS)
    site.fault = lambda *_: (403,)
    answers.assert_same(Checkpoint("owner/model", subfolder="transformer"), WEIGHTS)


@pytest.mark.parametrize(
    ("names", "cause"), [(["fp8", "FP8"], "would be one file"), (["aux"], "'aux' for a device"), (["v1:2"], "no ':'")]
)
def test_a_repository_with_names_that_windows_cannot_hold(site, tmp_path, names, cause):
    body = files.save(tmp_path / "model.safetensors", WEIGHTS).read_bytes()
    site.commits[commit := "a" * 40] = {f"{name}/model.safetensors": body for name in names}
    with refused("owner/model", names[0], cause):
        Checkpoint("owner/model", subfolder=names[0], revision=commit)
