"""How wrong a LoRA's effect on the latent is on a quantized model, with our stack and with stock's loader."""

import importlib
import json
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import models
import samples
import torch
from harness import Row, fresh
from safetensors.torch import save_file

_SEEDS, _RANK, _SHARE = 5, 16, 0.1
_ROTATED = {"convrot": True, "convrot_groupsize": 256}
# ComfyUI's layout, its options, and the marker of a published file.
_FORMATS: dict[str, tuple[str, dict[str, Any], dict[str, Any]]] = {
    "int8 convrot": (
        "TensorWiseINT8Layout",
        {"per_channel": True, **_ROTATED},
        {"format": "int8_tensorwise", **_ROTATED},
    ),
    "FP8": ("TensorCoreFP8E4M3Layout", {"scale": "recalculate"}, {"format": "float8_e4m3fn"}),
    "nvfp4": ("TensorCoreNVFP4Layout", {"scale": "recalculate"}, {"format": "nvfp4"}),
}


def _quantized(weights: dict[str, torch.Tensor], modules: list[str], format: str) -> dict[str, torch.Tensor]:
    """As ComfyUI's own quantizer writes it."""
    (layout, options, marker), tensors = _FORMATS[format], dict(weights)
    quantize = importlib.import_module("comfy.quant_ops").QuantizedTensor.from_float
    for module in modules:
        tensors |= quantize(weights[f"{module}.weight"], layout, **options).state_dict(f"{module}.weight")
        tensors[f"{module}.comfy_quant"] = torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)
    return tensors


@torch.inference_mode()
def errors(folder: str, seed: int) -> dict[str, list[float]]:
    """For each format, ours, stock's and our sidecars', in percent of the LoRA's effect on the fp32 model."""
    host, shapes = models.Host(folder), samples.shapes_of("wan-256-deep")
    weights, modules = samples.random_weights(shapes, seed=seed), samples.block_linears(shapes)
    save_file(samples.random_lora(shapes, modules, _RANK, seed, None, _SHARE), Path(folder, "effect-lora.safetensors"))

    def by_stock(name: str) -> torch.Tensor:
        model = host.stock.UNETLoader().load_unet(name, "default")[0]
        patched = host.stock.LoraLoaderModelOnly().load_lora_model_only(model, "effect-lora.safetensors", 1.0)[0]
        before = host.step(model, 8, 2)
        return host.step(patched, 8, 2) - before

    def by_us(name: str, mode: str = "auto") -> torch.Tensor:
        model = host.ours.LoadShardedCheckpoint.execute(name).args[0]
        rows = {"loras": "1", "lora_1": "effect-lora.safetensors", "strength_1": 1.0}
        patched = host.ours.ApplyLoraStack.execute(model, loras=rows, mode=mode).args[0]
        return host.step(patched, 8, 2) - host.step(model, 8, 2)

    save_file(weights, Path(folder, "effect.safetensors"))
    expected, found = by_stock("effect.safetensors"), {}
    for format in _FORMATS:
        name = f"effect {format}.safetensors"
        save_file({key: t.contiguous() for key, t in _quantized(weights, modules, format).items()}, Path(folder, name))
        effects = by_us(name), by_stock(name), by_us(name, "runtime")
        found[format] = [100 * float((effect - expected).norm() / expected.norm()) for effect in effects]
    return found


def rows(folder: Path) -> Iterator[Row]:
    runs = [fresh(errors, str(folder), seed) for seed in range(_SEEDS)]
    for format in _FORMATS:
        print(format, [[round(error, 1) for error in run[format]] for run in runs])
        ours, theirs, sidecars = (median(run[format][side] for run in runs) for side in range(3))
        is_merged = format.startswith("int8")
        yield Row(f"Error in a LoRA's effect on {format}", ours, theirs, "%", "stock", within=1.05 if is_merged else 1)
        if is_merged:
            yield Row("The same in `runtime` mode", sidecars, theirs, "%", "stock", within=1)
