"""What the planner needs to know of the ComfyUI and the card that a model is for."""

from dataclasses import dataclass

from ..quant import NARROW, UNPACKED
from ..quant.codec import Codec


@dataclass(frozen=True)
class Host:
    """By default there is none to ask: it has the oldest ComfyUI's formats, and no card."""

    formats: tuple[Codec, ...] = tuple(codec for codec in NARROW if codec.host_version == Codec.host_version)
    """Those under 8 bits that it runs."""
    room: int = 0
    """The bytes that its card has for weights."""
    is_known: bool = False
    fast: tuple[Codec, ...] = ()
    """Those of `formats` that its card has kernels for."""
    prefers_int8: bool = False
    """Whether its card has kernels for int8, and none for FP8."""
    card: str = ""
    """As in "your 12 GB card"."""

    def ladder(self, with_slow: bool) -> tuple[Codec, ...]:
        """The most exact format of each width, from the narrowest to 8 bits."""
        usable = [codec for codec in NARROW if codec in (self.formats if with_slow else self.fast)]
        return (*reversed({codec.bits: codec for codec in reversed(usable)}.values()), UNPACKED)
