"""Small models of the families that people run on a GPU, and measuring on the simulated one."""

import gc
import os
from contextlib import contextmanager
from functools import cache, partial
from unittest import mock

import graphs
import psutil
import samples
import torch

from support import answers, host, quantized, served
from support.simulated_gpu import card

VRAM = os.environ.get("WEIGHTLIFT_TEST_VRAM")
SIMULATED = os.environ.get("WEIGHTLIFT_TEST_GPU") == "simulated"
FAMILIES = ("wan-256", "h3", "ltx2")
DEEP = "wan-256-deep"
"""For tests of memory: 13 MB, in six blocks of 1.6 MB."""
management = host.comfy.model_management
sample = partial(host.sample, steps=1)
_LATENTS = {}


@cache
def weights(family="wan-256", seed=0):
    return samples.random_weights(samples.shapes_of(family), torch.bfloat16, seed)


@cache
def stored(family, format):
    """A file's tensors, and the weights that they stand for."""
    return quantized.quantize(weights(family), format)


def put(tensors, family="wan-256", name=None):
    """A model file's name."""
    name = name or f"model{len(list(host.folder('diffusion_models').iterdir()))}"
    plain = {key: tensor.float() if tensor.dtype == torch.float64 else tensor for key, tensor in tensors.items()}
    return host.put("diffusion_models", f"{name}.safetensors", plain, samples.HEADERS.get(family))


def model_file(family="wan-256", format="bf16"):
    return put(stored(family, format)[0], family)


def lora(family="wan-256", part="", seed=1, size=0.3, rank=4):
    """A LoRA on the main linear layers with `part` in their name: its file's name, and its tensors."""
    shapes = {name: tuple(tensor.shape) for name, tensor in weights(family).items()}
    modules = [module for module in quantized.main_linears(weights(family)) if part in module]
    tensors = {key: t.bfloat16() for key, t in samples.random_lora(shapes, modules, rank, seed, None, size).items()}
    return host.put("loras", f"lora{len(list(host.folder('loras').iterdir()))}.safetensors", tensors), tensors


def merged_latent(exact, family, *loras):
    """Stock's latent for a float64 merge."""
    key = (
        id(exact),
        *(float(t.sum()) for tensors, strength in loras for t in (*tensors.values(), torch.tensor(strength))),
    )
    if key not in _LATENTS:
        _LATENTS[key] = exact, sample(host.unet(put(answers.merged(exact, *loras), family)))
    return _LATENTS[key][1]


def served_latent(server, *steps):
    """The latent from a server's queue, and the last node's report."""
    graph = graphs.sampled(*steps)
    graph["flat"] = {"class_type": "Flatten", "inputs": {"samples": ["sampler", 0]}}
    graph["latent"]["inputs"]["samples"] = ["flat", 0]
    history = server.run(graph)
    return served.latent_of(server, history), "".join(history["outputs"].get(str(len(steps)), {}).get("text", ()))


def effect_error(found, found_plain, expected, expected_plain):
    """How wrong a LoRA's effect on the latent is, as a share of that effect. A dropped LoRA gives 1."""
    return answers.error(found - found_plain, expected - expected_plain)


def patched(model, **objects):
    """A clone with object patches in its diffusion model, as other packs make; `__` stands for a dot."""
    clone = model.clone()
    for path, value in objects.items():
        clone.add_object_patch(f"diffusion_model.{path.replace('__', '.')}", value)
    return clone


def step_counts(model):
    """What one step takes once sampling is under way."""
    steps = []
    management.unload_all_models()
    host.sample(model, steps=2, callback=lambda *_: steps.append(card.take_counts()))
    management.unload_all_models()
    return steps[-1]


def vram_of(load):
    """What a model holds on the card once it has sampled."""
    management.unload_all_models()
    gc.collect()
    before, model = card.used, load()
    sample(model)
    gc.collect()
    return card.used - before


def private_bytes(model):
    """How much of a model's weights the system shows outside any file."""
    regions = [r.addr.split("-") for r in psutil.Process().memory_maps(False) if r.path.startswith("/")]
    spans = [range(int(low, 16), int(high, 16)) for low, high in regions]
    weights = model.model.diffusion_model.parameters()
    return sum(weight.nbytes for weight in weights if not any(weight.data_ptr() in span for span in spans))


@contextmanager
def small_card(nbytes, activations=6_000_000):
    """A card of this much free memory, with the host's allowances scaled down to suit."""
    management.unload_all_models()
    gc.collect()
    with (
        mock.patch.object(card, "total", card.used + nbytes),
        mock.patch.object(management, "EXTRA_RESERVED_VRAM", 0),
        mock.patch.object(management, "minimum_inference_memory", lambda: activations),
        mock.patch("comfy.model_base.BaseModel.memory_required", lambda *_, **__: activations),
    ):
        yield
        management.unload_all_models()


def lora_effect(model, exact, family, lora, **inputs):
    """The error in the effect of a LoRA through our stack."""
    plain, expected_plain = sample(model), merged_latent(exact, family)
    stacked = host.stack(model, (lora[0], 1.0), **inputs)
    expected = merged_latent(exact, family, (lora[1], 1.0))
    return effect_error(sample(stacked), plain, expected, expected_plain)
