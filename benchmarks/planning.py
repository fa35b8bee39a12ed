"""Planning from headers: full-size Flux, and ten times its blocks."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

import samples
from harness import Row, fresh, import_pack, timed


def _hollow(path: Path, shapes: samples.Shapes) -> str:
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    body = json.dumps(header).encode()
    body += b" " * (-len(body) % 8)
    path.write_bytes(len(body).to_bytes(8, "little") + body)
    os.truncate(path, 8 + len(body) + end)
    return str(path)


def write(folder: str, times: int) -> list[str]:
    """Flux in ComfyUI's names and a kohya LoRA for it, as files of zeros that take no disk."""
    size = {"hidden_size": 3072, "num_heads": 24, "context_in_dim": 4096}
    shapes = samples.shapes_of("flux", **size, depth=19 * times, depth_single_blocks=38 * times)
    lora: dict[str, tuple[int, ...]] = {}
    for module in samples.block_linears(shapes):
        (rows, columns), stem = shapes[f"{module}.weight"], "lora_unet_" + module.replace(".", "_")
        lora |= {f"{stem}.lora_up.weight": (rows, 16), f"{stem}.lora_down.weight": (16, columns), f"{stem}.alpha": ()}
    return [_hollow(Path(folder, f"flux{times}{kind}.safetensors"), s) for kind, s in (("", shapes), ("-lora", lora))]


def inspect(model: str, lora: str) -> float:
    import_pack()
    import_module("weightlift.loaders.inspection")
    main = import_module("weightlift.__main__").main
    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        return timed(lambda: main(["inspect", model, "--lora", lora]))


def rows(folder: Path) -> Iterator[Row]:
    seconds = []
    for times in (1, 10):
        paths = fresh(write, str(folder), times)
        seconds.append(min(fresh(inspect, *paths) for _ in range(3)))
        for path in paths:
            os.unlink(path)
    yield Row("`inspect` of Flux with a LoRA, after imports", seconds[0], 1.0, "s", "the limit", within=1)
    yield Row("The same with 10x the tensors", seconds[1], seconds[0], "s", "Flux", within=12)
