"""Three LoRAs, with and without FP8, against stock and against the bare arithmetic."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import models
import numpy as np
import samples
import torch
from harness import Row, fresh, measured, settle, timed, warm
from safetensors.torch import load_file

_REPEATS = 3
_FLOOR_SHARE = 5  # the floor times one layer in so many


@torch.inference_mode()
def ours(folder: str, name: str, fp8: bool) -> dict[str, float]:
    host = models.Host(folder)
    warm([*models.shards(folder, name), *Path(folder).glob(f"{name}-lora*")])
    settle(4)
    with measured() as result:
        model = host.load(name, with_loras=True)
        ticks = host.progress_times()
        model = host.ours.Fp8Optimize.execute(model, storage="ram").args[0] if fp8 else model
        host.ready(model)
    return result | {"model": model.model_size() / 1e9, "pass": ticks[-1] - ticks[0] if fp8 else 0.0}


@torch.inference_mode()
def stock(folder: str, name: str, fp8: bool) -> dict[str, float]:
    host = models.Host(folder)
    host.stock.comfy.cli_args.args.bf16_unet = not fp8  # on a CPU it would otherwise widen the model to fp32
    warm(list(Path(folder).glob(f"{name}*.safetensors")))
    settle(4)
    with measured() as result:
        model = host.stock.UNETLoader().load_unet(f"{name}.safetensors", "fp8_e4m3fn" if fp8 else "default")[0]
        for file, strength in models.loras(name):
            model = host.stock.LoraLoaderModelOnly().load_lora_model_only(model, file, strength)[0]
        host.ready(model)
    return result


@torch.inference_mode()
def floor(folder: str, name: str) -> float:
    """The product, the cast and the read, each alone, into reused buffers, by the fastest of several ways."""
    shapes = samples.shapes_of("wan-1.3b")
    counts = Counter(shapes[f"{module}.weight"] for module in samples.block_linears(shapes))
    rank, totals = models.RANK * len(models.STRENGTHS), defaultdict[tuple[str, str], float](float)
    for (rows, columns), count in counts.items():
        up, down, wide = torch.randn(rows, rank), torch.randn(rank, columns), torch.randn(rows, columns)
        narrow, band = wide.to(torch.float8_e4m3fn), 256
        ways = {
            ("product", "whole"): [partial(torch.mm, up, down, out=wide)],
            ("product", "bands"): [partial(torch.mm, part, down, out=wide[: len(part)]) for part in up.split(band)],
            ("cast", "whole"): [partial(narrow.copy_, wide)],
            ("cast", "bands"): [partial(part.copy_, wide[: len(part)]) for part in narrow.split(band)],
            ("product", "numpy"): [partial(np.matmul, up.numpy(), down.numpy(), out=wide.numpy())],
        }
        for way, calls in ways.items():
            totals[way] += _FLOOR_SHARE * sum(timed(call) for call in calls * (count // _FLOOR_SHARE))

    warm(models.shards(folder, name))

    def read() -> None:
        buffer = bytearray(1 << 20)
        for path in models.shards(folder, name):
            with path.open("rb", buffering=0) as stream:
                while stream.readinto(buffer):
                    pass

    return timed(read) + sum(
        min(s for (step, _), s in totals.items() if step == wanted) for wanted in ("product", "cast")
    )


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


def rows(folder: Path) -> Iterator[Row]:
    name = models.wan(folder)
    where = str(folder), name
    runs, floors, loops, stocks = [], [], [], []
    for number in range(_REPEATS):  # taking turns, so that a slow minute of the machine does not fall on one side
        stocks += [fresh(stock, *where, True)] if number else []
        runs.append(fresh(ours, *where, True))
        floors.append(fresh(floor, *where))
        loops.append(fresh(bare_loop, *where))
    best, theirs = (min(results, key=lambda run: run["seconds"]) for results in (runs, stocks))
    bare, peak = min(floors), max(run["private"] for run in runs)
    yield Row("Three LoRAs to FP8", best["seconds"], theirs["seconds"], "s", "stock", faster_by=8)
    yield Row("The same, against the floor", best["seconds"], bare, "s", "bare product, cast and read", within=1.25)
    yield Row("Its pass alone, against the floor", best["pass"], bare, "s", "bare product, cast and read")
    yield Row("Its pass alone, against a loop", best["pass"], min(loops), "s", "the same steps in plain torch")
    yield Row("Its peak private memory", peak, best["model"], "GB", "the finished model", within=1.25)
    yield Row("The same, against stock's", peak, theirs["private"], "GB", "stock")
    pairs = [[fresh(route, *where, False)["seconds"] for route in (ours, stock)] for _ in range(2)]
    plain, by_stock = map(min, zip(*pairs, strict=True))
    yield Row("Three LoRAs without FP8", plain, by_stock, "s", "stock", faster_by=2)
