"""`merge_loras` and its command, with float64, PEFT, LyCORIS and diffusers as the judges."""

import json

import diffusers
import peft
import pytest
import samples
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from torch import nn

from support import answers, diffusers_models, files, todays_models, toy
from support.answers import refused
from support.lora_readers import merged_by_diffusers
from support.lycoris_files import LYCORIS, assert_same_outputs, with_lycoris
from weightlift import Recipe, merge_loras
from weightlift.__main__ import main
from weightlift.loaders.checkpoint.lazy import FileTensor


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def product(tensors, stem="diffusion_model.blocks.0.fc"):
    return tensors[f"{stem}.lora_B.weight"].double().flatten(1) @ tensors[f"{stem}.lora_A.weight"].double().flatten(1)


def merged(folder, model, loras, **options):
    report = merge_loras(model, loras, folder / "out.safetensors", overwrite=True, **options).report
    return files.read(folder / "out.safetensors"), report


@settings(max_examples=40)
@given(
    shape=st.sampled_from([(24, 40), (40, 9), (3, 30), (12, 5, 3, 3)]),
    loras=st.lists(st.tuples(st.integers(1, 8), st.sampled_from([1.0, -0.3, 1e-3, 30.0])), min_size=1, max_size=4),
    max_rank=st.integers(0, 12),
    repeats=st.booleans(),
)
def test_each_layer_is_exact_or_the_best_of_its_rank_and_the_loss_is_true(
    tmp_path_factory, shape, loras, max_rank, repeats
):
    shapes = {"blocks.0.fc.weight": shape}
    rows = [(samples.random_lora(shapes, ["blocks.0.fc"], r, n * repeats), s) for n, (r, s) in enumerate(loras)]
    expected = sum(strength * product(tensors) for tensors, strength in rows)
    found, report = merged(tmp_path_factory.mktemp("rank"), samples.random_weights(shapes), rows, max_rank=max_rank)
    least = float(torch.linalg.svdvals(expected)[max_rank or 99 :].norm() / expected.norm())
    assert answers.error(product(found), expected) == pytest.approx(least, abs=2e-5)
    assert len(found["diffusion_model.blocks.0.fc.lora_A.weight"]) <= (max_rank or 32)
    said = 0 if "nothing is lost" in report else float(report.split("loses ")[1].split("%")[0])
    assert said == pytest.approx(100 * least, abs=0.06)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_conversion_keeps_every_bit_and_a_strength_costs_little_even_for_tiny_values(tmp_path, dtype):
    shapes = {"blocks.0.fc.weight": (64, 64)}
    lora = {name: t.to(dtype) for name, t in samples.random_lora(shapes, ["blocks.0.fc"], 4, 0, None, 1e-3).items()}
    answers.assert_same(merged(tmp_path, samples.random_weights(shapes), [lora])[0], lora)
    found = merged(tmp_path, samples.random_weights(shapes), [(lora, 0.03)])[0]
    assert {tensor.itemsize for tensor in found.values()} == {2}
    assert answers.error(product(found), 0.03 * product(lora)) < 5e-4


