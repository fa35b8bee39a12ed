import functools
import math
import re

import pytest
import samples
import torch

from support import answers, disk, files, host, served
from weightlift.nodes.host.lora.merge import StackAdapter

Q = "blocks.0.self_attn.q"


@pytest.fixture
def wan():
    weights, loras = served.sample_files("wan")
    names = [(host.put("loras", f"{n}.safetensors", tensors), strength) for n, (tensors, strength) in enumerate(loras)]
    return host.load(host.put("diffusion_models", "wan.safetensors", weights)), weights, loras, names


@pytest.mark.parametrize("mode", ["auto", "runtime"])
def test_a_stack_does_no_work_on_the_loras_of_those_before_it(wan, monkeypatch, mode):
    from weightlift.loaders.lora.adapters import LowRank

    def counted(adapter, *arguments, real=LowRank.factors):
        calls.append(adapter)
        return real(adapter, *arguments)

    calls, counts, (model, _, _, names) = [], [], wan
    monkeypatch.setattr(LowRank, "factors", counted)
    monkeypatch.setattr(LowRank, "__post_init__", lambda own, real=LowRank.__post_init__: calls.append(real(own)))
    for _ in range(6):
        calls.clear()
        model = host.stack(model, names[0], mode=mode)
        model.model_size()
        counts.append(len(calls))
    assert 0 < counts[-1] <= counts[1]


def test_chained_stacks_and_lora_stack_make_one_patch_per_weight(wan):
    model, weights, loras, names = wan
    first = host.stack(model, names[0])
    chained = host.stack(first, names[1], lora_stack=[(*names[2], 1.0), ("None", 1.0, 1.0)])
    assert {len(patches) for patches in chained.patches.values()} == {1}
    answers.assert_close(host.weights_of(chained), answers.merged(weights, *loras))
    answers.assert_close(host.weights_of(first), answers.merged(weights, loras[0]))
    answers.assert_same(host.weights_of(model), weights)


def test_zero_strength_and_no_rows_change_nothing(wan):
    model, _, _, names = wan
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows((names[0][0], 0.0), ("None", 1.0)))
    assert not patched.patches
    assert "0.safetensors: off" in report


def test_nothing_is_applied_when_a_later_row_is_bad(wan):
    model, _, loras, names = wan
    bad = loras[0][0] | {"lora_unet_blocks_3_self_attn_v.lora_up.weight": torch.full((128, 4), torch.nan)}
    with answers.refused("bad.safetensors", "blocks_3_self_attn_v", "NaN"):
        host.stack(model, names[0], (host.put("loras", "bad.safetensors", bad), 1.0))
    assert not model.patches


@pytest.mark.parametrize("then", [lambda m: m, host.offload, lambda m: host.fp8(m, include_keys="blocks.3.ffn.0")])
def test_convolutions_diffs_and_modulation(wan, then):
    model, weights, _, _ = wan
    shapes = {name: tuple(t.shape) for name, t in weights.items()}
    conv = samples.random_lora(shapes, ["patch_embedding"], 4, 0, 2.0)
    diffs = {
        f"{Q}.diff_b": f"{Q}.bias",
        "blocks.1.norm3.diff": "blocks.1.norm3.weight",
        "head.diff_m": "head.modulation",
    }
    diffs |= {f"blocks.{n}.diff_m": f"blocks.{n}.modulation" for n in range(4)}
    values = samples.random_weights({key: shapes[name] for key, name in diffs.items()}, seed=5)
    expected = answers.merged(weights, (conv, 0.5))
    for key, name in diffs.items():
        expected[name] += 0.5 * values[key]
    file = host.put("loras", "all.safetensors", conv | {f"diffusion_model.{key}": t for key, t in values.items()})
    found = host.weights_of(then(host.stack(model, (file, 0.5))))
    compared = [*diffs.values(), "patch_embedding.weight"]
    answers.assert_close({name: found[name] for name in compared}, {name: expected[name] for name in compared})
    answers.assert_same(host.weights_of(model), weights)


def test_adapter_survives_the_dynamic_patcher_and_merges_in_fp32(wan):
    model, weights, loras, names = wan
    adapter = host.stack(model, *names).patches["diffusion_model.blocks.0.self_attn.o.weight"][0][1]
    rebuilt = host.comfy.lora.prefetch_prepared_value(adapter, [0], None, None, False)
    assert type(rebuilt) is StackAdapter
    assert rebuilt is not adapter
    half = {"blocks.0.self_attn.o.weight": weights["blocks.0.self_attn.o.weight"].half()}
    patch = [(1.0, rebuilt, 1.0, None, None)]
    found = host.comfy.lora.calculate_weight(patch, next(iter(half.values())).clone(), "key", torch.float16)
    expected = next(iter(answers.merged(half, *loras).values())).half()
    assert (found != expected).float().mean() < 0.002


