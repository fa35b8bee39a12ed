"""Block Offload Loader on a GPU, by the ring and by the host."""

import gc
import types
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch

from support import answers, gpu, host
from support.simulated_gpu import card
from weightlift.loaders.offload.ring import Ring

management = gpu.management
offloading = pytest.mark.vram("dynamic", "classic")


@pytest.mark.parametrize(
    ("dtype", "weight_dtype"),
    [(torch.bfloat16, "default"), (torch.half, "default"), (torch.float, "default"), (torch.bfloat16, "fp8_e4m3fn")],
)
def test_after_stocks_loader_it_gives_stocks_latent(dtype, weight_dtype):
    model = host.unet(gpu.put({name: tensor.to(dtype) for name, tensor in gpu.weights().items()}), weight_dtype)
    before = host.offload(model, source="disk")
    expected = gpu.sample(model)
    for streamed in (before, host.offload(model, 0, source="ram"), host.offload(model, -1)):
        assert answers.error(gpu.sample(streamed), expected) < 1e-3
    assert before.streamer.placement.slot_bytes < (1.4e6 if weight_dtype == "default" else 0.9e6) * 1.2


@pytest.mark.parametrize("source", ["ram", "disk"])
@pytest.mark.parametrize(
    ("format", "mode", "tolerance"),
    [("bf16", "auto", 0.02), ("int8_convrot", "runtime", 0.02), ("int8_convrot", "auto", 0.06)],
)
@pytest.mark.each_value
def test_streamed_loras_give_the_resident_latent(source, format, mode, tolerance):
    """A merge into int8 is rounded stochastically, by the host or by us."""
    model, loras = host.load(gpu.model_file(format=format)), [gpu.lora(seed=seed)[0] for seed in (1, 2)]
    first = host.stack(model, (loras[0], 1.0), mode=mode)
    plain, expected = gpu.sample(model), gpu.sample(host.stack(first, (loras[1], 1.0), mode=mode))
    streamed = host.stack(host.offload(first, source=source), (loras[1], 1.0), mode=mode)
    found = gpu.sample(streamed)
    assert gpu.effect_error(found, plain, expected, plain) < tolerance
    management.unload_all_models()
    assert torch.equal(gpu.sample(streamed), found)


@pytest.mark.counted
@pytest.mark.parametrize("source", ["ram", "disk"])
def test_a_budget_holds_and_a_step_drains_no_stream(source):
    model = host.stack(
        host.load(gpu.model_file(gpu.DEEP, format="int8_convrot")), (gpu.lora(gpu.DEEP)[0], 1.0), mode="runtime"
    )
    streamed, before = host.offload(model, -1, budget_gb=0.007, source=source), card.used
    held = []
    gpu.sample(streamed, callback=lambda *_: held.append(card.used - before))
    assert 6e6 < max(held) <= 7e6 + 300_000  # the sampler's own tensors come on top
    ours, resident = gpu.step_counts(streamed), gpu.step_counts(model)
    assert ours.drains <= resident.drains
    assert ours["up.pinned"] > 0.9 * ours.of("up") > 1e6


@pytest.mark.counted
@pytest.mark.parametrize("how", ["whole", "in part", "outside a node"])
def test_unloading_brings_no_weight_back_and_frees_the_pins(how):
    model = host.stack(host.load(gpu.model_file(gpu.DEEP)), (gpu.lora(gpu.DEEP)[0], 1.0))
    before, streamed = card.used, host.offload(host.fp8(model, storage="disk"), 3, source="ram")
    expected = gpu.sample(streamed)
    assert card.pinned == management.TOTAL_PINNED_MEMORY > 1e6
    card.take_counts()
    with torch.inference_mode(how != "outside a node"):
        if how == "in part":
            assert streamed.partially_unload(streamed.offload_device, 3e6) >= 3e6
        else:
            management.unload_all_models()
            assert card.used - before < 20_000
            assert card.pinned == management.TOTAL_PINNED_MEMORY == 0
    assert card.take_counts().of("down") < 20_000
    if how != "in part":
        assert gpu.private_bytes(streamed) < 0.01 * model.model_size()
    assert torch.equal(gpu.sample(streamed), expected)


