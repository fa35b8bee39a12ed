"""The rotated and packed formats through the nodes on a GPU."""

import pytest
import torch

from support import answers, encoders, gpu, host, quantized
from support.matrix import cases


@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
@pytest.mark.parametrize("storage", ["ram", "disk"])
@pytest.mark.each_value
def test_the_four_nodes_give_stocks_latent_of_the_saved_file(format, storage):
    (name, lora), weights = gpu.lora(size=0.6), gpu.weights()
    model = host.fp8(host.stack(host.load(gpu.model_file()), (name, 1.0)), format=format, storage=storage)
    host.call("SaveCheckpoint", model, "saved")
    (host.folder("loras").parent / "output" / "saved_00001_.safetensors").rename(
        host.folder("diffusion_models") / "saved.safetensors"
    )
    stock = gpu.sample(host.unet("saved.safetensors"))
    for route in (model, host.offload(model, -1), host.offload(model, 1, source=storage)):
        assert answers.error(gpu.sample(route), stock) < 5e-3
    plain, expected = gpu.merged_latent(weights, "wan-256"), gpu.merged_latent(weights, "wan-256", (lora, 1.0))
    assert answers.surviving_share(stock, plain, expected) == pytest.approx(1, abs=0.1)


@pytest.mark.counted
@pytest.mark.parametrize("format", quantized.HOST_FORMATS)
def test_a_lora_after_the_node_has_its_effect_and_adds_no_wait(format):
    (name, lora), weights = gpu.lora(size=0.6), gpu.weights()
    model = host.fp8(host.load(gpu.model_file()), format=format)
    plain, expected = gpu.merged_latent(weights, "wan-256"), gpu.merged_latent(weights, "wan-256", (lora, 1.0))
    for mode in ("merge", "auto"):
        patched = host.stack(model, (name, 1.0), mode=mode)
        found = gpu.sample(patched) - gpu.sample(model) + plain
        assert answers.surviving_share(found, plain, expected) == pytest.approx(1, abs=0.1)
    assert gpu.step_counts(patched).of("wait") <= gpu.step_counts(model).of("wait") + 2


@pytest.mark.parametrize("format", cases(quantized.HOST_FORMATS[-1], full=["fp8_e4m3fn", *quantized.HOST_FORMATS[:-1]]))
def test_an_optimized_text_encoder_gives_stocks_output_for_its_file(format):
    clip = encoders.small_qwen(host.folder("text_encoders") / encoders.small_qwen_file())
    before, small = encoders.encoded(clip), host.call("OptimizeTextEncoder", clip, format)[0]
    found = encoders.encoded(small)
    host.call("SaveCheckpoint", clip=small)
    (saved,) = (host.folder("loras").parent / "output" / "clip").iterdir()
    assert (
        answers.error(found, encoders.encoded(encoders.small_qwen(saved))) < 1e-4 < answers.error(found, before) < 0.4
    )
    assert torch.equal(encoders.encoded(clip), before)
