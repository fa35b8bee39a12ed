"""Save LoRA on a model that has run on a GPU."""

import pytest
from safetensors.torch import load_file

from support import answers, gpu, host


@pytest.mark.parametrize("format", ["int8_convrot", "fp8"])
def test_merged_loras_sidecars_and_stocks_are_saved_after_a_run(models, format):
    (name, tensors), (other, others) = gpu.lora(), gpu.lora(part="ffn", seed=2)
    model = host.stack(host.stock_lora(host.load(gpu.model_file(format=format)), other, 0.5), (name, 1.0))
    before = [gpu.sample(model), gpu.sample(model)][1]  # stock's first step on FP8 is before it rounds its LoRA in
    host.call("SaveLora", model, "one")
    zeros = {key: 0 * tensor.float() for key, tensor in gpu.weights().items()}
    found = answers.merged(zeros, (load_file(models / "output" / "one_00001_.safetensors"), 1.0))
    expected = answers.merged(zeros, (tensors, 1.0), (others, 0.5))
    assert max(answers.error(found[key], t) for key, t in expected.items() if t.any()) < 1e-3
    assert answers.error(gpu.sample(model), before) < 1e-6


@pytest.mark.vram("dynamic")
def test_loras_that_block_offload_loader_has_merged_are_refused_by_name():
    name = gpu.lora()[0]
    offloaded = host.offload(host.stack(host.load(gpu.model_file()), (name, 1.0)), -1, source="ram")
    with answers.refused(f"Block Offload Loader has merged {name}", "before that node"):
        host.call("SaveLora", offloaded)
