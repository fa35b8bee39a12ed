"""Compare Models. The answers come from stock's own sampler."""

import gguf_samples
import pytest
import samples
import torch
from blank_inputs import BlankInputs
from PIL import Image

from support import answers, host, quantized

import comfy.taesd.taesd  # isort: skip


def weights(family):
    return samples.random_weights(samples.shapes_of(family))


def load(family):
    return host.unet(
        host.put("diffusion_models", f"{family}.safetensors", weights(family), samples.HEADERS.get(family))
    )


def with_lora(model, family, strength):
    tensors = weights(family)
    lora = samples.random_lora({name: t.shape for name, t in tensors.items()}, quantized.main_linears(tensors), 4, 0)
    return host.stock_lora(model, host.put("loras", f"{strength}.safetensors", lora), strength)


def compare(reference, model, **inputs):
    return host.call("CompareModels", reference, model, *BlankInputs().make(reference, 8), **inputs)


@pytest.mark.parametrize("family", ["wan-256", "flux", "h3", "ltx2"])
def test_the_same_model_gives_0_and_a_stronger_lora_more(family):
    model = load(family)
    error, report = compare(model, host.load(f"{family}.safetensors"), steps=2)
    assert error < 1e-3
    error, report = compare(model, model, steps=2)
    assert (error, "the same predictions" in report) == (0, True)
    weak, strong = (compare(model, with_lora(model, family, own), steps=2)[0] for own in (0.5, 1.0))
    assert strong == pytest.approx(2 * weak, rel=0.1)
    assert weak > 0.1


def test_a_small_mask_does_not_make_the_error_small():
    model = load("wan-256")
    changed, (text, latent) = with_lora(model, "wan-256", 1.0), BlankInputs().make(model, 8)
    mask = torch.zeros(1, 8, 8)
    mask[:, :2, :4] = 1
    whole, part = (
        host.call("CompareModels", model, changed, text, latent | own)[0] for own in ({}, {"noise_mask": mask})
    )
    assert part == pytest.approx(whole, rel=0.3)


@host.as_node()
def one_step(model, x, sigmas):
    """Stock's Euler step from `x`, which is given as the noise of a first step."""
    text, latent = BlankInputs().make(model, 8)
    empty, sampler = latent["samples"], comfy.samplers.sampler_object("euler")
    seen = []
    comfy.sample.sample_custom(
        model, x / sigmas[0], 1.0, sampler, sigmas, text, text, empty, None, lambda _, x0, *__: seen.append(x0)
    )
    return (x - seen[0]) / sigmas[0]


def test_the_error_is_that_of_the_velocity_at_the_references_own_inputs():
    reference = load("wan-256")
    model, errors = with_lora(reference, "wan-256", 4.0), []
    sigmas = comfy.samplers.calculate_sigmas(reference.get_model_object("model_sampling"), "simple", 3)
    x = comfy.sample.prepare_noise(BlankInputs().make(reference, 8)[1]["samples"], 7) * sigmas[0]
    for step in range(3):
        expected, found = (one_step(own, x, sigmas[step : step + 2]) for own in (reference, model))
        errors.append(100 * answers.error(found, expected))
        x = x + expected * (sigmas[step + 1] - sigmas[step])
    assert compare(reference, model, steps=3, seed=7)[0] == pytest.approx(sum(errors) / 3, rel=1e-3)


def test_formats_and_a_gguf_come_in_the_order_of_their_errors():
    reference = load("wan-256")
    gguf_samples.write(host.folder("diffusion_models") / "a.gguf", weights("wan-256"), "Q5_0")
    models = [*(host.fp8(reference, format=format) for format in ("int8_convrot", "fp8_e4m3fn", "nvfp4"))]
    models[2:2] = [host.load("a.gguf")]
    errors = [compare(reference, model, steps=2)[0] for model in models]
    assert errors == sorted(errors)
    assert errors[0] > 0


def test_with_a_vae_each_picture_is_what_stocks_sampler_makes(tmp_path, monkeypatch):
    monkeypatch.setattr(host.folder_paths, "temp_directory", str(tmp_path / "temp"))
    torch.manual_seed(0)
    shapes = {name: tuple(t.shape) for name, t in comfy.taesd.taesd.TAESD(latent_channels=16).state_dict().items()}
    vae = comfy.sd.VAE(
        samples.random_weights(shapes) | {"vae_scale": torch.tensor(1.0), "vae_shift": torch.tensor(0.0)}
    )
    reference = load("flux")
    model, (text, latent) = with_lora(reference, "flux", 8.0), BlankInputs().make(reference, 8)
    latent = {"samples": latent["samples"].repeat(7, 1, 1, 1)}
    with host.as_node():
        shown = host.extension.CompareModels.execute(reference, model, text, latent, vae, steps=2, seed=3).ui["images"]
        ends = (
            host.nodes.common_ksampler(own, 3, 2, 1.0, "euler", "simple", text, text, latent)[0]
            for own in (reference, model)
        )
        left, right = (host.nodes.VAEDecode().decode(vae, end)[0][::2] * 255 for end in ends)
    pictures = (Image.open(tmp_path / "temp" / own["filename"]) for own in shown)
    found = torch.stack(
        [torch.frombuffer(bytearray(own.tobytes()), dtype=torch.uint8).view(64, 128, 3) for own in pictures]
    )
    assert (found - torch.cat([left, right], 2)).abs().max() <= 1.5 < (left - right).abs().max()


def test_one_model_is_loaded_at_a_time_progress_is_shown_and_cancel_ends_it(monkeypatch):
    reference, management, seen = load("wan-256"), comfy.model_management, []
    model = host.fp8(reference)

    def update(_, value, *__):
        seen.append((value, [own.model for own in management.loaded_models()]))

    monkeypatch.setattr(comfy.utils.ProgressBar, "update_absolute", update)
    compare(reference, model, steps=2)
    assert seen == [(250, [reference.model]), (500, [reference.model]), (750, [model.model]), (1000, [model.model])]
    monkeypatch.setattr(
        comfy.utils.ProgressBar, "update_absolute", lambda *_: management.interrupt_current_processing()
    )
    with pytest.raises(management.InterruptProcessingException):
        compare(reference, model)


def test_what_cannot_be_compared_is_refused_by_name():
    wan = load("wan-256")
    with answers.refused("WAN21_T2V as its reference", "Flux as its model", "two versions of one model"):
        compare(wan, load("flux"))
    with answers.refused("cfg of 4", "no negative"):
        compare(wan, wan, cfg=4)
    with answers.refused("the model gives NaN", "strengths"):
        compare(wan, with_lora(wan, "wan-256", 1e30))
