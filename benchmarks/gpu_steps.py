"""On a GPU: a sampler's step of Wan 14B in 8 bits with a LoRA, beside stock's, on the whole card and on 8 GB of it."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import models
import samples
import torch
from blank_inputs import BlankInputs
from environment import import_pack
from harness import Row, fresh
from in_process import as_node
from safetensors.torch import save_file

_FORMATS = ("int8_convrot", "fp8_e4m3fn")
_RANK = 128  # 1.2 GB, as a turbo LoRA
_SIDE = 96  # 4,608 tokens
_STEPS = 6
_SMALL_CARD_GB = 8
_ROUTES = {
    "stack": "Apply LoRA Stack",
    "runtime": "in `runtime` mode",
    "offload": "then Block Offload Loader",
    "ring": "with `budget_gb`",
}
_CASES = [
    ("dynamic", None, "int8_convrot", ["stack", "runtime"]),
    ("dynamic", None, "fp8_e4m3fn", ["stack"]),
    *((vram, _SMALL_CARD_GB, format, ["stack", "offload", "ring"]) for vram in ("dynamic",) for format in _FORMATS),
    ("classic", _SMALL_CARD_GB, "int8_convrot", ["stack", "offload", "ring"]),
]


def write(folder: str, architecture: str) -> None:
    """A file in each format, and a LoRA on every linear layer of the blocks. Every block has the same values."""
    shapes, blocks = samples.shapes_of(architecture, num_layers=1), samples.CONFIGS[architecture]["num_layers"]
    weights = samples.random_weights(shapes, torch.bfloat16)

    def save(name: str, one: dict[str, torch.Tensor]) -> None:
        every = {key.replace("blocks.0.", f"blocks.{n}."): t for key, t in one.items() for n in range(blocks)}
        save_file({key: tensor.clone() for key, tensor in every.items()}, Path(folder, f"{name}.safetensors"))

    for format in _FORMATS:
        save(format, dict(import_pack().Recipe(weights, format=format, fast_matmul=True).stream()))
    lora = samples.random_lora(shapes, samples.block_linears(shapes), _RANK, 0, None, 0.05)
    save("lora", {key: tensor.bfloat16() for key, tensor in lora.items()})


def _sampled(model: Any, side: int) -> tuple[torch.Tensor, float, float]:
    """The latent, the seconds to the end of the first step, and those of a later one."""
    sample, ends = import_module("comfy.sample"), [time.perf_counter()]

    def note(*_: object) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    with as_node():
        text, latent = BlankInputs().make(model, side)
        noise = sample.prepare_noise(latent["samples"], 1)
        arguments = (model, noise, _STEPS, 1.0, "euler", "simple", text, text, latent["samples"])
        found = sample.sample(*arguments, callback=note, disable_pbar=True, seed=1).cpu()
        import_module("comfy.model_management").unload_all_models()
    return found, ends[1] - ends[0], statistics.median(b - a for a, b in pairwise(ends[2:]))


def steps(folder: str, vram: str, format: str, routes: list[str], side: int, budget_gb: float) -> dict[str, Any]:
    """For stock and each route: the seconds to the first step's end, a step's seconds, and the LoRA's effect."""
    host, file, lora = models.Host(folder, vram), f"{format}.safetensors", "lora.safetensors"

    def by_stock() -> Any:
        return host.stock.UNETLoader().load_unet(file, "default")[0]

    def stacked(mode: str = "auto") -> Any:
        model, rows = host.ours.LoadShardedCheckpoint.execute(file).args[0], {"lora_1": lora, "strength_1": 1.0}
        return host.ours.ApplyLoraStack.execute(model, loras={"loras": "1", **rows}, mode=mode).args[0]

    makers: dict[str, Callable[[], Any]] = {
        "plain": by_stock,
        "stock": lambda: host.stock.LoraLoaderModelOnly().load_lora_model_only(by_stock(), lora, 1.0)[0],
        "stack": stacked,
        "runtime": lambda: stacked("runtime"),
        "offload": lambda: host.ours.BlockOffloadLoader.execute(stacked()).args[0],
        "ring": lambda: host.ours.BlockOffloadLoader.execute(stacked(), budget_gb=budget_gb).args[0],
    }
    results, latents = {}, {}
    for route in ("plain", "stock", *routes):
        started = time.perf_counter()
        with as_node():
            model = makers[route]()
        nodes = time.perf_counter() - started
        latents[route], first, step = _sampled(model, side)
        del model
        effect = float((latents[route] - latents["plain"]).norm() / latents["plain"].norm())
        results[route] = {"nodes": nodes, "first": nodes + first, "step": step, "effect": effect}
    return results


@contextmanager
def card_of(gigabytes: int | None) -> Iterator[None]:
    """Take the rest of the card, as another program would."""
    rest = max(torch.cuda.mem_get_info()[0] - (gigabytes << 30), 0) if gigabytes else 0
    taken = torch.empty(rest, dtype=torch.uint8, device="cuda")
    yield
    del taken
    torch.cuda.empty_cache()


def rows(folder: Path) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("gpu_steps is skipped: it needs a CUDA device")
        return
    if not (folder / "lora.safetensors").exists():
        fresh(write, str(folder), "wan-14b")
    for vram, gigabytes, format, routes in _CASES:
        with card_of(gigabytes):
            found = fresh(steps, str(folder), vram, format, routes, _SIDE, 4.0)
        where = f"{format}, {f'{gigabytes} GB' if gigabytes else 'whole card'}, {vram}"
        for route in routes:
            for kind, what in (("step", "a step"), ("first", "to the first step's end")):
                yield Row(f"{where}, {_ROUTES[route]}: {what}", found[route][kind], found["stock"][kind], "s", "stock")
