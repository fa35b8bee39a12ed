"""Compare Models on a GPU."""

import pytest
from blank_inputs import BlankInputs

from support import gpu, host
from support.simulated_gpu import card


def compare(reference, model):
    return host.call("CompareModels", reference, model, *BlankInputs().make(reference, 8), steps=2)[0]


@pytest.mark.parametrize("family", gpu.FAMILIES)
def test_the_same_model_gives_0_and_an_offloaded_int8_one_a_little(family):
    reference = host.load(gpu.model_file(family))
    assert compare(reference, reference) == 0
    assert 0 < compare(reference, host.offload(host.fp8(reference, format="int8_convrot"))) < 5


@pytest.mark.counted
def test_the_card_holds_one_model_at_a_time():
    reference, model = (host.load(gpu.put(gpu.weights(gpu.DEEP, seed))) for seed in (0, 1))
    before = card.peak = card.used
    gpu.sample(reference)
    one = card.peak - before
    gpu.management.unload_all_models()
    assert compare(reference, model) > 50
    assert card.peak - before < 1.1 * one
