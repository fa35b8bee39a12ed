"""What a LoRA file is, or each in a folder, without its model."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoint import sniff
from ..checkpoint.discover import PIPELINE_FILES
from ..checkpoint.grouping import SAFETENSORS, is_index, is_weights
from ..checkpoint.header import read_shapes
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.windows import long_path
from ..common import WeightliftError, text
from ..lora.summary import Summary, is_lora, summarise

_OF_ONE = (*PIPELINE_FILES, "adapter_config.json")
_TRIED = 9
_NO_LORA = "is not a LoRA."


class Refusal(NamedTuple):
    """For a file in a folder that is no LoRA, or cannot be read."""

    file: str
    error: str

    def as_json(self) -> dict[str, Any]:
        return self._asdict()

    def line(self) -> str:
        return self.error


def summary_of(checkpoint: Checkpoint, label: str = "") -> Summary | None:
    """None for anything but a LoRA."""
    if not is_lora(tuple(checkpoint)):
        return None
    shapes = {name: tensor.spec.shape for name, tensor in checkpoint.lazy.items()}
    return summarise(label or checkpoint.label, checkpoint.nbytes, shapes, checkpoint.metadata)


def loras_in(source: str | os.PathLike[str]) -> Iterator[Summary | Refusal] | None:
    """Each file of a folder of LoRAs and of its subfolders. None for any other source, such as a model's folder."""
    folder = long_path(Path(source))
    if not folder.is_dir() or any(name in _OF_ONE or is_index(name) for name in os.listdir(folder)):
        return None
    paths = sorted(_weights_under(folder), key=lambda path: text.natural(str(path).lower()))
    quick = [path for path in paths if path.name.lower().endswith(SAFETENSORS)] or paths
    tried = [_described(path, folder) for path in quick[:: len(quick) // _TRIED + 1]]
    votes = [isinstance(own, Summary) for own in tried if isinstance(own, Summary) or own.error.endswith(_NO_LORA)]
    return (_described(path, folder) for path in paths) if 2 * sum(votes) > len(votes) else None


def _weights_under(folder: Path) -> Iterator[Path]:
    seen = set[str]()
    for parent, subfolders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:  # a link back to a folder above
            subfolders.clear()
            continue
        seen.add(real)
        yield from (Path(parent, name) for name in names if is_weights(name) and not name.startswith("."))


def _described(path: Path, folder: Path) -> Summary | Refusal:
    label = "/".join(map(text.printable, path.relative_to(folder).parts))
    try:
        if not path.name.lower().endswith(SAFETENSORS):
            found = summary_of(Checkpoint(path), label)
        elif not path.is_file():
            raise WeightliftError(f"{label} is not a file, or a link to one. Remove it.")
        else:
            with path.open("rb") as stream:
                sniff.container(stream.read(sniff.SNIFF_BYTES), label)
                stream.seek(0)
                shapes, nbytes, metadata = read_shapes(stream, os.fstat(stream.fileno()).st_size, label)
            found = summarise(label, nbytes, shapes, metadata) if is_lora(tuple(shapes)) else None
    except WeightliftError as error:
        return Refusal(label, str(error) if label in str(error) else f"{label}: {error}")
    except OSError as error:
        return Refusal(label, f"{label} cannot be read ({error.strerror}). Check the file.")
    return found or Refusal(label, f"{label} {_NO_LORA}")
