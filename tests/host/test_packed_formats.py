"""The rotated and packed formats through the nodes, with stock's loader as the judge."""

import shutil

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, diffusers_models, host, kitchen, quantized
from weightlift import Recipe, bake
from weightlift.loaders.checkpoint.filters import KeyFilter
from weightlift.loaders.checkpoint.lazy import HeldTensor
from weightlift.loaders.model.component import Component

SHAPES = samples.shapes_of("wan-256")
WEIGHTS = samples.random_weights(SHAPES)
LORA = samples.random_lora(SHAPES, quantized.main_linears(WEIGHTS), 4, 1, None, 0.3)


def loaded(tensors=WEIGHTS, header=None):
    return host.load(host.put("diffusion_models", "model.safetensors", tensors, header))


def with_lora(model, strength=1.0, **options):
    if not (host.folder("loras") / "lora.safetensors").exists():
        host.put("loras", "lora.safetensors", LORA)
    return host.stack(model, ("lora.safetensors", strength), **options)


def saved(model, name="saved"):
    host.call("SaveCheckpoint", model, name)
    path = host.folder("loras").parent / "output" / f"{name}_00001_.safetensors"
    return shutil.copy(path, host.folder("diffusion_models"))


@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
@pytest.mark.parametrize("family", ["wan-256", "h3", "ltx2"])
def test_a_saved_file_gives_the_graphs_latent_in_stock(family, format):
    weights, header = samples.random_weights(samples.shapes_of(family)), samples.HEADERS.get(family)
    model = host.fp8(loaded(weights, header), format=format)
    latent, path = host.sample(model, steps=1), saved(model)
    for again in (host.unet("saved_00001_.safetensors"), host.load("saved_00001_.safetensors")):
        answers.assert_same(host.weights_of(again), host.weights_of(model))
    for route in (again, host.offload(model, source="disk")):
        assert answers.alike(host.sample(route, steps=1), latent, rounds_inputs=format != "nvfp4")
    exact = host.unet(host.put("diffusion_models", "exact.safetensors", kitchen.decoded(load_file(path)), header))
    assert answers.error(latent, host.sample(exact, steps=1)) < (1e-3 if format == "nvfp4" else 0.02)


@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
def test_the_node_and_bake_write_the_same_weights(tmp_path, format):
    found = load_file(saved(host.fp8(with_lora(loaded()), format=format, size_gb=0.009)))
    recipe = Recipe(WEIGHTS, [LORA], format, size_gb=0.009)
    expected = load_file(bake(recipe, tmp_path / "baked.safetensors").files[0])
    answers.assert_same(kitchen.decoded(found), kitchen.decoded(expected))


@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
def test_a_lora_after_the_node_keeps_its_effect_also_once_saved(format):
    model = host.fp8(loaded(), format=format)
    base = kitchen.decoded(load_file(saved(model, "plain")))
    expected = answers.merged(base, (LORA, 1.0))
    plain, answer = host.sample(host.stock(base)), host.sample(host.stock(expected))
    assert answers.error(host.sample(with_lora(model)) - host.sample(model), answer - plain) < 0.1
    weak, name = kitchen.decoded(load_file(saved(with_lora(model, 0.1)))), "blocks.1.ffn.0.weight"
    assert answers.surviving_share(weak[name], base[name], expected[name]) == pytest.approx(0.1, rel=0.05)


@pytest.mark.parametrize("mode", ["auto", "runtime"])
def test_an_int8_model_goes_to_4_bits_with_its_lora_once(mode):
    tensors, exact = quantized.quantize(WEIGHTS, "int8_convrot")
    source = with_lora(loaded(tensors), mode=mode)
    before, (model, report) = host.sample(source), host.call("Fp8Optimize", source, "nvfp4", exclude_keys="ffn")
    assert "16 layers already quantized: this is their second rounding" in report
    expected = host.sample(host.stock(answers.merged(exact, (LORA, 1.0))))
    share = answers.surviving_share(host.sample(model), host.sample(host.stock(exact)), expected)
    assert share == pytest.approx(1, abs=0.1)
    assert torch.equal(host.sample(source), before)


def test_layers_by_which_the_host_tells_a_model_are_not_packed():
    model = host.fp8(loaded(samples.random_weights(samples.shapes_of("h3"))), format="nvfp4", include_keys="proj")
    saved(model)
    assert answers.alike(host.sample(host.unet("saved_00001_.safetensors"), steps=1), host.sample(model, steps=1))


