import json
from contextlib import suppress

import pytest
import samples
import torch

from support import answers, files, host, served
from weightlift.loaders.checkpoint import lazy
from weightlift.loaders.common import pages
from weightlift.nodes import folders

FP8 = torch.float8_e4m3fn


@pytest.fixture
def wan():
    return served.sample_files("wan")[0]


def mapped_files(model):
    """The files that the system says a model's weights lie in, and None for any that is in private memory."""
    import psutil

    regions = [(*(int(end, 16) for end in m.addr.split("-")), m.path) for m in psutil.Process().memory_maps(False)]
    inside = (
        next(path for low, high, path in regions if low <= t.data_ptr() < high)
        for t in model.model.diffusion_model.parameters()
    )
    return {path.rpartition("/")[2] if path.endswith(".safetensors") else None for path in inside}


@pytest.mark.skipif(lazy.written(torch.zeros(1)) is None, reason="needs Linux's view of a process's pages")
def test_weights_stay_views_of_the_files_unless_another_dtype_is_asked_for(models):
    shards = samples.write_shards(models / "checkpoints" / "wan", served.sample_files("wan", torch.bfloat16)[0], 3)
    model = host.load("wan")
    host.sample(model)
    assert mapped_files(model) == {shard.name for shard in shards}
    assert {tensor.dtype for tensor in host.weights_of(model).values()} == {torch.bfloat16}
    wide = host.load("wan", weight_dtype="fp32")
    assert mapped_files(wide) == {None}
    assert torch.equal(host.sample(wide), host.sample(model))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_weight_dtype_equals_stocks(wan, name, dtype):
    model = host.load(host.put("diffusion_models", "wan.safetensors", wan), weight_dtype=name)
    assert host.weights_of(model)["blocks.0.ffn.0.weight"].dtype == dtype
    assert torch.equal(host.sample(model), host.sample(host.stock({k: t.to(dtype) for k, t in wan.items()})))


@pytest.mark.parametrize("family", served.FAMILIES)
def test_any_missing_tensor_is_refused(family):
    weights = served.sample_files(family)[0]
    kinds = {"".join(c for c in name if not c.isdigit() or "blocks" not in name): name for name in weights}
    for name in kinds.values():
        file = host.put("diffusion_models", "short.safetensors", {key: t for key, t in weights.items() if key != name})
        with answers.refused("short.safetensors"):
            host.load(file)


def test_missing_blocks_are_refused(models, wan):
    with answers.refused("gap.safetensors", "blocks.1."):
        host.load(
            host.put("diffusion_models", "gap.safetensors", {k: t for k, t in wan.items() if "blocks.1." not in k})
        )
    host.put("diffusers", "short/model.safetensors", {k: t for k, t in wan.items() if "blocks.3." not in k})
    (models / "diffusers" / "short" / "config.json").write_text(json.dumps({"num_layers": 4}))
    with answers.refused("short", "blocks.3."):
        host.load("short")


def test_wrong_shape_is_refused(wan):
    file = host.put("diffusion_models", "odd.safetensors", wan | {"blocks.2.ffn.2.weight": torch.zeros(128, 8)})
    with answers.refused("odd.safetensors", "blocks.2.ffn.2.weight is 128x8", "needs 128x256"):
        host.load(file)


def test_key_filters(wan):
    file = host.put("diffusion_models", "wan.safetensors", wan | {"model_ema.decay": torch.ones(1)})
    assert "does not use: model_ema.decay" in host.call("LoadShardedCheckpoint", file)[3]
    assert "model_ema" not in host.call("LoadShardedCheckpoint", file, exclude_keys="nothing,\n*_ema.*")[3]
    for filters in (
        {"exclude_keys": "blocks.3."},
        {"include_keys": "blocks.*"},
        {"include_keys": "*", "exclude_keys": "head"},
    ):
        with answers.refused("wan.safetensors", "key filters leave out"):
            host.load(file, **filters)


def test_other_things_are_refused_as_what_they_are(models):
    import diffusers

    with answers.refused("style.safetensors is a LoRA"):
        host.load(host.put("checkpoints", "style.safetensors", served.sample_files("wan")[1][0][0]))
    with answers.refused("ae.safetensors is a VAE"):
        host.load(host.put("checkpoints", "ae.safetensors", diffusers.AutoencoderKL().state_dict()))
    with answers.refused("t5.safetensors is a text encoder"):
        host.load(host.put("checkpoints", "t5.safetensors", {"shared.weight": torch.zeros(4, 4)}))
    with answers.refused("what.safetensors is not a diffusion model"):
        host.load(host.put("checkpoints", "what.safetensors", {"fc.weight": torch.zeros(4, 4)}))


