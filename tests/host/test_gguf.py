"""GGUF models through the nodes. The answer is stock's, for the values that gguf-py decodes."""

import os
import shutil
import sys
import zlib
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

import gguf_samples
import pytest
import samples
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from support import answers, architectures, diffusers_models, files, host, kitchen, llama_cpp, quantized, todays_models
from support.matrix import cases
from weightlift import Recipe, bake
from weightlift.loaders.checkpoint.gguf_tensor import GgufTensor
from weightlift.loaders.families.gguf_shapes import unfolded

OLDER = cases("wan-i2v", "flux", "hunyuanvideo", "ltxvideo", "qwenimage", full=["wan", "wan-vace", "zimage"])
NEWER = cases("h3", "ltx23", "krea2", "flux2", "hunyuanvideo15", "chroma", full=["animate", "klein", "ltx2"])
WEIGHTS = samples.random_weights(samples.shapes_of("wan-256"))
LINEARS, KEY = quantized.main_linears(WEIGHTS), "blocks.1.ffn.0.weight"


def mixed(name):
    return ("Q8_0", "Q5_1", "Q4_0", "BF16", "Q5_0")[zlib.crc32(name.encode()) % 5]


def put(kind="Q8_0", weights=WEIGHTS, name="wan.gguf", **options):
    """The values that the file has."""
    return gguf_samples.write(host.folder("diffusion_models") / name, weights, kind, **options)


def lora(seed=1, size=0.3):
    tensors = samples.random_lora({name: t.shape for name, t in WEIGHTS.items()}, LINEARS, 4, seed, None, size)
    return host.put("loras", f"{seed}.safetensors", tensors), tensors


def saved(model):
    host.call("SaveCheckpoint", model, "saved")
    return load_file(max((host.folder("loras").parent / "output").glob("saved*")))


def baked(recipe):
    path = host.folder("diffusion_models") / "baked.safetensors"
    return files.read(bake(recipe, path, overwrite=True).files[0])


def quantized_parts(tensors):
    return {name: t for name, t in tensors.items() if name.startswith(tuple(f"{own}.weight" for own in LINEARS))}


@pytest.mark.parametrize("name", [*OLDER, *NEWER])
def test_each_family_in_both_conventions_loads_wide_and_converted_and_bakes_for_stock(
    models, name, narrow, monkeypatch
):
    if name in OLDER:
        kind, config = diffusers_models.ARCHITECTURES[name]
        monkeypatch.setitem(diffusers_models.ARCHITECTURES, name, (kind, config | narrow))
        (theirs := diffusers_models.build(name)).save_pretrained(models / "source")
    else:
        kind, config = todays_models.PIPELINES[name]["transformer"]
        monkeypatch.setitem(todays_models.PIPELINES[name], "transformer", (kind, config | narrow))
        todays_models.save(theirs := todays_models.build(name), models / "source", "500MB")

    def output(model):
        return (diffusers_models if name in OLDER else todays_models).run_both(name, theirs, host.loaded(model))[1]

    with safe_open(bake(models / "source", models / "single.safetensors").files[0], "pt") as file:
        weights = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 - it is no dict
        header = {key: value for key, value in file.metadata().items() if key == "config"}
    put(mixed, weights, "sd.gguf", convention="sd.cpp", metadata=header)
    exact = put(mixed, weights, "city.gguf", metadata=header)
    expected = output(host.unet(host.put("diffusion_models", "exact.safetensors", exact, header)))
    assert answers.error(output(host.load("city.gguf", weight_dtype="fp32")), expected) < 1e-4
    model, _, _, report = host.call("LoadShardedCheckpoint", "sd.gguf")
    assert "layers to int8" in report
    found = output(model)
    assert answers.error(found, expected) < 0.1
    baked(models / "diffusion_models" / "sd.gguf")
    assert answers.error(output(host.unet("baked.safetensors")), found) < 0.06


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [("wan-256", {"model_type": "s2v"}), ("h3", {"adaln_curve_grid": 9, "time_embed_dim": 8})],
)
@pytest.mark.parametrize("convention", ["city96", "sd.cpp"])
@pytest.mark.each_value
def test_the_families_that_diffusers_lacks(architecture, changes, convention):
    exact = put(mixed, samples.random_weights(samples.shapes_of(architecture, **changes)), convention=convention)
    answers.assert_close(
        host.weights_of(host.load("wan.gguf", weight_dtype="fp32")), host.weights_of(host.stock(exact))
    )


