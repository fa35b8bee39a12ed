"""A LoRA's file is let go of with the last MODEL that has it: Windows cannot replace one that is mapped."""

import gc

import pytest
import samples
import torch

from support import disk, host

SHAPES = samples.shapes_of("wan")
PART_OF_THE_STEPS = (1.0, 1.0, "", True, 0.0, 0.6)
JOBS = {
    "merged": lambda model, lora: host.sample(host.stack(model, (lora, 1.0))),
    "sidecar": lambda model, lora: host.sample(host.stack(model, (lora, 1.0), mode="runtime")),
    "schedule": lambda model, lora: host.sample(host.stack(model, (lora, *PART_OF_THE_STEPS))),
    "quantized": lambda model, lora: host.sample(host.fp8(host.stack(model, (lora, 1.0)))),
    "offloaded": lambda model, lora: host.sample(host.offload(host.stack(model, (lora, 1.0)))),
    "offloaded sidecar": lambda model, lora: host.sample(host.offload(host.stack(host.fp8(model), (lora, 1.0)))),
    "saved": lambda model, lora: host.call("SaveCheckpoint", host.stack(model, (lora, 1.0)), "saved"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_lora_that_is_taken_out_of_the_graph(models, job):
    name = host.put("diffusion_models", "wan.safetensors", samples.random_weights(SHAPES, torch.float32))
    lora = host.put("loras", "style.safetensors", samples.random_lora(SHAPES, samples.block_linears(SHAPES), 4, 0))
    model = host.load(name)
    gc.disable()
    try:
        JOBS[job](model, lora)
        host.sample(model)
        assert disk.held(models) == {name}
    finally:
        gc.enable()
