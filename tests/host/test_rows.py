"""A row's switch, schedule, layer patterns and trigger words."""

import json

import pytest
import samples
import torch

from support import answers, host, quantized, schedules, served

SHAPES = samples.shapes_of("wan-256")
WEIGHTS = samples.random_weights(SHAPES)
LORA = samples.random_lora(SHAPES, [*samples.block_linears(SHAPES), "patch_embedding"], 4, 0, size=0.4) | {
    "diffusion_model.blocks.0.ffn.2.diff_b": torch.linspace(-1, 1, 256),
    "diffusion_model.blocks.1.norm3.diff": torch.linspace(-1, 1, 256),
    "diffusion_model.blocks.0.diff_m": torch.linspace(-1, 1, 6 * 256).view(1, 6, 256),
}


@pytest.fixture
def model():
    host.put("loras", "lora.safetensors", LORA)
    return host.load(host.put("diffusion_models", "wan.safetensors", WEIGHTS))


def report_of(model, *rows, **inputs):
    return host.call("ApplyLoraStack", model, loras=host.rows(*rows), **inputs)[2]


@pytest.mark.parametrize("schedule", schedules.LEVELS, ids=str)
def test_a_lora_follows_the_noise_level_in_one_sampler_or_two(model, schedule):
    patched = host.stack(model, schedules.row("lora.safetensors", schedule))
    expected, plain = (schedules.expected(WEIGHTS, LORA, levels) for levels in (schedules.LEVELS[schedule], [0]))
    for route in ([patched], [patched, patched], [host.offload(patched)]):
        assert answers.error(schedules.chained(*route) - plain, expected - plain) < 0.01
    assert answers.error(schedules.chained(model), plain) < 1e-5


def test_a_dora_follows_the_steps(model):
    """The answer is a stack of constant strength for each step."""
    lora = samples.random_lora(SHAPES, ["blocks.0.ffn.0"], 4, 0, size=0.6)
    stem = next(iter(lora)).partition(".lora")[0]
    name = host.put(
        "loras",
        "dora.safetensors",
        lora | {f"{stem}.dora_scale": torch.full((SHAPES["blocks.0.ffn.0.weight"][0], 1), 2.0)},
    )
    schedule, plain = (0.0, 1.0, "out"), schedules.chained(model)
    expected = schedules.chained(*(host.stack(model, (name, level)) for level in schedules.LEVELS[schedule]))
    assert (
        answers.error(schedules.chained(host.stack(model, schedules.row(name, schedule))) - plain, expected - plain)
        < 0.01
    )


@pytest.mark.parametrize("order", ["before", "after", "stored"])
def test_it_follows_the_steps_beside_quantization_and_a_constant_lora(model, order):
    other = samples.random_lora(SHAPES, samples.block_linears(SHAPES), 4, 1, size=0.3)
    constant, timed = (
        (host.put("loras", "other.safetensors", other), 1.0),
        schedules.row("lora.safetensors", (0.0, 0.5, "none")),
    )
    tensors, exact = quantized.quantize(WEIGHTS, "int8_convrot") if order == "stored" else (None, WEIGHTS)

    def route(*rows):
        if order == "before":
            return host.fp8(host.stack(model, *rows), format="int8_convrot")
        if order == "after":
            return host.stack(host.fp8(model, format="int8_convrot"), *rows)
        return host.stack(host.load(host.put("diffusion_models", f"{len(rows)}.safetensors", tensors)), *rows)

    merged = answers.merged(exact, (other, 1.0))
    change = schedules.expected(merged, LORA, (1, 1, 0, 0)) - schedules.expected(merged, LORA, [0])
    assert answers.error(schedules.chained(route(constant, timed)) - schedules.chained(route(constant)), change) < 0.1


def test_what_cannot_follow_the_steps_is_refused_by_name(model):
    timed = host.stack(model, schedules.row("lora.safetensors", (0.0, 0.5, "none")))
    attempts = (
        lambda: host.call("SaveCheckpoint", host.fp8(timed)),
        timed.state_dict_for_saving,
        lambda: timed.get_key_patches("diffusion_model."),
    )
    for attempt in attempts:
        with answers.refused("lora.safetensors follows the steps", "Set start to 0"):
            attempt()
    flux = host.stock(served.sample_files("flux")[0])
    wider = samples.random_weights({"img_in.lora_A.weight": (4, 128), "img_in.lora_B.weight": (128, 4)})
    name = host.put("loras", "depth.safetensors", wider | samples.random_weights({"txt_in.diff_b": (128,)}))
    with answers.refused("depth.safetensors changes img_in.weight", "*img_in.weight:0"):
        host.stack(flux, schedules.row(name, (0.0, 0.5, "none")))
    assert "follow the steps" in report_of(flux, (name, 1.0, None, "*img_in.weight:0", True, 0.0, 0.5, "none"))
    with answers.refused("Row 1 (lora.safetensors)", "from 0.6 to 0.4"):
        host.stack(model, schedules.row("lora.safetensors", (0.6, 0.4, "none")))


