"""Loads, failures and other models in the middle of a run leave a LoRA whole, and in its own model."""

import pytest
import torch
from blank_inputs import BlankInputs
from comfy_extras.nodes_custom_sampler import Guider_DualModel

from support import gpu, host, schedules
from support.simulated_gpu import card

pytestmark = pytest.mark.vram("dynamic", "classic")
management = gpu.management
ALL_STEPS = (0.0, 0.99, "none")


def norms_lora():
    names = [f"blocks.{n}.{kind}_attn.norm_{part}.diff" for n in (0, 1) for kind in ("self", "cross") for part in "qk"]
    changes = {f"diffusion_model.{name}": torch.linspace(-3, 3, 256) for name in (*names, "blocks.0.ffn.2.diff_b")}
    return host.put("loras", "norms.safetensors", changes)


def loading_again(model, before=lambda: None, taking=0):
    """As a ControlNet with a VAE does in the first step. Each step also takes some VRAM."""

    def wrapper(apply, given):
        if not steps:
            loaded = management.loaded_models(only_currently_used=True)
            before()
            management.load_models_gpu(loaded)
        steps.append(len(torch.empty(taking, dtype=torch.uint8, device=given["input"].device)))
        return apply(given["input"], given["timestep"], **given["c"])

    clone, steps = model.clone(), []
    clone.set_model_unet_function_wrapper(wrapper)
    return clone


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("then", ["unloaded", "given more room"])
def test_a_load_during_a_run_keeps_small_tensors_loras(monkeypatch, timed, then):
    model, name, usual = host.unet(gpu.model_file()), norms_lora(), management.vram_state
    patched = host.stack(model, schedules.row(name, ALL_STEPS) if timed else (name, 1.0))
    plain, expected = gpu.sample(model), gpu.sample(patched)
    management.unload_all_models()
    monkeypatch.setattr(management, "vram_state", management.VRAMState.NO_VRAM)
    between = management.unload_all_models if then == "unloaded" else lambda: setattr(management, "vram_state", usual)
    assert gpu.effect_error(gpu.sample(loading_again(patched, between)), plain, expected, plain) < 0.05
    management.vram_state = usual
    management.unload_all_models()
    assert torch.equal(gpu.sample(model), plain)


def test_two_clones_in_one_guider_leave_nothing_in_their_model():
    model, name = host.unet(gpu.model_file()), norms_lora()
    plain, (text, latent) = gpu.sample(model), BlankInputs().make(model, 8)
    guider = Guider_DualModel(host.stack(model, (name, 1.0)), host.stack(model, schedules.row(name, ALL_STEPS)))
    guider.set_conds(text, text)
    guider.set_cfg(2.0)
    with host.as_node():
        sampler, sigmas = host.comfy.samplers.sampler_object("euler"), torch.tensor([1.0, 0.5, 0.0])
        guider.sample(torch.ones_like(latent["samples"]), latent["samples"], sampler, sigmas, disable_pbar=True)
    management.unload_all_models()
    assert torch.equal(gpu.sample(model), plain)


def test_a_cancelled_load_leaves_no_sidecar_in_the_model():
    model = host.offload(host.load(gpu.model_file(format="fp8")), 0)
    plain, patched = gpu.sample(model), host.stack(model, (gpu.lora()[0], 1.0), (norms_lora(), 0.01))
    management.interrupt_current_processing()
    with pytest.raises(management.InterruptProcessingException):
        host.loaded(patched)
    assert torch.equal(gpu.sample(model), plain)


@pytest.mark.counted
@pytest.mark.vram("classic")
def test_nor_does_running_out_of_memory_as_a_run_starts(monkeypatch):
    model = host.unet(gpu.model_file())
    plain, squeezed = gpu.sample(model), model.clone()
    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        squeezed.add_callback("on_pre_run", lambda _: patch.setattr(card, "total", card.used + 6000))
        gpu.sample(host.stack(squeezed, schedules.row(norms_lora(), ALL_STEPS)))
    assert torch.equal(gpu.sample(model), plain)


@pytest.mark.counted
def test_factors_leave_the_sampler_its_room_beside_another_model_and_after_a_second_load(monkeypatch):
    model, other = host.unet(gpu.model_file(gpu.DEEP, "fp8")), host.unet(gpu.model_file(gpu.DEEP))
    patched = host.stack(model, (gpu.lora(gpu.DEEP, rank=64)[0], 1.0))
    plain, expected = gpu.sample(model), gpu.sample(patched)
    with host.as_node(), gpu.small_card(20_000_000, activations=1_000_000), monkeypatch.context() as patch:
        gpu.sample(other)
        patch.setattr("comfy.model_base.BaseModel.memory_required", lambda *_, **__: 18_000_000)
        taking = 17_000_000 if gpu.VRAM == "dynamic" else 0  # otherwise the host's own second load fills the card
        assert gpu.effect_error(gpu.sample(loading_again(patched, taking=taking)), plain, expected, plain) < 0.05


@pytest.mark.counted
def test_the_host_frees_factors_before_weights():
    model = host.load(gpu.model_file(format="fp8"))
    patched = host.stack(model, (gpu.lora(rank=64)[0], 1.0))
    expected, weights, before = gpu.sample(patched), model.loaded_size(), card.used
    with host.as_node():
        assert 100_000 <= patched.partially_unload(patched.offload_device, 100_000) == before - card.used < 300_000
    assert model.loaded_size() == weights
    assert torch.equal(gpu.sample(patched), expected)
