"""Block offload for any torch module."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from ..common import Progress, WeightliftError, arguments, memory
from ..common.torch_arguments import as_device, check_module
from ..execute.cache import Cache
from .blocks import find_blocks, is_in_files, module_tensors, places_outside, plain_tensors, sharing
from .buffer import slab_bytes
from .placement import Options, Placement, place
from .storage import leave_files, releasing, spill
from .streamer import Streamer, is_streamed
from .transfer import Transfer, transfer_for

_MARK = "_weightlift_offloaded"
_WEIGHTS_SHARE = 0.6  # of free memory; activations get the rest


class Offload:
    """A module's block offload, which lasts until it is removed."""

    def __init__(self, module: nn.Module, streamer: Streamer) -> None:
        self._module = module
        self.streamer = streamer

    @property
    def placement(self) -> Placement:
        return self.streamer.placement

    @property
    def report(self) -> str:
        return "\n".join([*self.placement.lines(), *self.streamer.transfer.notes])

    def refresh(self) -> None:
        """Call this after adding tensors to a block, or changing one through `.data`. It also frees the slots."""
        self.streamer.free_slots()

    def remove(self) -> None:
        """Make the module an ordinary one again, with its streamed blocks on the CPU."""
        self.streamer.detach()
        vars(self._module).pop(_MARK, None)

    def __enter__(self) -> "Offload":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def offload_blocks(
    module: nn.Module,
    device: torch.device | str | None = None,
    *,
    resident_blocks: int = -1,
    budget_gb: float = 0.0,
    source: str = "auto",
    prefetch: int = 1,
    progress: Progress | None = None,
    transfer: Transfer | None = None,
) -> Offload:
    """Move a module to a device, except for the blocks that will stream through `prefetch + 1` slots there.

    `budget_gb` limits the weights on the device, slots included, and picks `resident_blocks` when that is -1;
    0 takes it from free memory. Streamed blocks are stored in `ram` or on `disk`. This is for inference only.
    """
    check_module("module", module)
    arguments.callback(progress)
    arguments.expect("transfer", transfer, transfer is None or hasattr(transfer, "can_pin"), "a Transfer, or None")
    options = Options(resident_blocks, budget_gb, source, prefetch)
    check_not_offloaded(module)
    if any(part.is_meta for part in module_tensors(module)):
        raise WeightliftError("The module has weights on the meta device. Load it first, with load_into.")
    transfer = transfer or transfer_for(as_device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    free = torch.cuda.mem_get_info(transfer.device)[0] if transfer.device.type == "cuda" else memory.free_ram()
    blocks = find_blocks(module)
    placement = plan_placement(module, blocks, options, weights_room(free), math.inf if transfer.can_pin else 0)
    for name in placement.streamed:
        blocks[name].cpu()
    spill_to_disk_tier(module, blocks, placement, transfer.device, Cache(), progress)
    offload = Offload(module, Streamer(blocks, placement, transfer))
    vars(module)[_MARK] = True
    try:
        with releasing(places_outside(module, (blocks[name] for name in placement.streamed))):
            module.to(transfer.device)
        offload.streamer.prepare()
    except BaseException:
        offload.remove()
        raise
    return offload


def weights_room(free: int) -> int:
    return int(free * _WEIGHTS_SHARE)


def check_not_offloaded(module: nn.Module) -> None:
    for inner in module.modules():
        hooks = getattr(vars(inner).get("_diffusers_hook"), "hooks", ())
        foreign = "group_offloading" in hooks or getattr(vars(inner).get("_hf_hook"), "offload", False)
        if foreign or is_streamed(inner) or _MARK in vars(inner):
            raise WeightliftError(
                "This model is already offloaded, and cannot be offloaded twice. Remove the first offload."
            )


def plan_placement(
    module: nn.Module,
    blocks: Mapping[str, nn.Module],
    options: Options,
    room: int,
    pin_limit: float,
    extra: Mapping[str, int] | None = None,
) -> Placement:
    """`extra` is the bytes that will join each block before it runs, or under "" the rest of the model."""
    extra = extra or {}
    sizes = {name: slab_bytes(module_tensors(block)) + extra.get(name, 0) for name, block in blocks.items()}
    outside = places_outside(module, blocks.values())
    held = slab_bytes({id(part): part for _, _, tensor in outside for part in plain_tensors(tensor)}.values())
    in_files = {name for name, block in blocks.items() if is_in_files(block)}
    # A pinned block's tensors are in its own slab, which a shared layer cannot do for two owners.
    return place(sizes, held + extra.get("", 0), in_files, options, room, pin_limit, sharing(blocks, outside))


def spill_to_disk_tier(
    module: nn.Module,
    blocks: Mapping[str, nn.Module],
    placement: Placement,
    device: torch.device,
    cache: Cache,
    progress: Progress | None,
) -> None:
    """Give the blocks that are placed on disk a file to be read from."""
    on_disk = [blocks[name] for name, tier in placement.tiers.items() if tier == "disk"]
    spill(on_disk, cache, progress)
    if on_disk and device.type == "cpu":
        leave_files(places_outside(module, (blocks[name] for name in placement.streamed)))
