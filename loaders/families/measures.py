"""A model's sizes, read from its tensors' shapes, and its settings, read from a header that may hold anything."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

from .links import Shapes
from .table import Config, Family

Arguments = dict[str, Any]
Classes = dict[Family, tuple[str, Callable[["Measures"], Arguments]]]
"""For each family, the name of diffusers' class and what works out its arguments."""

HEAD_WIDTH = 128
ATTENTION = "transformer_blocks.0.attn"


class NoConfigError(Exception):
    """A value cannot be known, or diffusers' class cannot take it."""


def require(condition: object) -> None:
    if not condition:
        raise NoConfigError


def divided(whole: int, part: int) -> int:
    require(part > 0 and whole % part == 0)
    return whole // part


@dataclass(frozen=True)
class Measures:
    """Each method raises `NoConfigError` where the model does not have what is asked for."""

    shapes: Shapes
    settings: Config

    def has(self, module: str) -> bool:
        """Whether there is a tensor of this name, or any under it."""
        return module in self.shapes or any(name.startswith(f"{module}.") for name in self.shapes)

    def size(self, module: str, axis: int) -> int:
        shape = self.shapes.get(f"{module}.weight") or self.shapes.get(module, ())
        require(axis < len(shape) and shape[axis] > 0)
        return shape[axis]

    def rows(self, module: str) -> int:
        return self.size(module, 0)

    def columns(self, module: str) -> int:
        return self.size(module, 1)

    def kernel(self, module: str) -> list[int]:
        """A 3D convolution's frames, height and width."""
        return [self.size(module, axis) for axis in (2, 3, 4)]

    def expansion(self, module: str) -> int:
        """How many times wider an MLP is inside, from its last layer."""
        return divided(self.columns(module), self.rows(module))

    def depth(self, block_list: str) -> int:
        require(self.has(f"{block_list}.0"))
        return next(number for number in count() if not self.has(f"{block_list}.{number}"))

    def heads(self, attention: str = ATTENTION) -> int:
        """For the models whose rotary axes, which no shape shows, add up to the usual width of a head."""
        require(self.rows(f"{attention}.norm_q") == HEAD_WIDTH)
        return divided(self.rows(f"{attention}.to_q"), HEAD_WIDTH)

    def blocks(self, attention: str = ATTENTION) -> Arguments:
        return {"num_attention_heads": self.heads(attention), "num_layers": self.depth("transformer_blocks")}

    def guidance(self) -> Arguments:
        """What Flux and HunyuanVideo add to the timestep."""
        return {
            "pooled_projection_dim": self.columns("time_text_embed.text_embedder.linear_1"),
            "guidance_embeds": self.has("time_text_embed.guidance_embedder"),
        }

    def number(self, key: str, default: float) -> Any:
        value = self.settings.get(key, default)
        require(_is_size(value))
        return value

    def integer(self, key: str, default: int) -> int:
        value = self.number(key, default)
        require(value == int(value))
        return int(value)

    def numbers(self, key: str, *defaults: int) -> list[Any]:
        values = self.settings.get(key, defaults)
        require(isinstance(values, list | tuple) and len(values) == len(defaults) and all(map(_is_size, values)))
        return list(values)

    def choice(self, key: str, default: str, *others: str) -> str:
        value = self.settings.get(key, default)
        require(value in (default, *others))
        return str(value)


def _is_size(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < float("inf")
