"""Every spelling of a LoRA, and of its scale."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from support import answers, diffusers_models, files, toy
from support.answers import assert_close, refused
from support.toy import trained
from weightlift import Lora, Recipe, WeightliftError

WEIGHTS = toy.weights()
UP, DOWN = torch.randn(128, 4, generator=torch.manual_seed(0)), torch.randn(4, 32)


def baked(*loras, source=WEIGHTS, **options):
    return dict(Recipe(source, loras, **options).stream())


def with_delta(scale, name="blocks.1.up.weight"):
    return WEIGHTS | {name: WEIGHTS[name].double() + scale * UP.double() @ DOWN.double()}


@pytest.mark.parametrize(
    ("stem", "down", "up", "dialect"),
    [
        ("lora_unet_blocks_1_up", ".lora_down.weight", ".lora_up.weight", "kohya"),
        ("lora_unet__blocks_1_up_", ".lora_down.weight", ".lora_up.weight", "kohya"),
        ("lora_transformer_blocks_1_up", ".lora_down.weight", ".lora_up.weight", "OneTrainer"),
        ("lycoris_blocks_1_up", ".lora_down.weight", ".lora_up.weight", "LyCORIS"),
        ("transformer.blocks.1.up", ".lora_A.weight", ".lora_B.weight", "diffusers"),
        ("unet.blocks.1.up", ".lora.down.weight", ".lora.up.weight", "diffusers"),
        ("unet.blocks.1.up", "_lora.down.weight", "_lora.up.weight", "diffusers"),
        ("unet.blocks.1.up", ".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight", "diffusers"),
        ("base_model.model.blocks.1.up", ".lora_A.weight", ".lora_B.weight", "PEFT"),
        ("blocks.1.up", ".lora_A", ".lora_B", "PEFT"),
        ("diffusion_model.blocks.1.up", ".lora_A.weight", ".lora_B.weight", "diffusion-pipe"),
        ("diffusion_model._orig_mod.blocks.1.up", ".lora_down.weight", ".lora_up.weight", "ComfyUI"),
        ("blocks.1.up", ".lora_A.default.weight", ".lora_B.default.weight", "DiffSynth"),
    ],
)
@pytest.mark.parametrize("alpha", [None, 2])
def test_spellings(stem, down, up, dialect, alpha):
    lora = {stem + down: DOWN, stem + up: UP} | ({f"{stem}.alpha": torch.tensor(alpha)} if alpha else {})
    assert_close(baked((lora, -0.7)), with_delta(-0.7 * (alpha or 4) / 4))
    assert f"1/1 layers   rank 4, {dialect}" in Recipe(WEIGHTS, [lora]).plan().notes[1]


@pytest.mark.parametrize(
    ("stem", "own", "other"),
    [
        ("base_model.model.blocks.0.mlp.fc0", "blocks.0.mlp.fc0", "blocks.0.mlp.fc1"),
        ("transformer.single_blocks.0.proj_out", "single_blocks.0.proj_out", "single_blocks.0.linear2"),
        ("lora_unet_blocks_0_self_attn_to_out_0", "blocks.0.self_attn.to_out.0", "blocks.0.self_attn.o"),
    ],
)
def test_a_models_own_name_wins_over_a_trainers_name_for_another_layer(stem, own, other):
    weights = {f"{module}.weight": torch.ones(128, 32) for module in (own, other)}
    found = baked({f"{stem}.lora_A.weight": DOWN, f"{stem}.lora_B.weight": UP}, source=weights)
    assert_close(found, weights | {f"{own}.weight": 1 + UP.double() @ DOWN.double()})


CONFIGS = {
    "alpha": {"r": 4, "lora_alpha": 16},
    "rsLoRA": {"r": 4, "lora_alpha": 3, "use_rslora": True},
    "patterns": {
        "r": 4,
        "lora_alpha": 2,
        "rank_pattern": {"down": 2},
        "alpha_pattern": {r"^blocks\.[01]\..*": 9, "1.up": 5, "up": 1},
    },
    "DoRA": {"r": 4, "lora_alpha": 8, "use_dora": True},
    "bias": {"r": 4, "lora_alpha": 8, "lora_bias": True},
    "modules to save": {"r": 4, "lora_alpha": 8, "modules_to_save": ["head"]},
}


@pytest.mark.parametrize("config", CONFIGS)
def test_peft_folders_merge_as_peft_does(tmp_path, config):
    model = trained(get_peft_model(toy.holding(WEIGHTS), LoraConfig(target_modules=["up", "down"], **CONFIGS[config])))
    model.save_pretrained(tmp_path)
    assert_close(baked(tmp_path), model.merge_and_unload().state_dict())


@pytest.mark.parametrize("start", ["pissa", "pissa_niter_2", "olora"])
def test_an_adapter_that_started_as_a_part_of_the_base_is_refused_until_peft_converts_it(tmp_path, start):
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["up"], init_lora_weights=start)
    model = get_peft_model(toy.holding(WEIGHTS), config)
    config.init_lora_weights = True
    model.save_pretrained(tmp_path / "start")
    config.init_lora_weights = start
    trained(model).save_pretrained(tmp_path / "as_trained")
    with refused("adapter_config.json", start, "path_initial_model_for_weight_conversion"):
        baked(tmp_path / "as_trained")
    model.save_pretrained(tmp_path / "plain", path_initial_model_for_weight_conversion=str(tmp_path / "start"))
    assert_close(baked(tmp_path / "plain"), model.merge_and_unload().state_dict(), 1e-5)


@pytest.mark.parametrize("by_pipeline", [False, True])
def test_alpha_in_diffusers_metadata(tmp_path, by_pipeline):
    import diffusers
    from peft.utils import get_peft_model_state_dict

    model = diffusers_models.build("wan")
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    config = LoraConfig(r=4, lora_alpha=12, target_modules=["to_q", "to_out.0"], alpha_pattern={"attn2.to_q": 1})
    model.add_adapter(config)
    trained(model)
    if by_pipeline:
        diffusers.WanPipeline.save_lora_weights(
            tmp_path, get_peft_model_state_dict(model), transformer_lora_adapter_metadata=config.to_dict()
        )
    else:
        model.save_lora_adapter(tmp_path)
    model.fuse_lora()
    model.unload_lora()
    assert_close(baked(tmp_path / "pytorch_lora_weights.safetensors", source=base), model.state_dict())


def test_a_stray_adapter_config_scales_only_its_own_file(tmp_path):
    lora = {"blocks.1.up.lora_A.weight": DOWN, "blocks.1.up.lora_B.weight": UP}
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 4, "lora_alpha": 8}))
    renamed = files.save(tmp_path / "style.safetensors", lora)
    assert_close(baked(renamed), with_delta(2))
    assert_close(baked(files.save(tmp_path / "adapter_model.safetensors", lora)), with_delta(2))
    assert_close(baked(renamed), with_delta(1))


@pytest.mark.parametrize(
    "config",
    [
        {"lora_alpha": "8"},
        {"lora_alpha": float("nan")},
        {"alpha_pattern": [1]},
        {"alpha_pattern": {"(": 1}},
        {"alpha_pattern": {"(.*)*x": 1}},
    ],
)
def test_bad_configs(tmp_path, config):
    lora = {"blocks.1.up.lora_A.weight": DOWN, "blocks.1.up.lora_B.weight": UP}
    with refused("style.safetensors", "lora_adapter_metadata"):
        baked(files.save(tmp_path / "style.safetensors", lora, {"lora_adapter_metadata": json.dumps(config)}))


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"blocks.1.up.lora_A.weight": DOWN}, "half is missing"),
        ({"blocks.1.up.lora_A.weight": DOWN.T, "blocks.1.up.lora_B.weight": UP.T}, "transposed"),
        ({"blocks.1.down.lora_A.weight": DOWN, "blocks.1.down.lora_B.weight": UP}, "transposed"),
        ({"blocks.1.up.lora_A.weight": DOWN[:, :16], "blocks.1.up.lora_B.weight": UP}, "wrong shape"),
        ({"blocks.1.up.lora_A.weight": DOWN.repeat(1, 2), "blocks.1.up.lora_B.weight": UP}, "wrong shape"),
        ({"blocks.1.up.lora_A.weight": DOWN / 0, "blocks.1.up.lora_B.weight": UP}, "NaN or infinite"),
        (
            {
                "blocks.1.up.lora_A.weight": DOWN,
                "blocks.1.up.lora_B.weight": UP,
                "blocks.1.up.alpha": torch.tensor(torch.nan),
            },
            "NaN",
        ),
        ({"blocks.9.up.lora_A.weight": DOWN, "blocks.9.up.lora_B.weight": UP}, "matches nothing"),
        ({"blocks.1.up.diff": torch.ones(128, 32), "blocks.2.up.alpha": torch.ones(())}, "factors are missing"),
        ({"lora_unet_blocks_1_up.ia3_l": torch.ones(4, 32, 32)}, "not supported"),
        (WEIGHTS, "not a LoRA"),
    ],
)
def test_refusals(tmp_path, tensors, cause):
    with refused("style.safetensors", cause):
        baked(files.save(tmp_path / "style.safetensors", tensors))


def test_block_strengths_multiply_alpha():
    lora = toy.lora()
    factors = {
        "blocks.0.": 0,
        "blocks.1.": 0,
        "blocks.3.": -1,
        "single_blocks.0.": 0.5,
        "single_blocks.1.": 2,
        "single_blocks.2.": 2,
        "side_blocks.0.": 0,
        "side_blocks.1.": 0,
    }
    expected = {
        name: answers.merged(
            {name: weight}, (lora, 0.5 * next((f for block, f in factors.items() if name.startswith(block)), 1))
        )[name]
        for name, weight in WEIGHTS.items()
    }
    assert_close(baked(Lora(lora, 0.5, "0-1:0, 3=-1\nsingle_blocks:0.5; single.1-:2, other:9")), expected)
    for spec, cause in (
        ("9:1", "names no block"),
        ("double_blocks.0:1", "blocks.0-3"),
        ("1,2", "not a block strength"),
        ("0:nan", "not a block"),
    ):
        with refused(cause):
            baked(Lora(lora, 1.0, spec))


PARTS = [
    "lora_unet_",
    "transformer.",
    "blocks",
    "_",
    ".",
    "1",
    "up",
    "norm",
    ".lora_A",
    ".lora_B",
    ".weight",
    ".bias",
    ".alpha",
    ".diff",
    ".diff_b",
    ".diff_m",
    ".dora_scale",
    ".lokr_w1",
    ".lokr_w2",
    ".hada_w1_a",
    ".lora_mid.weight",
    "\n",
]
ENDINGS = [
    ".lora_A.weight",
    ".lora_B.weight",
    ".lora_B.bias",
    ".lora_mid.weight",
    ".alpha",
    ".dora_scale",
    ".diff",
    ".diff_b",
    ".diff_m",
    ".lokr_w1",
    ".lokr_w2",
    ".lokr_w2_a",
    ".lokr_w2_b",
    ".lokr_t2",
    ".weight",
    ".scalar",
]
NAMES = st.lists(st.sampled_from(PARTS) | st.text(max_size=2), max_size=7).map("".join) | st.tuples(
    st.sampled_from(["blocks.1.up", "blocks.1.norm", "blocks.1", "blocks.1.gate"]), st.sampled_from(ENDINGS)
).map("".join)


@given(
    shapes=st.dictionaries(NAMES, st.lists(st.sampled_from([0, 1, 4, 32, 128]), max_size=3), max_size=5),
    blocks=st.just("") | st.text("01-:,.*b", max_size=6),
    valid=st.booleans(),
)
def test_any_keys_and_shapes_give_a_model_or_our_error(shapes, blocks, valid):
    lora = {"blocks.1.up.lora_A.weight": DOWN, "blocks.1.up.lora_B.weight": UP} if valid else {}
    try:
        result = baked(Lora(lora | {name: torch.ones(shape) for name, shape in shapes.items()}, 1.0, blocks))
    except WeightliftError as error:
        assert "the state dict" in str(error)
    else:
        assert {name: t.shape for name, t in result.items()} == {name: t.shape for name, t in WEIGHTS.items()}
