"""LoRAs as people really have them: wrapped, for a variant, with their scale in the header, or for the other expert."""

import json
import re

import pytest
import samples
import torch
from hypothesis import given
from hypothesis import strategies as st
from lycoris import LycorisNetwork, create_lycoris
from safetensors.torch import load_file
from torch import nn

from support import answers, diffusers_models, files, toy
from support.answers import assert_close, refused
from weightlift import Lora, Recipe, bake

WEIGHTS = toy.weights()
WAN = dict(Recipe(diffusers_models.build("wan").state_dict(), layout="comfy").stream())
SHAPES = {name: tuple(tensor.shape) for name, tensor in WAN.items()}
WRAPPERS = ("_orig_mod", "module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


def applied(weights, *loras, **options):
    recipe = Recipe(weights, loras, **options)
    return dict(recipe.stream()), "\n".join(recipe.plan().notes)


def wan_lora(seed=0, alpha=None):
    return samples.random_lora(SHAPES, samples.block_linears(SHAPES), 4, seed, alpha)


@given(
    holder=st.sampled_from(["", "model.", "net.", "core.", "model.diffusion_model.", "base_model.model."]),
    wrappers=st.lists(st.tuples(st.sampled_from(WRAPPERS), st.integers(0, 2)), max_size=3),
    dialect=st.sampled_from(["diffusion_model.", "transformer.", "", "kohya", "before"]),
)
def test_wrappers_before_or_inside_a_prefix_do_not_matter(holder, wrappers, dialect):
    parts = ["blocks", "1", "self_attn", "q"]
    for wrapper, place in wrappers:
        parts.insert((0, parts.index("self_attn"), -1)[place], wrapper)
    module = holder + ".".join(parts)
    stem = {"kohya": f"lora_unet_{module.replace('.', '_')}", "before": f"module._orig_mod.transformer.{module}"}
    clean = samples.random_lora(SHAPES, ["blocks.1.self_attn.q"], 4, 0)
    lora = {
        n.replace("diffusion_model.blocks.1.self_attn.q", stem.get(dialect, dialect + module)): t
        for n, t in clean.items()
    }
    assert_close(applied(WAN, lora, strict=True)[0], answers.merged(WAN, (clean, 1.0)))


@pytest.mark.parametrize(
    ("header", "alpha", "strength"),
    [
        ({"alpha": "8"}, None, 2.0),
        ({"lora_alpha": " 2.0"}, None, 0.5),
        ({"network_alpha": "1", "alpha": "1"}, None, 0.25),
        ({"alpha": "8"}, 2.0, 1.0),
        ({"alpha": "8e0"}, None, 2.0),
        ({"alpha": ".5"}, None, 0.125),
        ({"alpha": "8", "use_rslora": "True"}, None, 4.0),
        ({"lora_config": '{"r": 4, "lora_alpha": 8}'}, None, 2.0),
        ({"alpha": "8", "lora_rank": "4"}, None, 2.0),
        ({"alpha": "8", "alpha_baked": "false"}, None, 2.0),
        ({"alpha": "8", "ss_tag_frequency": '{"red scales": 2, "folded in half": 1, "greyscale": 1}'}, None, 2.0),
        ({"alpha": "8", "modelspec.description": "Folded greyscale paper, resized to 1024"}, None, 2.0),
        ({"alpha": "8", "ss_resize_interpolation": "lanczos"}, None, 2.0),
        ({"alpha": "8", "lora_rank": "8"}, None, 1.0),
        ({"alpha": "8", "lora_alpha": "4"}, None, 1.0),
        ({"alpha": "8", "baked_scale": "0.0625"}, None, 1.0),
        ({"alpha": "8", "ss_network_dim": "Dynamic"}, None, 1.0),
        ({"alpha": "8", "note": "alpha folded into lora_B"}, None, 1.0),
        ({"alpha": "8", "ss_training_comment": "dimension is resized from 32 to 4; None"}, None, 1.0),
        ({"alpha": "0.5", "merge_method": "weighted_sum"}, None, 1.0),
        ({"lora_adapter_metadata": '{"r": 4, "lora_alpha": 12}', "converted_layout": "comfyui"}, None, 1.0),
        ({"lora_adapter_metadata": '{"r": 4, "lora_alpha": 12, "use_rslora": true}'}, 2.0, 1.0),
        ({"alpha": "high"}, None, 1.0),
        ({"ss_network_alpha": "1"}, None, 1.0),
        ({"alpha": "8", "lora_adapter_metadata": '{"r": 4, "lora_alpha": 12}'}, None, 3.0),
    ],
)
def test_alpha_in_the_header_counts_where_nothing_else_gives_one(tmp_path, header, alpha, strength):
    lora = wan_lora(alpha=alpha)
    found, report = applied(WAN, files.save(tmp_path / "lora.safetensors", lora, header))
    assert_close(found, answers.merged(WAN, (lora, strength)))
    assert (f"{strength:g} times what ComfyUI's Load LoRA gives" in report) == (strength != 1)


@pytest.mark.parametrize("entry", ["lora_alpha", "lora_config", "lora_adapter_metadata"])
def test_a_headers_alpha_is_left_aside_where_ranks_vary(tmp_path, entry):
    """The makers' LTX-2.3 distilled LoRA has 384 and 384 there, and ranks down to 32."""
    lora = wan_lora() | samples.random_lora(SHAPES, ["blocks.0.ffn.0"], 2, 0)
    headers = (
        [{entry: '{"r": 4, "lora_alpha": 4}'}] if entry != "lora_alpha" else [{entry: "4"}, {entry: "4", "r": "4"}]
    )
    for header in headers:
        found, report = applied(WAN, files.save(tmp_path / "lora.safetensors", lora, header))
        assert_close(found, answers.merged(WAN, (lora, 1.0)))
        assert "is not applied, as in ComfyUI's Load LoRA: its layers have other ranks" in report


@pytest.mark.parametrize("head", ["crepa_projector.1", "nextlat_predictor", "internal_guidance_head.proj"])
def test_a_head_that_only_training_uses_is_left_out(head):
    """SimpleTuner saves these beside the pairs."""
    found, report = applied(WAN, wan_lora() | {f"transformer.{head}.weight": torch.ones(16, 16)})
    assert_close(found, answers.merged(WAN, (wan_lora(), 1.0)))
    assert head in report


def test_an_alpha_of_zero_turns_a_layer_off_unless_all_have_it():
    lora, name = wan_lora(alpha=4.0), "lora_unet_blocks_0_ffn_0.alpha"
    assert_close(applied(WAN, lora | {name: torch.zeros(())})[0], answers.merged(WAN, (lora | {name: 0.0}, 1.0)))
    found, report = applied(WAN, wan_lora(alpha=0.0))
    assert_close(found, answers.merged(WAN, (lora, 1.0)))
    assert "Load LoRA gives it no effect" in report


@pytest.mark.parametrize("part", ["wd_for_diff", "scale", "gate.weight", "lora_diag", "reshape_bias", "lora_A.bias"])
def test_a_part_that_is_not_known_refuses_the_file(part):
    with refused(f"blocks.0.ffn.0.{part.partition('.')[0]}", "not known"):
        applied(WAN, wan_lora() | {f"diffusion_model.blocks.0.ffn.0.{part}": torch.ones(1)})


def test_a_trainers_own_counts_are_no_parts():
    counts = {f"diffusion_model.blocks.0.ffn.0.{part}": torch.tensor(4) for part in ("lora_rank", "scalar")}
    assert_close(applied(WAN, wan_lora() | counts)[0], answers.merged(WAN, (wan_lora(), 1.0)))


@pytest.mark.parametrize("prefix", ["Hunyuan_video_I2V_lora_", "lora_dit_", "my_lora_unet_"])
def test_a_trainers_own_prefix_does_not_matter(prefix):
    lora = wan_lora(alpha=2.0)
    found, _ = applied(WAN, {name.replace("lora_unet_", prefix): t for name, t in lora.items()}, strict=True)
    assert_close(found, answers.merged(WAN, (lora, 1.0)))
    with refused("matches nothing"):
        applied(WAN, {name.replace("lora_unet_", "ControlNet_lora_"): t for name, t in lora.items()})


@pytest.mark.parametrize(("depth", "trained", "noted"), [(36, 30, True), (30, 30, False), (36, 29, False)])
def test_a_lora_for_a_model_that_was_deepened_since_says_so(depth, trained, noted):
    first = {name: tensor for name, tensor in WAN.items() if name.startswith("blocks.0.")}
    deep = WAN | {name.replace(".0.", f".{n}.", 1): t for name, t in first.items() for n in range(depth)}
    shapes = {name: tensor.shape for name, tensor in deep.items()}
    lora = samples.random_lora(shapes, [f"blocks.{n}.self_attn.q" for n in range(trained)], 2, 0)
    notes = "\n".join(Recipe(deep, [lora]).plan().notes)
    assert (f"a model of {trained} blocks, and this one has {depth}" in notes) == noted


@pytest.mark.parametrize(
    "options",
    [
        {"algo": "lokr", "full_matrix": True},
        {"algo": "lokr", "factor": 2},
        {"algo": "locon"},
        {"algo": "loha"},
        {"algo": "glora"},
    ],
    ids=str,
)
def test_rs_lora_gives_lycoris_output(tmp_path, options):
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(48, 64)}).requires_grad_(False)
    base, x = {name: tensor.clone() for name, tensor in model.state_dict().items()}, torch.randn(5, 48)
    kind = options["algo"]
    network = LycorisNetwork(model, 1.0, lora_dim=4, alpha=3, network_module=kind, rs_lora=True, **options)
    network.apply_to()
    arguments = json.dumps({key: str(value) for key, value in (options | {"rs_lora": True}).items()})
    header = {"ss_network_dim": "4", "ss_network_alpha": "3", "ss_network_args": arguments}
    toy.trained(network).eval().save_weights(str(tmp_path / "lora.safetensors"), torch.float32, header)
    found, _ = applied(base, tmp_path / "lora.safetensors")
    assert answers.error(x @ found["fc.weight"].T + found["fc.bias"], model["fc"](x).detach()) < 1e-5


