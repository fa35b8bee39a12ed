"""This year's tables against diffusers' converters, and the names that `bake` and `Recipe.stream` give."""

import json
import math
import re

import pytest
import samples
import torch
from diffusers.loaders import single_file_utils as converters
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from support import answers, diffusers_models, files, todays_models
from support.answers import assert_same, refused
from weightlift import Checkpoint, Recipe, bake, load_into
from weightlift.__main__ import main

CONVERTERS = {
    "qwenimage21": converters.convert_qwen_image21_transformer_checkpoint_to_diffusers,
    "flux3": converters.convert_flux3_transformer_checkpoint_to_diffusers,
    "krea2": converters.convert_krea2_transformer_checkpoint_to_diffusers,
    "flux2": converters.convert_flux2_transformer_checkpoint_to_diffusers,
    "h3": lambda tensors: converters.convert_minimax_h3_transformer_checkpoint_to_diffusers(tensors, {}),
}


def weights_of(name):
    return dict(todays_models.build(name)["transformer"].state_dict())


@pytest.mark.parametrize("name", CONVERTERS)
def test_diffusers_converter_undoes_a_baked_file_with_a_lora_on_every_layer(tmp_path, name):
    pipeline = todays_models.build(name)
    folder, names = todays_models.save(pipeline, tmp_path / name), set(pipeline["transformer"].state_dict())
    pipeline, _ = todays_models.with_peft_lora(pipeline, tmp_path / "lora.safetensors")
    (out,) = bake(Recipe(folder, [tmp_path / "lora.safetensors"], strict=True), tmp_path / "out.safetensors").files
    assert set(load_file(out)) != names
    answers.assert_close(CONVERTERS[name](load_file(out)), pipeline["transformer"].state_dict())


def test_animate_2_in_its_three_layouts(tmp_path):
    theirs = weights_of("animate2")
    original = dict(Recipe(theirs, layout="original").stream())
    assert "blocks.1.block.cross_attn.k_img.weight" in original
    assert_same(converters.convert_wan_animate_2_transformer_to_diffusers(dict(original)), theirs)
    for number, source in enumerate((theirs, original)):
        baked = Checkpoint(bake(source, tmp_path / f"{number}.safetensors").files[0])
        assert_same(baked, {name.replace(".block.", "."): tensor for name, tensor in original.items()})
        assert json.loads(baked.metadata["config"])["transformer"]["model_type"] == "animate2"


def test_flux_3_with_fused_attention_is_the_same_model():
    apart = dict(Recipe(weights_of("flux3"), layout="original").stream())
    fused = {name: tensor for name, tensor in apart.items() if not name.endswith("_proj.weight")}
    for stem in (name.removesuffix("q_proj.weight") for name in apart if name.endswith("q_proj.weight")):
        fused[f"{stem}qkv.weight"] = torch.cat([apart[f"{stem}{x}_proj.weight"] for x in "qkv"])
    assert_same(dict(Recipe(fused, layout="diffusers").stream()), weights_of("flux3"))
    stem = "single_blocks.1"
    for weights, module, rows, changed, first in ((fused, "k_proj", 256, "qkv", 256), (apart, "qkv", 768, "v_proj", 0)):
        lora = {
            f"{stem}.{module}.lora_A.weight": torch.ones(1, 256),
            f"{stem}.{module}.lora_B.weight": torch.ones(rows, 1),
        }
        name = f"{stem}.{changed}.weight"
        change = (dict(Recipe(weights, [lora], strict=True).stream())[name] - weights[name])[:, 0]
        assert change.round().nonzero().flatten().tolist() == list(range(first, first + 256))


def test_hunyuanvideo_15_has_its_makers_split_attention_and_comfyuis_fused_one():
    theirs = weights_of("hunyuanvideo15")
    original, comfy = (dict(Recipe(theirs, layout=layout).stream()) for layout in ("original", "comfy"))
    assert torch.equal(original["double_blocks.1.txt_attn_k.bias"], theirs["transformer_blocks.1.attn.add_k_proj.bias"])
    published = {name: tensor for name, tensor in original.items() if name.split(".")[-2][-6:-1] != "attn_"}
    published |= {name.replace("_attn.qkv", "_attn_qkv"): t for name, t in comfy.items() if "_attn.qkv" in name}
    for source in (original, published):
        assert_same(dict(Recipe(source, layout="comfy").stream()), comfy)


