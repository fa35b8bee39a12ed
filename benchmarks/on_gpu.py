"""Block offload on a GPU, against the larger of compute and transfer. It needs torch alone."""

import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from environment import import_pack
from harness import Row, timed
from torch import nn

_WIDTH, _HIDDEN, _BLOCKS = 1536, 8960, 30  # Wan 1.3B's linear layers


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.Sequential(*(nn.Linear(_WIDTH, _WIDTH) for _ in range(8)))
        self.ffn = nn.Sequential(nn.Linear(_WIDTH, _HIDDEN), nn.GELU(), nn.Linear(_HIDDEN, _WIDTH))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = x + self.ffn(self.attention(x))
        return result


def _seconds(work: Callable[[], object]) -> float:
    def five() -> None:
        for _ in range(5):
            work()
        torch.cuda.synchronize()

    return statistics.median([timed(five) / 5 for _ in range(4)][1:])


def rows(folder: Path) -> Iterator[Row]:
    if not torch.cuda.is_available():
        print("on_gpu is skipped: it needs a CUDA device")
        return
    model = nn.Sequential(*(Block() for _ in range(_BLOCKS))).bfloat16().requires_grad_(False)
    for tokens in (1024, 32760):
        x = torch.randn(tokens, _WIDTH, dtype=torch.bfloat16, device="cuda")
        expected, compute = model.cuda()(x), _seconds(lambda: model(x))  # noqa: B023
        with import_pack().offload_blocks(model.cpu(), "cuda", resident_blocks=1, source="ram") as offload:
            if not torch.equal(model(x), expected):
                raise RuntimeError("the offloaded output differs from the resident one")
            step, moved = _seconds(lambda: model(x)), offload.placement.bytes_per_step  # noqa: B023
        pinned, slot = (
            torch.empty(1 << 28, dtype=torch.uint8).pin_memory(),
            torch.empty(1 << 28, dtype=torch.uint8, device="cuda"),
        )
        transfer = _seconds(lambda: slot.copy_(pinned, non_blocking=True)) * moved / len(pinned)  # noqa: B023
        bound = "compute" if compute > transfer else "bytes over pinned bandwidth"
        yield Row(f"GPU step at {tokens:,} tokens, offloaded", step, max(compute, transfer), "s", bound, within=1.05)
