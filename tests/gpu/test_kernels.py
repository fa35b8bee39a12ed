"""What the quantized kernels require: the simulator throws where a card would, and nothing of ours makes it."""

from functools import partial

import pytest
import samples
import torch
from safetensors.torch import load_file
from torch.nn.functional import linear

from support import answers, encoders, gpu, host, kitchen, quantized
from support.simulated_gpu import card
from weightlift import Recipe

pytestmark = pytest.mark.vram("dynamic")
NAME = "blocks.0.up.weight"
CARDS = {"RTX 20": (7, 5), "RTX 30": (8, 6), "RTX 40": (8, 9), "RTX 50": (12, 0)}
OLD = "w4a8, rotated in 64s"
TOO_WIDE = 23296


def random_weight(shape):
    return samples.random_weights({NAME: shape}, torch.bfloat16)


def wan(width, **changes):
    return samples.random_weights(samples.shapes_of("wan-256", ffn_dim=width, **changes), torch.bfloat16)


def exact_latent(tensors):
    return gpu.sample(host.unet(gpu.put({name: t.bfloat16() for name, t in kitchen.decoded(tensors).items()})))


def inputs(rows, columns):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)).bfloat16().cuda()


def on_card(shape, variant):
    return kitchen.weight_of(kitchen.encoded(random_weight(shape), variant, [NAME]), NAME, torch.bfloat16).cuda()


def hosts_layer(tensors, shape):
    """A file's layer as stock builds it on this card."""
    config = type("Config", (), {"quant_config": {"mixed_ops": True}})
    operations = host.comfy.ops.pick_operations(torch.bfloat16, torch.bfloat16, "cuda", model_config=config)
    layer = operations.Linear(*reversed(shape), bias=False, device="cuda")
    layer.load_state_dict({name.rpartition(".")[2]: tensor for name, tensor in tensors.items()}, strict=False)
    return layer


@pytest.mark.counted
@pytest.mark.parametrize("variant", [OLD, "w6a8, rotated in 64s"])
def test_4_and_6_bits_throw_on_a_rotation_of_64(monkeypatch, variant):
    weight = on_card((16, 576), variant)
    for call in (weight.dequantize, *(partial(linear, inputs(rows, 576), weight) for rows in (1, 40))):
        with pytest.raises(RuntimeError, match="only supports group_size 256"):
            call()
    monkeypatch.setattr(card, "capability", CARDS["RTX 20"])  # which has no such kernels, and runs plain torch
    assert linear(inputs(40, 576), weight).isfinite().all()


@pytest.mark.counted
def test_4_bits_throw_on_a_row_that_the_shared_memory_cannot_hold(monkeypatch):
    linear(inputs(40, TOO_WIDE - 256), on_card((16, TOO_WIDE - 256), "w4a8"))
    call = partial(linear, inputs(40, TOO_WIDE), on_card((16, TOO_WIDE), "w4a8"))
    with pytest.raises(RuntimeError, match="shared memory"):
        call()
    monkeypatch.setattr(card, "capability", (9, 0))
    call()


@pytest.mark.counted
def test_int8_throws_on_odd_rows_and_addresses():
    with pytest.raises(RuntimeError, match="multiples of 4"):
        linear(inputs(40, 256), on_card((18, 256), "int8_convrot"))
    tensors = kitchen.encoded(random_weight((16, 256)), "int8_convrot", [NAME])
    shifted = torch.zeros(8 + 16 * 256, dtype=torch.int8, device="cuda")[8:].view(16, 256)
    weight = kitchen.weight_of(tensors | {NAME: shifted, f"{NAME}_scale": tensors[f"{NAME}_scale"].cuda()}, NAME)
    with pytest.raises(RuntimeError, match="misaligned"):
        linear(inputs(40, 256), weight)