@settings(max_examples=12)
@given(heads=st.integers(1, 5), width=st.sampled_from([8, 96, 128]))
def test_h3s_rows_for_each_head_are_those_of_diffusers_converter(heads, width):
    config = todays_models.PIPELINES["h3"]["transformer"][1] | {
        "num_attention_heads": heads,
        "attention_head_dim": width,
    }
    with torch.device("meta"):
        empty = todays_models.diffusers.MiniMaxH3Transformer3DModel(**config)
    theirs = samples.random_weights({name: tuple(t.shape) for name, t in empty.state_dict().items()})
    original = dict(Recipe(theirs, layout="original").stream())
    assert_same(
        converters.convert_minimax_h3_transformer_checkpoint_to_diffusers(original, config, "interleaved"), theirs
    )


@pytest.fixture
def h3(tmp_path):
    """diffusers' weights, ComfyUI's, and the makers' own shards."""
    theirs = weights_of("h3")
    comfy = dict(Recipe(theirs, layout="comfy").stream())
    folder = tmp_path / "FL2VA" / "transformer"
    samples.write_shards(folder, {n: per_head(t) if "qkv" in n else t for n, t in comfy.items()}, 2)
    (folder / "config.json").write_text('{"_class_name": "MiniMaxH3DiTModel"}')
    return theirs, comfy, folder


def per_head(rows):
    return rows.unflatten(0, (3, 2, -1)).transpose(0, 1).flatten(0, 2)


def test_h3s_own_shards_are_regrouped_once_wherever_they_go(tmp_path, h3):
    theirs, comfy, folder = h3
    for options in ({"max_shard_size": "1MB"}, {}):
        baked = bake(folder, tmp_path / ("set" if options else "FL2VA/transformer/one.safetensors"), **options)
        assert "regrouped" in baked.report
        assert_same(Checkpoint(baked.files[0]), comfy)
        again = Recipe(baked.files[0], layout="comfy")
        assert_same(dict(again.stream()), comfy)
        assert "assumed" not in " ".join(again.plan().notes)
    (folder / "one.safetensors").unlink()
    (kept,) = bake(Recipe(folder, layout="original"), tmp_path / "kept.safetensors").files
    module = todays_models.empty("h3")["transformer"]
    load_into(module, kept)
    assert_same(module.state_dict(), theirs)
    (folder / "config.json").unlink()
    assert "assumed to be in ComfyUI's order" in bake(folder, tmp_path / "assumed.safetensors").report


def test_the_makers_h3_class_gets_its_own_order_of_rows(h3):
    _, comfy, folder = h3
    name = "blocks.0.attn.qkv_proj.weight"
    for kind, source in (("Holder", folder), ("MiniMaxH3DiTModel", comfy)):
        module = type(kind, (torch.nn.Module,), {})()
        for key, tensor in comfy.items():
            *path, leaf = key.split(".")
            owner = module
            for part in path:
                owner = owner._modules.setdefault(part, torch.nn.Module())
            owner.register_buffer(leaf, torch.zeros_like(tensor))
        load_into(module, source)
        assert torch.equal(module.state_dict()[name], per_head(comfy[name]))


def test_an_order_of_h3s_rows_that_is_only_assumed_is_said(tmp_path, h3):
    lora = samples.random_lora({"x.weight": (768, 64)}, ["x"], 4, 0)
    from_peft = {n.replace("diffusion_model.x", "base_model.model.blocks.1.attn.qkv_proj"): t for n, t in lora.items()}
    assert "put `.default`" in " ".join(Recipe(h3[2], [from_peft]).plan().notes)
    (baked,) = bake(Recipe(h3[1], format="int8"), tmp_path / "int8.safetensors").files
    assert "assumed to be in ComfyUI's order" in " ".join(Recipe(baked).plan().notes)