def quantized_file(weights, scale_of, leaf="weight_scale", dtype=FP8, options=None):
    """A file's tensors with its block linears in 8 bits, and the float64 weights that they stand for."""
    tensors, exact = dict(weights), dict(weights)
    for module in samples.block_linears({name: tensor.shape for name, tensor in weights.items()}):
        weight = weights[f"{module}.weight"]
        scale, spread = scale_of(weight.abs() / (127 if dtype == torch.int8 else 448))
        data = (weight / spread).round().to(dtype) if dtype == torch.int8 else (weight / spread).to(dtype)
        tensors |= {f"{module}.weight": data, f"{module}.{leaf}": scale}
        if options:
            tensors[f"{module}.comfy_quant"] = torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)
        exact[f"{module}.weight"] = data.double() * spread.double()
    return tensors, exact


def by_tensor(shape):
    return lambda needed: (needed.max().reshape(shape), needed.max())


def by_row(needed):
    return needed.amax(1, keepdim=True), needed.amax(1, keepdim=True)


def by_block(needed):
    scale = torch.nn.functional.max_pool2d(needed[None], 64)[0]
    return scale, torch.kron(scale, torch.ones(64, 64))


SCALED = {
    "scale_weight": {"scale_of": by_tensor(()), "leaf": "scale_weight"},
    "shape [1]": {"scale_of": by_tensor((1,)), "leaf": "scale_weight"},
    "weight_scale": {"scale_of": by_tensor(())},
    "e5m2": {"scale_of": by_tensor(()), "dtype": torch.float8_e5m2, "leaf": "scale_weight"},
    "comfy_quant": {"scale_of": by_tensor(()), "options": {"format": "float8_e4m3fn"}},
    "per row": {"scale_of": by_row, "options": {"format": "float8_e4m3fn"}},
    "per row, flat": {"scale_of": lambda needed: (needed.amax(1), needed.amax(1, keepdim=True))},
    "per block": {"scale_of": by_block, "leaf": "weight_scale_inv"},
    "int8 per row": {"scale_of": by_row, "dtype": torch.int8},
    "int8 per tensor": {"scale_of": by_tensor(()), "dtype": torch.int8},
}


@pytest.mark.parametrize("marker", [False, True])
@pytest.mark.parametrize("spelling", SCALED)
def test_scales_are_applied(wan, spelling, marker):
    tensors, exact = quantized_file(wan, **SCALED[spelling])
    tensors |= {"scaled_fp8": torch.zeros(0, dtype=FP8)} if marker else {}
    prefixed = {"model.diffusion_model." * marker + name: tensor for name, tensor in tensors.items()}
    model = host.load(host.put("diffusion_models", "scaled.safetensors", prefixed))
    weights = {name: w.dequantize() if hasattr(w, "_qdata") else w for name, w in host.loaded(model).named_parameters()}
    answers.assert_close(weights, exact)
    rounds_activations = "int8" in spelling
    assert answers.error(host.sample(model), host.sample(host.stock(exact))) < (0.01 if rounds_activations else 1e-5)


def test_scales_are_applied_when_diffusers_weights_are_fused():
    from support import diffusers_models

    theirs = diffusers_models.build("flux")
    tensors, exact = quantized_file(theirs.state_dict(), by_tensor(()))
    theirs.load_state_dict(exact)
    model, _, _, report = host.call("LoadShardedCheckpoint", host.put("diffusion_models", "flux.safetensors", tensors))
    assert answers.error(*diffusers_models.run_both("flux", theirs, host.loaded(model))) < 0.015
    assert "rounded again, in the same format" in report
    parts = [exact[f"transformer_blocks.0.attn.to_{x}.weight"] for x in "qkv"]
    assert answers.decibels(host.loaded(model).double_blocks[0].img_attn.qkv.weight.dequantize(), torch.cat(parts)) > 31


def test_quantized_weight_without_its_scale_is_refused(wan):
    for options in ({"format": "float8_e4m3fn"}, None):
        tensors, _ = quantized_file(wan, by_tensor(()), options=options)
        del tensors["blocks.1.ffn.0.weight_scale"]
        with answers.refused("lost.safetensors", "blocks.1.ffn.0.weight", "scale", "missing"):
            host.load(host.put("diffusion_models", "lost.safetensors", tensors))


def test_plain_fp8_equals_stock(wan):
    tensors = {name: t.to(FP8) if t.ndim == 2 else t for name, t in wan.items()}
    model = host.load(host.put("diffusion_models", "plain.safetensors", tensors))
    assert torch.equal(host.sample(model), host.sample(host.stock({name: t.float() for name, t in tensors.items()})))


