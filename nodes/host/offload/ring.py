"""A patcher that streams its model's blocks, and tells the host the truth about its memory."""

import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher, ModelPatcherDynamic
from torch import nn

from ....loaders.common import Progress, WeightliftError, memory
from ....loaders.lora.sidecar import is_sidecar_buffer
from ....loaders.offload.blocks import find_blocks, places_outside
from ....loaders.offload.buffer import slab_bytes
from ....loaders.offload.model import check_not_offloaded, plan_placement, spill_to_disk_tier, weights_room
from ....loaders.offload.placement import Options, Placement
from ....loaders.offload.storage import releasing
from ....loaders.offload.streamer import Streamer
from .. import session
from ..contract import Patcher
from ..load.build import downcast
from ..lora import sidecars
from ..model import layers, pins, resident, views
from ..model.patcher import WeightliftPatcher, independent_clone, over_views
from ..model.source import OFFLOAD
from ..model.tree import OFFLOAD_STATE, PINS, back_up
from . import by_host
from .merged import MergedWeights
from .transfer import transfer_for

_NODE = "Block Offload Loader"
_CPU = torch.device("cpu")
_HOLDER_BYTES = 1 << 20  # the host sizes buffers by a model's size, so it gets one


@dataclass(frozen=True)
class _Setup:
    options: Options
    room: int
    merged: MergedWeights = field(default_factory=MergedWeights)


@dataclass(frozen=True)
class Offloaded:
    patcher: Patcher
    lines: list[str]
    placement: Placement | None = None
    """None where the host moves the weights."""


def offload(patcher: Patcher, options: Options) -> Offloaded:
    if OFFLOAD in patcher.attachments:
        raise WeightliftError(f"This model is already offloaded, and cannot be offloaded twice. Use one {_NODE}.")
    check_not_offloaded(patcher.model)
    is_left_to_host = by_host.suits(patcher, options)
    clone = independent_clone(patcher, _NODE, dynamic=is_left_to_host and patcher.is_dynamic())
    clone.set_attachments(OFFLOAD, setup := _Setup(options, _room(patcher.load_device)))
    if is_left_to_host:
        return Offloaded(clone, by_host.merge_once(clone, options.source, setup.room))
    clone.offload_device = clone.model.device = _CPU  # under --highvram that would be the GPU
    clone = over_views(clone, OffloadPatcher)
    assert isinstance(clone, OffloadPatcher)
    notes = downcast(clone, options.source, session.progress_bar())
    placement = clone.arrange(patcher.load_device, session.progress_bar())
    clone.unpatch_model()
    transfer = transfer_for(patcher.load_device)
    if placement.streamed:
        transfer.try_pin(placement.slot_bytes)
    return Offloaded(clone, [*placement.lines(), *notes, *transfer.notes], placement)


def _room(device: torch.device) -> int:
    """What weights may take, counting as free whatever the host would unload to make room."""
    if device.type == "cpu":
        return weights_room(memory.free_ram())
    management = comfy.model_management
    loaded = sum(
        entry.model_loaded_memory()
        for entry in management.current_loaded_models
        if entry.model and entry.device == device
    )
    free = int(management.get_free_memory(device)) + loaded
    return min(weights_room(free), int(free - management.minimum_inference_memory()))


def _release_idle_pins(model: nn.Module) -> int:
    streamer: Streamer | None = vars(model).get(OFFLOAD_STATE)
    return streamer.release() if streamer and not streamer.busy else 0


class _PinHolder(ModelPatcherDynamic):
    """A model with no weights, through which dynamic VRAM takes back the pins of a patcher that is not dynamic."""

    def partially_load(self, *arguments: Any, **options: Any) -> None:
        pass

    def partially_unload_ram(self, nbytes: float, *arguments: Any, **options: Any) -> int:
        owner = self.model.weightlift_owner()
        return _release_idle_pins(owner) if owner is not None and pins.covers("weights", options) else 0

    unregister_inactive_pins = partially_unload_ram


