"""Load and FP8 Optimize on a GPU: stock's result, in no more VRAM or RAM."""

import gc
import shutil

import psutil
import pytest
import samples
import torch

from support import answers, gpu, host
from support.simulated_gpu import card
from weightlift.loaders.common import memory

FP8 = torch.float8_e4m3fn


def cast(dtype):
    return gpu.put({name: tensor.to(dtype) for name, tensor in gpu.weights().items()})


@pytest.mark.parametrize("family", gpu.FAMILIES)
@pytest.mark.parametrize("format", ["bf16", "int8_convrot"])
@pytest.mark.each_value
def test_load_gives_stocks_latent(family, format):
    name = gpu.model_file(family, format)
    assert answers.error(gpu.sample(host.load(name)), gpu.sample(host.unet(name))) < 1e-3


@pytest.mark.counted
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_dtype_takes_stocks_vram_and_is_not_cast_at_use(dtype):
    name = cast(dtype)
    assert gpu.vram_of(lambda: host.load(name)) <= 1.05 * gpu.vram_of(lambda: host.unet(name))
    ours, theirs = gpu.step_counts(host.load(name)), gpu.step_counts(host.unet(name))
    assert ours["kernel.copy_"] <= theirs["kernel.copy_"] + 2  # the patch embedding, which stock widens to fp32


def test_a_weak_lora_is_rounded_no_more_coarsely_than_by_stock():
    name, (lora, tensors) = gpu.model_file(), gpu.lora(size=0.002)
    key = "blocks.1.ffn.0.weight"
    expected, errors = answers.merged(gpu.weights(), (tensors, 1.0))[key], []
    for model in (host.stack(host.load(name), (lora, 1.0)), host.stock_lora(host.unet(name), lora, 1.0)):
        with host.as_node():
            layer = host.loaded(model).get_submodule(key.removesuffix(".weight"))
            weight = layer(torch.eye(256, dtype=torch.half, device="cuda")).float() - layer.bias.to("cuda").half()
        errors.append(answers.error(weight.T.cpu(), expected))
    assert errors[0] <= 1.05 * errors[1] < 1e-3


@pytest.mark.counted
@pytest.mark.parametrize("capability", [(8, 6), (8, 9)])
def test_the_wide_layers_of_an_unscaled_fp8_file(monkeypatch, capability):
    monkeypatch.setattr(card, "capability", capability)
    (tensors, exact), name = gpu.stored(gpu.DEEP, "unscaled"), gpu.model_file(gpu.DEEP, format="unscaled")
    expected = gpu.merged_latent(exact, gpu.DEEP)
    ours, theirs = (answers.error(gpu.sample(load(name)), expected) for load in (host.load, host.unet))
    assert ours <= (1e-3 if capability < (8, 9) else theirs)
    assert gpu.vram_of(lambda: host.load(name)) <= 1.05 * gpu.vram_of(lambda: host.unet(name))
    assert ("held in FP8" in host.call("LoadShardedCheckpoint", name)[3]) == (capability == (8, 9))
    # In a published file they are a few percent, and none is rounded.
    large = {key: t.to(FP8) for key, t in tensors.items() if key.endswith("weight") and t.numel() > 60_000}
    published = tensors | large
    expected = gpu.merged_latent({key: tensor.float() for key, tensor in published.items()}, gpu.DEEP)
    assert answers.error(gpu.sample(host.load(gpu.put(published))), expected) < 1e-3


@pytest.mark.counted
@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("storage", ["ram", "disk"])
def test_fp8s_result_is_sent_from_pinned_memory(monkeypatch, storage):
    model = host.fp8(host.load(gpu.model_file()), storage=storage, include_keys="*")
    expected, nbytes = gpu.sample(model), model.model_size()
    gpu.management.unload_all_models()
    monkeypatch.setattr(card, "paged_limit", 0)
    card.take_counts()
    assert torch.equal(gpu.sample(model), expected)
    counts = card.take_counts()
    assert counts["up.pinned"] > 0.9 * counts.of("up")
    assert card.pinned == gpu.management.TOTAL_PINNED_MEMORY == pytest.approx(nbytes, rel=0.1)
    assert counts["file"] / nbytes == pytest.approx(float(storage == "disk"), abs=0.1)  # the host reads it itself
    assert gpu.management.ensure_pin_registerable(gpu.management.MAX_PINNED_MEMORY)
    assert card.pinned == gpu.management.TOTAL_PINNED_MEMORY == 0
    assert torch.equal(gpu.sample(model), expected)
    lora = gpu.lora()[0]
    assert (
        answers.error(gpu.sample(host.stock_lora(model, lora, 1.0)), gpu.sample(host.stack(model, (lora, 1.0)))) < 0.05
    )


