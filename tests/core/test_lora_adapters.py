"""Every kind of adapter on every kind of weight, with PEFT, LyCORIS and float64 as the judges."""

import copy

import peft
import pytest
import samples
import torch
from torch import nn

from support import diffusers_models, files
from support.answers import assert_close, refused
from support.lycoris_files import LYCORIS, assert_same_outputs, convolutions, with_lycoris
from support.toy import trained
from weightlift import Recipe


def baked(weights, *loras, **options):
    return dict(Recipe(weights, loras, **options).stream())


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_files_give_lycoris_output(tmp_path, kind):
    model, base, path = with_lycoris(kind, tmp_path)
    assert "4/4 layers" in Recipe(base, [path]).plan().notes[1]
    assert_same_outputs(baked(base, path), model)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["fc", "point", "square", "cube"]),
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["fc", "square"], use_dora=True),
        peft.OFTConfig(oft_block_size=6, target_modules=["fc"]),
        peft.OFTConfig(oft_block_size=4, target_modules=["fc"], use_cayley_neumann=False, block_share=True),
        peft.LoHaConfig(r=2, alpha=5, target_modules=["fc", "point", "square"], use_effective_conv2d=True),
        peft.LoKrConfig(r=2, alpha=5, target_modules=["fc", "point", "square"]),
        peft.LoKrConfig(r=16, alpha=5, target_modules=["fc", "square"], rank_pattern={"fc": 8}),
    ],
    ids=["LoRA", "DoRA", "OFT", "exact OFT with one block", "LoHa", "LoKr", "LoKr in full"],
)
def test_peft_files_merge_as_peft_does(tmp_path, config):
    base = convolutions().state_dict()
    model = trained(peft.get_peft_model(convolutions(), config))
    model.save_pretrained(tmp_path)
    assert_close(baked(base, tmp_path), model.merge_and_unload().state_dict())


def test_peft_embeddings_and_transposed_layers(tmp_path):
    from transformers.pytorch_utils import Conv1D

    model = nn.ModuleDict({"table": nn.Embedding(9, 6), "turned": Conv1D(6, 6)})
    base = copy.deepcopy(model.state_dict())
    wrapped = trained(
        peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["table", "turned"], fan_in_fan_out=True))
    )
    wrapped.save_pretrained(tmp_path)
    assert_close(baked(base, tmp_path), wrapped.merge_and_unload().state_dict())


def test_pointwise_and_fp8_factors_on_a_linear_weight():
    base = {"fc.weight": torch.randn(32, 24)}
    up, down = torch.randn(32, 2, 1, 1).to(torch.float8_e4m3fn), torch.randn(2, 24, 1, 1).to(torch.float8_e5m2)
    lora = {"fc.lora_up.weight": up, "fc.lora_down.weight": down}
    change = up.double().flatten(1) @ down.double().flatten(1)
    assert_close(baked(base, lora), {"fc.weight": base["fc.weight"] + change})
    assert_close(
        baked(base, lora | {"fc.lora_up.scale_weight": torch.tensor(0.5)}),
        {"fc.weight": base["fc.weight"] + change / 2},
    )


def test_the_magnitude_on_the_strip_holds_for_factors_that_are_alike():
    up, down = torch.randn(256, 1).repeat(1, 16).sign(), torch.randn(1, 64).repeat(16, 1)
    recipe = Recipe({"fc.weight": torch.zeros(256, 64)}, [({"fc.lora_A": down, "fc.lora_B": up}, -0.5)])
    assert recipe.stack(recipe.open()).coverage[0].magnitudes() == {
        "fc.weight": pytest.approx(float((up @ down).norm()) / 2)
    }


@pytest.mark.parametrize("outliers", [1, 300])
def test_the_magnitude_of_a_large_lora_is_estimated_within_a_fifth(outliers):
    up, down = torch.randn(1536, 32, generator=torch.manual_seed(0)), torch.randn(32, 8960)
    down[:, 1:4] *= outliers
    recipe = Recipe({"fc.weight": torch.empty(1536, 8960)}, [{"fc.lora_A": down, "fc.lora_B": up}])
    assert recipe.stack(recipe.open()).coverage[0].magnitudes()["fc.weight"] == pytest.approx(
        float((up @ down).norm()), rel=0.2
    )