@pytest.mark.parametrize("variant", ["int8_convrot", "nvfp4"])
def test_a_quantized_embedding_is_looked_up_rightly(variant):
    shapes = samples.shapes_of("", image_model="qwen_image", num_layers=1, use_additional_t_cond=True)
    weights = samples.random_weights(shapes, torch.bfloat16)
    name, rows = "time_text_embed.addition_t_embedding.weight", torch.tensor([1, 0])
    tensors = kitchen.encoded(weights, variant, [name])
    with torch.inference_mode():
        found = host.loaded(loaded(tensors)).time_text_embed.addition_t_embedding(rows, out_dtype=torch.float32)
    assert answers.error(found, kitchen.decoded(tensors)[name][rows]) < 1e-2


@pytest.mark.parametrize("variant", ["int8_convrot", "nvfp4"])
def test_a_bank_of_experts_goes_into_the_hosts_layer_quantized(variant):
    name, x = "blocks.0.experts.weight", torch.randn(3, 256)
    experts = [kitchen.encoded({name: weight}, variant, [name]) for weight in WEIGHTS["blocks.0.ffn.0.weight"].chunk(4)]
    bank = {key: torch.stack([expert[key] for expert in experts]) for key in experts[0]}
    bank["blocks.0.experts.comfy_quant"] = kitchen.marker(**kitchen.VARIANTS[variant][2], num_experts=4)
    layer = host.comfy.ops.mixed_precision_ops({}, torch.float32).MoEExperts(4, 256, 128, bias=False)
    layer.load_state_dict({key.rpartition(".")[2]: tensor for key, tensor in Recipe(bank).stream()}, strict=False)
    assert layer.weight._qdata.nbytes == bank[name].nbytes
    if variant == "nvfp4":  # the host itself forgets the rotation of a single expert
        assert answers.error(layer.expert_linear(x, 2), x @ kitchen.decoded(experts[2])[name].T) < 1e-5


def test_an_fp32_layer_is_raised_to_16_bits():
    source = loaded()
    model = host.fp8(source, format="nvfp4", size_gb=1.0)
    assert host.weights_of(model)["blocks.0.ffn.0.weight"].dtype == torch.bfloat16
    assert answers.error(host.sample(model), host.sample(source)) < 5e-3


def test_size_gb_on_the_node():
    floor, source = host.fp8(loaded(), format="nvfp4").model_size(), host.load("model.safetensors")
    model, report = host.call("Fp8Optimize", source, "nvfp4", size_gb=(floor + 300_000) / 1e9)
    assert floor + 200_000 < model.model_size() <= floor + 300_000
    assert "layers in 8 bits" in report
    plain = host.sample(source)
    assert answers.error(host.sample(model), plain) < answers.error(
        host.sample(host.fp8(source, format="nvfp4")), plain
    )
    with answers.refused("FP8 Optimize: size_gb is 0.001", "at least"):
        host.fp8(source, format="nvfp4", size_gb=0.001)


@pytest.mark.parametrize(("format", "name", "version"), [("w4a8", "asym_w4a8_int8", 33), ("w6a8", "w6a8_int8", 38)])
def test_a_host_that_lacks_a_format_names_the_version(tmp_path, monkeypatch, format, name, version):
    monkeypatch.delitem(host.comfy.quant_ops.QUANT_ALGOS, name, raising=False)
    with answers.refused("FP8 Optimize", f"Update it to 0.{version}.0"):
        host.fp8(loaded(), format=format)
    bake(Recipe(WEIGHTS, format=format), host.folder("diffusion_models") / "baked.safetensors")
    with answers.refused("baked.safetensors", f"Update it to 0.{version}.0"):
        host.load("baked.safetensors")


def test_a_sweep_of_strengths_does_not_flood_the_cache(cache_dir):
    source = loaded()
    other = host.call("Fp8Optimize", source, "int8", storage="disk")[1]
    reports = [host.call("Fp8Optimize", with_lora(source, n / 8), storage="disk")[1] for n in range(1, 6)]
    assert ["put Apply LoRA Stack after this node" in report for report in (other, *reports)] == [False] * 2 + [
        True
    ] * 4
    host.comfy.model_management.cleanup_models_gc()
    assert len(list(cache_dir.glob("*.weightlift"))) <= 4
    assert "reused" in host.call("Fp8Optimize", with_lora(source, 4 / 8), storage="disk")[1]
    assert "reused" in host.call("Fp8Optimize", source, "int8", storage="disk")[1]


