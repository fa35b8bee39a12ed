"""Reading a set into RAM, against the other readers that are installed."""

import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import models
from environment import import_pack
from harness import Row, evict, fresh, settle, timed, warm

_REPEATS = 3
_READERS = {
    "weightlift": "torch",
    "safetensors": "safetensors.torch",
    "safetensors, pread": "safetensors.torch",
    "fastsafetensors": "fastsafetensors",
    "Run:ai streamer": "runai_model_streamer",
}


def _read(reader: str, library: Any, paths: list[str]) -> object:
    if reader == "weightlift":
        return import_pack().Checkpoint(paths[0]).read_all()
    if reader == "safetensors":  # its tensors are views of the file until they are copied
        return [tensor.clone() for path in paths for tensor in library.load_file(path).values()]
    if reader == "safetensors, pread":
        return [library.load_file(path, backend="pread") for path in paths]
    if reader == "fastsafetensors":
        loader = library.SafeTensorsFileLoader(None, "cpu", nogds=True)
        loader.add_filenames({0: paths})
        buffers = loader.copy_files_to_device()
        return buffers, [buffers.get_tensor(name) for name in loader.get_keys()]
    with library.SafetensorsStreamer() as streamer:
        streamer.stream_files(paths)
        return [tensor.clone() for _, tensor in streamer.get_tensors()]  # it reuses its buffer


def seconds(reader: str, paths: list[str], cold: bool) -> float:
    library, kept = importlib.import_module(_READERS[reader]), []
    import_pack().Checkpoint(paths[0])
    (evict if cold else warm)(list(map(Path, paths)))
    settle(4)
    return timed(lambda: kept.append(_read(reader, library, paths)))


def rows(folder: Path) -> Iterator[Row]:
    paths = list(map(str, models.shards(folder, models.wan(folder))))
    for cold in (False, True):
        best: dict[str, float] = {}
        for reader in [name for name, module in _READERS.items() if importlib.util.find_spec(module)] * _REPEATS:
            try:
                best[reader] = min(fresh(seconds, reader, paths, cold), best.get(reader, float("inf")))
            except RuntimeError as error:
                print(f"{reader} does not run here: {str(error).strip().splitlines()[-1]}")
        print("cold:" if cold else "warm:", ", ".join(f"{reader} {value:.2f} s" for reader, value in best.items()))
        ours, peer = best.pop("weightlift"), min(best, key=best.__getitem__)
        yield Row(f"Reading a set into RAM, {'cold' if cold else 'warm'}", ours, best[peer], "s", peer, within=1)
