"""Seeded files of many kinds, loaded by stock and by us. The weights agree, or docs/formats.md lists the case."""

import json
from functools import cache

import pytest
import samples
import torch
from environment import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from in_process import as_node

from support import answers, host, quantized
from support.matrix import FULL

_TABLE = (ROOT / "docs/formats.md").read_text(encoding="utf-8").partition("## Where it differs from stock")[2]
LISTED = [row.split("|")[1].strip() for row in _TABLE.partition("\n## ")[0].splitlines() if row.startswith("| ")]

# ComfyUI's name, diffusers' and the weight's shape.
LAYERS = (
    ("double_blocks.0.img_attn.proj", "transformer_blocks.0.attn.to_out.0", (128, 128)),
    ("double_blocks.1.txt_mlp.0", "transformer_blocks.1.ff_context.net.0.proj", (512, 128)),
    ("single_blocks.2.linear2", "single_transformer_blocks.2.proj_out", (128, 640)),
    ("double_blocks.1.img_attn.qkv", "transformer_blocks.1.attn.to_k", (384, 128)),
)
# The prefix, whether the names are diffusers', whether they have underscores, and whether stock knows the prefix.
DIALECTS = (
    ("diffusion_model.", False, False, True),
    ("lora_unet_", False, True, True),
    ("transformer.", True, False, True),
    ("lora_transformer_", True, True, True),
    ("lycoris_", True, True, True),
    ("", True, False, True),
    ("base_model.model.", True, False, False),
    ("My_lora_", False, True, False),
)
ENDINGS = (
    (".lora_up.weight", ".lora_down.weight"),
    (".lora_B.weight", ".lora_A.weight"),
    (".lora_B.default.weight", ".lora_A.default.weight"),
    (".lora.up.weight", ".lora.down.weight"),
    (".lora_B", ".lora_A"),
)
# A header, and whether its alpha counts for factors that all have rank 4.
HEADERS = (
    (None, False),
    ({"ss_network_alpha": "2", "ss_network_dim": "4"}, False),
    ({"lora_alpha": "4", "lora_rank": "4"}, False),
    ({"lora_alpha": "8", "lora_rank": "16"}, False),
    ({"alpha": "8", "baked_scale": "2.0"}, False),
    ({"alpha": "8", "ss_network_dim": "Dynamic"}, False),
    ({"alpha": "8"}, True),
    ({"network_alpha": "2", "network_dim": "4"}, True),
    ({"lora_adapter_metadata": json.dumps({"r": 4, "lora_alpha": 12})}, True),
)
KINDS = ("LoRA", "LoRA", "LoRA", "LoHa", "LoKr", "whole LoKr", "row DoRA", "column DoRA", "PEFT DoRA", "OFT", "BOFT")
KINDS += ("GLoRA", "diff", "set", "LoRA and diff", "LoRA and bias")
WITHOUT_RANK = ("whole LoKr", "OFT", "BOFT", "diff", "set")


@cache
def flux():
    return host.stock(samples.random_weights(samples.shapes_of("flux")))


