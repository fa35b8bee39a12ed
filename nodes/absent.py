"""What an output holds when there is nothing to give. With None, the next node would fail without saying why."""

from typing import Any, NoReturn

from ..loaders.common import WeightliftError


class AbsentError(WeightliftError, AttributeError):
    """It is an AttributeError too, for code that only asks what an output has."""


class Absent:
    """It is false, so a node for which it is optional can do without."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        raise AbsentError(vars(self).get("_message", name))


def loader_parts(parts: dict[str, Any], label: str) -> list[Any]:
    """A loader's CLIP and VAE outputs."""
    remedies = {"CLIP": "Load Sharded Text Encoder or Load CLIP", "VAE": "Load VAE"}
    return [
        parts.get(part) or Absent(f"{label} came without a {part}, so its loader gives none. Take one from {loader}.")
        for part, loader in remedies.items()
    ]