@pytest.mark.counted
@pytest.mark.parametrize(
    ("dtype", "shape", "cause"), [(torch.float8_e4m3fn, (24, 64), "of 16"), (torch.float8_e5m2, (32, 64), "e5m2")]
)
def test_fast_fp8_throws_in_stock_and_is_multiplied_exactly_from_us(dtype, shape, cause):
    weight = random_weight(shape)[NAME].to(dtype)
    tensors = {NAME: weight, f"{NAME}_scale": torch.tensor(1.0)}
    tensors["blocks.0.up.comfy_quant"] = kitchen.marker(format=str(dtype).removeprefix("torch."))
    x = inputs(40, shape[1])
    with pytest.raises(ValueError, match=cause):
        hosts_layer(tensors, shape)(x)
    found = hosts_layer(dict(Recipe(tensors).stream()), shape)(x)
    assert answers.error(found.cpu(), linear(x.cpu().double(), weight.double())) < 0.01


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "fp8_e5m2", "int8", "mxfp8", *kitchen.FORMATS])
def test_each_format_runs_at_awkward_shapes_on_each_card(monkeypatch, format):
    shapes = [(32, 256), (32, 576), (16, 48), (20, 256), (18, 256), (16, 42)]
    for shape in shapes + [(16, TOO_WIDE)] * (format in ("int8_convrot", "w4a8", "w6a8")):
        weights = random_weight(shape)
        tensors = dict(Recipe(weights, format=format, fast_matmul=True).stream(device="cpu"))
        if len(tensors) == 1:  # left in full precision
            continue
        for capability in CARDS.values() if gpu.SIMULATED else [card.capability]:
            monkeypatch.setattr(card, "capability", capability)
            if kitchen.options_of(tensors, NAME)["format"] in host.comfy.quant_ops.QUANT_ALGOS:
                layer = hosts_layer(tensors, shape)
                weight = layer.weight
            else:
                weight = kitchen.weight_of(tensors, NAME, torch.bfloat16).cuda()
                layer = partial(linear, weight=weight)
            for x in (inputs(rows, shape[1]) for rows in (1, 2, 40)):
                assert answers.error(layer(x).cpu(), linear(x.cpu().double(), weights[NAME].double())) < 0.25
            # As ComfyUI does when it merges a LoRA.
            again = weight.requantize_from_float(weight.dequantize(), scale="recalculate", stochastic_rounding=1)
            assert answers.error(again.dequantize().cpu(), weights[NAME]) < 0.25


@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
def test_an_optimized_model_of_an_awkward_width_samples_on_an_rtx_50(monkeypatch, format):
    monkeypatch.setattr(card, "capability", CARDS["RTX 50"])
    source = host.load(gpu.put(wan(576)))
    model, plain = host.fp8(source, format=format, fast_matmul=True), gpu.sample(source)
    for route in (model, host.offload(model, 0)):
        assert answers.error(gpu.sample(route), plain) < 0.15


@pytest.mark.parametrize(
    ("variant", "layer", "width"),
    [("int8_convrot", 0, 522), *[("w4a8", 2, TOO_WIDE)] * ("w4a8" in quantized.HOST_FORMATS)],
)
def test_a_stored_layer_that_its_kernel_throws_on_is_multiplied_exactly(variant, layer, width):
    tensors = kitchen.encoded(wan(width, num_layers=1), variant, [f"blocks.0.ffn.{layer}.weight"])
    name = gpu.put(tensors)
    model, *_, report = host.call("LoadShardedCheckpoint", name)
    assert "1 layer that a GPU's fast matmul would fail on" in report
    assert answers.error(gpu.sample(model), exact_latent(tensors)) < 0.02
    if gpu.SIMULATED:
        with pytest.raises(RuntimeError, match="simulated"):
            gpu.sample(host.unet(name))


def test_a_model_saved_with_a_rotation_of_64_samples():
    tensors = kitchen.encoded(wan(576), OLD, [f"blocks.{block}.ffn.2.weight" for block in (0, 1)])
    name = gpu.put(tensors)
    model, *_, report = host.call("LoadShardedCheckpoint", name)
    assert "2 layers stored as w4a8 in groups of 64, which a GPU cannot run" in report
    found = gpu.sample(model)
    assert answers.error(found, exact_latent(tensors)) < 0.02
    assert torch.equal(gpu.sample(host.offload(model, 0)), found)
    if gpu.SIMULATED and "w4a8" in quantized.HOST_FORMATS:
        stock = host.unet(name)
        with pytest.raises(RuntimeError, match="only supports group_size 256"):
            gpu.sample(stock)
        host.call("SaveCheckpoint", stock, "saved")
        (saved,) = (host.folder("loras").parent / "output").glob("saved*.safetensors")
        saved.rename(host.folder("diffusion_models") / saved.name)
        assert torch.equal(gpu.sample(host.unet(saved.name)), found)


def test_a_text_encoder_saved_with_a_rotation_of_64_encodes(monkeypatch):
    weights = load_file(host.folder("text_encoders") / encoders.small_qwen_file())
    tensors = kitchen.encoded(weights, OLD, ["model.layers.0.mlp.down_proj.weight"])
    exact = host.put("text_encoders", "exact.safetensors", kitchen.decoded(tensors))
    expected = encoders.encoded(encoders.small_qwen(host.folder("text_encoders") / exact))
    settings = {"qwen3_06b_model_config": {"num_hidden_layers": 2, "intermediate_size": 512, "vocab_size": 1000}}
    load = host.comfy.sd.load_text_encoder_state_dicts
    monkeypatch.setattr(host.comfy.sd, load.__name__, lambda *given, model_options: load(*given, settings))
    clip, report = host.call("LoadShardedTextEncoder", host.put("text_encoders", "old.safetensors", tensors))
    assert "1 layer stored as w4a8 in groups of 64" in report
    assert answers.error(encoders.encoded(clip), expected) < 0.01