@pytest.mark.parametrize("algo", ["diag-oft", "boft", "glora"])
def test_a_strength_on_an_adapter_that_multiplies_is_lycoris_multiplier(tmp_path, algo):
    torch.manual_seed(0)
    model = nn.ModuleDict({"fc": nn.Linear(24, 1536, bias=False)}).requires_grad_(False)
    base, network = {"fc.weight": model["fc"].weight.clone()}, create_lycoris(model, 1.0, linear_dim=6, algo=algo)
    network.apply_to()
    toy.trained(network).eval().save_weights(str(tmp_path / "lora.safetensors"), torch.float32, {})
    expected = network.loras[0].get_merged_weight(0.6)[0].detach()
    assert answers.error(applied(base, Lora(tmp_path / "lora.safetensors", 0.6))[0]["fc.weight"], expected) < 1e-5


def test_a_rotation_of_a_fused_weight_reaches_its_parts_or_is_refused():
    theirs, torch_seed = diffusers_models.build("flux").state_dict(), torch.Generator().manual_seed(0)
    lora = {"lora_unet_double_blocks_0_img_attn_qkv.oft_blocks": torch.randn(12, 32, 32, generator=torch_seed) * 0.05}
    fused = applied(theirs, lora, layout="comfy")[0]["double_blocks.0.img_attn.qkv.weight"]
    apart = applied(theirs, lora)[0]
    assert answers.error(torch.cat([apart[f"transformer_blocks.0.attn.to_{x}.weight"] for x in "qkv"]), fused) < 1e-6
    with refused("img_attn_qkv", "keeps apart"):
        applied(theirs, dict.fromkeys(lora, torch.zeros(4, 96, 96)))


