"""The interface of a quantized format: a logical shape, stored as named parts, encoded and decoded by rows."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, ClassVar, NamedTuple

import torch

from ..checkpoint.spec import Spec
from ..common import WeightliftError, text

DATA, SCALE, OPTIONS = "weight", "weight_scale", "comfy_quant"
INPUT_SMOOTHING = "pre_quant_scale"
EXACT_MATMUL = "full_precision_matrix_mult"
SMALLEST_SCALE = 2.0**-120  # an all-zero weight must not get a scale of zero
_UNKNOWN = (
    "If that is a new format of ComfyUI's, update it. If it is another pack's, use that pack's loader, or the model's "
    "bf16 version."
)

Parts = Mapping[str, torch.Tensor]
"""A quantized weight's tensors, by their names in its layer."""


class MismatchError(Exception):
    """A layer's parts are a codec's by name, and do not fit each other. The caller adds the file and the remedy."""


class Rounding(NamedTuple):
    amax: torch.Tensor | None = None
    """The whole weight's, for a codec that `needs_amax`."""
    noise: torch.Tensor | None = None
    """Uniform in [0, 1), for stochastic rounding, which has no bias. Without it, rounding is to nearest."""
    any_ties: bool = False
    """Whether ties may go either way. Among merged values they are very rare."""
    previous: Parts | None = None
    """With `noise`: the same rows' parts, but for the data, as this codec had them before the LoRAs."""


@dataclass(frozen=True)
class Grid:
    """What some rows can be rounded to: `unit`, times their group's scale, times one of the `levels`."""

    unit: torch.Tensor
    """One for the weight, or one for each row."""
    levels: torch.Tensor
    group: int
    scale_dtype: torch.dtype
    scale_factors: tuple[float, ...]
    """The scales worth trying, as multiples of the one that just spans a group. With none, groups have no scale."""
    rotation: int = 1
    largest_whole: int = 0
    """If a scaled level is rounded to a whole number, the largest."""

    @cached_property
    def midpoints(self) -> torch.Tensor:
        return (self.levels[1:] + self.levels[:-1]) / 2