@pytest.mark.parametrize(("format", "mode"), [("fp8_e4m3fn", "auto"), ("int8", "runtime")])
@pytest.mark.parametrize("then", [lambda m: m, host.offload, lambda m: m.clone(force_deepcopy=True)])
def test_weak_lora_on_quantized_weights_keeps_its_full_effect(wan, format, mode, then):
    model, _, loras, names = wan
    quantized = host.fp8(model, format=format)
    base, plain = answers.dequantized(host.weights_of(quantized)), host.sample(quantized)
    expected = host.sample(host.stock(answers.merged(base, *((tensors, 0.02) for tensors, _ in loras))))
    patched, _, report, _ = host.call(
        "ApplyLoraStack", quantized, loras=host.rows(*((name, 0.02) for name, _ in names)), mode=mode
    )
    assert "computed at each step" in report
    with torch.inference_mode():
        patched = then(patched)
    assert (host.sample(patched) - expected).abs().max() < 1e-4
    assert (host.sample(host.stock(base)) - expected).abs().max() > 1e-3
    assert torch.equal(host.sample(quantized), plain)


@pytest.mark.parametrize("format", ["fp8", "int8_convrot"])
def test_stocks_compile_keeps_sidecars(format):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    from support import quantized

    shapes = samples.shapes_of("wan-256", num_layers=1)
    model = host.stock(quantized.quantize(samples.random_weights(shapes), format)[0])
    lora = host.put("loras", "a.safetensors", samples.random_lora(shapes, ["blocks.0.ffn.0", "blocks.0.ffn.2"], 4, 0))
    patched = host.stack(model, (lora, 3.0), mode="runtime")
    compiled = patched.clone()
    set_torch_compile_wrapper(model=compiled, backend="eager", keys=["diffusion_model.blocks.0.ffn"])
    found, plain, expected = (host.sample(own, steps=1) for own in (compiled, model, patched))
    assert answers.error(found - plain, expected - plain) < 0.01


def test_a_dropped_clone_does_not_eject_the_loras_of_the_model_that_is_sampling(wan):
    model, _, _, names = wan
    patched = host.stack(model, *names, mode="runtime")
    expected = host.sample(patched)
    assert (expected - host.sample(host.stack(model, *names))).abs().max() < 1e-4
    assert torch.equal(host.sample(patched, callback=lambda *_: patched.clone().__del__()), expected)


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "int8"])
@pytest.mark.parametrize("how", ["merge", "stock's save", "our save"])
def test_folding_into_quantized_weights_has_no_bias(models, wan, format, how):
    from safetensors.torch import load_file

    model, _, loras, names = wan
    quantized = host.fp8(model, format=format)
    base = answers.dequantized(host.weights_of(quantized))
    expected = answers.merged(base, (loras[2][0], 0.01))
    inputs = {"loras": host.rows((names[2][0], 0.01)), "mode": "merge" if how == "merge" else "runtime"}
    patched, _, report, _ = host.call("ApplyLoraStack", quantized, **inputs)
    if how == "merge":
        found = host.weights_of(patched)
    elif how == "our save":
        (report,) = host.call("SaveCheckpoint", patched, "folded")
        found = load_file(models / "output" / "folded_00001_.safetensors")
    else:
        with torch.inference_mode():
            host.comfy.sd.save_checkpoint(str(models / "folded.safetensors"), patched)
        found = {name.split(".", 2)[2]: t for name, t in load_file(models / "folded.safetensors").items()}
    assert how == "stock's save" or "merged into quantized weights" in report
    joined = [
        torch.cat([t[name].flatten() for name in base if "ffn" in name])
        for t in (answers.dequantized(found), base, expected)
    ]
    assert answers.surviving_share(*joined) == pytest.approx(1, abs=0.1)


def test_model_merges_see_run_time_loras(wan):
    model, weights, loras, names = wan
    merged = model.clone()
    merged.add_patches(host.stack(model, *names, mode="runtime").get_key_patches("diffusion_model."), 1.0, 0.0)
    answers.assert_close(host.weights_of(merged), answers.merged(weights, *loras))


@pytest.mark.parametrize(
    "then", [lambda m: m, host.offload, lambda m: host.fp8(m, include_keys="single_blocks.0.linear2")]
)
def test_flux_control_lora_expands_the_input_as_stock_does(then):
    weights = served.sample_files("flux")[0]
    model = host.load(host.put("diffusion_models", "flux.safetensors", weights))
    shapes = {"img_in.lora_A.weight": (4, 128), "img_in.lora_B.weight": (128, 4), "img_in.lora_B.bias": (128,)}
    shapes |= {"single_blocks.0.norm.key_norm.scale": (128,), "double_blocks.1.img_attn.norm.query_norm.scale": (128,)}
    file = host.put("loras", "depth.safetensors", samples.random_weights(shapes, seed=3))
    found = host.weights_of(then(host.stack(model, (file, 0.8))))
    expected = host.weights_of(host.stock_lora(host.stock(weights), file, 0.8))
    assert found["img_in.weight"].shape == (128, 128)
    same = [name for name in expected if "single_blocks.0.linear2" not in name]
    answers.assert_close({name: found[name] for name in same}, {name: expected[name] for name in same})


