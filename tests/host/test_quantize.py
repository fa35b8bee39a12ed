import json
import shutil

import pytest
import torch

from support import answers, host, served


@pytest.fixture
def wan():
    weights = served.sample_files("wan")[0]
    return host.load(host.put("diffusion_models", "wan.safetensors", weights)), weights


def quantized_layers(model):
    return {name.removesuffix(".comfy_quant") for name in host.weights_of(model) if name.endswith("comfy_quant")}


@pytest.mark.parametrize(("format", "least"), [("fp8_e4m3fn", 31), ("fp8_e5m2", 25), ("int8", 41), ("mxfp8", 31)])
def test_formats_as_the_host_reads_them(wan, format, least):
    model, weights = wan
    quantized, report = host.call("Fp8Optimize", model, format)
    layers = {
        name: layer.weight.dequantize()
        for name, layer in host.loaded(quantized).named_modules()
        if name in quantized_layers(quantized)
    }
    found = [answers.decibels(weight, weights[f"{name}.weight"]) for name, weight in layers.items()]
    assert min(found) > least
    reported = float(report.partition("\nerror ")[2].partition("%")[0])
    assert reported == pytest.approx(100 / 10 ** (sum(found) / len(found) / 20), 0.025)
    exact = weights | {f"{name}.weight": weight for name, weight in layers.items()}
    assert answers.error(host.sample(quantized), host.sample(host.stock(exact))) < 1e-5
    assert torch.equal(host.sample(host.offload(quantized, source="disk")), host.sample(quantized))
    host.call("SaveCheckpoint", quantized, "again")
    saved = shutil.copy(host.folder("loras").parent / "output" / "again_00001_.safetensors", host.folder("checkpoints"))
    assert torch.equal(host.sample(host.load("again_00001_.safetensors")), host.sample(quantized))
    with torch.inference_mode():
        stock = host.comfy.sd.load_diffusion_model(str(saved))
    # Stock's loader rounds the inputs of int8 layers too, as fast_matmul does.
    assert torch.equal(host.sample(stock), host.sample(host.fp8(model, format=format, fast_matmul=format == "int8")))


@pytest.mark.parametrize("family", served.FAMILIES)
def test_default_layers(family):
    weights = served.sample_files(family)[0]
    layers = quantized_layers(host.fp8(host.stock(weights)))
    kinds = {layer.split(".", 2)[2] for layer in layers}
    streams = {f"{s}_{k}" for s in ("img", "txt") for k in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2", "mod.lin")} | {
        "modulation.lin",
        "linear1",
        "linear2",
    }
    assert kinds == (
        {f"{a}_attn.{x}" for a in ("self", "cross") for x in "qkvo"} | {"ffn.0", "ffn.2"}
        if family == "wan"
        else streams
    )


def test_key_filters(wan):
    model, _ = wan
    assert quantized_layers(host.fp8(model, include_keys="head.head, blocks.?.ffn.0", exclude_keys="blocks.[12]*")) == {
        "head.head",
        "blocks.0.ffn.0",
        "blocks.3.ffn.0",
    }
    assert "no linear layer matches fnn" in host.call("Fp8Optimize", model, exclude_keys="fnn")[1]
    with answers.refused("no linear layer to quantize"):
        host.fp8(model, include_keys="nothing")


def test_fast_matmul_is_off_unless_asked_for(wan):
    def options(model):
        return json.loads(bytes(host.weights_of(model)["blocks.0.ffn.0.comfy_quant"].tolist()))

    assert options(host.fp8(wan[0])) == {"format": "float8_e4m3fn", "full_precision_matrix_mult": True}
    fast, report = host.call("Fp8Optimize", wan[0], fast_matmul=True)
    assert options(fast) == {"format": "float8_e4m3fn"}
    assert "no speed-up here" in report