def test_the_command_reads_only_headers_and_replaces_nothing_unasked(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write_hollow(tmp_path / "model.safetensors", toy.shapes())
    loras = [toy.lora(seed) for seed in (1, 2)]
    for number, tensors in enumerate(loras):
        files.save(tmp_path / f"{number}.safetensors", tensors, {"trigger_words": f"word{number}"})
    command = ["merge-loras", "model.safetensors", "--lora", "0.safetensors:0.5", "--lora", "1.safetensors"]
    monkeypatch.setattr(FileTensor, "read_rows", None)
    assert main([*command, "--layout", "kohya", "-o", "out.safetensors"]) == 0
    assert "rank 8\nnothing is lost\ntrigger words: word0, word1" in capsys.readouterr().out
    found = answers.merged(toy.weights(), (files.read(tmp_path / "out.safetensors"), 1.0))
    answers.assert_close(found, answers.merged(toy.weights(), (loras[0], 0.5), (loras[1], 1.0)))
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert [row["strength"] for row in json.loads(file.metadata()["weightlift_merged"])["loras"]] == [0.5, 1]
    for more, cause in (
        (["-o", "out.safetensors"], "already exists"),
        (["-o", "1.safetensors", "--overwrite"], "own input"),
        (["-o", "new.safetensors", "--max-rank", "-1"], "max_rank is -1"),
        (["-o", "new.safetensors", "--layout", "diffusers"], "layout comfy"),
    ):
        assert main([*command, *more]) == 1
        assert cause in capsys.readouterr().err
    with refused("nothing to write"):
        merge_loras("model.safetensors", [("0.safetensors", 0)], "new.safetensors")
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.parametrize("kind", LYCORIS)
def test_every_adapter_of_lycoris_gives_its_output_from_the_new_file(tmp_path, kind):
    model, base, source = with_lycoris(kind, tmp_path)
    for options in ({}, {"layout": "kohya"}):
        tensors, report = merged(tmp_path, base, [source], **options)
        assert_same_outputs(dict(Recipe(base, [tensors], strict=True).stream()), model, 1e-4)
        assert ("exact only at full size" in report) == (kind in ("GLoRA", "OFT with a constraint and a rescale"))


def test_a_whole_change_is_approximated_nearly_as_well_as_by_an_svd(tmp_path):
    difference = noise(200, 300) * torch.arange(1, 301).rsqrt()
    lora = {"diffusion_model.blocks.0.fc.diff": difference}
    found = product(merged(tmp_path, {"blocks.0.fc.weight": noise(200, 300)}, [lora], max_rank=16)[0])
    assert (found - difference).norm() < 1.002 * torch.linalg.svdvals(difference.double())[16:].norm()


def pipeline_of(name):
    if name in todays_models.PIPELINES:
        return todays_models.build(name)
    return nn.ModuleDict({"transformer": diffusers_models.build(name)})


def trained_by_peft(name, folder, **config):
    """The pipeline before and after, and the folder's file with a pipeline's names."""
    linears = [own for own, layer in pipeline_of(name).named_modules() if type(layer) is nn.Linear]
    config = {"r": 4, "lora_alpha": 6, "target_modules": [own for own in linears if "blocks" in own]} | config
    wrapped = toy.trained(peft.get_peft_model(pipeline_of(name), peft.LoraConfig(**config)))
    tensors = {own.removeprefix("base_model.model."): t for own, t in peft.get_peft_model_state_dict(wrapped).items()}
    path = files.save(folder / "peft.safetensors", tensors, {"lora_alpha": "6"})
    return pipeline_of(name), wrapped.merge_and_unload(), path


@pytest.mark.parametrize("name", ["framepack", "flux3", "qwenimage21", "sd3"])
def test_families_that_the_oldest_comfyui_lacks_go_to_diffusers_with_their_headers_scale(tmp_path, name):
    before, expected, path = trained_by_peft(name, tmp_path)
    merged(tmp_path, todays_models.save(before, tmp_path / "model"), [path], layout="diffusers")
    found = merged_by_diffusers(name, before, tmp_path / "out.safetensors")
    answers.assert_close(found.state_dict(), expected.state_dict(), 1e-5)


@pytest.mark.parametrize("config", [{"use_dora": True}, {"lora_bias": True}], ids=["DoRA", "biases"])
def test_doras_and_biases_go_into_fused_weights_and_back_to_diffusers(tmp_path, config):
    before, expected, path = trained_by_peft("flux", tmp_path, target_modules=["to_q", "to_v", "to_add_out"], **config)
    folder = todays_models.save(before, tmp_path / "model")
    for_comfy, report = merged(tmp_path, folder, [path])
    assert ("6 layers kept as DoRA" in report) == ("use_dora" in config)
    for source in (path, for_comfy):
        assert "full size" not in merged(tmp_path, folder, [source], layout="diffusers")[1]
        found = merged_by_diffusers("flux", before, tmp_path / "out.safetensors")
        answers.assert_close(found.state_dict(), expected.state_dict(), 1e-5)


def test_a_lora_that_is_off_leaves_nothing_in_the_header(tmp_path):
    on = files.save(tmp_path / "on.safetensors", toy.lora(1), {"trigger_words": "on"})
    off = files.save(
        tmp_path / "off.safetensors", toy.lora(2), {"trigger_words": "off", "reference_downscale_factor": "2"}
    )
    merged(tmp_path, toy.weights(), [on, (off, 0.0)])
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata()["modelspec.trigger_phrase"] == "on"
        assert "reference_downscale_factor" not in file.metadata()


def test_a_control_lora_still_widens_the_input(tmp_path):
    before = pipeline_of("flux")
    pair = {"img_in.lora_A.weight": noise(4, 128), "img_in.lora_B.weight": noise(128, 4)}
    folder, added = (
        todays_models.save(before, tmp_path / "model"),
        pair["img_in.lora_B.weight"] @ pair["img_in.lora_A.weight"],
    )
    assert merged(tmp_path, folder, [pair])[0]["diffusion_model.img_in.reshape_weight"].tolist() == [128, 128]
    merged(tmp_path, folder, [pair], layout="diffusers")
    found = merged_by_diffusers("flux", before, tmp_path / "out.safetensors")["transformer"].x_embedder.weight
    assert answers.error(found, nn.functional.pad(before["transformer"].x_embedder.weight, (0, 64)) + added) < 1e-6


def test_an_sdxl_checkpoint_with_open_clips_names_gives_a_lora_for_its_pipeline(tmp_path):
    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "block_out_channels": (32, 64)}
    blocks |= {"up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"), "cross_attention_dim": 32}
    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 80,
    }
    clip = transformers.CLIPTextConfig(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    modules = {
        "unet": diffusers.UNet2DConditionModel(**blocks, **added),
        "text_encoder": transformers.CLIPTextModel(clip),
    }
    before = nn.ModuleDict(modules | {"text_encoder_2": transformers.CLIPTextModelWithProjection(clip)})
    layer, attention = "encoder.layers.0.self_attn.k_proj", "attentions.0.transformer_blocks.0.attn1.to_q"
    checkpoint = {f"model.diffusion_model.{own}": t for own, t in before["unet"].state_dict().items()}
    checkpoint[f"conditioner.embedders.0.transformer.text_model.{layer}.weight"] = noise(16, 16)
    checkpoint["conditioner.embedders.1.model.transformer.resblocks.0.attn.in_proj_weight"] = noise(48, 16)
    stems = {
        f"lora_unet_input_blocks_4_1_{attention.partition('.0.')[2].replace('.', '_')}": (
            f"unet.down_blocks.1.{attention}",
            64,
        ),
        f"lora_te1_text_model_{layer.replace('.', '_')}": (f"text_encoder.{layer}", 16),
        f"lora_te2_text_model_{layer.replace('.', '_')}": (f"text_encoder_2.text_model.{layer}", 16),
    }
    lora, expected = {}, {name: tensor.clone() for name, tensor in before.state_dict().items()}
    for seed, (stem, (name, width)) in enumerate(stems.items()):
        up, down = noise(width, 2, seed=seed), noise(2, width, seed=seed)
        lora |= {f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down, f"{stem}.alpha": torch.tensor(2.0)}
        expected[f"{name}.weight"] += up @ down
    answers.assert_same(merged(tmp_path, checkpoint, [lora], layout="kohya", strict=True)[0], lora)
    assert (
        f"text_encoders.clip_g.transformer.text_model.{layer}.lora_A.weight" in merged(tmp_path, checkpoint, [lora])[0]
    )
    merged(tmp_path, checkpoint, [lora], layout="diffusers")
    answers.assert_close(merged_by_diffusers("sdxl", before, tmp_path / "out.safetensors").state_dict(), expected)

    for stem, (name, width) in stems.items():
        lengths = lora[f"{stem}.dora_scale"] = 1 + noise(width, 1).abs()
        expected[f"{name}.weight"] *= lengths / expected[f"{name}.weight"].norm(dim=1, keepdim=True)
    assert "3 layers kept as DoRA" in merged(tmp_path, checkpoint, [lora], layout="diffusers")[1]
    answers.assert_close(merged_by_diffusers("sdxl", before, tmp_path / "out.safetensors").state_dict(), expected)
