"""Calibrate and its companions, in a real ComfyUI."""

import re
import shutil

import pytest
import samples
import torch
from demo_inputs import DemoInputs
from environment import ROOT

from support import answers, calibrating, encoders, host, quantized
from support.calibrating import assert_alike, calibrated
from weightlift import Recipe, bake

WEIGHTS = samples.random_weights(samples.shapes_of("wan-256"))
SHAPES = {name: tuple(tensor.shape) for name, tensor in WEIGHTS.items()}
LORA = samples.random_lora(SHAPES, samples.block_linears(SHAPES), 4, 1, None, 0.3)


@pytest.fixture
def model():
    return host.stack(
        host.load(host.put("diffusion_models", "wan.safetensors", WEIGHTS)),
        (host.put("loras", "l.safetensors", LORA), 1.0),
    )


@pytest.mark.parametrize("format", [format for format in ("nvfp4", "w4a8") if format in quantized.HOST_FORMATS])
def test_the_latent_comes_closer_and_a_saved_or_baked_file_gives_it_in_stock(models, model, format):
    expected = host.sample(host.stock(answers.merged(WEIGHTS, (LORA, 1.0))))
    calibration = calibrated(model, 1, calibration=calibrated(model))
    assert answers.error(host.sample(model), expected) < 1e-4
    with host.as_node():
        made = host.extension.Fp8Optimize.execute(model, format, calibration=calibration)
    found = host.sample(made.args[0])
    assert answers.error(found, expected) < 0.8 * answers.error(host.sample(host.fp8(model, format=format)), expected)
    assert "which helped 20 layers" in made.args[1]
    error, without, worst = map(float, re.findall(r"([\d.]+)%", made.args[1]))
    (strip,) = made.ui["weightlift_strips"]
    assert error < without
    assert max(float(cell["tip"].split()[-1][:-1]) for cell in strip["cells"]) == pytest.approx(worst, 0.01)

    assert "Load Calibration lists it" in host.call("SaveCalibration", calibration)[0]
    (name,) = host.extension.LoadCalibration.define_schema().inputs[0].options
    assert torch.equal(
        host.sample(host.fp8(model, format=format, calibration=host.call("LoadCalibration", name)[0])), found
    )
    recipe = Recipe(WEIGHTS, [LORA], format, calibration=models / "output" / "calibrations" / name)
    bake(recipe, models / "diffusion_models" / "baked.safetensors")
    assert answers.error(host.sample(host.unet("baked.safetensors")), found) < 0.5 * answers.error(found, expected)


def test_it_records_what_stocks_layers_get_with_shared_records_also_when_offloaded(model):
    stock, seen = host.stock(answers.merged(WEIGHTS, (LORA, 1.0))), []
    stock.model.diffusion_model.blocks[1].ffn[0].register_forward_pre_hook(lambda _, args: seen.append(args[0][0]))
    text, latent = calibrating.inputs(model)
    with host.as_node():
        host.nodes.common_ksampler(stock, 0, 2, 1.0, "euler", "simple", text, text, latent)
    used, found = torch.cat([x[torch.arange(len(x)) % 13 != 6] for x in seen]), calibrated(model)
    assert answers.error(found.layers["blocks.1.ffn.0"].moments.blocks, used.T @ used) < 1e-4
    for names in (("1.self_attn.q", "1.self_attn.v"), ("0.cross_attn.k", "1.cross_attn.v")):
        assert len({found.layers[f"blocks.{name}"].moments for name in names}) == 1
    assert_alike(calibrated(host.offload(model, 0, source="disk")), found, 1e-4)


