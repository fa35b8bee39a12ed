"""A LoRA reaches the latent, whoever computes its layer, at no more cost than with stock."""

import types
from functools import partial

import pytest
import torch
from torch.nn import functional

from support import answers, gpu, host, kitchen, quantized
from support.simulated_gpu import card

ops = host.comfy.ops


def lora_effect(model, exact, family, lora, **inputs):
    """The error in the effect of a LoRA through our stack, and the report."""
    plain, expected_plain = gpu.sample(model), gpu.merged_latent(exact, family)
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows((lora[0], 1.0)), **inputs)
    expected = gpu.merged_latent(exact, family, (lora[1], 1.0))
    return gpu.effect_error(gpu.sample(patched), plain, expected, expected_plain), report


@pytest.mark.parametrize("family", gpu.FAMILIES)
def test_a_whole_lora_on_int8_convrot_is_as_right_as_with_stock(family):
    """Over three LoRAs, since a merge is rounded stochastically."""
    name, exact = gpu.model_file(family, "int8_convrot"), gpu.stored(family, "int8_convrot")[1]
    model, stock, errors = host.load(name), host.unet(name), []
    plain, stock_plain, expected_plain = gpu.sample(model), gpu.sample(stock), gpu.merged_latent(exact, family)
    for file, tensors in (gpu.lora(family, seed=seed) for seed in (1, 2, 3)):
        routes = [(host.stack(model, (file, 1.0), mode=mode), plain) for mode in ("auto", "runtime")]
        routes.append((host.stock_lora(stock, file, 1.0), stock_plain))
        expected = gpu.merged_latent(exact, family, (tensors, 1.0))
        errors.append([gpu.effect_error(gpu.sample(own), before, expected, expected_plain) for own, before in routes])
    merged, sidecars, theirs = torch.tensor(errors).mean(0)
    assert max(merged, sidecars) < min(0.2, 1.05 * theirs)


@pytest.mark.counted
@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("family", gpu.FAMILIES)
@pytest.mark.parametrize("marked", [{}, {"full_precision_matrix_mult": True}], ids=["as published", "marked exact"])
def test_on_int8_a_merge_costs_what_stocks_does_and_a_sidecar_keeps_the_kernel(family, marked):
    model = host.unet(gpu.put(quantized.quantize(gpu.weights(family), "int8_convrot", **marked)[0], family))
    lora = gpu.lora(family)[0]
    merged, sidecars = (gpu.step_counts(host.stack(model, (lora, 1.0), mode=mode)) for mode in ("auto", "runtime"))
    theirs = gpu.step_counts(host.stock_lora(model, lora, 1.0))
    assert merged.of("kernel") <= theirs.of("kernel") < sidecars.of("kernel")
    for ours in (merged, sidecars):
        assert ours["kernel._int_mm"] >= theirs["kernel._int_mm"] > 0
        assert ours.of("wait") <= theirs.of("wait") + 2


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("variant", [name for name in kitchen.VARIANTS if name.startswith("int8")])
def test_a_merge_keeps_the_rotation_that_an_int8_layer_has(variant):
    names = [f"{module}.weight" for module in quantized.main_linears(gpu.weights())]
    tensors = kitchen.encoded(gpu.weights(), variant, names)
    assert lora_effect(host.load(gpu.put(tensors)), kitchen.decoded(tensors), "wan-256", gpu.lora())[0] < 0.1


@pytest.mark.counted
@pytest.mark.vram("dynamic")
def test_a_large_lora_on_int8_runs_on_a_card_that_is_too_small_for_its_factors():
    model, (name, tensors) = host.unet(gpu.model_file(gpu.DEEP, "int8_convrot")), gpu.lora(gpu.DEEP, rank=128)
    plain, expected = gpu.sample(model), gpu.sample(host.stock_lora(model, name, 1.0))
    with gpu.small_card(sum(tensor.nbytes for tensor in tensors.values()), activations=2_000_000):
        assert gpu.effect_error(gpu.sample(host.stack(model, (name, 1.0))), plain, expected, plain) < 0.15


@pytest.mark.counted
@pytest.mark.vram("dynamic", "classic")
def test_auto_keeps_every_fp8_kernel_that_stock_keeps(monkeypatch):
    monkeypatch.setattr(card, "capability", (8, 9))
    model = host.unet(gpu.put(quantized.quantize(gpu.weights(), "fp8", full_precision_matrix_mult=False)[0]))
    lora = gpu.lora()[0]
    ours, theirs = gpu.step_counts(host.stack(model, (lora, 1.0))), gpu.step_counts(host.stock_lora(model, lora, 1.0))
    assert ours["kernel._scaled_mm_v2"] >= theirs["kernel._scaled_mm_v2"] > 0
    assert ours.of("wait") <= theirs.of("wait") + 2


def through_cast(layer, x):
    weight, bias, stream = ops.cast_bias_weight(layer, x, offloadable=True)
    try:
        return functional.linear(x, weight, bias)
    finally:
        ops.uncast_bias_weight(layer, weight, bias, stream)


