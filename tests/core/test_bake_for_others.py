"""Baked files hold what their header says, and other programs load them."""

import json
import re

import diffusers
import pytest
import samples
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from support import answers, diffusers_models, files, kitchen, toy
from support.answers import assert_close, assert_same, refused
from weightlift import Checkpoint, Recipe, bake, load_into

WEIGHTS = toy.weights(width=256)
UP = "blocks.0.up.weight"


def record(path):
    return json.loads(Checkpoint(path).metadata["weightlift"])


@pytest.mark.parametrize("stored", ["fp8_e4m3fn", "mxfp8", "unscaled"])
def test_fp8_becomes_int8_when_that_is_asked_for(tmp_path, stored):
    plain = WEIGHTS | {UP: WEIGHTS[UP].to(torch.float8_e4m3fn)}
    source = plain if stored == "unscaled" else dict(Recipe(WEIGHTS, format=stored).stream())
    (path,) = bake(Recipe(source, format="int8_convrot"), tmp_path / "out.safetensors").files
    assert (load_file(path)[UP].dtype, record(path)["format"]) == (torch.int8, "int8_convrot")
    assert answers.error(kitchen.decoded(load_file(path))[UP], WEIGHTS[UP]) < 0.04


@pytest.mark.parametrize(
    ("stored", "options"),
    [("int8", {"format": "fp8_e4m3fn"}), ("nvfp4", {"format": "w6a8"}), (None, {"format": "nvfp4", "max_error": 0.01})],
)
def test_a_header_names_no_format_that_no_layer_got(tmp_path, stored, options):
    recipe = Recipe(
        dict(Recipe(WEIGHTS, format=stored).stream()),
        quantize_include=re.compile(f"^{UP}"),
        fast_matmul=True,
        **options,
    )
    made = record(bake(recipe, tmp_path / "out.safetensors").files[0])
    assert (made["format"], made["include"], made["fast_matmul"]) == (None, [], False)


def test_a_header_names_no_folder_and_no_lora_that_is_off(tmp_path):
    wan = diffusers_models.build("wan")
    wan.save_pretrained(tmp_path / "Private" / "transformer_2", max_shard_size="200KB")
    shapes = {name: tensor.shape for name, tensor in wan.state_dict().items()}
    lora = samples.random_lora(shapes, ["blocks.0.attn1.to_q"], 2, 0)
    paths = [files.save(tmp_path / "Private" / name / "adapter_model.safetensors", lora) for name in ("on", "off")]
    recipe = Recipe(tmp_path / "Private" / "transformer_2", list(zip(paths, (1.0, 0.0), strict=True)))
    (path,) = bake(recipe, tmp_path / "out.safetensors").files
    assert record(path)["loras"] == [{"file": "adapter_model.safetensors", "strength": 1.0, "blocks": ""}]
    assert not any(word in json.dumps(Checkpoint(path).metadata) for word in ("Private", "transformer_2", "on/"))
    other = files.save(tmp_path / "style_high_noise.safetensors", samples.random_lora(shapes, ["proj_out"], 2, 1))
    assert "this model is the low_noise one" in " ".join(Recipe(path, [other]).plan().notes)


@pytest.mark.parametrize("split", [{"max_shard_size": "200KB"}, {"per_block": True}])
@pytest.mark.parametrize("source", ["folder", "single file"])
@pytest.mark.parametrize("name", ["wan", "flux"])
def test_a_folder_in_diffusers_layout_loads_there(tmp_path, name, source, split):
    theirs = diffusers_models.build(name)
    theirs.save_pretrained(tmp_path / "folder")
    type(theirs).from_pretrained(tmp_path / "folder").save_config(tmp_path / "folder")  # which records the path
    path = tmp_path / "folder" if source == "folder" else bake(tmp_path / "folder", tmp_path / "x.safetensors").files[0]
    for overwrite in (False, True):
        bake(Recipe(path, layout="diffusers"), tmp_path / "out", overwrite=overwrite, **split)
    ours = type(theirs).from_pretrained(tmp_path / "out")
    assert_same(ours.state_dict(), theirs.state_dict())
    assert {
        key: ours.config[key] for key in ("num_attention_heads", "attention_head_dim")
    }.items() <= theirs.config.items()
    assert tmp_path.name not in (tmp_path / "out" / "config.json").read_text()
    assert_same(Checkpoint(tmp_path / "out"), theirs.state_dict())
    del ours  # it has the files mapped

    report = bake(
        Recipe(path, format="fp8_e4m3fn", layout="diffusers"), tmp_path / "out", overwrite=True, **split
    ).report
    assert "from_pretrained will not load it" in report
    with pytest.raises(OSError, match="config"):
        type(theirs).from_pretrained(tmp_path / "out")


def test_wan_animate_2_is_told_by_its_header_for_diffusers_names(tmp_path):
    from support import todays_models

    theirs = todays_models.build("animate2")["transformer"]
    theirs.save_pretrained(tmp_path / "folder")
    (path,) = bake(tmp_path / "folder", tmp_path / "comfy.safetensors").files
    bake(Recipe(path, layout="diffusers"), tmp_path / "out", max_shard_size="1GB")
    assert_same(type(theirs).from_pretrained(tmp_path / "out").state_dict(), theirs.state_dict())