def adapter(kind, rows, columns, rank, ending):
    def drawn(*shape):
        return torch.randn(shape) * 0.3

    pair = {ending[0]: drawn(rows, rank), ending[1]: drawn(rank, columns)}
    return {
        "LoHa": {
            f".hada_w{n}_{x}": t for n in "12" for x, t in (("a", drawn(rows, rank)), ("b", drawn(rank, columns)))
        },
        "LoKr": {
            ".lokr_w1": drawn(4, 4),
            ".lokr_w2_a": drawn(rows // 4, rank),
            ".lokr_w2_b": drawn(rank, columns // 4),
        },
        "whole LoKr": {".lokr_w1": drawn(4, 4), ".lokr_w2": drawn(rows // 4, columns // 4)},
        "row DoRA": pair | {".dora_scale": torch.rand(rows, 1) + 1},
        "column DoRA": pair | {".dora_scale": torch.rand(1, columns) + 1},
        "PEFT DoRA": pair | {".lora_magnitude_vector": torch.rand(rows) + 1},
        "OFT": {".oft_blocks": drawn(rows // 8, 8, 8)},
        "BOFT": {".oft_blocks": drawn(2, rows // 8, 8, 8)},
        "GLoRA": {".a1.weight": drawn(columns, rank), ".a2.weight": drawn(rank, columns)}
        | {".b1.weight": drawn(rows, rank), ".b2.weight": drawn(rank, columns)},
        "diff": {".diff": drawn(rows, columns)},
        "set": {".set_weight": drawn(rows, columns)},
        "LoRA and diff": pair | {".diff": drawn(rows, columns)},
        "LoRA and bias": pair | ({".diff_b": drawn(rows)} if rows != 128 or columns != 128 else {}),
    }.get(kind, pair)


@as_node()
def patched(model):
    keys = [f"diffusion_model.{layer}.{leaf}" for layer, _, _ in LAYERS for leaf in ("weight", "bias")]
    return {key: model.patch_weight_to_device(key, torch.device("cpu"), return_weight=True).clone() for key in keys}


@settings(max_examples=300 if FULL else 120)
@given(
    dialect=st.sampled_from(DIALECTS),
    ending=st.sampled_from(ENDINGS),
    kind=st.sampled_from(KINDS),
    ranks=st.sampled_from([(4, 4, 4, 4), (4, 4, 2, 4), (8, 2, 4, 1)]),
    alphas=st.sampled_from([None, None, (2, 2, 2, 2), (1, 8, 3, 4), (2, 0, 2, 2), (2, None, 2, 2), (0, 0, 0, 0)]),
    alpha_name=st.sampled_from([".alpha", ".alpha", ".alpha", ".lora_alpha"]),
    header=st.sampled_from(HEADERS),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    strength=st.sampled_from([1.0, 0.6, -0.5]),
)
def test_a_lora_gives_stocks_weights_or_is_listed(
    dialect, ending, kind, ranks, alphas, alpha_name, header, dtype, strength
):
    (prefix, of_diffusers, flat, known), (metadata, header_counts), tensors = dialect, header, {}
    torch.manual_seed(0)
    for (ours, theirs, (rows, columns)), rank, alpha in zip(LAYERS, ranks, alphas or [None] * 4, strict=True):
        name, rows = (theirs, 128 if "to_k" in theirs else rows) if of_diffusers else (ours, rows)
        parts = adapter(kind, rows, columns, rank, ending)
        if kind == "BOFT" and alpha is None:  # stock fails on that
            alpha, alpha_name = 0, ".alpha"
        if alpha is not None and kind not in ("diff", "set"):
            parts[".alpha" if "OFT" in kind else alpha_name] = torch.tensor(float(alpha))
        tensors |= {prefix + (name.replace(".", "_") if flat else name) + end: t.to(dtype) for end, t in parts.items()}
    file, has_rank = host.put("loras", "drawn.safetensors", tensors, metadata), kind not in WITHOUT_RANK
    by_peft = kind == "whole LoKr" and "lora_adapter_metadata" in (metadata or {})
    cases = {
        "Names that stock does not know": not known,
        "Alpha in a header or a config": header_counts
        and not alphas
        and (len(set(ranks)) == 1 if has_rank else by_peft),
        "Every alpha is 0": has_rank and alphas == (0, 0, 0, 0) and alpha_name == ".alpha",
        "`lora_alpha` tensors": has_rank and alphas and any(alphas) and alpha_name == ".lora_alpha",
        "DoRA by row": kind == "row DoRA",
        "PEFT's DoRA": kind == "PEFT DoRA",
        "kohya's and LyCORIS's OFT": "OFT" in kind and flat and (strength != 1 or bool(alphas and any(alphas))),
        "Factors and a whole tensor for one layer": kind == "LoRA and diff",
    }
    expected = [case for case, applies in cases.items() if applies]
    model, _, report, _ = host.call("ApplyLoraStack", flux(), loras=host.rows((file, strength)))
    ours, theirs = patched(model), patched(host.stock_lora(flux(), file, strength))
    worst = max(answers.error(ours[key], theirs[key]) for key in ours)
    assert (worst > 1e-4) == bool(expected), (worst, expected)
    assert set(expected) <= set(LISTED)
    assert "ComfyUI's Load LoRA" in report or not expected or not known


@cache
def stored(format):
    weights = samples.random_weights(samples.shapes_of("wan-256", num_layers=1, text_dim=64), torch.bfloat16)
    return quantized.quantize(weights, format)


@as_node()
def values(model):
    layers = model.model.diffusion_model.named_parameters()
    found = {name: t.dequantize() if isinstance(t, quantized.QuantizedTensor) else t.data for name, t in layers}
    return {name: tensor.float() for name, tensor in found.items() if name.startswith("blocks.")}


def differs(found, expected):
    return any(found[name].shape != t.shape or not answers.error(found[name], t) < 0.01 for name, t in expected.items())


@settings(max_examples=60)
@given(
    format=st.sampled_from(["fp8", "int8_convrot", "nvfp4"]),
    prefix=st.sampled_from(["", "model.diffusion_model.", "net.", "model.", "diffusion_model."]),
    marked=st.sampled_from(["tensors", "header", "both", "scaled_fp8", "none", "without format"]),
    listed_prefix=st.sampled_from([None, None, "", "model.diffusion_model.", "net.", "module.transformer."]),
)
def test_a_checkpoint_gives_stocks_weights_or_is_listed(format, prefix, marked, listed_prefix):
    (tensors, exact), header = stored(format), {"config": json.dumps({"transformer": {"text_dim": 64}})}
    markers = {name: json.loads(bytes(t.tolist())) for name, t in tensors.items() if name.endswith(".comfy_quant")}
    marked = "tensors" if marked == "scaled_fp8" and format != "fp8" else marked
    if marked not in ("tensors", "both"):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in markers}
    if marked == "without format":
        bare = ({key: value for key, value in own.items() if key != "format"} for own in markers.values())
        tensors |= {
            n: torch.tensor(list(json.dumps(own).encode()), dtype=torch.uint8)
            for n, own in zip(markers, bare, strict=True)
        }
    if marked == "scaled_fp8":
        tensors = {name.replace(".weight_scale", ".scale_weight"): tensor for name, tensor in tensors.items()}
        tensors["scaled_fp8"] = torch.zeros(2, dtype=torch.float8_e4m3fn)
    listed = prefix if listed_prefix is None else listed_prefix
    if marked in ("header", "both"):
        layers = {listed + name.removesuffix(".comfy_quant"): options for name, options in markers.items()}
        header["_quantization_metadata"] = json.dumps({"format_version": "1.0", "layers": layers})
    file = host.put("diffusion_models", f"{format}.safetensors", {prefix + n: t for n, t in tensors.items()}, header)
    cases = {
        "A prefix that stock does not know": prefix == "diffusion_model.",
        "Scales without markers": marked == "none",
        "Markers of other converters": marked == "without format",
        "A header that lists layers under another prefix": marked == "header" and listed not in (prefix, ""),
    }
    expected = [case for case, applies in cases.items() if applies]
    assert set(expected) <= set(LISTED)
    exact = {name: tensor for name, tensor in exact.items() if name.startswith("blocks.")}
    try:
        stock_is_right = not differs(values(host.unet(file)), exact)
    except (RuntimeError, ValueError, KeyError):
        stock_is_right = None
    assert bool(stock_is_right) == (not expected)
    if (format, marked) == ("int8_convrot", "none"):
        with answers.refused(file, "convrot", "lost the markers"):
            host.load(file)
        return
    model, _, _, report = host.call("LoadShardedCheckpoint", file)
    assert not differs(values(model), exact)
    assert stock_is_right is None or stock_is_right != ("ComfyUI's own loader" in report)


def test_a_header_that_lists_a_layer_which_is_not_there_is_refused():
    tensors = stored("fp8")[0]
    layers = {name: {"format": "float8_e4m3fn"} for name in ("blocks.0.ffn.0", "blocks.7.ffn.0")}
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    with answers.refused("stale.safetensors", "blocks.7.ffn.0", "no such layer"):
        host.load(host.put("diffusion_models", "stale.safetensors", tensors, header))


@pytest.mark.parametrize("format", ["fp8", "int8_convrot", "nvfp4"])
def test_weight_dtype_converts_quantized_layers_too(format):
    tensors, exact = stored(format)
    header = {"config": json.dumps({"transformer": {"text_dim": 64}})}
    model = host.load(host.put("diffusion_models", "model.safetensors", tensors, header), weight_dtype="bf16")
    assert {(type(t), t.dtype) for t in model.model.diffusion_model.parameters()} == {
        (torch.nn.Parameter, torch.bfloat16)
    }
    assert not differs(values(model), {name: t for name, t in exact.items() if name.startswith("blocks.")})


@pytest.mark.parametrize("algorithm", ["LoRA", "LoHa", "LoKr", "OFT"])
def test_what_stocks_trainer_makes_has_the_weights_that_it_trained_with(algorithm):
    from comfy_extras.nodes_train import _setup_lora_adapters

    torch.manual_seed(0)
    trainee = flux().clone()
    tensors, _ = _setup_lora_adapters(trainee, {}, algorithm, torch.float32, 8)
    for name, parameter in tensors.items():
        parameter.data += torch.randn_like(parameter) * 0.03 * (not name.endswith("alpha"))
    found, base = patched(host.stack(flux(), (host.put("loras", "trained.safetensors", tensors), 1.0))), patched(flux())
    answers.assert_close(
        found, {key: trainee.weight_wrapper_patches[key][0](base[key].clone()).detach() for key in base}, 1e-5
    )
