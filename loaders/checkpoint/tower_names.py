"""Which `mmproj` file is a language model's vision tower, as far as their names tell."""

import re
from collections.abc import Iterable

# What two files of one model differ in: the word mmproj, a quantization, a shard's number and punctuation.
_NOT_THE_MODELS = re.compile(
    r"mmproj|\bmodel\b|\bgguf$"
    r"|(?<![a-z0-9])(?:ud-|i1-)?(?:i?q[0-9](?:_[a-z0-9]+)*|b?f16|fp16|f32|[0-9]+-of-[0-9]+)(?![a-z0-9])"
)
_NAMES_NO_MODEL = re.compile("(?:[0-9]+b)?")  # mmproj-F16.gguf, mmproj-model-f16-12B.gguf


def towers_named_for(model: str, towers: Iterable[str]) -> list[str]:
    """Those with the model's name, or else with none. Another fine-tune's would fit, and see other things."""
    names = {tower: _model_in(tower) for tower in towers}
    own = [tower for tower, name in names.items() if name == _model_in(model)]
    return own or [tower for tower, name in names.items() if _NAMES_NO_MODEL.fullmatch(name)]


def _model_in(name: str) -> str:
    return re.sub("[^a-z0-9]", "", _NOT_THE_MODELS.sub("", name.lower()))
