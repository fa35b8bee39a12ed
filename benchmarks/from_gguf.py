"""GGUF as a source: the conversion against a bare loop, a cached start, and a step's counts on the simulated GPU."""

import importlib
import math
import os
import shutil
import sys
from collections.abc import Iterator
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from statistics import median
from typing import Any

import formats
import gguf
import gguf_samples
import models
import samples
import torch
from environment import ROOT, import_pack
from harness import Row, fresh, measured, settle, timed, warm
from in_process import as_node
from safetensors.torch import save_file

_BLOCKS, _TURNS = 10, 3
_SIMULATOR = (str(ROOT / "tests" / "support" / "simulated_gpu"),)
_THEIR_PACK = "WEIGHTLIFT_TEST_GGUF_PACK"


def write(path: str, architecture: str, blocks: int, kind: str) -> None:
    weights = samples.random_weights(samples.shapes_of(architecture, num_layers=blocks), torch.bfloat16)
    gguf_samples.write(Path(path), weights, lambda name: kind if "blocks." in name else "BF16", "gguf-py")


def _prepare(source: str) -> Path:
    importlib.import_module("comfy_kitchen")
    warm([Path(source)])
    settle(2)
    (out := Path(source).with_suffix(".safetensors")).unlink(missing_ok=True)
    return out


def ours(source: str, memory: bool = False) -> dict[str, float]:
    bake, out = import_pack().bake, _prepare(source)
    with measured(memory) as result:
        bake(source, out, device="cpu")
    return result


def bare_loop(source: str) -> float:
    out = _prepare(source)

    def loop() -> None:
        tensors: dict[str, torch.Tensor] = {}
        for stored in gguf.GGUFReader(source).tensors:
            if gguf.GGML_QUANT_SIZES[stored.tensor_type][0] > 1:
                decoded = torch.from_numpy(gguf.dequantize(stored.data, stored.tensor_type))
                tensors |= formats.by_library(decoded, "int8_convrot").state_dict(stored.name)
            else:
                tensors[stored.name] = torch.tensor(stored.data)
        save_file(tensors, out)

    return timed(loop)


def start(folder: str, name: str) -> float:
    host = models.Host(folder)
    host.load(f"{name}.warm.safetensors")  # the imports
    return timed(lambda: host.load(name))


def _their_loader(folder: str) -> Any:
    spec = spec_from_file_location("their_pack", Path(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = pack = module_from_spec(spec)
    spec.loader.exec_module(pack)
    return pack.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]()


def step_counts(folder: str, name: str) -> dict[str, list[dict[str, int]]]:
    """With no LoRA and with three: the GGUF through our nodes, its baked file likewise, and through ComfyUI-GGUF's."""
    host, card = models.Host(folder, "dynamic"), importlib.import_module("support.simulated_gpu").card
    management, shapes = host.stock.comfy.model_management, samples.shapes_of("wan-256-deep")
    for seed, (file, _) in enumerate(models.loras(name)):
        lora = samples.random_lora(shapes, samples.block_linears(shapes), 8, seed)
        save_file({key: tensor.bfloat16() for key, tensor in lora.items()}, Path(folder, file))
    import_pack().bake(Path(folder, f"{name}.gguf"), Path(folder, f"{name}.safetensors"), overwrite=True)

    def theirs(with_loras: bool) -> Any:
        model = _their_loader(os.environ[_THEIR_PACK]).load_unet(f"{name}.gguf")[0]
        for file, strength in models.loras(name) if with_loras else ():
            model = host.stock.LoraLoaderModelOnly().load_lora_model_only(model, file, strength)[0]
        return model

    def counted(make: Any, with_loras: bool) -> dict[str, int]:
        totals = []
        for steps in (2, 2, 3):  # the first uploads tables that stay, and the others differ by one step
            with as_node():
                model = make(with_loras)
                management.unload_all_models()
                card.take_counts()
                host.step(model, 8, steps)
                totals.append(card.take_counts())
                management.unload_all_models()
        return {kind: totals[2].of(kind) - totals[1].of(kind) for kind in ("kernel", "up", "wait")}

    def by_us(ending: str) -> Any:
        return lambda with_loras: host.load(name, with_loras, ending)

    routes = {"ours": by_us(".gguf"), "native": by_us(".safetensors")}
    routes |= {"theirs": theirs} if _THEIR_PACK in os.environ else {}
    return {route: [counted(make, with_loras) for with_loras in (False, True)] for route, make in routes.items()}


def conversion_rows(folder: Path, kind: str) -> Iterator[Row]:
    path = str(folder / f"wan-{kind}.gguf")
    fresh(write, path, "wan-1.3b", _BLOCKS, kind)
    turns = [(fresh(ours, path)["seconds"], fresh(bare_loop, path)) for _ in range(_TURNS)]
    baking, loop = map(median, zip(*turns, strict=True))
    yield Row(f"{kind} to int8_convrot", baking, loop, "s", "a bare loop over gguf and comfy-kitchen", within=1.25)
    largest = 4 * max(map(math.prod, samples.shapes_of("wan-1.3b", num_layers=1).values())) / 1e9
    peak = fresh(ours, path, True)["resident"]
    yield Row("Its peak resident memory", peak, 3 * largest, "GB", "3x the largest tensor in fp32", within=1)


def rows(folder: Path) -> Iterator[Row]:
    for kind in ("Q8_0", "Q4_K"):
        yield from conversion_rows(folder, kind)
    save_file(samples.random_weights(samples.shapes_of("wan")), folder / "wan-Q4_K.gguf.warm.safetensors")
    shutil.rmtree(folder / "cache", ignore_errors=True)
    first, again = (fresh(start, str(folder), "wan-Q4_K.gguf") for _ in range(2))
    yield Row("Loading it after a restart", again, first, "s", "the first time")
    fresh(write, str(folder / "small.gguf"), "wan-256-deep", 6, "Q8_0")
    found = fresh(step_counts, str(folder), "small", launcher=_SIMULATOR)
    for peer, title in (("native", "a native file"), ("theirs", "ComfyUI-GGUF")):
        for own, other, loras in zip(found["ours"], found.get(peer, ()), ("no LoRA", "three LoRAs"), strict=False):
            for kind, unit in (("kernel", "kernels"), ("up", "bytes"), ("wait", "waits")):
                limit = 1 if peer == "native" else None
                yield Row(f"A step's {unit}, {loras}", own[kind], other[kind], unit, title, within=limit)
