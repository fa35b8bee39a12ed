"""What a header says about a tensor: its shape and dtype."""

import math
from dataclasses import dataclass

import torch

_TORCH_NAMES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}
DTYPES: dict[str, torch.dtype] = {
    code: getattr(torch, name) for code, name in _TORCH_NAMES.items() if hasattr(torch, name)
}
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Spec:
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def rows(self) -> int:
        """Any tensor is read as a matrix: its first dimension by all the others."""
        return self.shape[0] if self.shape else 1

    @property
    def columns(self) -> int:
        return math.prod(self.shape[1:])

    def empty(self, device: torch.device | str = "cpu") -> torch.Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=device)

    def over(self, raw: torch.Tensor, offset: int = 0) -> torch.Tensor:
        """A tensor of this spec over the bytes of `raw`, from `offset`."""
        if not self.nbytes:
            return self.empty(raw.device)
        return raw[offset : offset + self.nbytes].view(self.dtype).view(self.shape)


def is_wide_float(dtype: torch.dtype) -> bool:
    """Whether a dtype is full precision: floating point, of 16 bits or more."""
    return dtype.is_floating_point and dtype.itemsize > 1


def values_per_element(dtype: torch.dtype) -> int:
    """A header counts 4-bit values, and torch the bytes that hold two."""
    return 2 if dtype == DTYPES.get("F4") else 1


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's bytes in row-major order: a view, where it is contiguous."""
    if not tensor.numel():
        return torch.empty(0, dtype=torch.uint8, device=tensor.device)
    flat = tensor.detach().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def as_buffer(tensor: torch.Tensor) -> memoryview:
    """The bytes of a CPU tensor, for files and hashes."""
    return as_bytes(tensor).numpy().data


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """ComfyUI's own reader lacks the dtype of mxfp8's scales, and takes them as bytes."""
    return tensor.view(torch.uint8) if tensor.dtype == getattr(torch, "float8_e8m0fnu", None) else tensor
