"""An assumption about a file yields to evidence against it, and is not written into another as a fact."""

import json
import re

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, files, kitchen, toy
from support.answers import assert_close, assert_same, refused
from weightlift import Calibration, Recipe, bake

WEIGHTS = {name: t for name, t in toy.weights(width=256, depth=2).items() if name.startswith("blocks.")}
LAYERS = [f"{module}.weight" for module in samples.block_linears({name: t.shape for name, t in WEIGHTS.items()})]


def without_markers(tensors):
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("comfy_quant")}


def marker(**options):
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


def values(source):
    """What the pack takes a file's weights to be."""
    from weightlift.loaders.checkpoint.mapping import Checkpoint
    from weightlift.loaders.model.stored import StoredComponent

    return {name: tensor.read() for name, tensor in StoredComponent.of(Checkpoint(source)).tensors.items()}


def test_unmarked_convrot_is_told_from_plain_int8_by_trained_values(flan_t5):
    trained = load_file(flan_t5 / "model.safetensors")
    trained = {name: t for name, t in trained.items() if re.match(r"encoder\.block\.[05]\.", name) and t.ndim == 2}
    names = [name for name in trained if "relative" not in name]
    with refused("int8 convrot", "its values show", "lost the markers"):
        Recipe(without_markers(kitchen.encoded(trained, "int8_convrot", names))).plan()
    assert Recipe(without_markers(dict(Recipe(trained, format="int8").stream()))).plan().steps


@pytest.mark.parametrize(
    ("name", "header", "is_refused"),
    [
        ("m_int8_convrot", None, True),
        ("m-INT8-ConvRot", None, True),
        ("m", {"note": "QuaRot"}, True),
        ("m_no_convrot", None, False),
    ],
)
def test_unmarked_int8_is_refused_where_its_name_or_header_says_convrot(tmp_path, name, header, is_refused):
    path = files.save(
        tmp_path / f"{name}.safetensors", without_markers(kitchen.encoded(WEIGHTS, "int8_convrot", LAYERS)), header
    )
    if is_refused:
        with refused(path.name, "name or header says"):
            bake(path, tmp_path / "out.safetensors")
    else:
        assert "have no markers" in " ".join(Recipe(path).plan().notes)


def test_unmarked_nvfp4_is_refused_on_a_sign_of_modelopt_and_never_baked(tmp_path):
    from comfy_kitchen.float_utils import from_blocked

    bare = without_markers(kitchen.encoded(WEIGHTS, "nvfp4", LAYERS))
    path = files.save(tmp_path / "model.safetensors", bare)
    assert_close(values(path), WEIGHTS, 0.11)
    with refused("model.safetensors", "only assumed"):
        bake(path, tmp_path / "out" / "out.safetensors")
    by_row = {name: from_blocked(t, *t.shape) for name, t in bare.items() if name.endswith("weight_scale")}
    with refused("ModelOpt", "the order of its scales"):
        Recipe(bare | by_row).plan()
    (tmp_path / "hf_quant_config.json").write_text('{"producer": {"name": "modelopt"}}')
    with refused("model.safetensors", "ModelOpt", "its quantization config"):
        Recipe(path).plan()


@pytest.mark.parametrize("options", [{"convrot": True}, {"quarot": True, "quarot_groupsize": 256, "per_row": True}])
def test_a_rotation_without_a_format_is_int8_convrot(options):
    stored = kitchen.encoded(WEIGHTS, "int8_convrot", LAYERS)
    respelled = stored | {name: marker(**options) for name in stored if name.endswith("comfy_quant")}
    assert_close(values(respelled), kitchen.decoded(stored), 1e-5)


@pytest.mark.parametrize(
    ("format", "tile"),
    [("int8_blockwise", (128, 128)), ("float8_e4m3fn_blockwise", (64, 64)), ("float8_e4m3fn_block3d", (1, 64))],
)
def test_formats_that_are_named_for_their_scales_load(format, tile):
    name, dtype = LAYERS[0], torch.int8 if format.startswith("int8") else torch.float8_e4m3fn
    tiles = WEIGHTS[name].unflatten(0, (-1, tile[0])).unflatten(2, (-1, tile[1]))
    scale = tiles.abs().amax((1, 3), keepdim=True) / 127
    data = (tiles / scale).round().to(dtype)
    stored = {name: data.flatten(2).flatten(0, 1), f"{name}_scale": scale[:, 0] if tile[0] == 1 else scale[:, 0, :, 0]}
    stored[name.replace("weight", "comfy_quant")] = marker(format=format, params={"group_size": tile[1]})
    assert_close(
        dict(Recipe(WEIGHTS | stored).stream()), WEIGHTS | {name: (data.float() * scale).flatten(2).flatten(0, 1)}
    )


HEADS, QKV = 8, "blocks.0.attn.qkv_proj"


def per_head(rows):
    return rows.unflatten(0, (3, HEADS, -1)).transpose(0, 1).flatten(0, 2)


