"""Random weights in Wan's shapes, written once, and a ComfyUI in this process that can find them."""

import importlib
import os
from pathlib import Path
from typing import Any

import harness
import samples
import torch
from environment import import_pack
from in_process import import_comfyui
from safetensors.torch import save_file

RANK = 32
ALPHA = 16.0
FP8_GB = 2  # what a route to FP8 takes, rounded up
STRENGTHS = (1.0, 0.8, 0.6)


def write(folder: str, architecture: str, blocks: int, single_file: bool = False) -> str:
    """Shards in bf16, and three LoRAs on every linear layer of the blocks. Every block has the same values."""
    name, shapes = f"{architecture}-{blocks}", samples.shapes_of(architecture, num_layers=blocks)
    if not Path(folder, f"{name}-lora2.safetensors").exists():
        drawn = samples.random_weights(samples.shapes_of(architecture, num_layers=1), torch.bfloat16)
        source = {
            key: ".".join(["blocks", "0", *key.split(".")[2:]]) if key.startswith("blocks.") else key for key in shapes
        }
        total = max(3, sum(drawn[key].nbytes for key in source.values()) // 3_000_000_000)
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for number in range(total):
            keys = [key for i, key in enumerate(shapes) if i * total // len(shapes) == number]
            save_file(
                {key: drawn[source[key]].clone() for key in keys},
                Path(folder, name, samples.shard_name(number + 1, total)),
            )
        if single_file:
            save_file({key: drawn[source[key]].clone() for key in shapes}, Path(folder, f"{name}.safetensors"))
        for seed in range(len(STRENGTHS)):
            lora = samples.random_lora(shapes, samples.block_linears(shapes), RANK, seed, ALPHA, 0.03)
            save_file({key: t.bfloat16() for key, t in lora.items()}, Path(folder, f"{name}-lora{seed}.safetensors"))
    return name


def wan(folder: Path, blocks: int = 30) -> str:
    name: str = harness.fresh(write, str(folder), "wan-1.3b", blocks, blocks == 30)
    return name


def shards(folder: Path | str, name: str) -> list[Path]:
    return sorted(Path(folder, name).glob("*.safetensors"))


def loras(name: str) -> list[tuple[str, float]]:
    return [(f"{name}-lora{number}.safetensors", strength) for number, strength in enumerate(STRENGTHS)]


class Host:
    """Our nodes and stock's, called as the queue would call them: on the CPU, or on the GPU in a `vram` mode."""

    def __init__(self, folder: str, vram: str | None = None) -> None:
        import_comfyui(vram)
        import_pack()
        os.environ["WEIGHTLIFT_CACHE_DIR"] = str(Path(folder, "cache"))
        for kind in ("diffusion_models", "loras"):
            importlib.import_module("folder_paths").add_model_folder_path(kind, folder, True)
        self.stock = importlib.import_module("nodes")
        self.ours = importlib.import_module("weightlift.nodes.extension")

    def load(self, name: str, with_loras: bool = False, ending: str = "") -> Any:
        model = self.ours.LoadShardedCheckpoint.execute(name + ending).args[0]
        rows: dict[str, object] = {"loras": str(len(STRENGTHS))}
        for number, (file, strength) in enumerate(loras(name), 1):
            rows |= {f"lora_{number}": file, f"strength_{number}": strength}
        return self.ours.ApplyLoraStack.execute(model, loras=rows).args[0] if with_loras else model

    def load_by_stock(self, name: str, weight_dtype: str) -> Any:
        model = self.stock.UNETLoader().load_unet(f"{name}.safetensors", weight_dtype)[0]
        for file, strength in loras(name):
            model = self.stock.LoraLoaderModelOnly().load_lora_model_only(model, file, strength)[0]
        return model

    def ready(self, model: Any) -> None:
        """Every pending patch merged, as before the first step."""
        self.stock.comfy.model_management.load_models_gpu([model])

    def step(self, model: Any, side: int, steps: int = 1) -> torch.Tensor:
        """Sampler steps on two frames of `side` by `side` latent pixels."""
        from blank_inputs import BlankInputs

        text, latent = BlankInputs().make(model, side)
        (result,) = self.stock.common_ksampler(model, 1, steps, 1.0, "euler", "simple", text, text, latent)
        return torch.as_tensor(result["samples"])