def through_weight(layer, x):
    weight, bias = (gpu.management.cast_to(tensor, x.dtype, x.device) for tensor in (layer.weight, layer.bias))
    return functional.linear(x, weight, bias)


def through_functions(layer, x):
    weight = layer.weight.to(x.device).dequantize().to(x.dtype)
    for function in layer.weight_function:
        weight = function(weight)
    return x @ weight.T + layer.bias.to(x)


WAYS = {
    "cast_bias_weight": through_cast,
    "its weight": through_weight,
    "its weight and functions": through_functions,
    "its forward": lambda layer, x: layer.forward(x),
    "its class's forward": lambda layer, x: type(layer).forward(layer, x),
    "the host's fused kernel": lambda layer, x: ops.linear_input_act(layer, x, "gelu_tanh"),
}


def computed_by(way, model):
    """The model with another pack's forward for each feed-forward network."""

    def forward(ffn, x):
        hidden = ffn[0](x)
        return WAYS[way](ffn[2], hidden if "fused" in way else ffn[1](hidden))

    blocks = enumerate(model.model.diffusion_model.blocks)
    return gpu.patched(model, **{f"blocks__{n}__ffn__forward": types.MethodType(forward, b.ffn) for n, b in blocks})


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("format", "mode"), [("bf16", "auto"), ("int8_convrot", "auto"), ("int8_convrot", "runtime")])
def test_another_pack_may_compute_a_layer_in_any_way(way, format, mode):
    model, lora = host.load(gpu.model_file(format=format)), gpu.lora(part="ffn.2", size=0.6)
    exact = gpu.stored("wan-256", format)[1]
    assert lora_effect(computed_by(way, model), exact, "wan-256", lora, mode=mode)[0] < 0.15


class Holding:
    def __init__(self, layers):
        self.state = types.SimpleNamespace(layers=list(layers))

    def __call__(self, x):
        first, activation, second = self.state.layers
        return second(activation(first(x)))


def with_block_replaced(model, number, block):
    def replacement(given, _):
        names = {"context": "txt", "e": "vec", "freqs": "pe", "transformer_options": "transformer_options"}
        return {"img": block(given["img"], **{ours: given[theirs] for ours, theirs in names.items()})}

    clone = model.clone()
    clone.set_model_patch_replace(replacement, "dit", "double_block", number)
    return clone


def with_ffn(make, attribute="ffn__forward"):
    return lambda model, number, block: gpu.patched(model, **{f"blocks__{number}__{attribute}": make(block.ffn)})


PACKS = {
    "a closure": with_ffn(lambda ffn: (lambda inner: lambda x: inner(x))(ffn.forward)),
    "a partial": with_ffn(lambda ffn: partial(type(ffn).forward, ffn)),
    "an object": with_ffn(Holding),
    "a module": with_ffn(lambda ffn: torch.nn.Sequential(*ffn), "ffn"),
    "model_options": with_block_replaced,
}


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("pack", PACKS)
def test_a_pack_that_comes_first_computes_with_the_new_layers(pack):
    patched = model = host.load(gpu.model_file())
    for number, block in enumerate(model.model.diffusion_model.blocks):
        patched = PACKS[pack](patched, number, block)
    lora = gpu.lora(part="ffn", size=0.6)[0]
    for then in (host.offload, partial(host.offload, resident_blocks=-1, source="ram"), host.fp8):
        assert torch.equal(*(gpu.sample(then(host.stack(own, (lora, 1.0)))) for own in (patched, model)))


@pytest.mark.vram("dynamic", "classic")
def test_a_lora_is_merged_into_a_layer_that_another_pack_has_put_in():
    def torchs_own(old):
        new = torch.nn.Linear(old.in_features, old.out_features, dtype=torch.half).requires_grad_(False)
        new.load_state_dict(old.state_dict())
        return new

    model, lora = host.load(gpu.model_file()), gpu.lora(part="ffn.2", size=0.6)
    blocks = enumerate(model.model.diffusion_model.blocks)
    patched = gpu.patched(model, **{f"blocks__{n}__ffn__2": torchs_own(block.ffn[2]) for n, block in blocks})
    for _ in range(2):
        assert lora_effect(patched, gpu.weights(), "wan-256", lora)[0] < 0.05


def test_patching_a_clone_leaves_no_lora_in_the_model_that_it_came_from():
    model, first, second = host.load(gpu.model_file(format="int8_convrot")), gpu.lora()[0], gpu.lora(seed=2)[0]
    plain, patched = gpu.sample(model), host.stack(model, (first, 1.0), mode="runtime")
    expected = gpu.sample(patched)
    later = [host.stock_lora(patched, second, 1.0), host.stack(patched, (second, 1.0), mode="merge")]
    assert torch.equal(gpu.sample(model), plain)
    assert not any(torch.equal(gpu.sample(own), expected) for own in later)
    assert torch.equal(gpu.sample(patched), expected)