@dataclass(frozen=True)
class Codec:
    """One format. `parts`, `encode` and `decode` see parts unpacked: scalars, `shared` or with its rows."""

    name: str
    host_name: str
    """Its `format` in ComfyUI's `comfy_quant`."""
    dtype: torch.dtype
    """That of the data part."""
    required: tuple[str, ...] = (DATA, SCALE)
    optional: tuple[str, ...] = ("input_scale",)
    host_version: str = "0.30.0 or later"
    """Which ComfyUI runs it."""
    bits: float = 8
    """For each value, with its share of the group scales."""

    decodes: ClassVar[bool] = True
    runs_in_host: ClassVar[bool] = True
    needs_amax: ClassVar[bool] = False
    swizzled: ClassVar[tuple[str, ...]] = ()
    """The parts whose stored form interleaves the rows."""
    shared: ClassVar[tuple[str, ...]] = ()
    """The parts that serve all rows, and are not scalars."""
    respelled: ClassVar[tuple[str, ...]] = ()
    """The small parts that files have in more shapes and dtypes than ComfyUI takes."""
    known_options: ClassVar[tuple[str, ...]] = ()
    """The switches of `comfy_quant` that it understands."""
    working_copies: ClassVar[int] = 6
    """The most fp32 temporaries, each the size of the rows given, that it holds at once on a GPU."""
    always_fast: ClassVar[bool] = False
    """Whether it is made for its kernel, and so is written with `fast_matmul`."""
    host_looks_up_rows: ClassVar[bool] = False
    """Whether ComfyUI can keep an embedding in it."""
    fast_matmul_check: ClassVar[str] = ""
    """The host's function that says whether a GPU has a kernel for it, if not all do."""
    oldest_card: ClassVar[tuple[int, int]] = (7, 5)
    """Otherwise, the compute capability that its kernel needs."""
    host_ignores_exact_matmul: ClassVar[bool] = False
    takes_feedback: ClassVar[bool] = False
    """Whether a calibration rounds it better. Then it has `grid` and `store`."""

    @property
    def title(self) -> str:
        """Its name, and what sets this variant apart."""
        return self.name

    def claims(self, names: set[str]) -> bool:
        """Whether a layer with these parts has all that it needs, and no other."""
        return set(self.required) <= names <= {*self.required, *self.optional}

    def check_runs_in(self, formats: Collection[str], label: str) -> None:
        """Refuse it for a ComfyUI that has only these formats."""
        if not self.host_name:
            raise WeightliftError(
                f"{label} is quantized, and does not say in which format. Use its bf16 or fp16 version."
            )
        if self.host_name not in formats:
            other = "nvfp4" if self.bits < 6 and "nvfp4" in formats else "int8_convrot"
            remedy = f"Update it to {self.host_version}, or use {other}, which it has." if self.decodes else _UNKNOWN
            raise WeightliftError(
                f"{label}: this ComfyUI cannot run {text.printable(self.host_name)} weights. {remedy}"
            )

    def check_available(self) -> None:
        """Refuse if a library that encoding and decoding need is missing."""

    def recognise(self, stored: Mapping[str, Spec], options: Mapping[str, Any]) -> "Codec | None":
        """The codec that reads a layer with these parts and `comfy_quant`: this one, a variant of it, or none."""
        raise NotImplementedError

    def is_evident(self, stored: Mapping[str, Spec]) -> bool:
        """Whether parts that it claims are in this format although no marker says so."""
        return False

    def logical_shape(self, stored: Mapping[str, Spec]) -> tuple[int, ...]:
        return stored[DATA].shape

    def padded(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The logical shape that other writers give a weight which does not fit."""
        return shape

    def fallback(self) -> "Codec | None":
        """The nearest format, for a weight that does not fit this one."""
        return None

    def fits(self, shape: tuple[int, ...]) -> bool:
        return len(shape) == 2 and 0 not in shape

    def has_kernel(self, shape: tuple[int, ...]) -> bool:
        """Whether a GPU's fast matmul takes a weight that fits. ComfyUI would call it anyway, and it would throw."""
        return True

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Whether to choose it for a weight. Without a kernel, stock's loader must be able to multiply exactly."""
        return self.fits(shape) and (self.has_kernel(shape) or not self.host_ignores_exact_matmul)

    def parts(self, shape: tuple[int, ...]) -> dict[str, Spec]:
        raise NotImplementedError

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Of a weight's parts as they are stored."""
        return _nbytes(self, shape)

    def encode(self, values: torch.Tensor, out: Parts, rounding: Rounding) -> None:
        """Round fp32 rows into the same rows of the parts. It may overwrite `values`, and never waits for a device."""
        raise NotImplementedError

    def decode(self, parts: Parts, out: torch.Tensor) -> torch.Tensor:
        """Fill the contiguous fp32 `out` with the rows that these parts stand for."""
        raise NotImplementedError

    def grid(self, parts: Parts) -> Grid:
        """For rows that `encode` has filled. Their data and group scales may then be replaced by `store`."""
        raise NotImplementedError

    def store(self, indices: torch.Tensor, scales: torch.Tensor, out: Parts) -> None:
        """Fill rows with the indices of their levels, and their groups' scales."""
        raise NotImplementedError

    def rows(self, parts: Parts, rows: slice) -> Parts:
        return {name: part[rows] if part.ndim and name not in self.shared else part for name, part in parts.items()}

    def pack(self, name: str, part: torch.Tensor) -> torch.Tensor:
        """A part as ComfyUI stores it."""
        return part

    def unpack(self, name: str, stored: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        """The reverse of `pack`, for any part but the data, and from any spelling that `recognise` accepts."""
        return stored

    def options(self, fast_matmul: bool) -> dict[str, Any]:
        """The layer's `comfy_quant`. With `fast_matmul`, ComfyUI also quantizes activations on hardware that can."""
        return {"format": self.host_name} | ({} if fast_matmul else {EXACT_MATMUL: True})


@cache
def _nbytes(codec: Codec, shape: tuple[int, ...]) -> int:
    return sum(codec.pack(name, spec.empty("meta")).nbytes for name, spec in codec.parts(shape).items())


def check_shapes(stored: Mapping[str, Spec], expected: Mapping[str, Spec]) -> None:
    """Refuse a part that has another number of values than expected."""
    for name in sorted(stored.keys() & expected.keys()):
        if stored[name].rows * stored[name].columns != expected[name].rows * expected[name].columns:
            raise MismatchError(f"has a {name} of {text.dims(stored[name].shape)}, which does not fit it")


def options_tensor(options: Mapping[str, Any]) -> torch.Tensor:
    return torch.frombuffer(bytearray(json.dumps(options).encode()), dtype=torch.uint8)
