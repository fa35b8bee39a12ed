"""Other packs' code in a model gets its LoRAs, or is refused by name."""

import types
import weakref
from functools import partial

import pytest
import torch
from torch.nn import functional

from support import answers, gpu, host

ops = host.comfy.ops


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


RAW = ("its weight", "its weight and functions")


@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("way", [way for way in WAYS if way not in RAW])
@pytest.mark.parametrize(("format", "mode"), [("fp8", "auto"), ("int8_convrot", "auto"), ("int8_convrot", "runtime")])
@pytest.mark.each_value
def test_a_layer_that_is_called_or_cast_in_any_way_has_its_lora(way, format, mode):
    model, lora = host.load(gpu.model_file(format=format)), gpu.lora(part="ffn.2", size=0.6)
    assert gpu.lora_effect(computed_by(way, model), gpu.stored("wan-256", format)[1], "wan-256", lora, mode=mode) < 0.15


@pytest.mark.vram("classic")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("pack_is_first", [True, False])
@pytest.mark.each_value
def test_without_dynamic_vram_so_has_one_whose_weight_is_read(way, pack_is_first):
    model, (name, lora) = host.load(gpu.model_file(format="fp8")), gpu.lora(part="ffn.2", size=0.6)
    exact, plain = gpu.stored("wan-256", "fp8")[1], gpu.sample(computed_by(way, model))
    if pack_is_first:
        patched, _, report, _ = host.call("ApplyLoraStack", computed_by(way, model), loras=host.rows((name, 1.0)))
        assert "merged in 2 layers that another pack's node computes" in report
    else:
        patched = computed_by(way, host.stack(model, (name, 1.0)))
    expected = [gpu.merged_latent(exact, "wan-256", *loras) for loras in ([(lora, 1.0)], [])]
    assert gpu.effect_error(gpu.sample(patched), plain, *expected) < 0.2


class KeepsAMethod:
    def __init__(self, ffn):
        self.ffn, self.run = ffn, self.compute

    def compute(self, x):
        return self.ffn[2](self.ffn[1](self.ffn[0](x)))

    def __call__(self, x):
        return self.run(x)


class Slots:
    __slots__ = ("layers",)

    def __init__(self, ffn):
        self.layers = tuple(ffn)

    def __call__(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x)))


class Uncopyable(KeepsAMethod):
    def __deepcopy__(self, memo):
        raise TypeError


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


def through_its_model(model, number, _):
    def forward(x):
        ffn = model.model.diffusion_model.blocks[number].ffn
        return type(ffn).forward(ffn, x)

    return gpu.patched(model, **{f"blocks__{number}__ffn__forward": forward})


PACKS = {
    "a method": with_ffn(lambda ffn: types.MethodType(lambda own, x: type(own).forward(own, x), ffn)),
    "a partial": with_ffn(lambda ffn: partial(type(ffn).forward, ffn)),
    "an object": with_ffn(Holding),
    "an object that keeps its own method": with_ffn(KeepsAMethod),
    "an object with slots": with_ffn(Slots),
    "a module": with_ffn(lambda ffn: torch.nn.Sequential(*ffn), "ffn"),
}
TIED = {
    "a closure": with_ffn(lambda ffn: (lambda inner: lambda x: inner(x))(ffn.forward)),
    "a default argument": with_ffn(lambda ffn: lambda x, inner=ffn.forward: inner(x)),
    "a weak reference": with_ffn(lambda ffn: partial(lambda own, x: type(own()).forward(own(), x), weakref.ref(ffn))),
    "an object that cannot be copied": with_ffn(Uncopyable),
    "its MODEL": through_its_model,
    "model_options": with_block_replaced,
}


def with_pack(pack, model):
    for number, block in enumerate(model.model.diffusion_model.blocks):
        model = pack(model, number, block)
    return model