def trained_like(rows):
    """With q, k and v of different sizes, as training leaves them."""
    return (rows.unflatten(0, (3, -1)) * torch.tensor([1.0, 0.7, 1.5])[:, None, None]).flatten(0, 1)


@pytest.fixture(scope="module")
def h3():
    from accelerate import init_empty_weights

    from support import todays_models

    small = todays_models.empty("h3")["transformer"]
    with init_empty_weights():
        model = type(small).from_config(small.config, num_attention_heads=HEADS)
    weights = samples.random_weights({name: tuple(t.shape) for name, t in model.named_parameters()})
    return dict(Recipe(weights, layout="comfy").stream())


@pytest.mark.parametrize(
    ("stem", "ending", "header", "trained", "interleaved"),
    [
        ("diffusion_model.", ".default.weight", None, False, False),
        ("diffusion_model.", ".weight", {"qkv_layout": "grouped"}, False, True),
        ("diffusion_model.", ".weight", {"qkv_layout": "grouped"}, True, False),
        ("diffusion_model.", ".weight", {"qkv_layout": "grouped", "converted_to": "ComfyUI"}, False, False),
        ("diffusion_model.", ".weight", {"key_format": "minimax-h3-native", "qkv_layout": "contiguous"}, False, False),
        ("", ".default.weight", None, False, True),
        ("", ".default.weight", None, True, False),
        ("base_model.model.", ".weight", None, True, True),
    ],
)
def test_an_h3_lora_has_the_order_of_rows_that_the_evidence_shows(
    tmp_path, h3, stem, ending, header, trained, interleaved
):
    down, up = samples.random_lora({"x.weight": h3[f"{QKV}.weight"].shape}, ["x"], 4, 0).values()
    up = trained_like(up) if trained else up
    lora = {f"{stem}{QKV}.lora_A{ending}": down, f"{stem}{QKV}.lora_B{ending}": per_head(up) if interleaved else up}
    recipe = Recipe(h3, [files.save(tmp_path / "lora.safetensors", lora, header)], layout="comfy")
    assert answers.error(dict(recipe.stream())[f"{QKV}.weight"], h3[f"{QKV}.weight"] + up @ down) < 1e-6
    assert ("are regrouped" in " ".join(recipe.plan().notes)) == interleaved


@pytest.mark.parametrize("config", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
def test_h3s_trained_values_show_its_order_of_rows_whatever_lies_beside_it(tmp_path, h3, interleaved, config):
    trained = {name: trained_like(t) if "qkv" in name else t for name, t in h3.items()}
    path = files.save(
        tmp_path / "h3.safetensors", {n: per_head(t) if "qkv" in n and interleaved else t for n, t in trained.items()}
    )
    if config:
        (tmp_path / "config.json").write_text('{"_class_name": "MiniMaxH3DiTModel"}')
    assert_same(dict(Recipe(path, layout="comfy").stream()), trained)


def test_comfyuis_markers_outweigh_the_makers_config(tmp_path, h3):
    stored = dict(Recipe(h3, format="fp8_e4m3fn").stream())
    path = files.save(tmp_path / "model.safetensors", stored)
    (tmp_path / "config.json").write_text('{"_class_name": "MiniMaxH3DiTModel"}')
    assert_same(dict(Recipe(path, layout="comfy").stream()), stored)


@pytest.mark.parametrize("share", [0.02, 0.1, 0.3, 0.5, 0.9])
def test_a_calibration_that_ends_in_zeros_is_refused(tmp_path, share):
    path = toy.calibration().save(tmp_path / "mine.safetensors")
    content = path.read_bytes()
    kept = len(content) - int(share * len(content))
    path.write_bytes(content[:kept].ljust(len(content), b"\0"))
    with refused("mine.safetensors is damaged", "zeros", "calibrate again"):
        Calibration.load(path)


@pytest.mark.parametrize(("columns", "name"), [(0, "blocks.0.up"), (32, "x." * 100_000)], ids=["empty", "endless"])
def test_a_calibration_with_no_columns_or_an_endless_name_is_refused(tmp_path, columns, name):
    header = {"format_version": 1, "records": [[200, 20]], "layers": {name: [128, 0]}}
    tensors = {"records.0.blocks": torch.eye(columns), "records.0.sketch": torch.ones(64, columns)}
    with refused("odd.safetensors is damaged"):
        Calibration.load(
            files.save(tmp_path / "odd.safetensors", tensors, {"weightlift_calibration": json.dumps(header)})
        )


def test_a_layer_that_really_got_zeros_keeps_its_limit_on_the_error(tmp_path):
    made = toy.calibration()
    made.layers["blocks.0.up"] = made.layers["blocks.0.up"]._replace(
        moments=type(made.records[0])(torch.zeros(32, 32), torch.zeros(64, 32), 500, 40)
    )
    recipe = Recipe(toy.weights(), format="nvfp4", max_error=1, calibration=made.save(tmp_path / "c.safetensors"))
    assert dict(recipe.stream())["blocks.0.up.weight"].dtype == torch.float32
