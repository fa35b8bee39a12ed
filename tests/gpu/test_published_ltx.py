"""Two blocks of LTX-2.3 with random weights, and a LoRA with the header and the ranks of the makers' distilled one."""

import json
import os

import pytest
import samples
import torch
from graphs import fp8, load, offload, stack

from support import answers, files, gpu, served

pytestmark = pytest.mark.vram("dynamic")

PUBLISHED_WIDTHS = {
    "attention_head_dim": 128,
    "cross_attention_dim": 4096,
    "audio_attention_head_dim": 64,
    "audio_cross_attention_dim": 2048,
    "caption_channels": 3840,
    "connector_attention_head_dim": 128,
    "audio_connector_attention_head_dim": 64,
}
SETTINGS = samples.CONFIGS["ltx2"] | {
    "apply_gated_attention": True,
    "cross_attention_adaln": True,
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "connector_num_layers": 0,
}
LORA_HEADER = {"model_version": "2.3.0", "lora_rank": "384", "lora_alpha": "384"}
LARGE = pytest.mark.skipif(
    gpu.SIMULATED and not os.environ.get("WEIGHTLIFT_TEST_LARGE"),
    reason="takes minutes without a real GPU: set WEIGHTLIFT_TEST_LARGE=1",
)


def write_files(models, name, settings):
    """The model, the LoRA, and their merge in float64, rounded once."""
    header, folder = {"config": json.dumps({"transformer": settings})}, models / "diffusion_models"
    shapes = samples.shapes_of("ltx2", **settings)
    weights, lora = samples.random_weights(shapes, torch.bfloat16), {}
    samples.write_shards(folder / name, weights, 3, header)
    files.save(folder / f"{name}_plain.safetensors", weights, header)
    for seed, (key, shape) in enumerate(shapes.items()):
        if len(shape) == 2 and key.endswith(".weight"):
            pair = samples.random_lora(shapes, [key.removesuffix(".weight")], min(384, *shape), seed, None, 0.3)
            pair = {own: tensor.bfloat16() for own, tensor in pair.items()}
            weights[key] = answers.merged({key: weights[key]}, (pair, 1.0))[key].bfloat16()
            lora |= pair
    assert {len(tensor) for key, tensor in lora.items() if "lora_A" in key} == {384, 256, 128, 32}
    files.save(models / "loras" / f"{name}.safetensors", lora, LORA_HEADER)
    files.save(folder / f"{name}_merged.safetensors", weights, header)


@pytest.mark.parametrize("narrower", [8, pytest.param(1, marks=LARGE)], ids=["narrow", "published"])
def test_the_four_nodes_give_what_stock_gives_on_a_float64_merge(gpu_server, narrower):
    name, widths = f"ltx23_{narrower}", {key: width // narrower for key, width in PUBLISHED_WIDTHS.items()}
    write_files(gpu_server.base / "models", name, SETTINGS | widths)
    plain, expected = (
        gpu.served_latent(gpu_server, served.unet(f"{name}_{own}.safetensors"))[0] for own in ("plain", "merged")
    )
    stacked = load(name), stack([(f"{name}.safetensors", 1.0)], on_unmatched="error")
    for steps, tolerance in (([offload()], 0.03), ([fp8(), offload(resident_blocks=1)], 0.08)):
        found, _ = gpu.served_latent(gpu_server, *stacked, *steps)
        assert gpu.effect_error(found, plain, expected, plain) < tolerance