def test_dora_strength_moves_from_the_base_to_the_trained_weight():
    weight, up, down, magnitude = torch.randn(8, 6), torch.randn(8, 2), torch.randn(2, 6), torch.rand(8) + 1
    moved = weight.double() + up.double() @ down.double()
    full = moved * (magnitude / moved.norm(dim=1))[:, None]
    lora = {"fc.lora_A.weight": down, "fc.lora_B.weight": up, "fc.lora_magnitude_vector": magnitude}
    assert_close(baked({"fc.weight": weight}, (lora, 0.25)), {"fc.weight": 0.75 * weight + 0.25 * full})


@pytest.fixture(scope="module")
def flux():
    return diffusers_models.build("flux").state_dict()


def pair(stem, rows, columns=128, seed=0, down=".lora_A.weight", up=".lora_B.weight"):
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        stem + down: torch.randn(2, columns, generator=generator),
        stem + up: torch.randn(rows, 2, generator=generator),
    }
    return tensors, tensors[stem + up].double() @ tensors[stem + down].double()


def test_some_split_parts_go_to_their_rows_of_a_fused_weight(flux):
    fused = baked(flux, layout="comfy")
    (k, k_change), (mlp, mlp_change) = (
        pair("transformer.single_transformer_blocks.1.attn.to_k", 128),
        pair("lora_unet_single_transformer_blocks_1_proj_mlp", 512, seed=1),
    )
    expected = {name: tensor.double() for name, tensor in fused.items()}
    expected["single_blocks.1.linear1.weight"][128:256] += k_change
    expected["single_blocks.1.linear1.weight"][384:] += 0.5 * mlp_change
    expected["single_blocks.1.linear1.bias"][128:256] += 1
    assert_close(
        baked(fused, k | {"transformer.single_transformer_blocks.1.attn.to_k.diff_b": torch.ones(128)}, (mlp, 0.5)),
        expected,
    )


