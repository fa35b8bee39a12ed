"""The main job through a real server on the GPU, which starts as a user's does: with dynamic VRAM."""

import pytest
import samples
from graphs import fp8, load, offload, stack

from support import answers, files, gpu, quantized, served

pytestmark = pytest.mark.vram("dynamic")


@pytest.mark.parametrize("format", ["bf16", "int8_convrot"])
@pytest.mark.parametrize("family", gpu.FAMILIES)
@pytest.mark.each_value
def test_the_four_nodes_give_the_latent_of_a_float64_merge(gpu_server, family, format):
    models, header, name = gpu_server.base / "models", samples.HEADERS.get(family), f"{family}_{format}"
    (tensors, exact), loras = gpu.stored(family, format), []
    samples.write_shards(models / "diffusion_models" / name, tensors, 3 if format == "bf16" else 1, header)
    shapes = {key: tuple(tensor.shape) for key, tensor in exact.items()}
    for seed, strength in enumerate((1.0, 0.6, -0.8)):
        loras.append((samples.random_lora(shapes, quantized.main_linears(exact), 4, seed, 4.0, 0.4), strength))
        files.save(models / "loras" / f"{name}_{seed}.safetensors", loras[-1][0])
    rows = [(f"{name}_{seed}.safetensors", strength) for seed, (_, strength) in enumerate(loras)]

    def stock_latent(label, *merged):
        weights = {key: tensor.float() for key, tensor in answers.merged(exact, *merged).items()}
        path = files.save(models / "diffusion_models" / f"{name}_{label}.safetensors", weights, header)
        return gpu.served_latent(gpu_server, served.unet(path.name))[0]

    expected, plain = stock_latent("merged", *loras), stock_latent("plain")
    for settings, runs in (({}, "dynamic VRAM moves"), ({"resident_blocks": 1}, "blocks on the GPU")):
        found, report = gpu.served_latent(gpu_server, load(name), stack(rows), fp8(), offload(**settings))
        assert runs in report
        assert gpu.effect_error(found, plain, expected, plain) < 0.1