@pytest.mark.counted
def test_pins_stay_under_the_hosts_limit_and_go_to_the_model_that_runs(monkeypatch):
    monkeypatch.setattr(management, "MAX_PINNED_MEMORY", 12e6)
    monkeypatch.setattr(management, "REGISTERABLE_PIN_HYSTERESIS", 0)
    models = [host.offload(host.load(gpu.put(gpu.weights(gpu.DEEP, seed=seed)))) for seed in (0, 1)]
    latents = list(map(gpu.sample, models))
    for model, expected in [*zip(models, latents, strict=True)] * 2:
        seen = []
        card.take_counts()
        found = gpu.sample(model, callback=lambda *_: seen.append((card.pinned, management.TOTAL_PINNED_MEMORY)))  # noqa: B023
        assert torch.equal(found, expected)
        assert all(7e6 < pinned == counted <= 12e6 for pinned, counted in seen)
        assert card.take_counts()["up.pinned"] > 7e6


@pytest.mark.counted
@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("pressure", ["ensure_pin_registerable", "free_pins"])
def test_the_host_takes_idle_pins_back_and_leaves_those_in_use(pressure):
    def press(*_):
        getattr(management, pressure)(management.MAX_PINNED_MEMORY)
        held.append(card.pinned)

    streamed, held = host.offload(host.load(gpu.model_file(gpu.DEEP))), []
    expected = gpu.sample(streamed, callback=press)
    press()
    assert min(held[:-1]) > 7e6
    assert held[-1] == management.TOTAL_PINNED_MEMORY == 0
    assert torch.equal(gpu.sample(streamed), expected)


@pytest.mark.counted
@pytest.mark.parametrize("cause", ["the driver", "--disable-pinned-memory"])
def test_it_is_right_without_pinned_memory(monkeypatch, cause):
    model = host.load(gpu.model_file())
    expected = gpu.sample(host.offload(model))
    management.unload_all_models()
    gc.collect()  # with pinning off, the host would not unpin what that model still holds
    assert card.pinned == 0
    monkeypatch.setattr(*((card, "pin_limit", 0) if cause == "the driver" else (management, "MAX_PINNED_MEMORY", -1)))
    streamed, report = host.call("BlockOffloadLoader", model, 1)
    assert ("pinning failed" in report, "pinn" in report) == (cause == "the driver",) * 2
    assert torch.equal(gpu.sample(streamed), expected)


@pytest.mark.counted
def test_fp8s_result_in_ram_is_pinned_where_it_is():
    model = host.fp8(host.load(gpu.model_file()), storage="ram")
    streamed = host.offload(model, 0, source="ram")
    assert answers.error(gpu.sample(streamed), gpu.sample(model)) < 1e-3
    gpu.sample(streamed)
    ours, inputs = (own.model.diffusion_model.blocks[1].ffn[0].weight for own in (streamed, model))
    assert ours.is_pinned()
    assert ours.data_ptr() == inputs.data_ptr() or not inputs.is_cpu


@pytest.mark.counted
@offloading
@pytest.mark.parametrize(("format", "source"), [("bf16", "auto"), ("bf16", "ram"), ("int8_convrot", "auto")])
def test_with_nothing_set_the_host_moves_weights_that_were_merged_once(format, source):
    name, lora = gpu.model_file(gpu.DEEP, format=format), gpu.lora(gpu.DEEP)[0]
    stock = host.stock_lora(host.unet(name), lora, 1.0)
    with gpu.small_card(12_000_000):
        ours, report = host.call("BlockOffloadLoader", host.stock_lora(host.load(name), lora, 1.0), source=source)
        assert ("dynamic VRAM moves" in report, "own offloading moves" in report) == (
            gpu.VRAM == "dynamic",
            gpu.VRAM == "classic",
        )
        assert "merged once into 60 weights" in report
        assert ours.is_dynamic() == stock.is_dynamic()
        plain, expected = gpu.sample(host.unet(name)), gpu.sample(stock)
        assert gpu.effect_error(gpu.sample(ours), plain, expected, plain) < 0.1
        ours, theirs = gpu.step_counts(ours), gpu.step_counts(stock)
    assert 1e6 < ours.of("up") <= 1.05 * theirs.of("up")
    assert ours["up.pageable"] <= theirs["up.pageable"]
    assert ours.of("wait") <= theirs.of("wait")
    assert ours["kernel.mm"] < theirs["kernel.mm"] or format != "bf16"


