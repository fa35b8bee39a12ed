"""Model lists and the output folder, with many files and with leftovers."""

import json
import os
import time

import pytest
import samples
import torch

from support import files, host
from support.answers import refused
from weightlift.loaders.checkpoint import listing
from weightlift.nodes import folders

ONE = {"x": torch.ones(1)}


@pytest.fixture
def wan():
    return samples.random_weights(samples.shapes_of("wan"))


def settle():
    time.sleep(0.06)


def refreshed():
    with host.folder_paths.cache_helper:
        return folders.list_models()


def test_a_job_reads_no_folder_and_no_index_again(models, monkeypatch):
    root = models / "diffusion_models"
    for number in range(3):
        samples.write_shards(root / f"set{number}", {"a": torch.ones(1), "b": torch.ones(1)}, 2)
    settle()
    listed = folders.list_models()
    monkeypatch.setattr(listing, "read_index", None)
    files.save(root / "set1" / "new.safetensors", ONE)
    settle()
    assert set(folders.list_models()) == {*listed, "set1/new.safetensors"}
    monkeypatch.setattr(os, "listdir", None)
    assert len(folders.list_models()) == 4


def test_refresh_sees_what_no_folders_time_shows(models):
    root = models / "diffusion_models"
    for name in "ab":
        files.save(root / f"{name}.safetensors", {name: torch.ones(1)})
    (index := root / "pair.safetensors.index.json").write_text("")
    settle()
    assert folders.list_models() == ["a.safetensors", "b.safetensors"]
    index.write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}))
    assert refreshed() == folders.list_models() == ["a.safetensors"]
    (root / "a.safetensors").unlink()
    assert folders.list_models() == ["b.safetensors"]


@pytest.mark.parametrize("split", ["single file", "by size"])
@pytest.mark.parametrize("prefix", ["n" * 250, f"{'n' * 300}/model"])
def test_a_prefix_that_is_too_long_is_refused_as_that(wan, prefix, split):
    with refused("nnn", "too long", "shorter"):
        host.call("SaveCheckpoint", host.stock(wan), prefix, split)


def test_save_clears_what_a_killed_one_left_in_its_own_folder(models, wan):
    left = models / "output" / "saved_00001_" / ".model-00001-of-00002.safetensors.0123abcd.partial"
    left.parent.mkdir(parents=True)
    left.write_bytes(bytes(1000))
    host.call("SaveCheckpoint", host.stock(wan), "saved", "by size")
    assert list((models / "output").glob("*/**/.*")) == []