class OffloadPatcher(WeightliftPatcher, ModelPatcher):
    """The host loads and patches what stays on the device. Streamed blocks are stored with theirs merged."""

    @property
    def streamer(self) -> Streamer | None:
        streamer: Streamer | None = vars(self.model).get(OFFLOAD_STATE)
        return streamer

    def model_size(self) -> int:
        """What it takes on the device: the weights outside blocks, the resident blocks and the slots."""
        if not self.size:
            self.size = self._place(self.load_device).device_bytes
        return self.size

    def arrange(self, device: torch.device, progress: Progress | None, evict: bool = True) -> Placement:
        """Merge the patches of the streamed blocks, and put those blocks in their storage."""
        setup, model, streamed = self.attachments[OFFLOAD], self.model.diffusion_model, self._place(device).streamed
        keys = [key for name in streamed for key, *_ in self._owned(name) if key in self.patches]
        if pending := [key for key in keys if key not in self.backup]:
            self._release()  # or the originals to restore would be views of a slab
            merged = setup.merged.of(self, keys, device, setup.options.source, progress, evict)
            for key in pending:
                back_up(self, key, getattr(*layers.owner(self, key)))
                setattr(*layers.owner(self, key), merged[key])
        placement = self._place(device)
        spill_to_disk_tier(model, find_blocks(model), placement, device, session.cache(), progress)
        return placement

    def load(self, device_to: Any = None, lowvram_model_memory: float = 0, *arguments: Any, **options: Any) -> None:
        device = torch.device(device_to or self.load_device)
        with self.use_ejected():
            self.unpatch_hooks()
            self._free_slots()
            placement = self.arrange(device, session.check_cancel, evict=False)
            self._stream(placement, device)
            slots = placement.slots * placement.slot_bytes
            room = max(lowvram_model_memory - slots, 0.1) if lowvram_model_memory else 0
            streamed = map(self.model.diffusion_model.get_submodule, placement.streamed)
            with releasing(places_outside(self.model, streamed)):
                super().load(device_to, room, *arguments, **options)
            if self.model.model_loaded_weight_memory != self.model_size():
                self.model.model_loaded_weight_memory += slots

    def _load_list(self, *arguments: Any, **options: Any) -> list[Any]:
        streamed = self.streamer.placement.streamed if self.streamer else self._place(self.load_device).streamed
        inside = {
            id(module) for name in streamed for module in self.model.diffusion_model.get_submodule(name).modules()
        }
        return [entry for entry in super()._load_list(*arguments, **options) if id(entry[-2]) not in inside]

    # Whatever changes the blocks' tensors, or ends a job, drops the slots and what was fetched into them.

    def unpatch_model(self, device_to: Any = None, unpatch_weights: bool = True) -> None:
        self._free_slots()
        if unpatch_weights:
            self._release()
        super().unpatch_model(device_to, unpatch_weights)

    def patch_hooks(self, hooks: Any) -> None:
        if hooks is not None and self.streamer:
            self.streamer.free_slots()
            # Hooks are written in place and undone in place. A block that moved to its slab in between would leave
            # them in the tensors that it shares with our input.
            resident.copy_hooked(self, hooks)
            self.streamer.prepare()
        super().patch_hooks(hooks)

    def unpatch_hooks(self, *arguments: Any, **options: Any) -> None:
        if self.hook_backup:
            self._free_slots()
        super().unpatch_hooks(*arguments, **options)

    def pre_run(self) -> None:
        self._free_slots()
        if self.streamer:
            self.streamer.wrap_forwards()  # object patches have been applied since the load
            self.streamer.busy = True
        super().pre_run()

    def cleanup(self) -> None:
        self._free_slots()
        super().cleanup()
        if self.streamer:
            self.streamer.busy = False

    def model_patches_models(self) -> list[Any]:
        """The host loads these with this model."""
        state: dict[str, Any] = self.model.__dict__
        if PINS not in state and views.is_dynamic(self.load_device):
            state[PINS] = _PinHolder(nn.Module(), self.load_device, _CPU, _HOLDER_BYTES)
            state[PINS].model.weightlift_owner = weakref.ref(self.model)
        return [*super().model_patches_models(), *([state[PINS]] if PINS in state else [])]

    def release_idle_pins(self) -> int:
        return _release_idle_pins(self.model)

    def _release(self) -> None:
        if self.streamer:
            self.streamer.release()

    def _free_slots(self) -> None:
        if self.streamer:
            self.streamer.free_slots()

    def _owned(self, block: str) -> Iterator[tuple[str, nn.Module, str, torch.Tensor]]:
        for key, module, name, tensor in layers.owned(self.model.diffusion_model.get_submodule(block)):
            yield f"{layers.PREFIX}{block}.{key}", module, name, tensor

    def _place(self, device: torch.device) -> Placement:
        setup, model = self.attachments[OFFLOAD], self.model.diffusion_model
        blocks, extra = find_blocks(model), Counter[str]()
        block_at = {id(module): name for name, block in blocks.items() for module in block.modules()}
        for module in model.modules():  # a clone's LoRAs may be injected just now
            sides = (tensor for name, tensor in module._buffers.items() if is_sidecar_buffer(name))
            extra[block_at.get(id(module), "")] -= slab_bytes(sides)
        for key, nbytes in sidecars.sizes(self).items():
            extra[block_at.get(id(self.model.get_submodule(key.rpartition(".")[0])), "")] += nbytes
        return plan_placement(model, blocks, setup.options, setup.room, pins.limit(device), extra)

    def _stream(self, placement: Placement, device: torch.device) -> None:
        old = self.streamer
        same = old and (old.placement.streamed, old.transfer.device.type) == (placement.streamed, device.type)
        if old and same and (old.transfer.can_pin or old.placement.tiers == placement.tiers):
            old.placement = replace(placement, tiers=old.placement.tiers)  # its slabs have taken the RAM that was free
        else:
            if old:
                old.detach()
            blocks = find_blocks(self.model.diffusion_model)
            setattr(self.model, OFFLOAD_STATE, Streamer(blocks, placement, transfer_for(device)))
        for block in placement.streamed:
            for key, module, name, _ in self._owned(block):
                state = vars(module)
                state.update(comfy_patched_weights=True, comfy_force_cast_weights=self.force_cast_weights)
                if hasattr(module, "comfy_cast_weights") and name in ("weight", "bias"):
                    # A layer that is called from outside its block's forward then fetches its own weight.
                    state.update(
                        {"comfy_cast_weights": True, f"{name}_function": list(self.weight_wrapper_patches.get(key, []))}
                    )