@pytest.fixture(scope="module")
def sdxl():
    """A small SDXL's parts in diffusers, and its checkpoint as diffusers reads that back."""
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    torch.manual_seed(0)
    sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "cross_attention_dim": 32, "attention_head_dim": 4}
    kinds = {
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
    }
    unet = diffusers.UNet2DConditionModel(**sizes, **kinds, use_linear_projection=True)
    text = {"intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 9}
    first = transformers.CLIPTextModel(transformers.CLIPTextConfig(hidden_size=32, **text))
    second = transformers.CLIPTextModelWithProjection(
        transformers.CLIPTextConfig(hidden_size=32, projection_dim=24, **text)
    )

    def unet_of(tensors):
        return convert_ldm_unet_checkpoint(dict(tensors), unet.config)

    return unet, first, second, unet_of


def as_open_clip(tensors):
    """The layers of transformers' CLIP under the names that SDXL's checkpoints have for its second encoder."""
    stored = {"text_projection": tensors["text_projection.weight"].T}
    for number in range(2):
        layer, block = f"text_model.encoder.layers.{number}", f"transformer.resblocks.{number}"
        for leaf in ("weight", "bias"):
            stored[f"{block}.attn.in_proj_{leaf}"] = torch.cat(
                [tensors[f"{layer}.self_attn.{x}_proj.{leaf}"] for x in "qkv"]
            )
            for ours, theirs in (
                ("attn.out_proj", "self_attn.out_proj"),
                ("mlp.c_fc", "mlp.fc1"),
                ("mlp.c_proj", "mlp.fc2"),
            ):
                stored[f"{block}.{ours}.{leaf}"] = tensors[f"{layer}.{theirs}.{leaf}"]
    return stored


def test_a_loras_text_encoder_part_is_merged_into_a_full_checkpoint(tmp_path, sdxl):
    unet, first, second, unet_of = sdxl

    def checkpoint(unet, first, second):
        (path,) = bake(Recipe(unet.state_dict(), layout="comfy"), tmp_path / "unet.safetensors", overwrite=True).files
        parts = {
            "model.diffusion_model.": {name: t.clone() for name, t in load_file(path).items()},
            "conditioner.embedders.0.transformer.text_model.": {
                n.removeprefix("text_model."): t for n, t in first.state_dict().items()
            },
            "conditioner.embedders.1.model.": as_open_clip(second.state_dict()),
        }
        return {prefix + name: tensor.clone() for prefix, own in parts.items() for name, tensor in own.items()}

    full, lora, merged = checkpoint(unet, first, second), {}, []
    assert_same(unet_of(full), unet.state_dict())
    layers = ["to_q", "conv1", "k_proj", "v_proj", "out_proj", "fc2", "text_projection"]
    for prefix, model in (("lora_unet_", unet), ("lora_te1_", first), ("lora_te2_", second)):
        wrapped = get_peft_model(model, LoraConfig(r=2, lora_alpha=2, target_modules=layers, init_lora_weights=False))
        for name, tensor in wrapped.state_dict().items():
            module, found, half = name.removeprefix("base_model.model.").partition(".lora_")
            lora |= {f"{prefix}{module.replace('.', '_')}.lora_{half[0]}.weight": tensor.clone()} if found else {}
        merged.append(wrapped.merge_and_unload())
    baked = bake(Recipe(full, [lora], strict=True), tmp_path / "out.safetensors")
    assert_close(load_file(baked.files[0]), checkpoint(*merged))
    assert "layers_left_out" not in record(baked.files[0])["loras"][0]
    alone = bake(Recipe(full, [lora], exclude="text_encoder"), tmp_path / "alone.safetensors")
    assert record(alone.files[0])["loras"][0]["layers_left_out"] == 17


def test_a_baked_encoder_still_loads_into_transformers_bare_model(tmp_path):
    config = transformers.LlamaConfig(vocab_size=9, hidden_size=32, intermediate_size=48, num_hidden_layers=1)
    config.num_attention_heads = config.num_key_value_heads = 1
    theirs, ours = (transformers.LlamaModel(config) for _ in range(2))
    (path,) = bake(theirs.state_dict(), tmp_path / "out.safetensors").files
    assert "model.embed_tokens.weight" in load_file(path)
    load_into(ours, path)
    assert_same(ours.state_dict(), theirs.state_dict())


def test_a_config_of_another_size_is_left_aside_or_named(tmp_path):
    theirs = diffusers_models.build("wan")
    theirs.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    for depth in (1, 8):
        (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 40, "num_layers": depth}))
        baked = bake(tmp_path, tmp_path / "out" / f"{depth}.safetensors")
        assert "config.json is for another size" in baked.report
        assert "num_heads" not in Checkpoint(baked.files[0]).metadata.get("config", "")
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_layers": 8}))
    with refused("config.json is another model's"):
        Recipe(tmp_path).plan()