def test_on_unmatched(wan):
    model, _, loras, _ = wan
    extra = samples.random_lora(
        {"blocks.0.cross_attn.k_img.weight": (128, 128)}, ["blocks.0.cross_attn.k_img"], 4, 0, 1.0
    )
    rows = host.rows((host.put("loras", "i2v.safetensors", loras[0][0] | extra), 1.0))
    report = host.call("ApplyLoraStack", model, loras=rows)[2]
    assert "16/17 layers" in report
    assert "1 image-attention layer is not in this model (made for Wan 2.1 I2V?)" in report
    with answers.refused("i2v.safetensors", "image-attention"):
        host.call("ApplyLoraStack", model, loras=rows, on_unmatched="error")


def test_a_changed_lora_stack_file_changes_the_fingerprint(models, wan):
    model, _, loras, names = wan
    node = host.extension.ApplyLoraStack
    patched = host.stack(model, lora_stack=[(*names[0], 1.0)])
    before = node.fingerprint_inputs(loras={"loras": "0"}, lora_stack=None)
    assert node.fingerprint_inputs(loras={"loras": "0"}, lora_stack=None) == before
    disk.needs_to_change_a_mapped_file()
    host.put("loras", names[0][0], loras[1][0])
    assert node.fingerprint_inputs(loras={"loras": "0"}, lora_stack=None) != before
    assert patched.patches


@pytest.mark.parametrize("layout", files.layouts("lora-sdxl-*"))
def test_published_sdxl_loras_leave_no_module_unmatched(models, layout):
    files.write_hollow(
        models / "checkpoints" / "sdxl.safetensors", files.layouts("checkpoint-sdxl-sgm")[0].values[0]["tensors"]
    )
    model = host.load("sdxl.safetensors")
    stocks_keys, weights = host.comfy.lora.model_lora_keys_unet(model.model, {}), model.model.state_dict()
    shapes, expected = {}, set()
    # These layouts give names alone, so each module gets a rank-1 adapter of the weight that stock maps it to.
    for name in layout["tensors"]:
        stem, role = re.fullmatch(r"(.*?)[._](?:lora[._])?(alpha|up|down|lokr_\w+)(?:\.weight)?", name).groups()
        key = None if stem.startswith("lora_te") else stocks_keys[stem]
        rows, *rest = weights[key].shape if key else (1, 1)
        factor = math.gcd(rows, rest[0], 64) if "lokr" in role else 1
        rows, rest[0] = rows // factor, rest[0] // factor
        sizes = {"lokr_w1": (factor, factor), "lokr_w2": (rows, *rest), "up": (rows, 1), "down": (1, *rest)}
        shapes[name] = sizes.get({"lokr_w2_a": "up", "lokr_w2_b": "down"}.get(role, role), ())
        expected.add(key)
    files.write_hollow(models / "loras" / "published.safetensors", shapes)
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows(("published.safetensors", 1.0)))
    assert "not in this model" not in report
    assert patched.patches.keys() == expected - {None}


def test_sidecars_on_a_fused_layer_take_loras_for_all_of_it_and_for_its_parts():
    weights = served.sample_files("flux")[0]
    fused, parts = "double_blocks.0.img_attn.qkv", [f"transformer_blocks.0.attn.to_{part}" for part in "qv"]
    shapes = {f"{fused}.weight": (384, 128)} | {f"{part}.weight": (128, 128) for part in parts}
    rows, plain = [], host.sample(host.stock(weights))
    for seed, modules in enumerate(([fused], [fused], parts, parts[:1])):
        lora = samples.random_lora(shapes, modules, 4, seed, None, 0.5)
        prefix = "diffusion_model." if modules == [fused] else "transformer."
        lora = {key.replace("diffusion_model.", prefix): tensor for key, tensor in lora.items()}
        rows.append((host.put("loras", f"{seed}.safetensors", lora), (1.0, -1.5, 0.7, 2.0)[seed]))
    stock = functools.reduce(lambda model, row: host.stock_lora(model, *row), rows, host.stock(weights))
    ours = host.stack(host.stock(weights), *rows, mode="runtime")
    for route in (ours, host.offload(ours, 0)):
        assert answers.error(host.sample(route) - plain, host.sample(stock) - plain) < 1e-3
