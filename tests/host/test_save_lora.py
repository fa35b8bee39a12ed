"""Save LoRA. Stock's Load LoRA and diffusers' `load_lora_weights` are the judges of what it writes."""

import logging
import re
from functools import partial

import pytest
import samples
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from support import answers, diffusers_models, encoders, host, quantized, todays_models
from support.lora_readers import LOADERS, merged_by_diffusers
from support.matrix import FULL
from weightlift import merge_loras

WEIGHTS = samples.random_weights(samples.shapes_of("wan-256"))
SHAPES = {name: tuple(tensor.shape) for name, tensor in WEIGHTS.items()}
LINEARS, Q = samples.block_linears(SHAPES), "diffusion_model.blocks.0.self_attn.q"
FIRST, SECOND = (samples.random_lora(SHAPES, LINEARS[n * 4 :], 4, n, (None, 2.0)[n], 0.3) for n in range(2))
FAMILIES = ["wan", "flux", "hunyuanvideo", "ltxvideo", "qwenimage", "zimage", "h3", "ltx23", "krea2", "flux2", "chroma"]
FAMILIES += ["hunyuanvideo15", *(["animate", "ltx2", "klein"] if FULL else [])]
FAMILIES += ["anima"] if todays_models.has_ltx_25() else []  # an earlier host gives every Anima the published depth


def noise(*shape, size=0.1):
    return size * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def saved(model, **inputs):
    """The file's name among the LoRAs, and the report."""
    (report,) = host.call("SaveLora", model, **inputs)
    (path,) = (host.folder("loras").parent / "output" / "loras").iterdir()
    name = f"saved_{len(list(host.folder('loras').iterdir()))}.safetensors"
    return path.rename(host.folder("loras") / name).name, report


@pytest.fixture
def by_stock(caplog):
    def apply(model, name, clip=None):
        with caplog.at_level(logging.WARNING), host.as_node():
            caplog.clear()
            patched = host.nodes.LoraLoader().load_lora(model, clip, name, 1.0, 1.0)
            host.loaded(patched[0])
        assert not caplog.messages
        return patched if clip else patched[0]

    return apply


@pytest.fixture
def model():
    return host.load(host.put("diffusion_models", "wan.safetensors", WEIGHTS))


def lora(tensors, metadata=None):
    return host.put("loras", f"{len(list(host.folder('loras').iterdir()))}.safetensors", tensors, metadata)


def effect_error(found, expected, base):
    before, ours, theirs = (host.weights_of(own) for own in (base, found, expected))
    return answers.error(*(torch.cat([(own[n] - t).flatten() for n, t in before.items()]) for own in (ours, theirs)))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_layout_has_the_stacks_effect_in_its_reader(models, name, narrow, monkeypatch, by_stock):
    """One LoRA is in diffusers' names and the other in ComfyUI's, so that fused weights are split and joined."""
    if name in todays_models.PIPELINES:
        kind, config = todays_models.PIPELINES[name]["transformer"]
        monkeypatch.setitem(todays_models.PIPELINES[name], "transformer", (kind, config | narrow))
        build, run = partial(todays_models.build, name), partial(todays_models.run_both, name)
    else:
        kind, config = diffusers_models.ARCHITECTURES[name]
        monkeypatch.setitem(diffusers_models.ARCHITECTURES, name, (kind, config | narrow))
        build = lambda: nn.ModuleDict({"transformer": diffusers_models.build(name)})  # noqa: E731
        run = lambda theirs, ours: diffusers_models.run_both(name, theirs["transformer"], ours)  # noqa: E731
    theirs = build()
    folder = todays_models.save(theirs, models / "diffusers" / name, "500MB")
    base = host.load(name)
    todays_models.with_peft_lora(build(), models / "loras" / "peft.safetensors")
    shapes = {key: tuple(t.shape) for key, t in base.model.diffusion_model.state_dict().items()}
    linears = [
        key[:-7] for key, own in shapes.items() if len(own) == 2 and re.search(r"(blocks|layers)\..*weight", key)
    ]
    linears = [own for own in linears if "motion" not in own][::2]
    rows = [("peft.safetensors", 0.7), (lora(samples.random_lora(shapes, linears, 2, 1, 1.0, 0.3)), -0.5)]
    stacked = host.stack(base, *rows, on_unmatched="error")
    plain, expected = run(theirs, host.loaded(stacked))
    assert answers.error(plain, expected) > 0.03
    for layout in ("comfy", "kohya"):
        found = run(theirs, host.loaded(by_stock(base, saved(stacked, layout=layout)[0])))[1]
        assert answers.error(found, expected) < 1e-4
    path = models / "loras" / saved(stacked, layout="diffusers")[0]
    if name in LOADERS:
        assert answers.error(run(merged_by_diffusers(name, theirs, path), host.loaded(base))[0], expected) < 3e-4
    merge_loras(folder, [(models / "loras" / own, s) for own, s in rows], models / "l.safetensors", layout="diffusers")
    answers.assert_same(load_file(models / "l.safetensors"), load_file(path))


