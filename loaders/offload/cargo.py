"""One block's tensors, laid out as one contiguous slab."""

import ctypes
import weakref
from collections.abc import Iterable

import torch
from torch import nn

from ..checkpoint import lazy
from ..checkpoint.spec import Spec, as_bytes
from .blocks import Place, leaves, module_leaves, places, with_leaves

ALIGNMENT = 256  # what CUDA's allocator guarantees, and so what kernels may assume


def slab_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes + -tensor.nbytes % ALIGNMENT for tensor in tensors)


class Cargo:
    """A block as it is now. At rest its tensors are its own; during its forward they are views of a slot."""

    def __init__(self, block: nn.Module, from_disk: bool) -> None:
        self.places: list[Place] = list(places(block))
        self.slab: torch.Tensor | None = None
        """Pinned memory that already holds the block, ready to send."""
        self._from_disk = from_disk
        self._former: list[weakref.ref[torch.Tensor]] = []
        self._owner: object = None
        self._lay_out(module_leaves(block))

    def _lay_out(self, held: list[torch.Tensor]) -> None:
        self._leaves = held
        self._offsets: dict[int, int] = {}
        self.nbytes = 0
        for leaf in held:
            self._offsets[id(leaf)] = self.nbytes
            self.nbytes += slab_bytes([leaf])

    @property
    def version(self) -> int:
        """Rises when a tensor is changed in place, as far as torch keeps count."""
        return sum(leaf._version for leaf in self._leaves if not leaf.is_inference())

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
            self.point(self.at_rest)
        return same

    @property
    def at_rest(self) -> list[torch.Tensor]:
        return [tensor for _, _, tensor in self.places]

    def point(self, tensors: list[torch.Tensor]) -> None:
        for (table, name, _), tensor in zip(self.places, tensors, strict=True):
            table[name] = tensor

    def leave(self, views: list[torch.Tensor]) -> None:
        """Point back at rest after a forward, keeping whatever it put in a tensor's place."""
        for (table, name, resting), view in zip(self.places, views, strict=True):
            if table.get(name) is view:
                table[name] = resting
            elif table.get(name) is not None and table[name] is not resting:
                table[name] = with_leaves(table[name], lambda leaf: leaf.to("cpu", copy=True))

    def keep_writes(self, views: list[torch.Tensor]) -> None:
        """Bring back what a forward changed in place, such as a norm's running statistics."""
        for resting, view in zip(self.at_rest, views, strict=True):
            for leaf, written in zip(leaves(resting), leaves(view), strict=True):
                lazy.check(leaf)
                if not torch.equal(as_bytes(leaf), as_bytes(written).to(leaf.device)):
                    with torch.inference_mode():  # which may write to a tensor that was made in either mode
                        leaf.copy_(written)
                lazy.release(leaf)

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """The block's tensors over a slab, each with its own dtype and strides."""
        made: dict[int, torch.Tensor] = {}
        for tensor in self.at_rest:
            if id(tensor) not in made:
                made[id(tensor)] = with_leaves(tensor, lambda leaf: self._view(leaf, buffer))
        return [made[id(tensor)] for tensor in self.at_rest]

    def write_into(self, buffer: torch.Tensor) -> None:
        """Gather the block into a slab on the CPU."""
        for leaf in self._leaves:
            target = self._view(leaf, buffer)
            if self._from_disk and leaf.is_contiguous() and lazy.origin(leaf):
                spec = Spec.of(leaf)
                lazy.wrap(leaf, "").read_rows(0, target.view(spec.rows, spec.columns))
                continue
            lazy.check(leaf)
            if leaf.is_contiguous() and leaf.device.type == "cpu":
                # torch's copy would start a second team of threads beside the one that is computing.
                ctypes.memmove(target.data_ptr(), leaf.data_ptr(), leaf.nbytes)
            else:
                target.copy_(leaf)

    def settle(self, slab: torch.Tensor, owner: object) -> None:
        """Move the block to rest in a slab, which stays pinned while `owner` lives."""
        self.write_into(slab)
        for leaf in self._leaves:
            lazy.release(leaf)
        views = self.views(slab)
        offsets = {
            id(new): self._offsets[id(old)]
            for before, after in zip(self.at_rest, views, strict=True)
            for old, new in zip(leaves(before), leaves(after), strict=True)
        }
        self._former = [weakref.ref(tensor) for tensor in self.at_rest]
        self.places = [(table, name, view) for (table, name, _), view in zip(self.places, views, strict=True)]
        self._leaves = list({id(leaf): leaf for view in views for leaf in leaves(view)}.values())
        self._offsets, self.slab, self._owner = offsets, slab, owner
        self.point(views)

    def _view(self, leaf: torch.Tensor, buffer: torch.Tensor) -> torch.Tensor:
        view = Spec.of(leaf).over(buffer, self._offsets[id(leaf)])
        if leaf.is_contiguous():
            return view
        return view.as_strided(leaf.shape, torch.empty_like(leaf, device="meta").stride())
