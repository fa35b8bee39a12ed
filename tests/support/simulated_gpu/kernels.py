"""Every CUDA kernel of torch, replaced by the CPU's with a GPU's rules about devices, copies and waits."""

import warnings
import zlib

import torch

from . import matmuls, memory, streams
from .state import card

_READ_BY_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "allclose"}
_ASK_THE_DEVICE = {"scaled_dot_product_attention", "rms_norm"}  # composites that choose a kernel by the hardware
_NO_KERNELS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "_reshape_copy"}
_NO_KERNELS |= {"set_", "is_set_to", "is_pinned", "record_stream"}
_DISPATCH_KEYS = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
_LIBRARY = torch.library.Library("aten", "IMPL")


def _checksum(tensor):
    return zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy())


def _copy(target, source, non_blocking=False):
    source = source if isinstance(source, torch.Tensor) else torch.tensor(source)
    streams.launch("copy_", [source], [target])
    into, out_of = memory.on_host(target), memory.on_host(source)
    into.copy_(out_of)
    if target.is_cuda == source.is_cuda or not target.numel():
        card.count("kernel.copy_")
        return target
    near, far = (out_of, target) if target.is_cuda else (into, source)
    pinned = memory.pinned_from(near) if near.is_contiguous() and (non_blocking or near.dtype == far.dtype) else 0
    if 0 < pinned < near.nbytes:
        raise RuntimeError("CUDA error (simulated): invalid argument; a copy runs past the end of its pinned range")
    # A blocking copy converts on the CPU, so the bus carries the device's dtype.
    nbytes = target.numel() * (near if non_blocking else far).element_size()
    card.count(f"{'up' if target.is_cuda else 'down'}.{'pinned' if pinned else 'pageable'}", nbytes)
    if not non_blocking or not (pinned or target.is_cuda):
        streams.wait_on_host(streams.current_stream().clock, "copy")
    elif pinned and target.is_cuda:
        _must_stay(near)
    elif pinned:
        _arrives_late(near)
    return target


def _must_stay(source):
    def check():
        if _checksum(source) != before:
            card.races.append("pinned memory was overwritten before its upload was waited for")

    before = _checksum(source)
    streams.when_waited_for(check)


def _arrives_late(target):
    def arrive():
        with torch.inference_mode():
            target.copy_(values)

    values = target.clone()
    target.reshape(-1).view(torch.uint8).fill_(memory.UNWRITTEN)
    streams.when_waited_for(arrive)


def _to_copy(tensor, dtype=None, layout=None, device=None, pin_memory=None, non_blocking=False, memory_format=None):
    order = memory_format or torch.preserve_format
    out = torch.empty_like(tensor, dtype=dtype, device=device or tensor.device, memory_format=order)
    return out if out.is_meta else out.copy_(tensor, non_blocking)


def _resize(tensor, size, memory_format=None):
    grown = torch.empty(size, dtype=tensor.dtype, device=memory.CUDA)
    kept = min(tensor.numel(), grown.numel())
    grown.view(-1)[:kept].copy_(tensor.reshape(-1)[:kept])
    tensor.data = grown
    return tensor


def _tensors(value):
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def _mapped(change, value):
    """Several times faster than torch's tree_map, which would take a third of a test's time."""
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(change, item) for item in value)
    return change(value)


def _on_cpu(operator):
    name, parameters = operator._schema.name.removeprefix("aten::"), operator._schema.arguments
    names = [p.name for p in parameters]
    written = [p.name for p in parameters if p.alias_info and p.alias_info.is_write]

    def kernel(*args, **kwargs):
        given = dict(zip(names, args, strict=False)) | kwargs
        reads = _tensors([value for key, value in given.items() if key != "indices"])
        writes = _tensors([given.get(key) for key in written])
        if "device" not in given and not all(t.is_cuda for t in [*(t for t in reads if t.ndim), *writes]):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({name})")
        matmuls.check(name, given)
        compute = matmuls.block_scaled if any(given.get("swizzle_a", ())) else operator
        stays = (given.get("device") or memory.CUDA).type == "cuda"
        aliases = {}

        def lowered(value):
            if isinstance(value, torch.Tensor) and value.is_cuda:
                alias = memory.on_host(value)
                aliases[id(alias)] = alias, value
                return alias
            return memory.CPU if isinstance(value, torch.device) and value.type == "cuda" else value

        def lifted(value):
            if not (stays and isinstance(value, torch.Tensor)):
                return value
            if id(value) in aliases:
                original = aliases[id(value)][1]
                if original.shape != value.shape:  # an `out` that was resized
                    original.data = memory.onto_device(value)
                return original
            if "empty" in name:
                value.untyped_storage().fill_(0 if card.is_rehearsing else memory.UNWRITTEN)
            return memory.onto_device(value)

        options = {key: _mapped(lowered, value) for key, value in kwargs.items()}
        result = _mapped(lifted, compute(*_mapped(lowered, args), **options))
        if "empty" not in name:
            card.count(f"kernel.{name}")
            streams.launch(name, reads, [*writes, *_tensors(result)])
        if name in _READ_BY_HOST:
            streams.wait_on_host(streams.current_stream().clock, "item")
        return result

    return kernel


def install():
    own = {"aten::copy_": _copy, "aten::_to_copy": _to_copy, "aten::resize_": _resize}
    for qualified in torch._C._dispatch_get_all_op_names():
        if not qualified.startswith("aten::"):
            continue
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        operator = getattr(getattr(torch.ops.aten, name), overload or "default")
        computes = any(torch._C._dispatch_has_kernel_for_dispatch_key(qualified, key) for key in _DISPATCH_KEYS)
        views = operator.is_view or name in _NO_KERNELS or torch.Tag.inplace_view in operator.tags
        if qualified in own or ((computes or name in _ASK_THE_DEVICE) and not views):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # each replacement is announced
                _LIBRARY.impl(operator, own.get(qualified) or _on_cpu(operator), "CUDA", allow_override=True)
