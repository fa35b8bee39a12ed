"""Spending a number of bytes on the layers where they do most good."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple


class Option(NamedTuple):
    nbytes: int
    error: float


def best_levels(ladders: Sequence[Sequence[Option]], spare: int) -> tuple[list[int], int]:
    """Each layer's option, and the bytes left. All start at their first, the smallest.

    They rise one step at a time, where each byte takes away the most error.
    """

    def rise(number: int, level: int) -> list[tuple[float, int, int, int]]:
        if level == len(ladders[number]):
            return []
        lower, higher = ladders[number][level - 1 : level + 1]
        cost = higher.nbytes - lower.nbytes
        return [((higher.error - lower.error) / max(cost, 1), number, level, cost)]

    levels, waiting = [0] * len(ladders), sorted(entry for number in range(len(ladders)) for entry in rise(number, 1))
    while waiting:
        _, number, level, cost = heapq.heappop(waiting)
        if cost <= spare:
            spare, levels[number] = spare - cost, level
            for entry in rise(number, level + 1):
                heapq.heappush(waiting, entry)
    return levels, spare
