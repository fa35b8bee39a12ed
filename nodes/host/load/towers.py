"""A text encoder whose files have no vision tower: it encodes text, and refuses a picture by name."""

from collections.abc import Sequence
from typing import Any, NoReturn

from torch import nn

from ....loaders.common import WeightliftError

_PARTS = ("visual", "vision_model", "multi_modal_projector")


class MissingTower(nn.Module):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label = label

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise WeightliftError(
            f"{self.label} has no vision tower, so it cannot take a picture. For a GGUF, put the mmproj file that is "
            "published with it into the same folder. Otherwise use the whole encoder."
        )


def take_out_missing(model: nn.Module, missing: Sequence[str], label: str) -> list[str]:
    """Replace each tower that got no weight at all, and would compute with noise. Gives what else is missing."""
    lacking, towers = set(missing), []
    for path, module in list(model.named_modules()):
        parent, _, name = path.rpartition(".")
        needed = {f"{path}.{own}" for own, _ in module.named_parameters()} if name in _PARTS else set()
        if needed and needed <= lacking:
            setattr(model.get_submodule(parent), name, MissingTower(label))
            towers.append(f"{path}.")
    return [name for name in missing if not name.startswith(tuple(towers))]


def lacks_tower(model: nn.Module) -> bool:
    return any(isinstance(module, MissingTower) for module in model.modules())