def test_a_few_layers_of_another_shape_are_skipped_with_a_note_or_refused_when_strict():
    lora = wan_lora()
    odd = lora | {"diffusion_model.blocks.1.ffn.0.lora_A.weight": torch.ones(4, 40)}
    found, report = applied(WAN, odd)
    assert_close(found, answers.merged(WAN, ({n: t for n, t in lora.items() if "blocks.1.ffn.0" not in n}, 1.0)))
    assert re.search(
        r"19/20 layers.*\n.*1 layer is of another shape, and skipped: blocks.1.ffn.0 .* 64x40.* 64x96", report
    )
    with refused("of another shape", "blocks.1.ffn.0"):
        applied(WAN, odd, strict=True)
    turned = {
        "diffusion_model.blocks.1.ffn.0.lora_A.weight": torch.ones(4, 64),
        "diffusion_model.blocks.1.ffn.0.lora_B.weight": torch.ones(96, 4),
    }
    with refused("blocks.1.ffn.0", "transposed"):
        applied(WAN, lora | turned)
    wider = {name: tuple(192 if length == 96 else length for length in shape) for name, shape in SHAPES.items()}
    with refused("wrong shape", "width 192", "width 96"):
        applied(WAN, samples.random_lora(wider, samples.block_linears(wider), 4, 0))


