"""Loading across two ranks on loopback, with gloo."""

import socket
from collections.abc import Callable, Iterator
from importlib import import_module
from pathlib import Path

import models
import psutil
import torch
import torch.distributed as dist
from environment import import_pack
from harness import Row, fresh, timed, warm

_RANKS, _REPEATS, _BLOCKS = 2, 5, 10


def on_ranks(source: str) -> dict[str, float] | None:
    from torch.distributed import checkpoint as dcp
    from torch.distributed.device_mesh import init_device_mesh

    dist.init_process_group("gloo")
    pack, first, mesh = import_pack(), dist.get_rank() == 0, init_device_mesh("cpu", (_RANKS,))
    stored, dtensor = pack.Checkpoint(source), import_module("torch.distributed.tensor")
    specs = {name: stored.spec(name) for name in stored}
    load_file = import_module("safetensors.torch").load_file

    def per_tensor() -> object:
        loaded = {name: t.clone() for path in stored.files for name, t in load_file(path).items()} if first else {}
        tensors = [loaded[name] if first else spec.empty() for name, spec in specs.items()]
        for tensor in tensors:
            dist.broadcast(tensor, 0)
        return tensors

    def torch_reader() -> object:
        state = {
            n: dtensor.empty(s.shape, dtype=s.dtype, device_mesh=mesh, placements=[dtensor.Shard(0)])
            for n, s in specs.items()
        }
        import_module("torch.distributed.checkpoint").load(state, storage_reader=dcp.HuggingFaceStorageReader(source))  # type: ignore[attr-defined]
        return state

    flat = torch.ones(stored.nbytes if first else 0, dtype=torch.uint8)

    def one_buffer() -> object:
        buffer = flat if first else torch.empty(stored.nbytes, dtype=torch.uint8)
        dist.broadcast(buffer, 0)
        return buffer

    ways: dict[str, Callable[[], object]] = {
        "broadcast": lambda: pack.load_broadcast(source if first else None),
        "per tensor": per_tensor,
        "flat": one_buffer,
        "sharded": lambda: pack.load_sharded(source, mesh),
        "torch": torch_reader,
    }
    best: dict[str, float] = {}
    for name in list(ways) * _REPEATS:
        kept = []
        dist.barrier()
        best[name] = min(timed(lambda: (kept.append(ways[name]()), dist.barrier())), best.get(name, float("inf")))  # type: ignore[func-returns-value]  # noqa: B023
    before = psutil.Process().io_counters().read_chars
    ways["sharded"]()
    read = torch.tensor(float(psutil.Process().io_counters().read_chars - before))
    dist.all_reduce(read, dist.ReduceOp.MAX)
    dist.destroy_process_group()
    return best | {"read": float(read) / 1e9, "size": stored.nbytes / 1e9} if first else None


def rows(folder: Path) -> Iterator[Row]:
    name = models.wan(folder, _BLOCKS)
    warm(models.shards(folder, name))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = (
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={_RANKS}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    )
    found = fresh(on_ranks, str(folder / name), launcher=torchrun)
    yield Row(
        "Sharded load: the most that a rank reads",
        found["read"],
        found["size"] / _RANKS,
        "GB",
        "1/N of the set",
        within=1.1,
    )
    yield Row("Sharded load", found["sharded"], found["torch"], "s", "torch.distributed.checkpoint", within=1)
    yield Row(
        "Broadcast load",
        found["broadcast"],
        found["per tensor"],
        "s",
        "load, then one broadcast per tensor",
        faster_by=1.5,
    )
    yield Row(
        "The same, against the wire",
        found["broadcast"],
        found["flat"],
        "s",
        "one flat buffer, already in RAM",
        within=1.1,
    )
