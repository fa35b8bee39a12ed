"""The card, the work and the uploads that a LoRA takes, beside stock's Load LoRA."""

import pytest
import torch

from support import answers, gpu, host, quantized
from support.simulated_gpu import card

pytestmark = pytest.mark.counted


@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("family", gpu.FAMILIES)
@pytest.mark.parametrize("marked", [{}, {"full_precision_matrix_mult": True}], ids=["as published", "marked exact"])
@pytest.mark.each_value
def test_on_int8_a_merge_costs_what_stocks_does_and_a_sidecar_keeps_the_kernel(family, marked):
    model = host.unet(gpu.put(quantized.quantize(gpu.weights(family), "int8_convrot", **marked)[0], family))
    lora = gpu.lora(family)[0]
    merged, sidecars = (gpu.step_counts(host.stack(model, (lora, 1.0), mode=mode)) for mode in ("auto", "runtime"))
    theirs = gpu.step_counts(host.stock_lora(model, lora, 1.0))
    assert merged.of("kernel") <= theirs.of("kernel")
    assert merged["kernel._int_mm"] >= theirs["kernel._int_mm"] > 0
    # A layer that the host computes without calling it, one in each block, takes its sidecar as a dequantized weight.
    assert sidecars["kernel._int_mm"] >= 0.7 * theirs["kernel._int_mm"]
    for ours in (merged, sidecars):
        assert ours.of("wait") <= theirs.of("wait") + 2


@pytest.mark.vram("dynamic", "classic")
def test_auto_keeps_every_fp8_kernel_that_stock_keeps(monkeypatch):
    monkeypatch.setattr(card, "capability", (8, 9))
    model = host.unet(gpu.put(quantized.quantize(gpu.weights(), "fp8", full_precision_matrix_mult=False)[0]))
    lora = gpu.lora()[0]
    ours, theirs = gpu.step_counts(host.stack(model, (lora, 1.0))), gpu.step_counts(host.stock_lora(model, lora, 1.0))
    assert ours["kernel._scaled_mm_v2"] >= theirs["kernel._scaled_mm_v2"] > 0
    assert ours.of("wait") <= theirs.of("wait") + 2


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize(("format", "room"), [("fp8", 1 << 40), ("fp8", 9_000_000), ("bf16", 9_000_000)])
def test_a_step_waits_no_more_than_with_stock(format, room):
    model, loras = (
        host.unet(gpu.model_file(gpu.DEEP, format=format)),
        [gpu.lora(gpu.DEEP, seed=seed)[0] for seed in (1, 2)],
    )
    theirs = host.stock_lora(host.stock_lora(model, loras[0], 1.0), loras[1], 0.5)
    with gpu.small_card(room):
        ours, theirs = gpu.step_counts(host.stack(model, (loras[0], 1.0), (loras[1], 0.5))), gpu.step_counts(theirs)
    assert ours.of("wait") <= theirs.of("wait") + 2
    assert ours.of("up") <= 1.05 * theirs.of("up") + 10_000
    assert (ours.of("up") > 1e6) == (room < 1 << 40)


def test_factors_are_uploaded_once_counted_and_freed():
    model, (name, tensors) = host.load(gpu.model_file(format="fp8")), gpu.lora(rank=64)
    nbytes, patched = sum(t.nbytes for t in tensors.values()), host.stack(model, (name, 1.0))
    gpu.sample(model)
    plain, used = model.loaded_size(), card.used
    gpu.sample(patched)
    assert patched.model_size() - model.model_size() == nbytes
    assert patched.loaded_size() - plain == pytest.approx(nbytes, rel=0.05) == card.used - used
    card.take_counts()
    gpu.sample(patched)
    assert card.take_counts().of("up") < nbytes / 4
    gpu.sample(model)
    assert card.used - used < nbytes / 20
    gpu.sample(patched)
    gpu.management.unload_all_models()
    assert card.used <= used + nbytes / 20 - plain * (gpu.VRAM != "high")


@pytest.mark.vram("dynamic")
def test_large_factors_leave_the_card_after_a_job():
    model, (name, _) = host.load(gpu.model_file(gpu.DEEP, format="fp8")), gpu.lora(gpu.DEEP, rank=64)
    with gpu.small_card(40_000_000):
        patched = host.stack(model, (name, 1.0))
        expected = gpu.sample(patched)
        assert patched.loaded_size() == model.loaded_size()
        assert torch.equal(gpu.sample(patched), expected)
    assert not torch.equal(gpu.sample(model), expected)


@pytest.mark.vram("dynamic")
@pytest.mark.parametrize("format", [format for format in ("nvfp4", "w4a8") if format in quantized.HOST_FORMATS])
def test_sidecars_keep_every_fast_kernel_in_4_bits(monkeypatch, format):
    monkeypatch.setattr(card, "capability", (12, 0))
    model = host.fp8(host.load(gpu.model_file()), format=format, fast_matmul=True)
    ours, plain = gpu.step_counts(host.stack(model, (gpu.lora()[0], 1.0))), gpu.step_counts(model)
    fast = [key for key in plain if "scaled_mm" in key or "int_mm" in key]
    assert fast
    assert [ours[key] for key in fast] == [plain[key] for key in fast]


def with_a_large_lora(format, end=1.0):
    """A model of 7 MB with a LoRA of 4 MB, ours and stock's. Turbo LoRAs are 1.1 to 2.6 GB."""
    model, (name, tensors) = host.unet(gpu.model_file(gpu.DEEP, format)), gpu.lora(gpu.DEEP, rank=64)
    ours, theirs = host.stack(model, (name, 1.0, None, "", True, 0.0, end)), host.stock_lora(model, name, 1.0)
    return ours, theirs, sum(tensor.nbytes for tensor in tensors.values())


def runs_on(model, nbytes):
    with gpu.small_card(nbytes, activations=2_000_000):
        try:
            return gpu.sample(model)
        except torch.OutOfMemoryError:
            return None


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize(("format", "end"), [("fp8", 1.0), ("int8_convrot", 1.0), ("int8_convrot", 0.5)])
def test_a_large_lora_runs_on_the_smallest_card_that_stock_runs_on(format, end):
    ours, theirs, _ = with_a_large_lora(format, end)
    smallest = next(nbytes for nbytes in range(4_000_000, 10_000_000, 500_000) if runs_on(theirs, nbytes) is not None)
    found, expected = runs_on(ours, smallest), gpu.sample(ours)
    assert found is not None
    assert answers.error(found, expected) < 0.02


@pytest.mark.vram("dynamic", "classic")
def test_factors_stay_while_there_is_room_and_otherwise_go_up_once_a_step_from_pinned_memory(monkeypatch):
    """Where a weight stays and its factors do not, stock sends nothing, having merged them at a loss."""
    monkeypatch.setattr("weightlift.nodes.host.model.pins.ram_is_plentiful", lambda _: True)
    ours, theirs, factors = with_a_large_lora("fp8")
    sent = {}
    for room in (6, 12, 30):
        with gpu.small_card(room * 10**6, activations=6_000_000):
            sent[room] = [gpu.step_counts(model) for model in (ours, theirs)]
        assert sent[room][0].of("wait") <= sent[room][1].of("wait")
        assert sent[room][0]["up.pageable"] <= sent[room][1]["up.pageable"]
    assert factors < sent[6][0].of("up") <= 1.01 * sent[6][1].of("up")
    assert sent[12][0].of("up") <= sent[12][1].of("up") + factors
    assert sent[30][0].of("up") <= sent[30][1].of("up") < factors / 10
    assert card.pinned == gpu.management.TOTAL_PINNED_MEMORY == 0