@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("pack", PACKS)
def test_a_pack_that_comes_first_computes_with_the_new_layers(pack):
    model, lora = host.load(gpu.model_file()), gpu.lora(part="ffn", size=0.6)[0]
    patched = with_pack(PACKS[pack], model)
    before = gpu.sample(patched)
    for then in (host.offload, partial(host.offload, resident_blocks=-1, source="ram"), host.fp8):
        assert torch.equal(*(gpu.sample(then(host.stack(own, (lora, 1.0)))) for own in (patched, model)))
    assert torch.equal(gpu.sample(patched), before)


@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("pack", TIED)
def test_one_that_is_tied_to_the_old_layers_is_refused_and_works_when_it_comes_last(pack):
    model = host.stack(host.load(gpu.model_file()), (gpu.lora(part="ffn", size=0.6)[0], 1.0))
    for node, title in ((host.fp8, "FP8 Optimize"), (host.offload, "Block Offload Loader")):
        with answers.refused("dit blocks" if pack == "model_options" else "blocks.0.ffn.forward", f"to after {title}"):
            node(with_pack(TIED[pack], model))
    optimized = host.fp8(model)
    assert torch.equal(gpu.sample(with_pack(TIED[pack], optimized)), gpu.sample(optimized))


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
        assert gpu.lora_effect(patched, gpu.weights(), "wan-256", lora) < 0.05


def test_a_pack_that_cannot_be_served_is_named():
    model = host.stack(host.load(gpu.model_file(format="int8_convrot")), (gpu.lora()[0], 1.0), mode="runtime")
    with answers.refused("Identity", "blocks.1.self_attn.q", "mode to merge"):
        gpu.sample(gpu.patched(model, blocks__1__self_attn__q=torch.nn.Identity()))


@pytest.mark.vram("dynamic")
def test_so_is_a_closure_that_was_put_into_the_model_itself():
    model = host.load(gpu.model_file())
    ffn = model.model.diffusion_model.blocks[1].ffn
    ffn.forward = lambda x: type(ffn).forward(ffn, x)
    with answers.refused("blocks.1.ffn.forward", "to after FP8 Optimize"):
        host.fp8(model)


class ReadsItsWeight(torch.nn.Sequential):
    def forward(self, x):
        return through_weight(self[2], self[1](self[0](x)))


@pytest.mark.vram("classic")
@pytest.mark.parametrize("how", ["as a module", "assigned"])
def test_a_forward_that_is_no_patch_of_its_own_is_found_too(how):
    model, lora = host.load(gpu.model_file(format="fp8")), gpu.lora(part="ffn.2", size=0.6)
    for number, block in enumerate(model.model.diffusion_model.blocks):
        if how == "assigned":
            block.ffn.forward = types.MethodType(ReadsItsWeight.forward, block.ffn)
        else:
            model = gpu.patched(model, **{f"blocks__{number}__ffn": ReadsItsWeight(*block.ffn)})
    assert gpu.lora_effect(model, gpu.stored("wan-256", "fp8")[1], "wan-256", lora) < 0.2


@pytest.mark.counted
@pytest.mark.vram("classic")
def test_another_packs_layer_classes_take_a_lora_on_a_small_card():
    class Operations(ops.manual_cast):
        class Linear(ops.manual_cast.Linear):
            pass

    model, name = host.stock(gpu.weights(gpu.DEEP), custom_operations=Operations), gpu.lora(gpu.DEEP)[0]
    with gpu.small_card(9_000_000):
        plain, expected = gpu.sample(model), gpu.sample(host.stock_lora(model, name, 1.0))
        assert gpu.effect_error(gpu.sample(host.stack(model, (name, 1.0))), plain, expected, plain) < 0.05


@pytest.mark.vram("dynamic")
def test_a_wrapper_before_a_schedule_may_pass_its_arguments_by_name():
    model, row = host.load(gpu.model_file()), (gpu.lora()[0], 1.0, None, "", True, 0.0, 0.5)
    wrapped = model.clone()
    wrapped.add_wrapper(
        "predict_noise", lambda run, x, sigma, options, seed: run(x, timestep=sigma, model_options=options)
    )
    assert torch.equal(*(gpu.sample(host.stack(own, row)) for own in (wrapped, model)))
