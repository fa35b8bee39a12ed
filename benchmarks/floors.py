"""What merging three LoRAs to FP8 cannot do without, with none of our code in the time."""

import mmap
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import models
import numpy as np
import samples
import torch
from environment import import_pack
from harness import settle, timed, warm
from safetensors.torch import load_file

_SHARE = 5  # one layer in so many is timed

FLOOR = ("product", "cast", "read")


@torch.inference_mode()
def steps(folder: str, name: str) -> dict[str, float]:
    """Each step alone, into reused buffers, by the fastest of several ways."""
    shapes = samples.shapes_of("wan-1.3b")
    counts = Counter(shapes[f"{module}.weight"] for module in samples.block_linears(shapes))
    rank, totals = models.RANK * len(models.STRENGTHS), defaultdict[tuple[str, str], float](float)
    for (rows, columns), count in counts.items():
        up, down, wide = torch.randn(rows, rank), torch.randn(rank, columns), torch.randn(rows, columns)
        stored, narrow, band = wide.bfloat16(), wide.to(torch.float8_e4m3fn), 256
        ways: dict[tuple[str, str], list[Callable[[], object]]] = {
            ("product", "whole"): [partial(torch.mm, up, down, out=wide)],
            ("product", "bands"): [partial(torch.mm, part, down, out=wide[: len(part)]) for part in up.split(band)],
            ("cast", "whole"): [partial(narrow.copy_, wide)],
            ("cast", "bands"): [partial(part.copy_, wide[: len(part)]) for part in narrow.split(band)],
            ("widen", "bands"): [partial(wide[: len(part)].copy_, part) for part in stored.split(band)],
            ("peak", "bands"): [wide[: len(part)].aminmax for part in stored.split(band)],
            ("product", "numpy"): [partial(np.matmul, up.numpy(), down.numpy(), out=wide.numpy())],
        }
        for way, calls in ways.items():
            totals[way] += _SHARE * sum(timed(call) for call in calls * (count // _SHARE))

    warm(models.shards(folder, name))

    def read() -> None:
        buffer = bytearray(1 << 20)
        for path in models.shards(folder, name):
            with path.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    seconds = {"read": timed(read)}
    for (step, _), total in totals.items():
        seconds[step] = min(total, seconds.get(step, total))
    settle(4)
    sizes, kept = [rows * columns for rows, columns in counts.elements()], list[object]()
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return seconds | {"memory": timed(lambda: kept.extend(pool.map(_touched, sizes)))}


def _touched(nbytes: int) -> object:
    if hasattr(mmap, "MAP_POPULATE"):
        return mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    return np.ones(nbytes, np.uint8)


def write_finished(folder: str, name: str) -> str:
    import_pack()
    import weightlift

    if not (path := Path(folder, f"finished-{name}.safetensors")).exists():
        weightlift.bake(weightlift.Recipe(Path(folder, name), format="fp8_e4m3fn"), path)
    return path.name


@torch.inference_mode()
def host_load(folder: str, file: str) -> float:
    """Stock's loader on a file that is FP8 already: what any MODEL costs, with nothing to merge or round."""
    host = models.Host(folder)
    warm([Path(folder, file)])
    settle(4)
    return timed(lambda: host.ready(host.stock.UNETLoader().load_unet(file, "default")[0]))


@torch.inference_mode()
def bare_loop(folder: str, name: str) -> float:
    """The least that gives the result in plain torch: each weight read, widened, merged, scaled and cast."""
    paths, shapes = models.shards(folder, name), samples.shapes_of("wan-1.3b")
    modules = samples.block_linears(shapes)
    sizes, rank = {shapes[f"{module}.weight"] for module in modules}, models.RANK * len(models.STRENGTHS)
    buffers = {size: (torch.randn(size[0], rank), torch.randn(rank, size[1]), torch.randn(size)) for size in sizes}
    warm(paths)
    settle(4)

    def run() -> list[torch.Tensor]:
        weights, results = {name: view for path in paths for name, view in load_file(path).items()}, []
        for weight in (weights[f"{module}.weight"] for module in modules):
            up, down, wide = buffers[tuple(weight.shape)]
            low, high = wide.copy_(weight).addmm_(up, down).aminmax()
            results.append(wide.mul_(448 / max(-float(low), float(high))).to(torch.float8_e4m3fn))
        return results

    kept = []
    return timed(lambda: kept.append(run()))
