"""A ComfyUI server with the pack, sample models and the probe nodes."""

import shutil
from pathlib import Path

import graphs
import samples
import torch
from comfy_server import Server, install_pack
from environment import ROOT, comfyui_dir
from safetensors.torch import load_file

from support import answers, files

FAMILIES = ("wan", "flux", "hunyuanvideo")
STRENGTHS = (1.0, 0.6, -0.8)
_PARTS = {"wan": ("self_attn", "attn.o", "ffn")}


def sample_files(family, dtype=torch.float32):
    """Component, and three LoRAs that touch different layers, with their strengths."""
    shapes = samples.shapes_of(family)
    parts = _PARTS.get(family, ("_attn", "img_", "single_blocks"))
    linears = samples.block_linears(shapes)
    loras = [
        samples.random_lora(shapes, [module for module in linears if part in module], rank, rank, alpha, 0.3)
        for part, rank, alpha in zip(parts, (4, 8, 2), (2.0, None, 4.0), strict=True)
    ]
    return samples.random_weights(shapes, dtype), list(zip(loras, STRENGTHS, strict=True))


def rows(family):
    return [(f"{family}_{n}.safetensors", strength) for n, strength in enumerate(STRENGTHS)]


def start(base, flags=(), families=FAMILIES, install=install_pack, launcher=None):
    """It runs on the CPU, unless there is a `launcher` for the GPU."""
    models = base / "models" / "diffusion_models"
    for family in families:
        weights, loras = sample_files(family)
        half = {name: tensor.bfloat16() for name, tensor in weights.items()}
        for name, tensors in ((family, weights), (f"{family}_bf16", half)):
            samples.write_shards(models / name, tensors, 3)
            files.save(models / f"{name}.safetensors", tensors)
        files.save(
            models / f"{family}_merged.safetensors", {k: t.float() for k, t in answers.merged(weights, *loras).items()}
        )
        for (name, _), (tensors, _) in zip(rows(family), loras, strict=True):
            files.save(base / "models" / "loras" / name, tensors)
    (base / "custom_nodes").mkdir(parents=True, exist_ok=True)
    install(base)
    inputs = (ROOT / "scripts" / name for name in ("blank_inputs.py", "demo_inputs.py"))
    for helper in (*inputs, Path(__file__).with_name("probe_nodes.py")):
        shutil.copy(helper, base / "custom_nodes")
    return Server(comfyui_dir(), base, [*["--cpu"] * (launcher is None), *flags], launcher=launcher or ())


def unet(name):
    return "UNETLoader", {"unet_name": name, "weight_dtype": "default"}


def stock_lora(name, strength):
    return "LoraLoaderModelOnly", {"lora_name": name, "strength_model": strength}


def four_nodes(family):
    return [graphs.load(family), graphs.stack(rows(family)), graphs.fp8(), graphs.offload(resident_blocks=1)]


def latent_of(server, history):
    return load_file(server.base / "output" / history["outputs"]["latent"]["latents"][0]["filename"])["latent_tensor"]


def latent(server, *steps, **options):
    return latent_of(server, server.run(graphs.sampled(*steps, **options)))


def saved(server, name, *steps):
    """The tensors that stock's ModelSave writes after these steps; UNETLoader can open them as `name`."""
    server.run(graphs.chain(*steps, ("ModelSave", {"filename_prefix": f"diffusion_models/{name}"})))
    path = server.base / "output" / "diffusion_models" / f"{name}_00001_.safetensors"
    tensors = {key.split(".", 2)[2]: tensor for key, tensor in load_file(path).items()}
    return path.name, tensors