def test_a_smoothed_layer_takes_a_lora_at_its_own_scale_in_any_mode():
    name, smoothing = "blocks.0.ffn.0.weight", torch.logspace(-1, 1, 256)
    tensors = kitchen.encoded(WEIGHTS | {name: WEIGHTS[name] / smoothing}, "nvfp4", [name])
    tensors["blocks.0.ffn.0.pre_quant_scale"] = smoothing
    expected, model = host.sample(host.stock(answers.merged(kitchen.decoded(tensors), (LORA, 1.0)))), loaded(tensors)
    for mode in ("auto", "merge"):
        assert answers.error(host.sample(with_lora(model, mode=mode)), expected) < 1e-4


def test_a_padded_layer_loads_as_in_stock():
    shapes = samples.shapes_of("wan-256", ffn_dim=520)
    name = host.put(
        "diffusion_models",
        "padded.safetensors",
        kitchen.encoded(samples.random_weights(shapes), "nvfp4", ["blocks.1.ffn.2.weight"]),
    )
    # Stock computes with unaligned views of the file, which some processors add up in another order.
    assert answers.error(host.sample(host.load(name)), host.sample(host.unet(name))) < 1e-5


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "int8_convrot"])
def test_scaled_q_k_and_v_are_fused_in_8_bits(format):
    apart = dict(Recipe(diffusers_models.build("flux").state_dict(), format=format).stream())
    model = loaded(apart)
    assert host.weights_of(model)["double_blocks.0.img_attn.qkv.weight"].dtype.itemsize == 1
    exact = host.load(host.put("diffusion_models", "exact.safetensors", kitchen.decoded(apart)))
    assert answers.error(host.sample(model), host.sample(exact)) < 0.02


CHROMA = {"image_model": "chroma", "in_dim": 64, "out_dim": 128, "hidden_dim": 128, "n_layers": 2}
CHROMA = {key: value for key, value in samples.CONFIGS["flux"].items() if key != "guidance_embed"} | CHROMA
# The architecture, changes to it, a part of the names of the layers that are kept, and of some that are not.
FAMILIES = {
    "Chroma": ("", CHROMA, "distilled_guidance_layer.layers", "img_attn.qkv"),
    "Krea 2": ("", {"image_model": "krea2"}, "txtfusion", "blocks.0.attn.gate"),
    "H3": ("", {"image_model": "minimax_h3"}, "token_refiner", "blocks.0.adaln_proj"),
    "LTX-2": ("ltx2", {"apply_gated_attention": True}, "to_gate_logits", "audio_attn1.to_q"),
    "Animate": ("wan-256", {"model_type": "animate", "num_layers": 5}, "face_adapter", "ffn.0"),
    "Qwen-Image": ("", {"image_model": "qwen_image"}, "blocks.0.img_mod", "blocks.1.img_mod"),
}


def on_meta(shapes, prefix=""):
    tensors = {prefix + name: torch.empty(shape, dtype=torch.bfloat16, device="meta") for name, shape in shapes.items()}
    return {name: HeldTensor(tensor, "meta") for name, tensor in tensors.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_what_its_makers_keep(family):
    architecture, changes, kept, rounded = FAMILIES[family]
    shapes = samples.shapes_of(architecture, **changes)
    chosen = Component.detected(family, on_meta(shapes)).layers_to_quantize(KeyFilter())
    assert any(kept in name and len(shape) == 2 for name, shape in shapes.items())
    assert not any(kept in name for name in chosen)
    assert any(rounded in name for name in chosen)


@pytest.mark.parametrize("prefix", ["", "net."])
def test_animas_adapter_is_kept_under_any_prefix(prefix):
    shapes = dict.fromkeys(("llm_adapter.blocks.0.cross_attn.q_proj.weight", "blocks.0.mlp.layer1.weight"), (64, 64))
    stored = {prefix + name: tensor for name, tensor in samples.random_weights(shapes).items()}
    found = dict(Recipe(stored, format="int8", include=list(shapes)).stream())
    assert [found[name].dtype for name in shapes] == [torch.float32, torch.int8]


@pytest.mark.parametrize(("model", "gigabytes"), [("qwen_image", 20.5), ("minimax_h3", 34.0)])
def test_full_size_models_come_to_the_size_of_the_published_8_bit_files(model, gigabytes):
    tensors = on_meta(samples.shapes_of("", image_model=model))
    chosen = set(Component.detected(model, tensors).layers_to_quantize(KeyFilter()))
    size = sum(tensor.spec.nbytes // (2 if name in chosen else 1) for name, tensor in tensors.items())
    assert size / 1e9 == pytest.approx(gigabytes, abs=0.1)
