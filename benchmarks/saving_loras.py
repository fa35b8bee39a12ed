"""Three rank-64 LoRAs in Wan 14B's shapes to one of rank 64, beside stock's extraction; and a folder's listing."""

import importlib
import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import models
import samples
import torch
from environment import ROOT, import_pack
from harness import Row, fresh, measured, timed, warm
from in_process import as_node
from safetensors.torch import load_file, save_file

_RANK, _FILES = 64, 1000
_PART = "blocks.0."  # stock takes a full SVD of each layer, so it gets one block


def _write_hollow(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    body = json.dumps(header).encode()
    path.write_bytes(len(body).to_bytes(8, "little") + body)
    samples.append_zeros(path, end)


def write(folder: str) -> None:
    """A LoRA's ranks fall off in size, as a trained one's do."""
    shapes = samples.shapes_of("wan-14b")
    _write_hollow(Path(folder, "14b.safetensors"), shapes)
    one_block = samples.shapes_of("wan-14b", num_layers=1)
    save_file(samples.random_weights(one_block, torch.bfloat16), Path(folder, "block.safetensors"))
    for seed in range(len(models.STRENGTHS)):
        lora = samples.random_lora(shapes, samples.block_linears(shapes), _RANK, seed)
        falling = torch.arange(1, _RANK + 1) ** -0.5
        lora = {name: (t * falling if "lora_B" in name else t).bfloat16() for name, t in lora.items()}
        save_file(lora, Path(folder, models.loras("14b")[seed][0]))
        save_file({n: t for n, t in lora.items() if f".{_PART}" in n}, Path(folder, models.loras("block")[seed][0]))
    Path(folder, "many").mkdir(exist_ok=True)
    for number in range(_FILES):
        sizes = {name: tuple(side + number % 7 * (side == _RANK) for side in t.shape) for name, t in lora.items()}
        _write_hollow(Path(folder, "many", f"{number}.safetensors"), sizes)


def _rows(folder: str, name: str) -> list[tuple[Path, float]]:
    return [(Path(folder, file), strength) for file, strength in models.loras(name)]


def ours(folder: str, name: str) -> dict[str, float]:
    merge_loras, rows = import_pack().merge_loras, _rows(folder, name)
    warm([path for path, _ in rows])
    with measured() as result:
        merge_loras(
            Path(folder, f"{name}.safetensors"), rows, Path(folder, "ours.safetensors"), max_rank=_RANK, overwrite=True
        )
    return result | {"inputs": sum(os.path.getsize(path) for path, _ in rows) / 1e9}


def stock(folder: str) -> float:
    """What Extract and Save Lora runs, after Load LoRA and Model Subtract."""
    host = models.Host(folder)
    extract, merging = (
        importlib.import_module(f"comfy_extras.nodes_{own}") for own in ("lora_extract", "model_merging")
    )
    with as_node():
        (base,) = host.stock.UNETLoader().load_unet("block.safetensors", "default")
        (difference,) = merging.ModelSubtract().merge(host.load_by_stock("block", "default"), base, 1.0)
        host.ready(difference)
        prefix, found = f"diffusion_model.{_PART}", dict[str, torch.Tensor]()
        seconds = timed(
            lambda: extract.calc_lora_model(difference, _RANK, prefix, prefix, found, extract.LORAType.STANDARD)
        )
    save_file(found, Path(folder, "stock.safetensors"))
    return seconds


def errors(folder: str) -> list[float]:
    """Ours and stock's on that block, in percent of the change."""
    loras, squares = [(load_file(path), strength) for path, strength in _rows(folder, "block")], torch.zeros(3)
    files = [
        (load_file(Path(folder, "ours.safetensors")), "B", "A"),
        (load_file(Path(folder, "stock.safetensors")), "up", "down"),
    ]
    for stem in (name.removesuffix("A.weight") for name in loras[0][0] if "lora_A" in name):
        exact = torch.stack(
            [s * own[f"{stem}B.weight"].float() @ own[f"{stem}A.weight"].float() for own, s in loras]
        ).sum(0)
        found = (own[f"{stem}{up}.weight"].float() @ own[f"{stem}{down}.weight"].float() for own, up, down in files)
        squares += torch.stack([*((own - exact).norm() for own in found), exact.norm()]).square()
    return [100 * float(own / squares[2]) ** 0.5 for own in squares[:2]]


def rows(folder: Path) -> Iterator[Row]:
    (folder := folder / "saving_loras").mkdir(exist_ok=True)
    fresh(write, str(folder))
    whole, part, theirs = fresh(ours, str(folder), "14b"), fresh(ours, str(folder), "block"), fresh(stock, str(folder))
    yield Row("Three LoRAs to rank 64, one block", part["seconds"], theirs, "s", "stock", faster_by=20)
    yield Row("The same for all 40 blocks", whole["seconds"], theirs, "s", "stock on one")
    yield Row("Its peak resident memory", whole["resident"], whole["inputs"] + 1, "GB", "the LoRAs + 1 GB", within=1)
    error, their_error = fresh(errors, str(folder))
    yield Row("The error in the change", error, their_error, "%", "stock", within=1)
    listing, one = (
        timed(lambda own=own: subprocess.run([sys.executable, ROOT, "inspect", own], check=True, capture_output=True))  # type: ignore[misc]
        for own in (folder / "many", folder / "many" / "0.safetensors")
    )
    yield Row(f"`inspect` of {_FILES:,} such LoRAs", listing, one, "s", "one")