NOT_DIFFUSION = ("SAM3", "SAM31", "RT_DETR_v4", "DepthAnything3", "TripoSplat", "PiD")


def test_every_diffusion_models_shapes_come_back_from_ggmls():
    for name in architectures.CLASSES.keys() & architectures.SKETCHES.keys() - set(NOT_DIFFUSION):
        shapes = architectures.file_shapes(name)
        assert unfolded({key: gguf_samples.shape_in_sd_cpp(shape) for key, shape in shapes.items()}) == shapes, name
        assert unfolded(shapes) == shapes, name


def test_only_a_gguf_may_lack_leading_ones():
    weights, key = samples.random_weights(samples.shapes_of("wan")), "blocks.0.modulation"
    name = host.put("diffusion_models", "flat.safetensors", weights | {key: weights[key][0].clone()})
    with answers.refused("flat.safetensors", key):
        host.load(name)


def test_so_do_sdxls_projections_from_an_earlier_stable_diffusion_cpp():
    shapes = architectures.file_shapes("SDXL")
    stored = {
        key: (*own, 1, 1) if key.endswith(("proj_in.weight", "proj_out.weight")) else own for key, own in shapes.items()
    }
    assert unfolded(stored) == shapes != stored


@pytest.mark.parametrize("convention", ["reshaping", "sd.cpp"])
def test_a_model_in_diffusers_names_without_a_table_loads_in_16_bits(convention):
    exact = put("Q8_0", diffusers_models.build("sd3").state_dict(), convention=convention)
    found, expected = host.weights_of(host.load("wan.gguf")), host.weights_of(host.stock(exact))
    answers.assert_close(found, expected, 0.004)


def test_the_conversion_is_cached_and_a_new_strength_converts_nothing(cache_dir, monkeypatch):
    exact, (name, tensors) = put("Q4_0"), lora()
    model, _, _, report = host.call("LoadShardedCheckpoint", "wan.gguf")
    assert all(part in report for part in ("Q4_0", "as GGUF ->", "new cache file", "in the GGUF, and is"))
    expected, entries = host.sample(model), sorted(cache_dir.iterdir())
    monkeypatch.setattr(GgufTensor, "read_rows", None)
    model, _, _, again = host.call("LoadShardedCheckpoint", "wan.gguf")
    assert (
        again.splitlines()[:-1] == report.replace("a new cache file", "a cache file that was reused").splitlines()[:-1]
    )
    assert torch.equal(host.sample(model), expected)
    plain = host.sample(host.stock(exact))
    for strength in (1.0, 0.5):
        merged = host.sample(host.stock(answers.merged(exact, (tensors, strength))))
        assert answers.error(host.sample(host.stack(model, (name, strength))) - expected, merged - plain) < 0.25
    assert sorted(cache_dir.iterdir()) == entries


def test_the_loader_takes_the_formats_that_this_host_has():
    put(lambda name: "Q4_0" if "ffn" in name else "Q8_0")
    layers = host.load("wan.gguf").model.diffusion_model.blocks[1]
    assert layers.ffn[0].quant_format == ("w6a8_int8" if "w6a8" in quantized.HOST_FORMATS else "int8_tensorwise")
    assert (layers.self_attn.q.quant_format, layers.self_attn.q.weight._params.convrot) == ("int8_tensorwise", True)


@llama_cpp.needed
def test_a_q2_model_goes_to_4_bits():
    exact = put("Q2_K")
    model = host.load("wan.gguf")
    expected = "asym_w4a8_int8" if "w4a8" in quantized.HOST_FORMATS else "nvfp4"
    assert model.model.diffusion_model.blocks[1].ffn[0].quant_format == expected
    assert answers.error(host.sample(model), host.sample(host.stock(exact))) < 0.1


def test_save_gives_the_bytes_of_bake_with_loras_and_without(models):
    put()
    model, (name, _), path = host.load("wan.gguf"), lora(), models / "diffusion_models" / "wan.gguf"
    answers.assert_same(quantized_parts(saved(model)), quantized_parts(baked(path)))
    for mode in ("auto", "runtime"):
        patched = host.stack(model, (name, 0.7), mode=mode)
        host.sample(patched)
        expected = baked(Recipe(path, [(models / "loras" / name, 0.7)]))
        answers.assert_same(quantized_parts(saved(patched)), quantized_parts(expected))


