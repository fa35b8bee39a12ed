"""Every kind of adapter on every kind of weight, with PEFT, LyCORIS and float64 as the judges."""

import copy

import peft
import pytest
import samples
import torch
from torch import nn

from support import answers, diffusers_models, files
from support.answers import assert_close, refused
from weightlift import Recipe


def convolutions():
    torch.manual_seed(0)
    layers = {
        "fc": nn.Linear(24, 32),
        "point": nn.Conv2d(24, 32, 1),
        "square": nn.Conv2d(24, 32, 3),
        "cube": nn.Conv3d(24, 32, (1, 2, 2)),
    }
    return nn.ModuleDict(layers).requires_grad_(False)


def shaken(module):
    torch.manual_seed(1)
    for parameter in module.parameters():
        if parameter.requires_grad:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def baked(weights, *loras, **options):
    return dict(Recipe(weights, loras, **options).stream())


LYCORIS = {
    "LoCon": {"algo": "locon"},
    "LoCon with lora_mid": {"algo": "locon", "use_tucker": True},
    "DoRA by row": {"algo": "locon", "dora_wd": True, "wd_on_output": True},
    "DoRA by column": {"algo": "locon", "dora_wd": True, "wd_on_output": False},
    "rsLoRA": {"algo": "locon", "rs_lora": True},
    "LoHa": {"algo": "loha"},
    "LoHa with cores": {"algo": "loha", "use_tucker": True},
    "LoHa with DoRA": {"algo": "loha", "dora_wd": True},
    "LoKr": {"algo": "lokr", "factor": 2},
    "LoKr in full": {"algo": "lokr", "full_matrix": True},
    "LoKr of factors": {"algo": "lokr", "decompose_both": True, "linear_dim": 1, "conv_dim": 1},
    "LoKr with a core": {"algo": "lokr", "factor": 2, "use_tucker": True},
}


@pytest.mark.parametrize("kind", LYCORIS)
def test_lycoris_files_give_lycoris_output(tmp_path, kind):
    from lycoris import create_lycoris

    model = convolutions()
    base, plain = {name: tensor.clone() for name, tensor in model.state_dict().items()}, copy.deepcopy(model)
    options = {"linear_dim": 2, "linear_alpha": 3, "conv_dim": 2, "conv_alpha": 1} | LYCORIS[kind]
    network = create_lycoris(model, 1.0, **options)
    network.apply_to()
    shaken(network).eval().save_weights(str(tmp_path / "lycoris.safetensors"), torch.float32, {})
    assert Recipe(base, [tmp_path / "lycoris.safetensors"]).plan().stack.coverage[0].matched == 4
    plain.load_state_dict(baked(base, tmp_path / "lycoris.safetensors"))
    for name, shape in (
        ("fc", (5, 24)),
        ("point", (1, 24, 5, 5)),
        ("square", (1, 24, 5, 5)),
        ("cube", (1, 24, 2, 4, 4)),
    ):
        x = torch.randn(shape)
        assert answers.error(plain[name](x), model[name](x).detach()) < 1e-5, name


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["fc", "point", "square", "cube"]),
        peft.LoraConfig(r=2, lora_alpha=5, target_modules=["fc", "square"], use_dora=True),
        peft.LoHaConfig(r=2, alpha=5, target_modules=["fc", "point", "square"], use_effective_conv2d=True),
        peft.LoKrConfig(r=2, alpha=5, target_modules=["fc", "point", "square"]),
        peft.LoKrConfig(r=16, alpha=5, target_modules=["fc", "square"], rank_pattern={"fc": 8}),
    ],
    ids=["LoRA", "DoRA", "LoHa", "LoKr", "LoKr in full"],
)
def test_peft_files_merge_as_peft_does(tmp_path, config):
    base = convolutions().state_dict()
    model = shaken(peft.get_peft_model(convolutions(), config))
    model.save_pretrained(tmp_path)
    assert_close(baked(base, tmp_path), model.merge_and_unload().state_dict())


def test_peft_embeddings_and_transposed_layers(tmp_path):
    from transformers.pytorch_utils import Conv1D

    model = nn.ModuleDict({"table": nn.Embedding(9, 6), "turned": Conv1D(6, 6)})
    base = copy.deepcopy(model.state_dict())
    wrapped = shaken(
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
