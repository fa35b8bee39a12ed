"""GGUF files for tests and benchmarks, written by gguf-py and quantized by it or by llama.cpp's ggml."""

import ctypes
import math
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy
import torch
from environment import llama_cpp_dir

Tensors = Mapping[str, torch.Tensor]
TYPES = gguf.GGMLQuantizationType.__members__


@cache
def ggml() -> ctypes.CDLL:
    library = ctypes.CDLL(str(llama_cpp_dir() / "lib" / "libggml-base.so"))
    library.ggml_quantize_requires_imatrix.restype = ctypes.c_bool
    return library


def quantized(values: torch.Tensor, kind: str) -> Any:
    """The blocks of a tensor's rows, as bytes."""
    array, code = values.float().contiguous().numpy(), TYPES[kind]
    try:
        return gguf.quantize(array, code)
    except NotImplementedError:
        out, columns = numpy.empty(gguf.quant_shape_to_byte_shape(array.shape, code), numpy.uint8), array.shape[-1]
        importance = numpy.ones(columns, numpy.float32)
        sizes = map(ctypes.c_int64, (0, array.size // columns, columns))
        weighted = importance.ctypes if ggml().ggml_quantize_requires_imatrix(int(code)) else None
        ggml().ggml_quantize_chunk(int(code), array.ctypes, out.ctypes, *sizes, weighted)
        return out


def add(writer: Any, name: str, values: torch.Tensor, kind: str) -> torch.Tensor:
    """Add a tensor, in F16 if its rows do not fit the type. Gives the values that the file has."""
    kind = "F16" if values.shape[-1] % gguf.GGML_QUANT_SIZES[TYPES[kind]][0] else kind
    data = quantized(values, kind)
    writer.add_tensor(name, data, raw_dtype=TYPES[kind])
    return torch.from_numpy(gguf.dequantize(data, TYPES[kind]).copy())


def finish(writer: Any, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def without_leading_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return without_leading_ones(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape or (1,)


def shape_in_sd_cpp(shape: tuple[int, ...]) -> tuple[int, ...]:
    return without_leading_ones((shape[0] * shape[1], *shape[2:]) if len(shape) == 5 else shape)


def write(
    path: Path,
    tensors: Tensors,
    kinds: str | Callable[[str], str],
    convention: str = "city96",
    metadata: Mapping[str, str] | None = None,
    **options: Any,
) -> dict[str, torch.Tensor]:
    """A diffusion model as `city96`'s tools, `sd.cpp` or `gguf-py` alone write one. Gives the values that it has.

    `reshaping` is city96's way for Stable Diffusion, whose rows the K types do not fit. `options` are the writer's.
    """
    writer, exact, is_sd_cpp = gguf.GGUFWriter(None, "wan", **options), {}, convention == "sd.cpp"
    if is_sd_cpp:
        writer.kv_data[0].clear()
    for key, value in (metadata or {}).items():
        writer.add_string(key, value)
    for name, tensor in tensors.items():
        shape, count = tuple(tensor.shape), tensor.numel()
        stored = shape if convention == "gguf-py" or len(shape) == 5 else without_leading_ones(shape)
        stored = shape_in_sd_cpp(shape) if is_sd_cpp else stored
        is_matrix = name.endswith(".weight") and 1 < len(shape) < 5 and count > 1024
        if convention == "reshaping" and is_matrix and count % 256 == 0 and shape[-1] % 256:
            stored = count // 256, 256
            writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)
        kind = (kinds if isinstance(kinds, str) else kinds(name)) if is_matrix else "F32"
        if math.prod(stored):
            prefixed = f"model.diffusion_model.{name}" if is_sd_cpp else name
            exact[name] = add(writer, prefixed, tensor.reshape(stored), kind).view(shape)
    finish(writer, path)
    return exact