@pytest.mark.parametrize("format", ["fp8_e4m3fn", *quantized.HOST_FORMATS])
@pytest.mark.parametrize(("weight_dtype", "mode"), [("default", "auto"), ("default", "runtime"), ("bf16", "auto")])
@pytest.mark.each_value
def test_fp8_optimize_rounds_the_ggufs_own_values_once(models, format, weight_dtype, mode):
    exact, (name, tensors) = put(), lora()
    patched = host.stack(host.load("wan.gguf", weight_dtype=weight_dtype), (name, 1.0), mode=mode)
    model, report = host.call("Fp8Optimize", patched, format=format)
    assert "rounded from the GGUF's own values" in report
    assert "second rounding" not in report
    expected = baked(Recipe(exact, [tensors], format))
    answers.assert_same(quantized_parts(saved(model)), quantized_parts(expected))
    assert answers.error(host.sample(model), host.sample(host.unet("baked.safetensors"))) < 0.02


def test_layers_that_a_limit_leaves_wide_get_the_ggufs_values_and_their_lora():
    exact, (name, tensors) = put(), lora()
    merged, patched = answers.merged(exact, (tensors, 1.0)), host.stack(host.load("wan.gguf"), (name, 1.0))
    model = host.fp8(patched, max_error=0.1)
    assert answers.error(kitchen.decoded(saved(model))[KEY], merged[KEY]) < 0.003
    assert answers.error(host.sample(model), host.sample(host.stock(merged))) < 0.03


def test_what_fp8_optimize_has_merged_is_not_lost_by_a_later_node():
    exact, (first, one), (second, two) = put(), lora(1), lora(2)
    model = host.stack(host.fp8(host.stack(host.load("wan.gguf"), (first, 1.0)), format="int8_convrot"), (second, 1.0))
    expected = answers.merged(exact, (one, 1.0), (two, 1.0))[KEY]
    for route in (model, host.fp8(model, format="nvfp4")):
        found = kitchen.decoded(saved(route))[KEY]
        assert answers.surviving_share(found, exact[KEY], expected) == pytest.approx(1, abs=0.03)


def test_a_language_model_and_an_unknown_one_are_refused_before_any_work(models, cache_dir):
    tensors = samples.random_weights({"model.layers.0.mlp.up_proj.weight": (64, 64)})
    llama_cpp.write(models / "diffusion_models" / "qwen.gguf", "qwen3", tensors, "Q8_0")
    with answers.refused("qwen.gguf is a language model (qwen3), not a diffusion model", "Load Sharded Text Encoder"):
        host.load("qwen.gguf")
    put(weights=samples.random_weights({"things.0.a.weight": (64, 64)}))
    with answers.refused("wan.gguf"):
        host.load("wan.gguf")
    assert not cache_dir.exists()
    put()
    shutil.copy(models / "diffusion_models" / "wan.gguf", models / "text_encoders")
    with answers.refused("wan.gguf is a Wan model, not a text encoder"):
        host.call("LoadShardedTextEncoder", "wan.gguf", "wan")


@pytest.fixture
def their_loader(monkeypatch):
    folder = os.environ.get("WEIGHTLIFT_TEST_GGUF_PACK") or pytest.skip(
        "WEIGHTLIFT_TEST_GGUF_PACK names no ComfyUI-GGUF"
    )
    monkeypatch.setattr(host.folder_paths, "folder_names_and_paths", dict(host.folder_paths.folder_names_and_paths))
    spec = spec_from_file_location("their_pack", Path(folder, "__init__.py"))
    monkeypatch.setitem(sys.modules, spec.name, pack := module_from_spec(spec))
    spec.loader.exec_module(pack)
    return host.as_node()(lambda name: pack.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(name)[0])


@pytest.mark.parametrize("mode", ["auto", "merge", "runtime"])
def test_a_model_from_comfyui_ggufs_loader_takes_a_stack(their_loader, mode):
    exact, (name, tensors) = put("Q4_0", convention="gguf-py"), lora()
    model = their_loader("wan.gguf")
    plain, expected = (host.sample(host.stock(own)) for own in (exact, answers.merged(exact, (tensors, 0.7))))
    before = host.sample(model)
    assert answers.error(host.sample(host.stack(model, (name, 0.7), mode=mode)) - before, expected - plain) < 0.02
    assert torch.equal(host.sample(model), before)
    assert answers.error(host.sample(host.load("wan.gguf")), before) < 0.05
    with answers.refused("another pack's kind of weight", "Load Sharded Checkpoint"):
        host.fp8(model)