@pytest.mark.vram("dynamic")
def test_a_model_merge_scales_sidecars_with_their_weights():
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    name, lora = gpu.model_file(), gpu.lora()[0]
    model, other = host.load(name), host.unet(name)
    with host.as_node():
        merged = ModelMergeSimple().merge(host.stack(model, (lora, 1.0), mode="runtime"), other, 0.25)[0]
    plain, expected = gpu.sample(model), gpu.sample(host.stock_lora(other, lora, 0.25))
    assert gpu.effect_error(gpu.sample(merged), plain, expected, plain) < 0.1


def test_a_pack_that_cannot_be_served_is_named():
    model = host.stack(host.load(gpu.model_file(format="int8_convrot")), (gpu.lora()[0], 1.0), mode="runtime")
    ffn = model.model.diffusion_model.blocks[1].ffn
    with answers.refused("blocks.1.ffn.2", "leave out its LoRA", "Remove that node"):
        gpu.sample(gpu.patched(model, blocks__1__ffn__forward=lambda x: ffn[2].weight._qdata))
    with answers.refused("Identity", "blocks.1.self_attn.q", "mode to merge"):
        gpu.sample(gpu.patched(model, blocks__1__self_attn__q=torch.nn.Identity()))


def test_stocks_bypass_lora_works_after_sidecars():
    model, first, second = host.load(gpu.model_file(format="fp8")), gpu.lora(), gpu.lora(seed=2, part="attn")
    patched, plain = host.stack(model, (first[0], 1.0)), gpu.sample(model)
    expected, both = gpu.sample(patched), gpu.sample(host.stack(patched, (second[0], 1.0)))
    bypassed = host.comfy.sd.load_bypass_lora_for_models(patched, None, second[1], 1.0, 0.0)[0]
    for _ in range(2):
        assert gpu.effect_error(gpu.sample(bypassed), expected, both, expected) < 0.05
    assert torch.equal(gpu.sample(patched), expected)
    assert torch.equal(gpu.sample(model), plain)


@pytest.mark.counted
@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize(("format", "room"), [("fp8", 1 << 40), ("fp8", 9_000_000), ("bf16", 9_000_000)])
def test_a_step_waits_no_more_than_with_stock(format, room):
    model, loras = (
        host.unet(gpu.model_file(gpu.DEEP, format=format)),
        [gpu.lora(gpu.DEEP, seed=seed)[0] for seed in (1, 2)],
    )
    theirs = host.stock_lora(host.stock_lora(model, loras[0], 1.0), loras[1], 0.5)
    with gpu.small_card(room):
        ours, theirs = gpu.step_counts(host.stack(model, (loras[0], 1.0), (loras[1], 0.5))), gpu.step_counts(theirs)
    assert ours.of("wait") <= theirs.of("wait") + 2
    assert ours.of("up") <= 1.05 * theirs.of("up") + 10_000
    assert (ours.of("up") > 1e6) == (room < 1 << 40)


@pytest.mark.counted
def test_factors_are_uploaded_once_counted_and_freed():
    model, (name, tensors) = host.load(gpu.model_file(format="fp8")), gpu.lora(rank=64)
    nbytes, patched = sum(t.nbytes for t in tensors.values()), host.stack(model, (name, 1.0))
    gpu.sample(model)
    plain, used = model.loaded_size(), card.used
    gpu.sample(patched)
    assert patched.model_size() - model.model_size() == nbytes
    assert patched.loaded_size() - plain == pytest.approx(nbytes, rel=0.05) == card.used - used
    card.take_counts()
    gpu.sample(patched.clone())
    assert card.take_counts().of("up") < nbytes / 4
    gpu.sample(model)
    assert card.used - used < nbytes / 20
    gpu.sample(patched)
    gpu.management.unload_all_models()
    assert card.used <= used + nbytes / 20 - plain * (gpu.VRAM != "high")


@pytest.mark.counted
@pytest.mark.vram("dynamic")
def test_large_factors_leave_the_card_after_a_job():
    model, (name, _) = host.load(gpu.model_file(gpu.DEEP, format="fp8")), gpu.lora(gpu.DEEP, rank=64)
    with gpu.small_card(40_000_000):
        patched = host.stack(model, (name, 1.0))
        expected = gpu.sample(patched)
        assert patched.loaded_size() == model.loaded_size()
        assert torch.equal(gpu.sample(patched), expected)
    assert not torch.equal(gpu.sample(model), expected)


@pytest.mark.vram("dynamic")
def test_sidecars_are_saved_from_the_hosts_plain_clone(models):
    from safetensors.torch import load_file

    model, lora = host.load(gpu.model_file(format="fp8")), gpu.lora()
    with torch.inference_mode():
        plain_clone = host.stack(model, (lora[0], 1.0)).clone(disable_dynamic=True)
        host.comfy.sd.save_checkpoint(str(models / "saved.safetensors"), plain_clone)
    found = answers.dequantized({k.split(".", 2)[2]: t for k, t in load_file(models / "saved.safetensors").items()})
    exact, name = gpu.stored("wan-256", "fp8")[1], "blocks.1.ffn.2.weight"
    expected = answers.merged(exact, (lora[1], 1.0))
    assert answers.surviving_share(found[name], exact[name], expected[name]) == pytest.approx(1, abs=0.05)