@pytest.mark.parametrize("ending", [".weight", ".default.weight"])
@pytest.mark.parametrize("layout", [None, "comfy", "diffusers"])
def test_a_lora_on_h3s_fused_attention_reaches_the_rows_that_it_was_trained_on(h3, layout, ending):
    _, comfy, folder = h3
    name, (down, up) = "blocks.1.attn.qkv_proj", samples.random_lora({"x.weight": (768, 64)}, ["x"], 4, 0).values()
    lora = {f"{name}.lora_A{ending}": down, f"{name}.lora_B{ending}": per_head(up) if "default" in ending else up}
    recipe, expected = (
        Recipe(folder, [lora], layout=layout),
        comfy[f"{name}.weight"].double() + up.double() @ down.double(),
    )
    found = dict(recipe.stream())
    if layout == "diffusers":
        found[f"{name}.weight"] = torch.cat([found[f"transformer_blocks.1.attn.to_{x}.weight"] for x in "qkv"])
    assert answers.error(found[f"{name}.weight"], expected if layout else per_head(expected)) < 1e-6
    assert ("take `.default` out" in " ".join(recipe.plan().notes)) == ("default" in ending)
    assert max(len(patch.spans) for step in recipe.plan().steps for patch, _ in step.patches) <= 2  # not one a head


@pytest.mark.parametrize("gate_first", [False, True])
def test_simpletuner_says_which_half_of_h3s_mlp_comes_first(tmp_path, h3, gate_first):
    stem, (down, up) = (
        "transformer.transformer_blocks.0.ff.net.0.proj",
        (torch.ones(1, 64), torch.arange(192.0)[:, None]),
    )
    header = {"lora_adapter_metadata": json.dumps({"transformer.r": 1, "transformer.swiglu_gate_first": gate_first})}
    lora = files.save(
        tmp_path / "lora.safetensors", {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up}, header
    )
    change = dict(Recipe(h3[1], [lora]).stream())["blocks.0.mlp.fc1.weight"] - h3[1]["blocks.0.mlp.fc1.weight"]
    assert torch.equal(change[:, 0].round(), up[:, 0].roll(0 if gate_first else 96))


@pytest.mark.parametrize("name", ["h3", "krea2", "flux2", "hunyuanvideo15", "qwenimage21", "flux3"])
def test_a_stream_keeps_its_names_and_a_folder_has_comfyuis_unless_a_layout_is_asked_for(tmp_path, name):
    theirs = weights_of(name)
    source = files.save(tmp_path / "model.safetensors", theirs)
    assert_same(dict(Recipe(source).stream()), theirs)
    assert_same(Checkpoint(bake(Recipe(source, layout="diffusers"), tmp_path / "set", per_block=True).files[0]), theirs)
    single = load_file(bake(source, tmp_path / "one.safetensors").files[0])
    assert main(["bake", str(source), "--max-shard-size", "1MB", "-o", str(tmp_path / "comfy")]) == 0
    assert_same(Checkpoint(tmp_path / "comfy"), single)
    assert (
        main(["bake", str(tmp_path / "comfy"), "--layout", "diffusers", "-o", str(tmp_path / "back.safetensors")]) == 0
    )
    assert_same(load_file(tmp_path / "back.safetensors"), theirs)


def test_a_prefix_goes_from_a_stream_and_a_file_and_stays_for_a_module_that_has_it(tmp_path):
    comfy = dict(Recipe(weights_of("krea2"), layout="comfy").stream())
    stored = {f"net.{name}": tensor for name, tensor in comfy.items()}
    assert_same(dict(Recipe(stored).stream()), comfy)
    assert set(dict(Recipe(stored, include="first.*").stream())) == {"first.weight", "first.bias"}
    assert_same(load_file(bake(stored, tmp_path / "one.safetensors").files[0]), comfy)
    theirs = weights_of("krea2")
    holder = torch.nn.ModuleDict({"net": todays_models.empty("krea2")["transformer"]})
    load_into(holder, stored)
    assert_same(holder["net"].state_dict(), theirs)