@pytest.mark.parametrize("row", [("gone.safetensors", 0.0, 1.0), ("gone.safetensors", 1.0, 1.0, "?", False, 0.9, 0.1)])
def test_a_row_that_is_off_is_not_opened(model, row):
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows(row, ("lora.safetensors", 0.5)))
    assert "gone.safetensors: off" in report
    assert torch.equal(host.sample(patched), host.sample(host.stack(model, ("lora.safetensors", 0.5))))


@pytest.mark.parametrize(
    ("blocks", "left_out"),
    [
        ("*cross_attn*:0", "cross_attn"),
        ("*:0, other:0, *.ffn.?:1", "attn"),
        ("*attn*:0, 1:1", "blocks.0.self_attn|blocks.0.cross_attn"),
    ],
)
def test_block_weights_take_layer_patterns(model, blocks, left_out):
    lora = samples.random_lora(SHAPES, samples.block_linears(SHAPES), 4, 0)
    found = host.weights_of(host.stack(model, (host.put("loras", "plain.safetensors", lora), 1.0, None, blocks)))
    kept = {name: tensor for name, tensor in lora.items() if not any(part in name for part in left_out.split("|"))}
    answers.assert_close(found, answers.merged(WEIGHTS, (kept, 1.0)))
    with answers.refused("'*audio*:0' names no layer"):
        host.stack(model, ("plain.safetensors", 1.0, None, "*audio*:0"))


def test_trigger_words_come_out_and_files_of_one_name_are_told_apart(model):
    headers = (
        {"modelspec.trigger_phrase": "orbit, slow pan"},
        {"ss_tag_frequency": json.dumps({"1_inkwash": {"inkwash": 1}})},
        {"trigger_words": '["orbit", "at dusk, outside"]'},
        {"ss_tag_frequency": json.dumps({"1_photos": {"a cat": 9, "indoors": 3}})},
        {"trigger_word": "off"},
    )
    names = [host.put("loras", f"{n}/lora.safetensors", LORA, header) for n, header in enumerate(headers)]
    rows = [(name, 1.0, None, "", name != names[-1]) for name in names]
    _, _, report, words = host.call("ApplyLoraStack", model, loras=host.rows(*rows))
    assert words == "orbit, slow pan, inkwash, at dusk, outside"
    assert "trigger words: inkwash" in report
    assert [line.split()[0] for line in report.splitlines() if "x1.00" in line] == names[:-1]


@pytest.mark.parametrize("schedule", [(0.25, 0.75, "none"), (0.0, 1.0, "out")], ids=str)
@pytest.mark.parametrize(("family", "part"), [("h3", "token_refiner"), ("ltx2", "embeddings_connector")])
@pytest.mark.each_value
def test_layers_that_run_before_the_first_step_follow_the_steps_too(family, part, schedule):
    """The answer is a sampler for each step, each with stock's LoRA at that step's strength."""
    shapes = samples.shapes_of(family)
    modules = [
        name[:-7] for name, shape in shapes.items() if part in name and name.endswith(".weight") and len(shape) == 2
    ]
    name = host.put(
        "diffusion_models", "model.safetensors", samples.random_weights(shapes), samples.HEADERS.get(family)
    )
    lora, model = (
        host.put("loras", "early.safetensors", samples.random_lora(shapes, modules, 4, 0, size=1.0)),
        host.unet(name),
    )
    stepwise = (host.stock_lora(model, lora, level) for level in schedules.LEVELS[schedule])
    expected, plain = schedules.chained(*stepwise), schedules.chained(model)
    found = schedules.chained(host.stack(host.load(name), schedules.row(lora, schedule)))
    assert answers.error(expected, plain) > 1e-3
    assert answers.error(found - plain, expected - plain) < 0.02
