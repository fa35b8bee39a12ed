"""Adding up layers' inputs within a limit of memory."""

from collections import Counter, deque
from dataclasses import dataclass, field, replace

import torch

from ..common import WeightliftError, text
from .calibration import Layer
from .moments import NARROWEST, SKETCH_ROWS, Moments, add_second_moment, bytes_for

_WIDEST = 4096
_MOST_ROWS = 4096  # of one call; a video has ten times as many
# Tokens are kept aside by their place, so that a prompt's, which steps and batches repeat, are never on both sides.
_ASIDE_EVERY, _ASIDE_AT = 13, 6
_SAME = 1e-3  # a kernel may round equal rows differently

Fingerprint = tuple[object, ...]


@dataclass(eq=False)
class _Record:
    owner: str
    """The layer whose inputs are added. The others that have this record only show that theirs are the same."""
    moments: Moments
    calls: int = 0
    recent: deque[Fingerprint] = field(default_factory=lambda: deque(maxlen=64))


class Recorder:
    """The records are on the CPU. They start as wide as can be, and all are halved whenever one more would not fit."""

    def __init__(self, limit: int) -> None:
        self._limit, self._width = limit, _WIDEST
        self._records: list[_Record] = []
        self._columns: Counter[int] = Counter()
        self._first_seen: dict[Fingerprint, _Record] = {}
        self._record_of: dict[str, _Record] = {}
        self._rows: dict[str, int] = {}
        self._calls: Counter[str] = Counter()

    @property
    def layers(self) -> dict[str, Layer]:
        return {name: Layer(self._rows[name], record.moments) for name, record in self._record_of.items()}

    def add(self, name: str, rows: int, given: torch.Tensor) -> None:
        """One call of the layer of this name, whose weight has these many rows."""
        if not given.numel():
            return
        with torch.no_grad(), torch.autocast(given.device.type, enabled=False):
            inputs, aside = _sampled(given.detach(), self._calls[name])
            self._rows[name] = rows
            self._calls[name] += 1
            fingerprint = _fingerprint(name, inputs)
            record = self._record_of[name] = self._record_for(name, fingerprint, inputs.shape[1])
            if record.owner == name:
                record.recent.append(fingerprint)
                if not record.calls:
                    self._first_seen[fingerprint] = record
                _accumulate(record, inputs, aside)

    def _record_for(self, name: str, fingerprint: Fingerprint, columns: int) -> _Record:
        record = self._record_of.get(name)
        if record is None:
            same = self._first_seen.get(fingerprint)
            return same if same and same.calls == 1 else self._new(name, columns)
        # One whose inputs were the same only at first starts anew.
        return record if record.owner == name or fingerprint in record.recent else self._new(name, columns)

    def _new(self, name: str, columns: int) -> _Record:
        self._columns[columns] += 1
        with torch.inference_mode(False):
            while (needed := sum(n * bytes_for(own, self._width) for own, n in self._columns.items())) > self._limit:
                if self._width == NARROWEST:
                    raise WeightliftError(
                        f"A calibration of this model needs more than {text.size(needed)}, and memory_gb allows "
                        f"{text.size(self._limit)}. Raise it."
                    )
                self._width //= 2
                for record in self._records:
                    record.moments = record.moments.narrowed(self._width)
            shapes = (columns, min(columns, self._width)), (SKETCH_ROWS, columns)
            blocks, sketch = (torch.zeros(shape, dtype=torch.float32, device="cpu") for shape in shapes)
        self._records.append(_Record(name, Moments(blocks, sketch, 0)))
        return self._records[-1]


def _sampled(given: torch.Tensor, call: int) -> tuple[torch.Tensor, int]:
    """A call's rows in fp32, with those to keep aside first, and how many those are."""
    inputs, tokens = given.reshape(-1, given.shape[-1]), given.shape[-2] if given.ndim > 1 else 1
    places = torch.arange(len(inputs), device="cpu")
    if len(inputs) > _MOST_ROWS:
        places = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(call), device="cpu")[:_MOST_ROWS]
    # Sequences that are too short to have such a place count on from the calls before.
    counted = places % tokens if tokens > _ASIDE_AT else places + call * len(inputs)
    is_aside = counted % _ASIDE_EVERY == _ASIDE_AT
    if len(inputs) > 1 and is_aside.any():
        is_aside[is_aside.clone()] = ~_repeats(inputs, places[is_aside])
    ordered = torch.cat([places[is_aside], places[~is_aside]]).to(inputs.device, non_blocking=True)
    return inputs.index_select(0, ordered).float(), int(is_aside.sum())


def _repeats(inputs: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Whether each of these rows is the same as one beside it, as padding is. It would be on both sides."""
    last = len(inputs) - 1
    around = torch.cat([places, (places - 1).abs(), last - (last - places - 1).abs()])
    rows = inputs.index_select(0, around.to(inputs.device, non_blocking=True)).float().unflatten(0, (3, -1))
    return torch.any((rows[1:] - rows[0]).norm(dim=2) <= _SAME * rows[0].norm(dim=1), 0).cpu()


def _fingerprint(name: str, inputs: torch.Tensor) -> Fingerprint:
    """By value, since models copy a tensor for each layer, or change one in place between two."""
    across, down = (torch.arange(length, device=inputs.device).float().cos_() for length in reversed(inputs.shape))
    sums = torch.stack([inputs.norm(), (inputs @ across) @ down]).cpu()
    if not bool(sums.isfinite().all()):
        raise WeightliftError(
            f"{text.printable(name)} got NaN or infinite inputs, so nothing is calibrated. Check that the model gives "
            "a picture with these settings; one that overflows in fp16 needs bf16."
        )
    return *inputs.shape, *sums.tolist()


def _accumulate(record: _Record, inputs: torch.Tensor, aside: int) -> None:
    moments, generator = record.moments, torch.Generator().manual_seed(record.calls)
    if inputs.is_cpu or 2 * len(inputs) <= moments.width:  # then the inputs are much the smaller to bring down
        add_second_moment(moments.blocks, inputs[aside:].cpu())
    else:
        moments.blocks.add_(add_second_moment(inputs.new_zeros(moments.blocks.shape), inputs[aside:]).cpu())
    if aside:
        signs = torch.randint(2, (SKETCH_ROWS, aside), generator=generator, device="cpu").mul_(2).sub_(1).float()
        moments.sketch.add_((signs.to(inputs.device, non_blocking=True) @ inputs[:aside]).cpu())
    record.moments = replace(moments, count=moments.count + len(inputs) - aside, aside=moments.aside + aside)
    record.calls += 1
