"""What torch's 8- and 4-bit matrix products require on a GPU, and not on a CPU."""

import torch

from .state import card

ALIGNMENT = 16


def check(name, given):
    if name == "_int_mm":
        _check_int8(given["self"], given["mat2"])
    elif name in ("_scaled_mm", "_scaled_mm_v2"):
        # comfy-kitchen dequantizes after a RuntimeError, and lets the newer function's ValueError through.
        error = RuntimeError if name == "_scaled_mm" else ValueError
        _check_scaled(given["self"], given["mat2"], given.get("bias"), given.get("out_dtype"), error)


def check_aligned(name, tensors):
    """Kernels load 16 bytes at a time. Some need less, but none says so, and a miss ends the CUDA context."""
    for tensor in tensors:
        if tensor.nbytes >= ALIGNMENT and tensor.data_ptr() % ALIGNMENT:
            raise torch.AcceleratorError(f"CUDA error (simulated): misaligned address in {name}")


def block_scaled(a, b, scales_a, _recipe_a, _swizzle_a, scales_b, _recipe_b, _swizzle_b, bias, out_dtype, *_, **__):
    """`_scaled_mm_v2` for nvfp4 and mxfp8, whose swizzled scales the CPU's does not take."""
    from comfy_kitchen.backends import eager  # once the card is there

    def values(data, scales):
        blocks = scales[0].view(len(data) + -len(data) % 128, -1)
        if data.dtype == torch.float4_e2m1fn_x2:
            return eager.dequantize_nvfp4(data.view(torch.uint8), scales[1], blocks, torch.float32)
        return eager.dequantize_mxfp8(data, blocks, torch.float32)

    if card.capability < (10, 0):
        raise RuntimeError("scaled_mm (simulated) needs compute capability 10.0 for scales by blocks")
    product = values(a, scales_a) @ values(b.t(), scales_b).t()
    return (product if bias is None else product + bias).to(out_dtype)


def _check_int8(a, b):
    if len(a) <= 16 or any(length % 8 for length in b.shape):
        raise RuntimeError(f"_int_mm (simulated) needs over 16 rows, and multiples of 8: {a.shape}, {b.shape}")
    check_aligned("_int_mm", (a, b))


def _check_scaled(a, b, bias, out_dtype, error):
    if card.capability < (8, 9):
        raise NotImplementedError("scaled_mm (simulated) needs compute capability 8.9")
    values = 2 if a.dtype == torch.float4_e2m1fn_x2 else 1
    if values * len(b) % 16 or b.shape[1] % 16:
        raise error(f"scaled_mm (simulated) needs a weight in multiples of 16, not {tuple(b.shape)}")
    if a.dtype == b.dtype == torch.float8_e5m2:
        raise error("scaled_mm (simulated) has no product of two e5m2 matrices")
    if bias is not None and (bias.dtype.itemsize != 2 or out_dtype not in (None, bias.dtype)):
        raise error("scaled_mm (simulated) needs a 16-bit bias, in the result's dtype")
    check_aligned("scaled_mm", (a, b))