def test_quantized_input_is_not_quantized_again(wan):
    once = host.fp8(wan[0], format="int8", exclude_keys="ffn")
    twice, report = host.call("Fp8Optimize", once)
    assert "32 layers already quantized" in report
    before, after = host.weights_of(once), host.weights_of(twice)
    answers.assert_same(*({k: t for k, t in tensors.items() if "ffn" not in k} for tensors in (after, before)))
    assert after["blocks.0.ffn.0.weight"].dtype == torch.float8_e4m3fn
    assert host.weights_of(host.fp8(twice, format="int8"))["blocks.0.ffn.0.weight"].dtype == torch.int8
    cast = host.stock(wan[1], dtype=torch.float8_e4m3fn)
    assert "40 layers already quantized" in host.call("Fp8Optimize", cast)[1]


def test_error_limit_keeps_the_worst_layers(wan):
    weights = dict(wan[1])
    weights["blocks.2.ffn.0.weight"] = weights["blocks.2.ffn.0.weight"].clone()
    weights["blocks.2.ffn.0.weight"][1::2, 0] = 3.0  # rows that a sample would miss
    model, report = host.call("Fp8Optimize", host.stock(weights), "int8", max_error=0.9)
    assert "1 layer over 0.9% error, left in full precision: blocks.2.ffn.0.weight" in report
    assert len(quantized_layers(model)) == 39
    assert torch.equal(host.weights_of(model)["blocks.2.ffn.0.weight"], weights["blocks.2.ffn.0.weight"])


def test_any_stock_patch_is_merged_first_also_after_the_input_has_sampled(wan):
    model, weights = wan
    other = host.stock({name: tensor * 0.5 for name, tensor in weights.items()})
    mixed = model.clone()
    mixed.add_patches(other.get_key_patches("diffusion_model.blocks.1.ffn"), 0.25, 0.75)
    before = host.sample(mixed)
    found = answers.dequantized(host.weights_of(host.fp8(mixed, format="int8")))
    assert answers.decibels(found["blocks.1.ffn.0.weight"], weights["blocks.1.ffn.0.weight"] * 0.875) > 41
    assert answers.error(found["blocks.1.ffn.0.bias"], weights["blocks.1.ffn.0.bias"] * 0.875) < 1e-6
    assert torch.equal(host.sample(mixed), before)


def test_stock_lora_that_stock_would_drop_is_refused(wan):
    tensors = {
        "diffusion_model.blocks.0.ffn.0.lora_A.weight": torch.ones(2, 9),
        "diffusion_model.blocks.0.ffn.0.lora_B.weight": torch.ones(9, 2),
    }
    with answers.refused("stock loader does not fit", "blocks.0.ffn.0"):
        host.fp8(host.stock_lora(wan[0], host.put("loras", "bad.safetensors", tensors), 1.0))


def test_what_is_tied_to_the_old_layers_is_refused(wan):
    lora = served.sample_files("wan")[1][0][0]
    bypassed = host.comfy.sd.load_bypass_lora_for_models(wan[0], None, lora, 1.0, 0.0)[0]
    for node in (host.fp8, host.offload):
        with answers.refused("bypass_lora", "Move the node"):
            node(bypassed)
    expected = host.sample(host.fp8(wan[0]))
    host.sample(bypassed)
    assert torch.equal(host.sample(host.fp8(wan[0])), expected)


def test_storage(wan, cache_dir, monkeypatch):
    from weightlift.loaders.common import memory

    model, _ = wan
    in_ram, report = host.call("Fp8Optimize", model)
    assert "in RAM" in report
    assert not cache_dir.exists()
    monkeypatch.setattr(memory, "free_ram", lambda: 1_000_000)
    on_disk, report = host.call("Fp8Optimize", model)
    assert "new cache file" in report
    answers.assert_same(host.weights_of(on_disk), host.weights_of(in_ram))
    again = host.call("Fp8Optimize", host.load("wan.safetensors"))[1]
    assert "reused" in again
    assert again.splitlines()[1:-1] == report.splitlines()[1:-1]
    with torch.inference_mode():
        model.model.diffusion_model.blocks[0].ffn[0].weight.data.mul_(2)
    assert "new cache file" in host.call("Fp8Optimize", model)[1]