@pytest.mark.parametrize("ending", ["pair", "diff"])
def test_a_wider_input_layer_gets_zeros_for_its_extra_channels(ending):
    wider = dict(Recipe(diffusers_models.build("wan2.2-i2v").state_dict(), layout="comfy").stream())
    pair = samples.random_lora(SHAPES, ["patch_embedding"], 4, 0)
    change = (answers.merged(WAN, (pair, 1.0))["patch_embedding.weight"] - WAN["patch_embedding.weight"]).float()
    found, report = applied(
        wider, pair if ending == "pair" else {"diffusion_model.patch_embedding.diff": change}, strict=True
    )
    expected = wider["patch_embedding.weight"] + nn.functional.pad(change, (0, 0, 0, 0, 0, 0, 0, 20))
    assert answers.error(found["patch_embedding.weight"], expected) < 1e-6
    assert "more input channels" in report


def test_whole_tensors_beside_the_pairs_are_all_applied_or_refused():
    lora, names = wan_lora(), ("blocks.0.modulation", "head.modulation", "blocks.1.norm3.weight", "head.head.bias")
    whole = {name: WAN[name] + 1 for name in names}
    assert_close(applied(WAN, lora | whole, strict=True)[0], answers.merged(WAN | whole, (lora, 1.0)))
    logged = lora | whole | {"loss_history": torch.ones(256)}
    assert_close(applied(WAN, logged)[0], answers.merged(WAN | whole, (lora, 1.0)))
    for odd in ({"head.modulation": torch.ones(1, 3, 96)}, {"adaln_t_table": torch.ones(9, 8)}):
        with refused("whole tensors", *odd):
            applied(WAN, lora | whole | odd)
    for name in ("adaln_t_table", "pose_embedding.weight", "head.head.set_weight", "blocks.0.ffn.0.set_bias"):
        with refused("whole tensors", name.removesuffix(".weight").partition(".set")[0]):
            applied(WAN, lora | {name: torch.ones(9, 8)})


def test_a_pair_goes_on_top_of_the_whole_weight_that_is_saved_with_it():
    name = "blocks.0.ffn.0.weight"
    lora = wan_lora() | {"diffusion_model.blocks.0.ffn.0.base_layer.weight": WAN[name] + 1}
    assert_close(applied(WAN, lora)[0], answers.merged(WAN | {name: WAN[name] + 1}, (wan_lora(), 1.0)))


