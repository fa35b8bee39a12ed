"""A node's report: its STRING output, and what the page draws on the node."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.common import text
from ..loaders.common.memory import private_memory
from ..loaders.families.blocks import block_of

Strip = dict[str, Any]
"""One row of cells across the blocks: a label, and for each block a shade or a kind, and a tooltip."""


class Report:
    """Made when a node starts, so that it can give the node's time and memory."""

    def __init__(self) -> None:
        self._started, self._memory = time.perf_counter(), private_memory()

    def output(
        self,
        *values: Any,
        lines: Sequence[str],
        strips: Sequence[Strip] = (),
        later: Sequence[Any] = (),
        shown: Mapping[str, Any] | None = None,
    ) -> io.NodeOutput:
        """`shown` is what the editor draws by itself, such as pictures."""
        grown = max(private_memory() - self._memory, 0)
        report = "\n".join([*lines, f"took {time.perf_counter() - self._started:.2f} s and {text.size(grown)} of RAM"])
        return io.NodeOutput(
            *values, report, *later, ui={"text": [report], "weightlift_strips": list(strips), **(shown or {})}
        )


def shaded_strip(
    label: str,
    values: Mapping[str, float],
    names: Iterable[str],
    combine: Callable[[list[float]], float],
    unit: str = "",
) -> Strip:
    """Values by weight name, combined for each of the blocks that `names` are in."""
    by_block = defaultdict(list)
    for name, value in values.items():
        by_block[block_of(name)].append(value)
    blocks = sorted({block for name in names if (block := block_of(name))}, key=text.natural)
    totals = [combine(by_block[block]) if block in by_block else 0.0 for block in blocks]
    largest = max(totals, default=0.0) or 1.0
    cells = [
        {"shade": round(total / largest, 3), "tip": f"{block}: {total:.3g}{unit}"}
        for block, total in zip(blocks, totals, strict=True)
    ]
    return {"label": label, "cells": cells}
