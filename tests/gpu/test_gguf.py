"""A GGUF on a GPU is a native model: the same kernels, bytes and waits."""

import gguf_samples
import pytest
import samples
import torch

from support import answers, files, gpu, host, kitchen
from support.simulated_gpu import card
from weightlift import Recipe


def put(family="wan-256", kind="Q8_0"):
    folder = host.folder("diffusion_models")
    exact = gguf_samples.write(folder / "a.gguf", gpu.weights(family), kind, metadata=samples.HEADERS.get(family))
    return "a.gguf", exact


def native_twin(model):
    """The same weights, from a safetensors file."""
    host.call("SaveCheckpoint", model, "twin")
    (saved,) = (host.folder("loras").parent / "output").glob("twin*")
    return host.load(saved.rename(host.folder("diffusion_models") / saved.name).name)


@pytest.mark.parametrize("family", gpu.FAMILIES)
def test_a_lora_has_its_effect_resident_and_offloaded(family):
    (name, exact), lora = put(family), gpu.lora(family)
    model = host.load(name)
    assert answers.error(gpu.sample(model), gpu.merged_latent(exact, family)) < 0.05
    for route in (model, host.offload(model)):
        assert gpu.lora_effect(route, exact, family, lora) < 0.2


@pytest.mark.vram("dynamic")
def test_the_pass_on_a_gpu_takes_the_ggufs_exact_values():
    path = host.folder("diffusion_models") / put()[0]
    found, expected = (dict(Recipe(source, format="int8").stream(device="cuda")) for source in (path, put()[1]))
    layers = [name for name, tensor in expected.items() if tensor.dtype == torch.int8]
    assert layers
    assert all(torch.equal(found[name], expected[name]) for name in layers)


@pytest.mark.counted
@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("room", [1 << 40, 9_000_000])
def test_a_step_takes_what_a_native_files_does_with_no_lora_and_with_three(room):
    model, rows = host.load(put(gpu.DEEP)[0]), [(gpu.lora(gpu.DEEP, seed=seed)[0], 0.5) for seed in (1, 2, 3)]
    twin = native_twin(model)
    with gpu.small_card(room):
        for loras in ([], rows):
            ours, theirs = (gpu.step_counts(host.stack(own, *loras)) for own in (model, twin))
            assert ours["kernel._int_mm"] > 0
            assert [ours.of(kind) for kind in ("kernel", "up", "wait")] == [
                theirs.of(kind) for kind in ("kernel", "up", "wait")
            ]


@pytest.mark.counted
@pytest.mark.vram("dynamic")
def test_a_gguf_that_would_fit_the_card_still_does():
    name = put(gpu.DEEP, "Q5_0")[0]
    stored, usual = (host.folder("diffusion_models") / name).stat().st_size, host.load(name)
    with gpu.small_card(int(1.1 * stored / 0.85) - card.used, activations=0):
        model, _, _, report = host.call("LoadShardedCheckpoint", name)
    assert "so that it fits your card" in report
    assert model.model_size() < 1.1 * stored < usual.model_size()
    assert answers.error(gpu.sample(model), gpu.sample(usual)) < 0.1


@pytest.mark.vram("dynamic", "classic")
def test_a_lora_that_block_offload_has_merged_stays_when_the_model_is_saved_with_another(models):
    (name, exact), (first, one), (second, two) = put(), gpu.lora(seed=1), gpu.lora(seed=2)
    merged, report = host.call("BlockOffloadLoader", host.stack(host.load(name), (first, 1.0)), source="ram")
    assert "merged once" in report
    host.call("SaveCheckpoint", host.stack(merged, (second, 1.0)), "saved")
    key, saved = "blocks.1.ffn.0.weight", kitchen.decoded(files.read(next(models.glob("output/saved*"))))
    expected = answers.merged(exact, (one, 1.0), (two, 1.0))[key]
    assert answers.surviving_share(saved[key], exact[key], expected) == pytest.approx(1, abs=0.05)
