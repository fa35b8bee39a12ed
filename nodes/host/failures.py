"""Stock's adapters log an exception and return the weight as it was. Inside our pass, that must fail the job."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ...loaders.common import WeightliftError, text


class _FirstError(TorchFunctionMode):
    """Notes the first exception that a torch function raises on this thread, whoever catches it."""

    error: Exception | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **(kwargs or {}))
        except (RuntimeError, MemoryError) as error:
            self.error = self.error or error
            raise


@contextmanager
def all_applied(key: str, pending: Sequence[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    """The same patches, for the host to apply once inside this block. If one of them fails, so does the block."""
    waiting: set[object] = set()

    def tracked(patch: tuple[Any, ...]) -> tuple[Any, ...]:
        strength, value, model_strength, offset, function = patch
        if isinstance(value, list):  # another model's weight, and its patches
            return strength, [value[0], *map(tracked, value[1:])], model_strength, offset, function
        if not type(value).__module__.startswith("comfy.weight_adapter."):
            return patch

        def finished(change: torch.Tensor) -> Any:
            """Each of stock's adapters hands its change to this function just before adding it."""
            waiting.discard(finished)
            return function(change) if function else change

        waiting.add(finished)
        return strength, value, model_strength, offset, finished

    patches = list(map(tracked, pending))
    with _FirstError() if waiting else nullcontext(_FirstError()) as first:
        yield patches
    if isinstance(first.error, (torch.cuda.OutOfMemoryError, MemoryError)):
        raise first.error
    if first.error or waiting:
        cause = text.printable(" ".join(str(first.error).split())) if first.error else "its log has the cause"
        raise WeightliftError(
            f"ComfyUI could not apply a LoRA from its own loader to {key} ({cause}). If memory ran out, free some and "
            "queue again. Otherwise remove that LoRA, or apply it with Apply LoRA Stack, which says what is wrong."
        )