@offloading
def test_with_nothing_set_a_model_that_fits_is_left_alone(cache_dir):
    model = host.stack(host.load(gpu.model_file()), (gpu.lora()[0], 1.0))
    offloaded, report = host.call("BlockOffloadLoader", model)
    assert "fits on the GPU" in report
    assert not cache_dir.exists()
    assert torch.equal(gpu.sample(offloaded), gpu.sample(model))
    for node, cause in ((host.offload, "already offloaded"), (host.fp8, "Put Block Offload Loader after")):
        with answers.refused(cause):
            node(offloaded)


@pytest.mark.counted
@pytest.mark.vram("high")
def test_under_highvram_only_the_budget_reaches_the_card():
    model = host.load(gpu.model_file(gpu.DEEP))
    before = card.peak = card.used
    streamed = host.offload(model, 0)
    gpu.sample(streamed)
    assert card.peak - before < 0.75 * model.model_size()


@offloading
def test_merging_as_it_loads_evicts_no_other_model_of_the_sampler(monkeypatch):
    monkeypatch.setattr(management, "DISABLE_SMART_MEMORY", True)
    name = gpu.model_file()
    streamed, other = host.stack(host.offload(host.load(name)), (gpu.lora()[0], 1.0)), host.unet(name)
    with host.as_node():
        management.load_models_gpu([streamed, other])
    assert other in management.loaded_models()


@pytest.mark.counted
@pytest.mark.vram("dynamic")
def test_a_block_keeps_no_memory_that_a_later_hosts_malloc_graph_would_record(monkeypatch):
    @contextmanager
    def pause():
        before = card.used
        yield
        paused.append(card.used - before)

    def kept_by_blocks(model):
        kept = []
        for block in model.model.diffusion_model.blocks:
            block.register_forward_pre_hook(lambda *_: kept.append(sum(paused) - card.used))
            block.register_forward_hook(lambda *_: kept.append(kept.pop() + card.used - sum(paused)))
        gpu.sample(model)
        return kept

    monkeypatch.setattr("comfy.model_prefetch.pause_malloc_graph", pause, raising=False)
    model, paused = host.stack(host.load(gpu.model_file(format="fp8")), (gpu.lora(rank=64)[0], 1.0)), []
    streamed, resident = host.offload(model, 0), host.offload(model, 2)
    assert kept_by_blocks(resident) == kept_by_blocks(streamed)
    assert sum(paused) > 1e6


@pytest.mark.parametrize("when", ["before", "after", "after a job"])
@pytest.mark.parametrize("calls_the_old_one", [False, True])
@pytest.mark.each_value
def test_streaming_survives_another_pack_replacing_forward(when, calls_the_old_one):
    def replaced(model):
        def replacement(block):
            old = block.forward if calls_the_old_one else types.MethodType(type(block).forward, block)
            return partial(lambda inner, *args, **kwargs: calls.append(None) or inner(*args, **kwargs), old)

        blocks = enumerate(model.model.diffusion_model.blocks)
        return gpu.patched(model, **{f"blocks__{n}__forward": replacement(block) for n, block in blocks})

    model, calls = host.load(gpu.model_file()), []
    streamed = host.offload(replaced(model) if when == "before" else model, 0)
    expected = gpu.sample(streamed if when == "after a job" else host.offload(model, 0))
    patched = streamed if when == "before" else replaced(streamed)
    for own in (patched, patched, streamed, patched):
        before = len(calls)
        with mock.patch.object(Ring, "acquire", autospec=True, side_effect=Ring.acquire) as acquire:
            assert torch.equal(gpu.sample(own), expected)
        assert acquire.call_count == 2
        assert len(calls) - before == 2 * (own is patched)
