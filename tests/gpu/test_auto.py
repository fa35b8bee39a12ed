"""The format `auto` on each kind of card."""

from collections import Counter

import gguf_samples
import pytest
import torch

from support import answers, encoders, gpu, host, quantized
from support.simulated_gpu import card

pytestmark = [pytest.mark.counted, pytest.mark.vram("dynamic")]
RTX_20, RTX_30, RTX_40, RTX_50 = (7, 5), (8, 6), (8, 9), (12, 0)
INT8, WIDE = "int8_tensorwise", None
FOUR = "asym_w4a8_int8" if "w4a8" in quantized.HOST_FORMATS else "nvfp4"
WITH_FOUR_BITS = RTX_30 if FOUR != "nvfp4" else RTX_50


@pytest.fixture
def on(monkeypatch):
    """A card that leaves these many MB for weights."""

    def choose(capability, megabytes):
        monkeypatch.setattr(card, "capability", capability)
        monkeypatch.setattr(gpu.management, "get_total_memory", lambda *_: megabytes * 1e6 / 0.85)
        monkeypatch.setattr(gpu.management, "minimum_inference_memory", lambda: 0)

    return choose


def formats(model):
    layers = map(model.model.diffusion_model.get_submodule, quantized.main_linears(gpu.weights(gpu.DEEP)))
    return Counter(getattr(layer, "quant_format", None) for layer in layers)


def optimized(model, **inputs):
    return host.call("Fp8Optimize", model, format="auto", **inputs)


def test_the_smaller_the_card_the_fewer_the_bits_and_the_larger_the_error(on):
    model, errors = host.load(gpu.model_file(gpu.DEEP)), []
    plain = gpu.sample(model)
    for megabytes, expected in ((14, {WIDE}), (11, {WIDE, INT8}), (7.5, {INT8, FOUR})):
        on(WITH_FOUR_BITS, megabytes)
        small, report = optimized(model)
        assert set(formats(small)) == expected or formats(small)["w6a8_int8"]
        assert min(0.97 * megabytes * 1e6, model.model_size()) <= small.model_size() <= megabytes * 1e6
        assert (
            sum(line.startswith("auto: ") and "leaves room for sampling" in line for line in report.splitlines()) == 1
        )
        assert formats(optimized(model)[0]) == formats(small)
        errors.append(answers.error(gpu.sample(small), plain))
    assert errors[0] == 0 < errors[1] < errors[2] < 0.1


def test_a_model_that_fits_keeps_its_loras_pending_and_is_not_copied(on):
    on(RTX_30, 100)
    patched = host.stack(host.load(gpu.model_file(gpu.DEEP)), (gpu.lora(gpu.DEEP)[0], 1.0))
    same, report = optimized(patched)
    assert "nothing is rounded" in report
    assert gpu.private_bytes(same) < 0.01 * same.model_size()
    assert torch.equal(gpu.sample(same), gpu.sample(patched))


@pytest.mark.parametrize(("capability", "expected"), [(RTX_20, INT8), (WITH_FOUR_BITS, FOUR)])
def test_a_model_that_cannot_fit_gets_the_smallest_fast_format_and_a_size_outranks_speed(on, capability, expected):
    on(capability, 3)
    model = host.load(gpu.model_file(gpu.DEEP))
    small, report = optimized(model)
    assert (formats(small).most_common(1)[0][0], "a part is offloaded" in report) == (expected, True)
    assert answers.error(gpu.sample(small), gpu.sample(model)) < 0.15
    sized = optimized(model, size_gb=0.007)[0]
    assert sized.model_size() <= 7e6
    assert formats(sized)[FOUR]
    with answers.refused("size_gb is 0.003", "need at least"):
        optimized(model, size_gb=0.003)


@pytest.mark.parametrize("stored", ["fp8", "unscaled"])
@pytest.mark.parametrize(("capability", "converts"), [(RTX_30, True), (RTX_40, False)])
def test_fp8_goes_to_int8_where_the_card_gains_with_its_lora(on, stored, capability, converts):
    on(capability, 100)
    model, (name, lora) = host.load(gpu.model_file(gpu.DEEP, stored)), gpu.lora(gpu.DEEP)
    small, report = optimized(host.stack(model, (name, 1.0)))
    assert formats(small) == ({INT8: 60} if converts else formats(model))
    assert ("int8 is faster than FP8" in report) == ("second rounding" in report) == converts
    exact = gpu.stored(gpu.DEEP, stored)[1]
    expected, plain = gpu.merged_latent(exact, gpu.DEEP, (lora, 1.0)), gpu.merged_latent(exact, gpu.DEEP)
    assert answers.surviving_share(gpu.sample(small), plain, expected) == pytest.approx(1, abs=0.1)
    assert bool(gpu.step_counts(small)["kernel._int_mm"]) == converts


def test_max_error_leaves_the_formats_within_it_and_a_filter_is_named_as_the_cause(on):
    on(RTX_50, 9.5)
    model = host.load(gpu.model_file(gpu.DEEP))
    small = optimized(model, max_error=1.5)[0]
    assert set(formats(small)) == {INT8, WIDE}
    assert small.model_size() <= 9.5e6
    assert "your other settings allow" in optimized(model, include_keys="ffn")[1]
    on(RTX_50, 100)
    assert "no linear layer matches nosuch" in optimized(model, include_keys="ffn, nosuch")[1]


def test_fp32_goes_to_16_bits_only_where_the_size_needs_that():
    model = host.stock({name: t.float() for name, t in gpu.weights(gpu.DEEP).items()}, dtype=torch.float32)
    small, report = optimized(model, size_gb=0.02)
    assert 19e6 < small.model_size() <= 20e6
    assert "to 16 bits" in report
    assert torch.equal(gpu.sample(small), gpu.sample(model))  # its values are those of bf16
    assert f"nothing is rounded ({model.model_size() / 1e6:.1f} MB)" in optimized(model, size_gb=0.1)[1]


def test_int8_stays_int8_under_auto_and_under_the_fp8_default(on):
    on(RTX_40, 100)
    model = host.load(gpu.model_file(gpu.DEEP, "int8_convrot"))
    for same in (optimized(model)[0], host.fp8(model)):
        assert formats(same) == {INT8: 60}
        assert torch.equal(gpu.sample(same), gpu.sample(model))


def test_a_gguf_gets_no_more_than_8_bits(on):
    on(RTX_40, 100)
    gguf_samples.write(host.folder("diffusion_models") / "a.gguf", gpu.weights(gpu.DEEP), "Q4_0")
    assert formats(optimized(host.load("a.gguf"))[0]) == {INT8: 60}


def test_a_format_that_a_later_host_only_emulates_is_not_taken(on, monkeypatch):
    on(RTX_50, 3)
    emulated = {"nvfp4", "asym_w4a8_int8", "w6a8_int8"}
    monkeypatch.setattr("comfy.ops.get_disabled_quant_formats", lambda device=None: emulated, raising=False)
    assert formats(optimized(host.load(gpu.model_file(gpu.DEEP)))[0]) == {INT8: 60}


def test_a_text_encoder_takes_any_format_that_fits(on):
    clip = encoders.small_qwen(host.folder("text_encoders") / encoders.small_qwen_file())
    on(RTX_20, 0.45 * clip.patcher.model_size() / 1e6)
    small, report = host.call("OptimizeTextEncoder", clip, "auto")
    assert "leaves room for sampling" in report
    assert small.patcher.model_size() <= 0.45 * clip.patcher.model_size()
    assert answers.error(encoders.encoded(small), encoders.encoded(clip)) < 0.3
