"""Running a save node again when what it wrote is gone."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..loaders.checkpoint.windows import long_path


class Written:
    """What each node, by its id, wrote when it last ran."""

    def __init__(self) -> None:
        self._paths: dict[object, list[Path]] = {}
        self._losses: Counter[object] = Counter()

    def note(self, node: Any, paths: Iterable[Path]) -> None:
        self._paths[getattr(node.hidden, "unique_id", None)] = list(paths)

    def losses(self, node: Any) -> int:
        """For a fingerprint: it changes once when one of those files is gone."""
        key = getattr(node.hidden, "unique_id", None)
        if not all(long_path(path).exists() for path in self._paths.get(key, ())):
            del self._paths[key]
            self._losses[key] += 1
        return self._losses[key]
