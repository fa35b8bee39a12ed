"""What Save Sharded Checkpoint keeps of a checkpoint, says in its header, and calls its files."""

import json
import shutil

import pytest
import samples
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support import answers, disk, files, host, served, toy
from weightlift import Recipe, bake
from weightlift.nodes import folders

PREFIX = "model.diffusion_model."


def saved(model, **inputs):
    report = host.call("SaveCheckpoint", model, "saved", **inputs)[0]
    path = max(host.folder("loras").parent.glob("output/saved_*_.safetensors"))
    with safe_open(path, "pt") as file:
        return path, file.metadata(), report


def full_checkpoint(family, *parts):
    weights = {PREFIX + name: t for name, t in samples.random_weights(samples.shapes_of(family)).items()}
    return weights | {f"{part}.layer.weight": torch.randn(8, 8) for part in parts}


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "int8_convrot"])
def test_save_writes_from_front_to_back(monkeypatch, format):
    shapes = samples.shapes_of("wan", dim=256, num_heads=2, ffn_dim=512)
    name = host.put("loras", "style.safetensors", samples.random_lora(shapes, samples.block_linears(shapes)[::2], 4, 0))
    model = host.stack(host.fp8(host.stock(samples.random_weights(shapes)), format=format), (name, 1.0))
    writes = disk.watch_writes(monkeypatch)
    disk.assert_front_to_back(writes, [saved(model)[0]])


@pytest.mark.parametrize("loader", [host.load, host.unet])
def test_a_full_ltx2_checkpoint_keeps_what_bake_keeps(models, loader):
    tensors = full_checkpoint("ltx2", "vae", "audio_vae", "vocoder", "text_embedding_projection")
    name = host.put("diffusion_models", "ltx.safetensors", tensors, samples.HEADERS["ltx2"])
    path, _, report = saved(host.fp8(loader(name)))
    (baked,) = bake(Recipe(models / "diffusion_models" / name, format="fp8_e4m3fn"), models / "b.safetensors").files
    answers.assert_same(load_file(path), load_file(baked))
    assert "audio_vae, text_embedding_projection, vae, vocoder" in report
    assert "vae.layer.weight" not in load_file(saved(host.load(name, exclude_keys="vae"))[0])


def test_text_encoders_are_not_kept_as_stored_beside_a_clip_that_may_differ(models):
    from support import encoders

    name = host.put("diffusion_models", "wan.safetensors", full_checkpoint("wan", "vae", "text_encoders.t5"))
    clip = encoders.small_qwen(models / "text_encoders" / encoders.small_qwen_file())
    assert "text_encoders.t5.layer.weight" in load_file(saved(host.unet(name))[0])
    report = host.call("SaveCheckpoint", host.unet(name), "both", clip=clip)[0]
    assert {name.partition(".")[0] for name in load_file(models / "output/both_00001_.safetensors")} == {"model", "vae"}
    assert "text encoders are left out" in report


@pytest.mark.parametrize("prefix", ["transformer.", "diffusion_model.", "dit.", "net."])
def test_stock_finds_a_saved_or_baked_model_among_its_sources_other_tensors(models, prefix):
    weights = samples.random_weights(samples.shapes_of("wan"))
    tensors = {prefix + name: tensor for name, tensor in weights.items()} | {"global_step": torch.tensor(5)}
    name, expected = host.put("diffusion_models", "wan.safetensors", tensors), host.sample(host.stock(weights))
    (baked,) = bake(models / "diffusion_models" / name, models / "baked.safetensors").files
    for path in (baked, saved(host.load(name))[0]):
        shutil.copy(path, models / "diffusion_models")
        assert torch.equal(host.sample(host.unet(path.name)), expected)


def test_a_full_checkpoint_under_a_prefix_of_its_own_loads_as_in_stock():
    from support.architectures import SKETCHES, file_shapes

    beside = SKETCHES["StableAudio"].beside
    shapes = {
        key if key in beside else f"model.model.{key}": shape for key, shape in file_shapes("StableAudio").items()
    }
    files.write_hollow(
        host.folder("checkpoints") / "audio.safetensors", shapes | {"pretransform.model.x.weight": (9, 9)}
    )
    assert type(host.load("audio.safetensors").model).__name__ == "StableAudio1"


@pytest.mark.parametrize("private", [False, True])
def test_the_header_names_no_folder_and_under_disable_metadata_no_file_or_author(monkeypatch, private):
    monkeypatch.setattr(host.comfy.cli_args.args, "disable_metadata", private)
    weights, loras = served.sample_files("wan")
    header = {"modelspec.author": "Somebody", "config": json.dumps({"transformer": {"eps": 0.01}})}
    samples.write_shards(host.folder("diffusion_models") / "Clients" / "high_noise" / "transformer", weights, 2, header)
    lora = host.put("loras", "Clients/adapter_model.safetensors", loras[0][0])
    _, metadata, _ = saved(host.stack(host.load("Clients/high_noise/transformer"), (lora, 1.0)))
    text = json.dumps(metadata)
    assert [word in text for word in ("Clients", "adapter_model", "Somebody")] == [False, not private, not private]
    assert json.loads(metadata["config"])["transformer"]["eps"] == 0.01


def test_a_model_whose_packing_is_only_assumed_is_not_saved():
    from support import quantized

    tensors = quantized.quantize(samples.random_weights(samples.shapes_of("wan")), "nvfp4")[0]
    bare = {name: tensor for name, tensor in tensors.items() if not name.endswith("comfy_quant")}
    with answers.refused("bare.safetensors", "only assumed"):
        saved(host.load(host.put("diffusion_models", "bare.safetensors", bare)))


@pytest.mark.parametrize(("split", "home"), [("single file", "diffusion_models"), ("by size", "checkpoints")])
def test_a_new_save_does_not_take_the_name_of_one_that_was_moved(models, monkeypatch, split, home):
    output, table = models / "output" / "diffusion_models", host.folder_paths.folder_names_and_paths
    monkeypatch.setitem(table, "diffusion_models", ([*table["diffusion_models"][0], str(output)], set()))
    old, new = (samples.random_weights(samples.shapes_of("wan"), seed=seed) for seed in (0, 1))
    host.call("SaveCheckpoint", host.stock(old), split=split)
    (first,) = output.iterdir()
    shutil.move(first, models / home)
    host.call("SaveCheckpoint", host.stock(new), split=split)
    (second,) = output.iterdir()
    answers.assert_close(host.weights_of(host.load(second.name)), new)
    answers.assert_close(host.weights_of(host.load(first.name)), old)

    second.rename(output / first.name)  # as an earlier release named it
    with host.folder_paths.cache_helper:
        listed = folders.list_models()
    found = [host.weights_of(host.load(name))["head.head.weight"] for name in listed]
    assert sorted(float(t.sum()) for t in found) == sorted(float(own["head.head.weight"].sum()) for own in (old, new))


def test_nor_does_a_new_calibration(models, monkeypatch):
    monkeypatch.setattr(host.folder_paths, "models_dir", str(models))
    (models / "calibrations").mkdir()
    for rows in (300, 600):
        host.call("SaveCalibration", toy.calibration(rows))
        (path,) = (models / "output" / "calibrations").iterdir()
        assert f"{rows} tokens" in host.call("LoadCalibration", path.name)[1]
        shutil.move(path, models / "calibrations")
