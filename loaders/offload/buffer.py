"""One block's tensors, laid out as one contiguous slab."""

import ctypes
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import nn

from ..checkpoint import lazy
from ..checkpoint.spec import Spec, as_bytes
from .blocks import Place, map_plain, module_tensors, places, plain_tensors

ALIGNMENT = 256  # what CUDA's allocator guarantees, and so what kernels may assume


def slab_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors)


class BlockBuffer:
    """A block's tensors. They are the stored ones, except during its forward, when they are views of a slot."""

    def __init__(
        self, block: nn.Module, from_disk: bool, pin_in_place: Callable[[torch.Tensor], object] = lambda _: None
    ) -> None:
        self.places: list[Place] = list(places(block))
        self.slab: torch.Tensor | None = None
        """Pinned memory that already holds the block, ready to send, but for the tensors pinned in place."""
        self._from_disk = from_disk
        self._former: list[weakref.ref[torch.Tensor]] = []
        self._originals: list[torch.Tensor] | None = None
        held = module_tensors(block)
        pins = {id(part): owner for part in held if (owner := pin_in_place(part))}
        self._owners = list(pins.values())
        self._parts = sorted(held, key=lambda part: id(part) in pins)
        self._offsets: dict[int, int] = {}
        self.nbytes = 0
        for part in self._parts:
            self._offsets[id(part)] = self.nbytes
            self.nbytes += slab_bytes([part])
        self.slab_bytes = slab_bytes(part for part in held if id(part) not in pins)
        """The part of the block's bytes that goes through a slab. It comes first."""

    @property
    def version(self) -> int:
        """Rises when a tensor is changed in place, as far as torch keeps count."""
        return sum(part._version for part in self._parts if not part.is_inference())

    def is_current(self) -> bool:
        return all(table.get(name) is tensor for table, name, tensor in self.places)

    def reclaim(self, block: nn.Module) -> bool:
        """Whether the block still has these tensors, or again has those that the slab was made from."""
        now = list(places(block))
        former = [ref() for ref in self._former] or [None] * len(self.places)
        same = len(now) == len(self.places) and all(
            table is ours[0] and name == ours[1] and (tensor is ours[2] or tensor is before)
            for (table, name, tensor), ours, before in zip(now, self.places, former, strict=True)
        )
        if same:
            self.point(self.stored)
        return same

    @property
    def stored(self) -> list[torch.Tensor]:
        return [tensor for _, _, tensor in self.places]

    def point(self, tensors: list[torch.Tensor]) -> None:
        for (table, name, _), tensor in zip(self.places, tensors, strict=True):
            table[name] = tensor

    def leave(self, views: list[torch.Tensor]) -> None:
        """Point back at the stored tensors after a forward, keeping whatever it put in a tensor's place."""
        for (table, name, stored), view in zip(self.places, views, strict=True):
            if table.get(name) is view:
                table[name] = stored
            elif table.get(name) is not None and table[name] is not stored:
                table[name] = map_plain(table[name], lambda part: part.to("cpu", copy=True))

    def keep_writes(self, views: list[torch.Tensor]) -> None:
        """Bring back what a forward changed in place, such as a norm's running statistics."""
        for stored, view in zip(self.stored, views, strict=True):
            for part, written in zip(plain_tensors(stored), plain_tensors(view), strict=True):
                lazy.check(part)
                if not torch.equal(as_bytes(part), as_bytes(written).to(part.device)):
                    self._originals = None
                    if lazy.is_read_only(part):
                        with torch.inference_mode(part.is_inference()):
                            part.data = torch.empty_like(part)
                    with torch.inference_mode():  # which may write to a tensor that was made in either mode
                        part.copy_(written)
                lazy.release(part)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """The block's tensors over a slot, each with its own dtype and strides."""
        return self._over(lambda part: self._view(part, buffer))

    def send_pinned_in_place(self, slot: torch.Tensor) -> None:
        for part in self._parts:
            if not self._in_slab(part):
                self._view(part, slot).copy_(part, non_blocking=True)

    def write_into(self, buffer: torch.Tensor) -> None:
        """Gather the block into a slab on the CPU."""
        for part in filter(self._in_slab, self._parts):
            target = self._view(part, buffer)
            if self._from_disk and part.is_contiguous() and lazy.origin(part):
                spec = Spec.of(part)
                lazy.wrap(part, "").read_rows(0, target.view(spec.rows, spec.columns))
                continue
            lazy.check(part)
            if part.is_contiguous() and part.device.type == "cpu":
                # torch's copy would start a second team of threads beside the one that is computing.
                ctypes.memmove(target.data_ptr(), part.data_ptr(), part.nbytes)
            else:
                target.copy_(part)
            if self._from_disk:
                lazy.release(part)

    def pin(self, slab: torch.Tensor, owner: object, keep_originals: bool) -> None:
        """Move the block into a slab, which stays pinned while `owner` lives."""
        self.write_into(slab)
        for part in self._parts:
            lazy.release(part)
        views = self._over(lambda part: self._view(part, slab) if self._in_slab(part) else part)
        offsets = {
            id(new): self._offsets[id(old)]
            for before, after in zip(self.stored, views, strict=True)
            for old, new in zip(plain_tensors(before), plain_tensors(after), strict=True)
        }
        self._former = [weakref.ref(tensor) for tensor in self.stored]
        self._originals = self.stored if keep_originals else None
        self.places = [(table, name, view) for (table, name, _), view in zip(self.places, views, strict=True)]
        self._parts = list({id(part): part for view in views for part in plain_tensors(view)}.values())
        self._offsets, self.slab = offsets, slab
        self._owners.append(owner)
        self.point(views)

    def unpin(self) -> int:
        """Unpin the block, give it back its original tensors if they were kept, and return the bytes unpinned."""
        for (table, name, view), original in zip(self.places, self._originals or (), strict=False):
            if table.get(name) is view:
                table[name] = original
        self._owners.clear()
        return self.nbytes - (self.slab_bytes if self.slab is None else 0)

    def _in_slab(self, part: torch.Tensor) -> bool:
        return self._offsets[id(part)] < self.slab_bytes or not part.numel()

    def _over(self, change: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
        made: dict[int, torch.Tensor] = {}
        for tensor in self.stored:
            if id(tensor) not in made:
                made[id(tensor)] = map_plain(tensor, change)
        return [made[id(tensor)] for tensor in self.stored]

    def _view(self, part: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        view = Spec.of(part).over(buffer, self._offsets[id(part)])
        if part.is_contiguous():
            return view
        return view.as_strided(part.shape, torch.empty_like(part, device="meta").stride())