@pytest.mark.parametrize("layout", ["diffusers", "comfy"])
def test_xlabs_and_swapped_halves(flux, layout):
    xlabs = {"down": ".down.weight", "up": ".up.weight"}
    parts = [
        pair("double_blocks.0.processor.qkv_lora2", 384, **xlabs),
        pair("double_blocks.0.processor.proj_lora1", 128, **xlabs),
        pair("single_blocks.1.processor.qkv_lora", 384, **xlabs),
        pair("single_blocks.1.processor.proj_lora", 128, 640, **xlabs),
        pair("lora_unet_final_layer_adaLN_modulation_1", 256),
    ]
    names = [f"transformer_blocks.0.attn.{name}" for name in ("add_q_proj", "add_k_proj", "add_v_proj", "to_out.0")]
    names += [f"single_transformer_blocks.1.{name}" for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_out")]
    changes = [*parts[0][1].chunk(3), parts[1][1], *parts[2][1].chunk(3), parts[3][1], parts[4][1].roll(128, 0)]
    expected = flux | {
        f"{name}.weight": flux[f"{name}.weight"] + change
        for name, change in zip([*names, "norm_out.linear"], changes, strict=True)
    }
    found = baked(
        baked(flux, layout=layout), {name: tensor for tensors, _ in parts for name, tensor in tensors.items()}
    )
    assert_close(baked(found, layout="diffusers"), expected)


DOUBLE, SINGLE = "transformer_blocks.1.", "single_transformer_blocks.1."
QKV, ADDED = [f"attn.to_{x}" for x in "qkv"], [f"attn.add_{x}_proj" for x in "qkv"]


@pytest.mark.parametrize("layout", ["diffusers", "comfy"])
@pytest.mark.parametrize(
    ("family", "stem", "block", "parts"),
    [
        ("flux", "transformer.transformer_blocks.1.attn.to_qkv", DOUBLE, QKV),
        ("flux", "lycoris_transformer_blocks_1_attn_to_added_qkv", DOUBLE, ADDED),
        ("flux", "transformer.single_transformer_blocks.1.attn.to_qkv", SINGLE, QKV),
        ("wan", "transformer.blocks.1.attn2.to_kv", "blocks.1.", ["attn2.to_k", "attn2.to_v"]),
        ("wan", "lycoris_blocks_1_cross_attn_to_out_0", "blocks.1.", ["attn2.to_out.0"]),
        ("flux", "transformer.double_blocks.1.txt_attn.qkv.1", DOUBLE, ["attn.add_k_proj"]),
        ("flux", "transformer.single_blocks.1.linear1.3", SINGLE, ["proj_mlp"]),
        ("hunyuanvideo", "transformer.double_blocks.1.img_attn_qkv.2", DOUBLE, ["attn.to_v"]),
        ("hunyuanvideo", "transformer.double_blocks.1.img_mlp.fc0", DOUBLE, ["ff.net.0.proj"]),
        ("flux", "blocks.1.attn.b_to_qkv", DOUBLE, ADDED),
        ("flux", "blocks.1.attn.a_to_out", DOUBLE, ["attn.to_out.0"]),
        ("flux", "blocks.1.ff_b.2", DOUBLE, ["ff_context.net.2"]),
        ("flux", "blocks.1.norm1_a.linear", DOUBLE, ["norm1.linear"]),
        ("flux", "single_blocks.1.to_qkv_mlp", SINGLE, [*QKV, "proj_mlp"]),
        ("flux", "single_blocks.1.proj_out", SINGLE, ["proj_out"]),
        ("flux", "single_blocks.1.norm.linear", SINGLE, ["norm.linear"]),
    ],
)
def test_trainers_own_names_for_layers(layout, family, stem, block, parts):
    base, names = diffusers_models.build(family).state_dict(), [f"{block}{part}.weight" for part in parts]
    sizes = [len(base[name]) for name in names]
    lora, change = pair(stem, sum(sizes), base[names[0]].shape[1])
    expected = base | {name: base[name] + rows for name, rows in zip(names, change.split(sizes), strict=True)}
    assert_close(baked(baked(baked(base, layout=layout), lora), layout="diffusers"), expected)


@pytest.mark.parametrize("layout", ["diffusers", "comfy"])
def test_a_layer_that_a_file_holds_fused_and_split_is_applied_once(flux, layout):
    base, (fused, change) = baked(flux, layout=layout), pair("double_blocks.1.img_attn.qkv", 384)
    down, up = fused.values()
    split = {f"{DOUBLE}{part}.lora_A.weight": down for part in QKV}
    split |= {f"{DOUBLE}{part}.lora_B.weight": rows for part, rows in zip(QKV, up.chunk(3), strict=True)}
    names = [f"{DOUBLE}{part}.weight" for part in QKV]
    expected = flux | {name: flux[name] + rows for name, rows in zip(names, change.chunk(3), strict=True)}
    assert_close(baked(baked(base, fused | split), layout="diffusers"), expected)
    assert "1 layer is in the file twice" in Recipe(base, [fused | split]).plan().notes[2]
    assert "twice, and applied once" in Recipe(base, [fused | split], strict=True).plan().notes[2]
    up_name = next(name for name in fused if "lora_B" in name)
    for other in (torch.cat([up[:256], -up[256:]]), up[:200], torch.cat([up[:-2], -up[-2:]])):
        differing = fused | split | {up_name: other}
        with refused("img_attn.qkv", "different values"):
            Recipe(base, [differing]).plan()
    with refused("img_attn.qkv", "not clear which one counts"):
        baked(base, fused | {name: tensor for name, tensor in split.items() if "to_q" in name})
    lengths, whole = torch.rand(384, 1) + 1, up_name.replace("lora_B.weight", "dora_scale")
    split |= {f"{DOUBLE}{part}.dora_scale": rows for part, rows in zip(QKV, lengths.chunk(3), strict=True)}
    assert "applied once" in Recipe(base, [fused | split | {whole: lengths}], strict=True).plan().notes[3]
    for other in (lengths.flip(0), lengths[:128].T):
        with refused("img_attn.qkv", "different values"):
            Recipe(base, [fused | split | {whole: other}], strict=True).plan()


@pytest.mark.parametrize(
    ("settings", "share"), [({}, 1), ({"ss_network_alpha": "3.0"}, 1 / 3), ({"ss_network_args": "{}"}, 1 / 3)]
)
def test_kohyas_split_qkv_has_the_strength_that_it_was_trained_with(tmp_path, flux, settings, share):
    parts, stem = [pair("x", 128, seed=seed) for seed in range(3)], "lora_unet_double_blocks_1_img_attn_qkv"
    lora = {
        f"{stem}.lora_down.weight": torch.cat([tensors["x.lora_A.weight"] for tensors, _ in parts]),
        f"{stem}.lora_up.weight": torch.block_diag(*(tensors["x.lora_B.weight"] for tensors, _ in parts)),
        f"{stem}.alpha": torch.tensor(1.0),
    }
    metadata = {"ss_network_args": '{"split_qkv": "True"}', "ss_network_dim": "2", "ss_network_alpha": "1.0"}
    names = [f"{DOUBLE}{part}.weight" for part in QKV]
    expected = flux | {name: flux[name] + share * change / 2 for name, (_, change) in zip(names, parts, strict=True)}
    assert_close(baked(flux, files.save(tmp_path / "split.safetensors", lora, metadata | settings)), expected)


def test_dora_on_a_part_of_a_fused_weight_uses_only_that_parts_rows(flux):
    stem = "transformer_blocks.0.attn.to_v"
    for magnitude, axis in ((torch.rand(128, 1) + 1, 1), (torch.rand(1, 128) + 1, 0)):
        tensors, change = pair(stem, 128)
        moved = flux[f"{stem}.weight"] + change
        found = baked(baked(flux, layout="comfy"), tensors | {f"{stem}.dora_scale": magnitude})
        assert_close(
            baked(found, layout="diffusers"),
            flux | {f"{stem}.weight": moved * magnitude / moved.norm(dim=axis, keepdim=True)},
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_column_dora_of_a_fused_weight_on_split_weights_takes_its_lengths_from_all_parts(flux, dtype):
    names = [f"single_transformer_blocks.1.{x}.weight" for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")]
    base, magnitude = {name: tensor.to(dtype) for name, tensor in flux.items()}, torch.rand(1, 128) + 1
    dora, change = pair("lora_unet_single_blocks_1_linear1", 896)
    earlier, k_change = pair("transformer.single_transformer_blocks.1.attn.to_k", 128, seed=1)
    before = torch.cat([base[name].double() for name in names])
    before[128:256] += k_change
    after = before.lerp((before + change) * magnitude / (before + change).norm(dim=0), 0.5)
    dora["lora_unet_single_blocks_1_linear1.dora_scale"] = magnitude
    expected = base | dict(zip(names, after.to(dtype).split([128, 128, 128, 512]), strict=True))
    assert_close(baked(base, earlier, (dora, 0.5)), expected, 1e-6 if dtype == torch.float32 else 1e-4)


@pytest.mark.parametrize("spelling", ["musubi", "diffusers"])
def test_hunyuanvideo_and_musubi_loras_on_framepack(spelling):
    base = diffusers_models.build("framepack").state_dict()
    modules = {
        "double_blocks_1_txt_attn_qkv": [f"transformer_blocks.1.attn.add_{x}_proj" for x in "qkv"],
        "double_blocks_0_img_mlp_fc1": ["transformer_blocks.0.ff.net.0.proj"],
        "single_blocks_1_linear1": [
            f"single_transformer_blocks.1.{x}" for x in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
        ],
        "single_transformer_blocks_0_attn_to_q": ["single_transformer_blocks.0.attn.to_q"],
    }
    lora, expected = {}, dict(base)
    for module, parts in modules.items():
        sizes = [len(base[f"{part}.weight"]) for part in parts]
        stem = (
            f"lora_unet_{module}"
            if spelling == "musubi"
            else f"transformer.{module}".replace("_1_", ".1.").replace("_0_", ".0.")
        )
        tensors, change = pair(stem, sum(sizes))
        lora |= tensors | {f"{stem}.alpha": torch.tensor(1.0)}
        expected |= {
            f"{part}.weight": base[f"{part}.weight"] + rows / 2
            for part, rows in zip(parts, change.split(sizes), strict=True)
        }
    assert_close(baked(base, lora, strict=True), expected)


def test_refusal_names_the_family_and_size(tmp_path, flux):
    shapes = {"blocks.0.self_attn.q.weight": (5120, 5120), "blocks.0.ffn.0.weight": (13824, 5120)}
    lora = files.save(
        tmp_path / "orbit.safetensors", samples.random_lora(shapes, samples.block_linears(shapes), 1, 0, 1.0)
    )
    with refused("orbit.safetensors matches nothing", "made for Wan 14B", "this model is Flux"):
        baked(flux, lora)
    with refused("orbit.safetensors", "wrong shape", "made for Wan 14B", "this model is Wan (width 96)"):
        baked(diffusers_models.build("wan").state_dict(), lora)