def test_a_pipelines_second_folder_is_left_out_of_a_module_that_lacks_it(tmp_path):
    pipeline = todays_models.build("ltx23")
    folder = todays_models.save(pipeline, tmp_path / "ltx")
    baked = bake(folder, tmp_path / "one.safetensors")
    assert "video_text_proj_in" in baked.report
    for source in (folder, baked.files[0]):
        module = todays_models.empty("ltx23")["transformer"]
        load_into(module, source)
        assert_same(module.state_dict(), pipeline["transformer"].state_dict())


@pytest.mark.parametrize("name", ["ltx2", "animate"])
def test_a_file_in_two_layouts_opens_whole(name):
    """Version 1 files of these have ComfyUI's names only for the layers that they share with the older family."""
    theirs = weights_of(name)
    older = diffusers_models.build("ltxvideo" if name == "ltx2" else "wan-i2v").state_dict()
    shared = {key for key in theirs if re.sub(r"blocks\.\d", "blocks.0", key) in older}
    steps = Recipe(theirs, layout="comfy").plan().steps
    comfy = {step.source.load().data_ptr(): step.name for step in steps if step.is_view}
    mixed = {comfy[tensor.data_ptr()] if key in shared else key: tensor for key, tensor in theirs.items()}
    assert set(mixed) - set(theirs)
    assert set(mixed) - set(comfy.values())
    module = todays_models.empty(name)["transformer"]
    load_into(module, mixed)
    assert_same(module.state_dict(), theirs)


@pytest.mark.parametrize("name", todays_models.PIPELINES)
def test_a_table_accounts_for_every_weight_and_misses_any_that_is_lost(tmp_path, name):
    shapes = {key: tensor.shape for key, tensor in todays_models.empty(name)["transformer"].state_dict().items()}
    weights = {key: torch.zeros(()).expand(shape) for key, shape in shapes.items()}
    for layout in (None, "comfy", "original"):
        converted = (
            weights
            if layout is None
            else {s.name: torch.zeros(()).expand(s.spec.shape) for s in Recipe(weights, layout=layout).plan().steps}
        )
        assert "relative" not in Recipe(converted).plan().notes[0]
    outside = [key for key in shapes if "blocks." not in key and "face_adapter" not in key and key.endswith("weight")]
    for lost in (
        sorted(outside, key=lambda key: -math.prod(shapes[key]))[:4]
        if name != "chroma"
        else ["context_embedder.weight"]
    ):
        with refused("is incomplete", lost.removesuffix(".weight")):
            Recipe({key: tensor for key, tensor in weights.items() if key != lost}).plan()


def test_a_relative_in_diffusers_layout_is_not_baked_as_the_older_model(tmp_path):
    theirs = diffusers_models.build("wan").state_dict() | {"fps_embedding.weight": torch.ones(2, 96)}
    source = files.save(tmp_path / "skyreels.safetensors", theirs)
    with refused("skyreels.safetensors", "a relative of Wan", "fps_embedding.weight", "layout `diffusers`"):
        bake(source, tmp_path / "out.safetensors")
    assert_same(load_file(bake(Recipe(source, layout="diffusers"), tmp_path / "out.safetensors").files[0]), theirs)


def test_bake_says_when_comfyui_will_not_read_a_folder_without_a_table(tmp_path):
    model = todays_models.diffusers.SanaTransformer2DModel(
        num_attention_heads=2,
        attention_head_dim=4,
        num_layers=1,
        num_cross_attention_heads=2,
        cross_attention_head_dim=4,
        cross_attention_dim=8,
    )
    model.save_pretrained(tmp_path / "sana")
    report = bake(tmp_path / "sana", tmp_path / "out.safetensors").report
    assert "SanaTransformer2DModel" in report
    assert "ComfyUI will not read the result" in report