@pytest.mark.parametrize("spelling", ["dora_log_multiplier", "dora_multiplier", "dora_scale"])
def test_onetrainers_oft_with_row_multipliers(spelling):
    torch.manual_seed(0)
    name, packed, factors = "blocks.0.ffn.0.weight", torch.randn(3, 32 * 31 // 2) * 0.01, torch.rand(64) + 0.5
    skew = torch.zeros(3, 32, 32, dtype=torch.float64)
    skew[(slice(None), *torch.triu_indices(32, 32, 1))] = packed.double()
    powers = (weight * (skew - skew.mT).matrix_power(n) for n, weight in enumerate((1, 2, 2, 2, 1)))
    expected = factors[:, None] * WAN[name].double() @ torch.block_diag(*sum(powers)).T
    norms = WAN[name].norm(dim=1, keepdim=True)
    parts = {
        "dora_log_multiplier": {"dora_log_multiplier": factors.log()},
        "dora_multiplier": {"dora_multiplier": factors},
        "dora_scale": {"dora_scale": factors[:, None] * norms, "initial_norm": norms},
    }[spelling] | {"oft_R.weight": packed}
    found, _ = applied(WAN, {f"lora_unet_blocks_0_ffn_0.{part}": tensor for part, tensor in parts.items()})
    assert_close(found, WAN | {name: expected})


@pytest.mark.parametrize(
    ("model", "lora", "header", "warns"),
    [
        ("wan2.2_t2v_low_noise_14B", "style_high_noise", {}, True),
        ("Wan2_2-I2V-A14B-HIGH_fp8", "style-LowNoise-e20", {}, True),
        ("low_noise_model/diffusion_pytorch_model", "style", {"modelspec.timestep_range": "875,1000"}, True),
        ("transformer_2/diffusion_pytorch_model", "high_noise_model", {}, True),
        ("wan_high_noise", "low_poly_style", {}, False),
        ("wan_high_noise", "both", {"ss_sd_model_name": "wan2.2_t2v_low_noise_14B_fp16.safetensors"}, False),
        ("wan_low_noise", "style_low_noise", {}, False),
        ("wan", "style_low_noise", {}, False),
    ],
)
def test_a_lora_for_the_other_expert_is_applied_with_a_warning(tmp_path, model, lora, header, warns):
    paths = (
        files.save(tmp_path / f"{model}.safetensors", WAN),
        files.save(tmp_path / "l" / f"{lora}.safetensors", wan_lora(), header),
    )
    found, report = applied(*paths, strict=True)
    assert_close(found, answers.merged(WAN, (wan_lora(), 1.0)))
    assert ("warning: it seems made for the" in report) == warns


def test_a_file_with_both_experts_gives_each_its_own_part(tmp_path):
    parts = {n: {k.replace("model.", f"model.transformer_{n}.", 1): t for k, t in wan_lora(n).items()} for n in (1, 2)}
    for number, expert in ((1, "high"), (2, "low")):
        found, _ = applied(files.save(tmp_path / f"{expert}_noise.safetensors", WAN), parts[1] | parts[2], strict=True)
        assert_close(found, answers.merged(WAN, (wan_lora(number), 1.0)))
    with refused("each of Wan 2.2's experts", "high_noise or low_noise"):
        applied(WAN, parts[1] | parts[2])


def test_a_lora_that_a_saved_model_holds_is_applied_with_a_warning_under_any_name(tmp_path):
    first, other = (files.save(tmp_path / f"{n}" / "lora.safetensors", wan_lora(n)) for n in (1, 2))
    (once,) = bake(Recipe(WAN, [first]), tmp_path / "once.safetensors").files
    twice = bake(Recipe(once, [other]), tmp_path / "twice.safetensors")
    assert "warning" not in twice.report
    found, report = applied(twice.files[0], first.rename(tmp_path / "renamed.safetensors"))
    assert "warning: this model was saved with it merged in (lora.safetensors)" in report
    assert_close(found, answers.merged(WAN, (wan_lora(1), 2.0), (wan_lora(2), 1.0)))
    by_name = {"weightlift": json.dumps({"format_version": 1, "loras": [{"file": "lora.safetensors", "strength": 1}]})}
    assert "merged in" in applied(files.save(tmp_path / "v1.safetensors", load_file(once), by_name), other)[1]


def test_a_model_of_no_known_family_is_not_called_a_model():
    with refused("seems made for Wan", "this model is of another family (width 32)"):
        applied(WEIGHTS, wan_lora())
