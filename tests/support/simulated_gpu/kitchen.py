"""comfy-kitchen's CUDA kernels, rehearsed: they check their arguments, and then its plain torch code computes.

A call that the CUDA backend's declared constraints accept goes through that backend's own Python and into its compiled
library, which finds no device to launch on. Any other complaint is one that a card would raise too. Only what the
library leaves to the device is restated here: shared memory, alignment, and the shapes of CUTLASS and cuBLAS.
"""

import re
from functools import partial

import torch
from comfy_kitchen import registry
from comfy_kitchen.backends import cuda
from comfy_kitchen.constraints import validate_function_call

from .matmuls import ALIGNMENT, check_aligned
from .state import card

_QUANTIZED = re.compile("fp8|fp4|int8|w4a4|rotate")
_NO_DEVICE = re.compile("CUDA driver|no CUDA-capable|failed to query|launch failed|cuBLAS(Lt)? (handle|not avail)")
_SHARED_MEMORY = re.compile(r"shared memory request \((\d+) bytes\)")
_STATIC_SHARED_BYTES = 132  # a block's reduction, which comes on top of what a kernel asks for
_LIBRARY, _as_capsule, _implementation = cuda._C, cuda._wrap_for_dlpack, registry.get_implementation
_passed = set()


class _Kernels:
    """The compiled library, given tensors in place of their capsules."""

    def __getattr__(self, name):
        return partial(_launch, name, getattr(_LIBRARY, name))


def _launch(name, kernel, *args, **kwargs):
    """Returns whether the kernel takes the call, for those that may decline."""

    def lowered(value):
        return _as_capsule(value) if isinstance(value, torch.Tensor) else value

    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
    try:
        kernel(*map(lowered, args), **{key: lowered(value) for key, value in kwargs.items()})
    except RuntimeError as error:
        if not _NO_DEVICE.search(str(error)):
            raise
        if (asked := _SHARED_MEMORY.search(str(error))) and int(asked[1]) + _STATIC_SHARED_BYTES > card.shared_memory:
            raise RuntimeError(f"{name} (simulated): the card cannot meet a {asked[0]}") from None
    # That one is given rows of larger outputs, and writes them value by value.
    check_aligned(name, tensors[:1] if name == "quantize_w4a8_convrot" else tensors)
    if name == "cublas_gemm_int8" and any(length % 4 for length in tensors[1].shape):
        raise RuntimeError(f"{name} (simulated) needs a weight in multiples of 4, not {tuple(tensors[1].shape)}")
    if name.startswith("cutlass_") or name.endswith("_chunked"):
        out = next(tensor for tensor in reversed(tensors) if tensor.ndim == 2)
        return not (tensors[0].shape[1] % 8 or out.shape[1] * out.element_size() % ALIGNMENT)
    return True


def _traits(value):
    """All that a kernel's checks can see of an argument."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT
    return value


def _rehearsed(name, compute, *args, **kwargs):
    seen = {key: bool(value) if key == "stochastic_rounding" else _traits(value) for key, value in kwargs.items()}
    call = name, card.capability, *map(_traits, args), *seen.items()
    if call not in _passed:
        for cache in (value for key, value in vars(cuda).items() if re.search("(device|memory)\\w*_cache$", key)):
            cache.clear()  # a test may have changed the card
        with card.rehearsal():
            getattr(cuda, name)(*args, **kwargs)
        _passed.add(call)
    card.count(f"kitchen.{name}")
    return compute(*args, **kwargs)


def _get_implementation(name, backend=None, kwargs=None):
    compute, constraints = _implementation(name, backend, kwargs), registry.get_constraints("cuda", name)
    if backend or not (kwargs and constraints and _QUANTIZED.search(name)):
        return compute
    accepted = validate_function_call(constraints, kwargs, card.capability).success
    return partial(_rehearsed, name, compute) if accepted else compute


def install():
    for backend in ("cuda", "triton"):
        registry.disable(backend)
    registry.get_implementation = _get_implementation
    cuda._C, cuda._wrap_for_dlpack = _Kernels(), torch.Tensor.detach
