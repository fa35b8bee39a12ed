"""`bake` to each rotated or packed format, against a bare loop over comfy-kitchen's quantizer and convert_to_quant."""

import importlib
import importlib.util
import math
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

import models
import torch
from environment import import_pack
from harness import Row, fresh, measured, settle, timed, warm
from safetensors import safe_open
from safetensors.torch import save_file

# The blocks and the turns for each format: on a CPU, the slowest takes a hundred times as long as the fastest.
_RUNS = {"int8_convrot": (30, 3), "nvfp4": (2, 3), "w4a8": (2, 3), "w6a8": (1, 1)}
LAYOUTS: dict[str, tuple[str, dict[str, Any]]] = {
    "int8_convrot": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
    "w4a8": ("AsymW4A8Int8Layout", {}),
    "w6a8": ("AsymW4A8Int8Layout", {"bits": 6}),
}
_CONVERT_TO_QUANT = {"int8_convrot": ["--int8", "--scaling_mode", "row", "--convrot"], "nvfp4": ["--nvfp4"]}


def by_library(weight: torch.Tensor, format: str) -> Any:
    """As with us, a width that the rotation does not divide gets int8 convrot in smaller groups."""
    is_odd = weight.shape[1] % 256 and format != "nvfp4"
    layout, options = LAYOUTS["int8_convrot" if is_odd else format]
    changes = {"convrot_groupsize": 64} if is_odd else {}
    kind = importlib.import_module("comfy_kitchen.tensor").QuantizedTensor
    return kind.from_float(weight.float(), layout, **options, **changes)


def _prepare(source: str) -> Path:
    """Both routes start with their imports done and the file in the page cache."""
    importlib.import_module("comfy_kitchen")
    warm([Path(source)])
    settle(2)
    out = Path(source).with_name("quantized.safetensors")
    out.unlink(missing_ok=True)
    return out


def ours(source: str, format: str, memory: bool = False) -> dict[str, float]:
    pack = import_pack()
    bake, recipe, out = pack.bake, pack.Recipe(source, format=format), _prepare(source)
    with measured(memory) as result:
        bake(recipe, out, device="cpu")
    return result


def bare_loop(source: str, format: str) -> float:
    out = _prepare(source)

    def loop() -> None:
        tensors: dict[str, torch.Tensor] = {}
        with safe_open(source, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is no dict
                tensor = file.get_tensor(name)
                quantized = name.startswith("blocks.") and tensor.ndim == 2
                tensors |= by_library(tensor, format).state_dict(name) if quantized else {name: tensor}
        save_file(tensors, out)

    return timed(loop)


def convert_to_quant(source: str, format: str) -> float:
    """Its plain rounding, on the same layers. Its default, learned rounding, takes far longer."""
    main, out = importlib.import_module("convert_to_quant.cli.main").main, _prepare(source)
    sys.argv[1:] = ["-i", source, "-o", str(out), "--comfy_quant", "--simple", *_CONVERT_TO_QUANT[format]]
    sys.argv += ["--exclude-layers", r"^(?!blocks\.)"]
    with measured(False) as result, suppress(SystemExit):
        main()
    if not out.exists():
        raise RuntimeError("convert_to_quant wrote no file")
    return result["seconds"]


def rows(folder: Path) -> Iterator[Row]:
    for format in LAYOUTS:
        yield from format_rows(folder, format)


def format_rows(folder: Path, format: str) -> Iterator[Row]:
    def source(blocks: int) -> str:
        return str(folder / f"{fresh(models.write, str(folder), 'wan-1.3b', blocks, True)}.safetensors")

    blocks, repeats = _RUNS[format]
    timed_file, small_file = source(blocks), source(min(blocks, 2))
    turns = [(fresh(ours, timed_file, format)["seconds"], fresh(bare_loop, timed_file, format)) for _ in range(repeats)]
    baking, loop = map(median, zip(*turns, strict=True))
    yield Row(f"`bake` to {format}", baking, loop, "s", "a bare loop over comfy-kitchen", within=1.1)
    with safe_open(small_file, "pt") as file:
        largest = 4 * max(math.prod(file.get_slice(name).get_shape()) for name in file.keys()) / 1e9  # noqa: SIM118
    peak = fresh(ours, small_file, format, True)["resident"]
    yield Row("Its peak resident memory", peak, 3 * largest, "GB", "3x the largest tensor in fp32", within=1)
    if format in _CONVERT_TO_QUANT and importlib.util.find_spec("convert_to_quant"):
        baking, theirs = fresh(ours, small_file, format)["seconds"], fresh(convert_to_quant, small_file, format)
        yield Row("Two blocks, against convert_to_quant", baking, theirs, "s", "its `--simple`")
    (folder / "quantized.safetensors").unlink()
