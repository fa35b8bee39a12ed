"""Keeping sidecars' factors on a device as far as there is room."""

from collections.abc import Sequence

import torch

from ..checkpoint import lazy
from ..checkpoint.spec import Spec
from ..common.pinning import Register, Registration, fresh_buffer
from ..lora.adapters.base import uploaded
from ..lora.sidecar import Factors, Sidecar
from .buffer import slab_bytes


class Pager:
    """Each sidecar's factors are on the device, or go there at each use from pinned or ordinary RAM."""

    def __init__(self) -> None:
        self.room = 0.0
        """The VRAM that they may take, as of the last load."""
        self._resident: dict[Sidecar, Factors] = {}
        self._pinned: dict[Sidecar, Factors] = {}
        self._registrations: list[Registration] = []

    @property
    def resident_bytes(self) -> int:
        return sum(map(slab_bytes, self._resident.values()))

    def factors(self, sidecar: Sidecar) -> Factors:
        return self._resident.get(sidecar) or self._pinned.get(sidecar) or sidecar.factors

    def place(self, sidecars: Sequence[Sidecar], device: torch.device, register: Register) -> None:
        """Upload those that there is room for, and pin the others."""
        self._resident = {own: self._resident[own] for own in sidecars if own in self._resident}
        room, streamed = self.room - self.resident_bytes, []
        for sidecar in (own for own in sidecars if own not in self._resident):
            for factor in sidecar.factors:
                lazy.check(factor)
            if slab_bytes(sidecar.factors) <= room:
                self._resident[sidecar] = [uploaded(factor, device) for factor in self.factors(sidecar)]
                room -= slab_bytes(sidecar.factors)
            elif sidecar not in self._pinned:
                streamed.append(sidecar)
        self._pin(streamed, device, register)

    def evict(self, nbytes: float = float("inf")) -> int:
        freed = 0
        while self._resident and freed < nbytes:
            freed += slab_bytes(self._resident.popitem()[1])
        self.room = self.resident_bytes if freed else self.room
        return freed

    def unpin(self) -> int:
        registrations, self._registrations, self._pinned = self._registrations, [], {}
        return sum(registration.nbytes for registration in registrations)

    def _pin(self, sidecars: list[Sidecar], device: torch.device, register: Register) -> None:
        nbytes, offset = sum(slab_bytes(sidecar.factors) for sidecar in sidecars), 0
        if nbytes and (registration := register(slab := fresh_buffer(nbytes), device)):
            self._registrations.append(registration)
            for sidecar in sidecars:
                copies = self._pinned[sidecar] = list[torch.Tensor]()
                for factor in sidecar.factors:
                    copies.append(Spec.of(factor).over(slab, offset).copy_(factor))
                    offset += slab_bytes([factor])