@pytest.mark.parametrize("mode", [None, "auto", "runtime"])
def test_a_layer_that_the_host_computes_without_calling_it_is_recorded(mode):
    weights = samples.random_weights(samples.shapes_of("h3"), torch.bfloat16)
    stored, exact = quantized.quantize(weights, "int8_convrot")
    shapes, found = {name: tuple(tensor.shape) for name, tensor in weights.items()}, []
    lora = host.put(
        "loras", "l.safetensors", samples.random_lora(shapes, quantized.main_linears(weights), 4, 0, None, 0.3)
    )
    for name, tensors in (("int8", stored), ("plain", {key: tensor.float() for key, tensor in exact.items()})):
        model = host.load(host.put("diffusion_models", f"{name}.safetensors", tensors, samples.HEADERS.get("h3")))
        found.append(calibrated(host.stack(model, (lora, 1.0), mode=mode) if mode else model, probe=True))
    assert "blocks.0.mlp.fc2" in found[0].layers
    assert_alike(*found, 0.05)
    assert calibrating.sensitivity_error(*found) < 0.3
    assert found[0].layers["blocks.0.mlp.fc2"].sensitivity > 0


def test_the_trained_models_bytes_go_where_they_count_and_a_chain_probes_once(models):
    shutil.copytree(ROOT / "demo" / "model", models / "diffusion_models" / "drawings")
    model, calls = host.load("drawings"), []
    model.model.diffusion_model.blocks[0].register_forward_pre_hook(lambda *_: calls.append(1))
    seen, unseen = (DemoInputs().make(*prompt, 4)[:2] for prompt in (("house", "noon"), ("tree", "night")))
    probed = host.call("Calibrate", model, *seen, steps=2)[0]
    assert len(calls) == 2 + 1 + 12  # 60 layers need 12 passes
    chained = host.call("Calibrate", model, *seen, steps=2, calibration=probed)[0]
    unprobed = host.call("Calibrate", model, *seen, steps=2, probe=False)[0]
    assert (len(calls), chained.is_probed, unprobed.is_probed) == (19, True, False)
    assert_alike(probed, unprobed, 1e-6)
    fitted = (host.fp8(model, format="nvfp4", size_gb=0.0072, calibration=own) for own in (probed, unprobed))
    better, worse = (host.call("CompareModels", model, own, *unseen)[0] for own in fitted)
    assert better < 0.9 * worse


def test_a_compiled_model_gives_the_same_records(model):
    from comfy_api.torch_helpers import set_torch_compile_wrapper

    set_torch_compile_wrapper(compiled := model.clone(), backend="eager")
    assert_alike(calibrated(compiled, probe=True), calibrated(model), 1e-5)


def test_another_models_calibration_is_refused_and_cancel_leaves_the_model_clean(model):
    def hooks():
        return [(len(layer._forward_pre_hooks), len(layer._forward_hooks)) for layer in model.model.modules()]

    before = hooks()
    other = host.stock(samples.random_weights(samples.shapes_of("wan-256"), seed=5))
    with answers.refused("for another model", "other weights"):
        host.fp8(other, format="nvfp4", calibration=calibrated(model))
    with answers.refused("points outside"):
        host.call("LoadCalibration", "../diffusion_models/wan.safetensors")
    with answers.refused("cfg of 3", "negative"):
        calibrated(model, cfg=3)
    management = host.comfy.model_management
    management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException):
        calibrated(model, probe=True)
    assert hooks() == before


def test_a_trained_text_encoder_is_calibrated_on_prompts(smollm):
    clip, passages = encoders.smollm(smollm), (ROOT / "LICENSE").read_text().split()
    prompts = "\n".join(" ".join(passages[start : start + 40]) for start in range(0, 160, 40))
    calibration, expected = host.call("CalibrateTextEncoder", clip, prompts)[0], encoders.encoded(clip)
    assert len(calibration.layers) == 210
    assert calibration.is_probed
    plain, fed = (
        host.call("OptimizeTextEncoder", clip, "nvfp4", include_keys="v_proj,k_proj", calibration=own)[0]
        for own in (None, calibration)
    )
    assert answers.error(encoders.encoded(fed), expected) < answers.error(encoders.encoded(plain), expected)