@pytest.mark.counted
def test_the_pass_pins_through_the_host_and_fp8_alone_reaches_the_card():
    model = host.stack(host.load(gpu.model_file(gpu.DEEP)), (gpu.lora(gpu.DEEP)[0], 1.0))
    gc.collect()
    seen, before = [], card.used
    with pytest.MonkeyPatch.context() as patch:
        update = lambda *_: seen.append((card.pinned, gpu.management.TOTAL_PINNED_MEMORY))  # noqa: E731
        patch.setattr(host.comfy.utils.ProgressBar, "update_absolute", update)
        optimized = host.fp8(model, include_keys="*")
    assert all(pinned == counted for pinned, counted in seen)
    assert max(seen)[0] > 0 == card.pinned
    gc.collect()
    assert card.used <= before
    card.peak = before
    gpu.sample(optimized)
    assert card.peak - before < 0.9 * model.model_size()


@pytest.mark.parametrize("format", ["fp8_e4m3fn", "int8", "mxfp8"])
def test_a_saved_model_loads_here_and_in_stock(models, format):
    model = host.fp8(host.load(gpu.model_file()), format=format, fast_matmul=format == "int8")
    expected = gpu.sample(model)
    host.call("SaveCheckpoint", model, "saved")
    name = shutil.copy(models / "output" / "saved_00001_.safetensors", models / "diffusion_models").rpartition("/")[2]
    for load in (host.load, host.unet):
        assert answers.error(gpu.sample(load(name)), expected) < 2e-3


def test_mxfp8_as_the_first_release_saved_it_loads():
    model = host.fp8(host.load(gpu.model_file()), format="mxfp8")
    tensors = model.model.diffusion_model.state_dict()
    assert tensors["blocks.0.ffn.0.weight_scale"].dtype == torch.float8_e8m0fnu
    name = gpu.put(tensors)
    assert answers.error(gpu.sample(host.load(name)), gpu.sample(model)) < 2e-3


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("then", [lambda model: model, host.offload], ids=["load", "offload"])
def test_read_only_views_take_hook_loras_and_are_not_charged(monkeypatch, then):
    import comfy.hooks

    monkeypatch.setattr(memory, "free_commit", lambda: 40_000_000)
    name, lora = gpu.model_file(gpu.DEEP), gpu.lora(gpu.DEEP)[1]
    hooks = comfy.hooks.create_hook_lora(lora, 1.0, 0.0)

    def hooked(conditioning):
        return comfy.hooks.set_hooks_for_conditioning(conditioning, hooks)

    model = then(host.load(name))
    with gpu.small_card(24_000_000, 16_000_000) if gpu.SIMULATED else pytest.MonkeyPatch.context():
        plain, found = gpu.sample(model), gpu.sample(model, hooked)
        assert torch.equal(gpu.sample(model), plain)
    expected = [gpu.merged_latent(gpu.weights(gpu.DEEP), gpu.DEEP, *loras) for loras in ([(lora, 1.0)], [])]
    assert gpu.effect_error(found, plain, *expected) < 0.05
    path = str((host.folder("diffusion_models") / name).resolve())  # other tests' files have the same name
    mapped = [region.perms for region in psutil.Process().memory_maps(False) if region.path == path]
    assert mapped
    assert not any("w" in perms for perms in mapped)


@pytest.mark.counted
@pytest.mark.vram("classic")
def test_pinned_copies_of_read_only_views_go_when_the_model_is_unloaded(monkeypatch):
    monkeypatch.setattr(memory, "free_commit", lambda: 20_000_000)
    monkeypatch.setattr("weightlift.nodes.host.model.pins.ram_is_plentiful", lambda _: True)
    model = host.load(gpu.model_file(gpu.DEEP))
    with gpu.small_card(9_000_000):
        expected = gpu.sample(model)
        assert card.pinned > 5e6
        gpu.management.unload_all_models()
        assert gpu.private_bytes(model) < 0.01 * model.model_size()
        assert torch.equal(gpu.sample(model), expected)


@pytest.mark.skipif(not psutil.LINUX, reason="needs a limit of open files")
def test_a_file_for_each_tensor_loads_under_a_low_limit_of_open_files(models):
    weights, process = gpu.weights(), psutil.Process()
    expected = gpu.sample(host.unet(gpu.put(weights)))
    samples.write_shards(models / "diffusion_models" / "many", weights, len(weights))
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + len(weights) * 2 // 3, limits[1]))
    try:
        found = gpu.sample(host.load("many"))
    finally:
        process.rlimit(psutil.RLIMIT_NOFILE, limits)
    assert answers.error(found, expected) < 1e-3


@pytest.mark.parametrize("resident_blocks", [-1, 0])
def test_deleting_the_cache_and_a_chmod_do_not_end_a_sample(models, cache_dir, resident_blocks):
    def tidy_up(*_):
        shutil.rmtree(cache_dir, ignore_errors=True)
        (models / "diffusion_models" / name).chmod(0o444)

    name = gpu.model_file()
    model = host.fp8(host.load(name), storage="disk")
    expected = host.sample(model)
    assert torch.equal(host.sample(host.offload(model, resident_blocks, source="disk"), callback=tidy_up), expected)
