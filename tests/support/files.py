"""Writing test files."""

import json
import math
import os
from pathlib import Path

import pytest
import samples
import torch
from safetensors.torch import load, save_file

LAYOUTS = Path(__file__).resolve().parents[3] / "shared" / "layouts"
_BYTES = {"F32": 4, "BF16": 2, "F16": 2, "F8_E4M3": 1, "F8_E5M2": 1, "I8": 1, "U8": 1}


def save(path, tensors, metadata=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()},
        path,
        metadata,
    )
    return path


def read(path):
    """Unlike `load_file`, it leaves the file unmapped, so that Windows lets it be written again."""
    return load(path.read_bytes())


def link(path, target):
    try:
        path.symlink_to(target)
    except OSError:
        pytest.skip("this account may not make symlinks, as on most of Windows")


def write_raw(path, header, data=b""):
    body = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(len(body).to_bytes(8, "little") + body + data)
    return path


def write_hollow(path, shapes, dtypes=None, metadata=None):
    """A full-size file of zeros that takes no disk."""
    header, position = {"__metadata__": metadata} if metadata else {}, 0
    for name, shape in shapes.items():
        dtype = (dtypes or {}).get(name, "BF16")
        end = position + math.prod(shape) * _BYTES[dtype]
        header[name], position = {"dtype": dtype, "shape": list(shape), "data_offsets": [position, end]}, end
    body = json.dumps(header).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    write_raw(path, body + b" " * (-len(body) % 8))
    samples.append_zeros(path, position)
    return path


def cut(path, nbytes):
    os.truncate(path, path.stat().st_size - nbytes)


def layouts(pattern):
    """Published tensor names as test parameters, or one skipped parameter where they are not at hand."""
    found = [
        pytest.param(json.loads(path.read_text()), id=path.stem) for path in sorted(LAYOUTS.glob(f"{pattern}.json"))
    ]
    return found or [pytest.param(None, marks=pytest.mark.skip(reason="../shared/layouts is not here"))]