@pytest.mark.parametrize("format", ["bf16", "int8_convrot", "fp8", "nvfp4"])
def test_on_any_format_with_stocks_loras_and_block_weights_also_after_a_run(model, format, by_stock):
    small = host.load(host.put("diffusion_models", "small.safetensors", quantized.quantize(WEIGHTS, format)[0]))
    stacked = host.stack(host.stock_lora(small, lora(FIRST), 0.5), (lora(SECOND), 2.0, 1.0, "0:0, 1:0.25"))
    host.sample(stacked)
    name, report = saved(host.offload(stacked))
    late = {key: tensor for key, tensor in SECOND.items() if "blocks_1_" in key}
    expected = answers.merged(WEIGHTS, (FIRST, 0.5), (late, 0.5))
    answers.assert_close(host.weights_of(by_stock(model, name)), expected, 1e-5)
    assert "20 layers, rank 4 to 8\nnothing is lost" in report


def scaled(tensors, stem=Q):
    return {f"{stem}.{ending}": tensor for ending, tensor in tensors.items()}


_FACTORS = {"lora_up.weight": noise(256, 4), "lora_down.weight": noise(4, 256), "alpha": torch.tensor(2.0)}
_HADA = {f"hada_w{n}_a": noise(256, 3, size=0.3 * n) for n in (1, 2)} | {"alpha": torch.tensor(1.0)}
KINDS = {
    "LoKr": {"lokr_w1": noise(4, 4), "lokr_w2": noise(64, 64)},
    "LoKr of factors": {"lokr_w1": noise(4, 4), "lokr_w2_a": noise(64, 2), "lokr_w2_b": noise(2, 64, size=1)},
    "LoHa": _HADA | {f"hada_w{n}_b": noise(3, 256, size=0.2).roll(n, 1) for n in (1, 2)},
    "DoRA": _FACTORS | {"dora_scale": noise(1, 256) + 1},
    "OFT": {"oft_blocks": noise(32, 8, 8), "alpha": torch.tensor(2.0)},
    "OFT with butterflies": {"oft_blocks": noise(2, 32, 8, 8), "alpha": torch.tensor(2.0)},
    "differences": {"diff": noise(256, 256, size=0.01), "diff_b": noise(256)},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("loader", ["ours", "stocks"])
def test_other_adapters_are_kept_alone_and_stay_exact_in_a_mix(model, kind, loader, by_stock):
    name = lora(scaled(KINDS[kind]))
    apply = (
        (lambda own, s: host.stack(own, (name, s)))
        if loader == "ours"
        else lambda own, s: host.stock_lora(own, name, s)
    )
    for strength in (1.0, 0.6):
        found, report = saved(apply(model, strength))
        assert effect_error(by_stock(model, found), apply(model, strength), model) < 1e-4
        is_kept = kind != "differences" and (strength == 1 or kind.startswith("Lo"))
        assert (f"kept as {kind.split()[0]}" in report) == is_kept
    mixed = apply(host.stack(model, (lora(scaled(_FACTORS)), 1.0)), 1.0)
    found, report = saved(mixed)
    assert effect_error(by_stock(model, found), mixed, model) < 1e-4
    assert ("exact only at full size" in report) == (kind not in ("LoHa", "LoKr of factors"))
    found, report = saved(mixed, max_rank=6)
    lost = float(report.split("loses ")[1].split("%")[0])
    assert lost == pytest.approx(100 * effect_error(by_stock(model, found), mixed, model), abs=0.1)


def test_a_lokr_on_a_3d_convolution_is_kept_so_that_stock_reads_it(model, by_stock):
    parts = {"lokr_w1": noise(4, 4), "lokr_w2": noise(64, 4, 1, 2, 2)}
    stacked = host.stack(model, (lora(scaled(parts, "diffusion_model.patch_embedding")), 0.7))
    name = saved(stacked)[0]
    assert (
        max(effect_error(own, stacked, model) for own in (by_stock(model, name), host.stack(model, (name, 1.0)))) < 1e-4
    )


def test_a_layer_whose_halves_stock_swaps_keeps_its_rank(models, by_stock):
    theirs = nn.ModuleDict({"transformer": diffusers_models.build("flux")})
    todays_models.save(theirs, models / "diffusers" / "flux", "500MB")
    base, (rows, columns) = host.load("flux"), theirs["transformer"].norm_out.linear.weight.shape
    pair = scaled({"lora_A.weight": noise(4, columns), "lora_B.weight": noise(rows, 4)}, "transformer.norm_out.linear")
    patched = host.stock_lora(base, lora(pair), 0.7)
    name, report = saved(patched)
    assert "1 layer, rank 4" in report
    assert effect_error(by_stock(base, name), patched, base) < 1e-4


def test_tables_norms_and_whole_tensors_come_along_but_not_to_diffusers(model, by_stock):
    tensors = scaled({"diff_m": noise(1, 6, 256)}, "diffusion_model.blocks.1")
    tensors |= scaled({"diff": noise(256)}, "diffusion_model.blocks.0.self_attn.norm_q")
    tensors |= scaled({"weight": noise(64, 256), "bias": noise(64)}, "diffusion_model.head.head")
    stacked = host.stack(model, (lora(tensors | FIRST), 0.5))
    for layout in ("comfy", "kohya"):
        name, report = saved(stacked, layout=layout)
        assert "may leave out diffusion_model.blocks.1.modulation" in report
        assert effect_error(host.stack(model, (name, 1.0), on_unmatched="error"), stacked, model) < 1e-5
        assert effect_error(host.stack(by_stock(model, name), (lora(scaled(_FACTORS)), 1e-9)), stacked, model) < 1e-5
    with answers.refused("Save LoRA", "is changed", "diffusers", "layout comfy"):
        saved(stacked, layout="diffusers")


@pytest.mark.parametrize("layout", ["comfy", "kohya"])
def test_a_text_encoders_part_and_what_the_header_says(model, layout, by_stock):
    from comfy_extras.nodes_lt import GetICLoRAParameters

    clip, layer = encoders.small_qwen(host.folder("text_encoders") / encoders.small_qwen_file()), "layers.1.mlp.up_proj"
    shape = clip.cond_stage_model.qwen3_06b.transformer.model.get_submodule(layer).weight.shape
    pair = {"lora_A.weight": noise(2, shape[1]), "lora_B.weight": noise(shape[0], 2, size=1)}
    header = {"trigger_words": "snowy, cold", "reference_downscale_factor": "2", "lora_alpha": "8"}
    both = lora(FIRST | scaled(pair, f"text_encoders.qwen3_06b.transformer.model.{layer}"), header)
    early = host.stock_lora(model, lora(SECOND, {"modelspec.trigger_phrase": "ohwx"}), 1.0)
    stacked, changed, *_ = host.call("ApplyLoraStack", early, clip, host.rows((both, 1.0, 0.5)))
    for own, given in ((stacked, None), (stacked, clip), (host.stack(model, (both, 1.0)), None)):
        assert f"text-encoder part of {both} is left out" in saved(own, clip=given)[1]
    assert "any text-encoder part of another loader's" in saved(by_stock(model, both, clip)[0])[1]
    # Stock's loader replaces the header that the model has.
    name, report = saved(host.stock_lora(stacked, lora(FIRST, {"format": "pt"}), 1e-12), clip=changed, layout=layout)
    assert "left out" not in report
    found, found_clip = by_stock(model, name, clip)
    expected = encoders.encoded(changed)
    assert answers.error(encoders.encoded(found_clip), expected) < 0.1 * answers.error(encoders.encoded(clip), expected)
    assert GetICLoRAParameters.execute(found).args[0] == {"reference_downscale_factor": 2}
    again = host.call("ApplyLoraStack", model, loras=host.rows((name, 1.0)))
    assert again[3] == "ohwx, snowy, cold"
    assert max(effect_error(own, stacked, model) for own in (found, again[0])) < 1e-5
    with safe_open(host.folder("loras") / name, "pt") as file:
        assert "lora_alpha" not in file.metadata()


def test_what_cannot_be_saved_is_refused_by_name_and_nothing_is_written(models, model):
    name = lora(FIRST)
    stacked = host.stack(model, (name, 1.0))
    cases = {
        "has no LoRA": model,
        f"{name} follows the steps": host.stack(model, (name, 1.0, 1.0, "", True, 0.0, 0.5)),
        f"FP8 Optimize has merged {name}": host.stack(host.fp8(stacked), (lora(SECOND), 1.0)),
        "FP8 Optimize has merged a LoRA": host.fp8(host.stock_lora(model, name, 1.0)),
        "NaN or infinite": host.stock_lora(model, lora(scaled(_FACTORS | {"alpha": torch.tensor(torch.inf)})), 1.0),
    }
    for cause, own in cases.items():
        with answers.refused(cause):
            host.call("SaveLora", own)
    with answers.refused("points outside"):
        host.call("SaveLora", stacked, "../up")
    assert not list(models.glob("output/**/*.*"))
    assert "20 layers" in saved(host.stack(host.fp8(model), (name, 1.0)))[1]