@pytest.mark.parametrize("kind", ["convrot", "nvfp4"])
def test_rotated_and_packed_formats_go_to_the_host_untouched(models, wan, kind):
    from comfy.quant_ops import QuantizedTensor

    from weightlift import Recipe

    options = (
        {"format": "nvfp4"}
        if kind == "nvfp4"
        else {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
    )
    how = (
        ("TensorCoreNVFP4Layout", {})
        if kind == "nvfp4"
        else ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True, "convrot_groupsize": 64})
    )
    tensors = dict(wan)
    for module in samples.block_linears({name: t.shape for name, t in wan.items()}):
        tensors |= QuantizedTensor.from_float(wan[f"{module}.weight"], how[0], **how[1]).state_dict(f"{module}.weight")
        tensors[f"{module}.comfy_quant"] = torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)
    model = host.load(host.put("diffusion_models", "special.safetensors", tensors))
    expected = host.sample(host.stock(tensors))
    for route in (model, host.offload(model)):
        assert answers.error(host.sample(route), expected) < 1e-5
    lora = served.sample_files("wan")[1][0][0]
    assert not torch.equal(host.sample(host.stack(model, (host.put("loras", "a.safetensors", lora), 1.0))), expected)
    answers.assert_same(dict(Recipe(models / "diffusion_models" / "special.safetensors").stream()), tensors)


def test_the_report_says_when_the_files_could_not_be_mapped(wan, monkeypatch):
    def fail(_):
        raise OSError(19, "No such device")

    name = host.put("diffusion_models", "wan.safetensors", wan)
    monkeypatch.setattr(pages, "map_private", fail)
    assert "straight from the files" in host.call("LoadShardedCheckpoint", name)[3]
    monkeypatch.setattr(pages, "map_read_only", fail)
    model, _, _, report = host.call("LoadShardedCheckpoint", name)
    assert "read into RAM, because the files could not be mapped" in report
    answers.assert_same(host.weights_of(model), wan)


def test_listing(models, wan):
    assert "models/diffusion_models" in folders.list_models()[0]
    with answers.refused("Put files in models/diffusion_models"):
        host.load(folders.list_models()[0])
    for kind in ("diffusion_models", "checkpoints"):
        host.put(kind, "same.safetensors", wan if kind == "checkpoints" else {"other": torch.zeros(1)})
    with suppress(OSError):  # most of Windows makes no links
        (models / "diffusers" / "loop").symlink_to(models / "diffusers")
    assert folders.list_models() == ["checkpoints/same.safetensors", "same.safetensors"]
    assert host.load("checkpoints/same.safetensors").model_size() > 1e6


@pytest.mark.parametrize("joint", ["/", "//", "/./../../outside/..", "\\", "/C:", "/./C:"])
def test_a_folders_own_name_is_no_way_out(models, wan, joint):
    outside = models.parent / "outside"
    model, lora = files.save(outside / "wan.safetensors", wan), served.sample_files("wan")[1][0][0]
    lora, inside = files.save(outside / "lora.safetensors", lora), host.stock(wan)
    attempts = [
        lambda: host.load(f"diffusion_models{joint}{model}"),
        lambda: host.load(f"diffusers{joint}{outside}"),
        lambda: host.stack(inside, (f"loras{joint}{lora}", 1.0)),
        lambda: host.stack(inside, lora_stack=[(f"loras{joint}{lora}", 1.0, 1.0)]),
        lambda: host.call("LoadShardedTextEncoder", f"text_encoders{joint}{model}"),
    ]
    for attempt in attempts:
        with answers.refused("outside the model folders"):
            attempt()
    assert "outside" in host.extension.LoadShardedCheckpoint.validate_inputs(f"checkpoints{joint}{model}")


def test_links_in_and_to_the_model_folders_are_followed(models, wan):
    files.save(models.parent / "disk" / "video" / "wan.safetensors", wan)
    files.link(models / "diffusion_models" / "linked", models.parent / "disk" / "video")
    (models / "checkpoints").rmdir()
    files.link(models / "checkpoints", models.parent / "disk")
    for name in ("linked/wan.safetensors", "video/wan.safetensors", "checkpoints/video/wan.safetensors"):
        answers.assert_same(host.weights_of(host.load(name)), wan)


@pytest.mark.parametrize("layout", files.layouts("checkpoint-[fsw]*[lm8]"))
def test_published_checkpoints_load_at_full_size(models, layout):
    shapes, dtypes = dict(layout["tensors"]), layout.get("dtypes")
    files.write_hollow(models / "checkpoints" / "full.safetensors", shapes, dtypes)
    model, _, _, report = host.call("LoadShardedCheckpoint", "full.safetensors")
    assert model.model_size() > 1e8
    assert "does not use" not in report
