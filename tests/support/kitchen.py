"""Layers in ComfyUI's packed and rotated formats, written and read by comfy-kitchen alone."""

import json

import comfy_kitchen.tensor as layouts
import torch

FORMATS = ("int8_convrot", "nvfp4", "w4a8", "w6a8")
_INT8, _GROUPED = "TensorWiseINT8Layout", "AsymW4A8Int8Layout"
_CONVROT = {"per_channel": True, "convrot": True}
# The layout, its quantizer's arguments, and the layer's marker.
VARIANTS = {
    "int8_convrot": (_INT8, _CONVROT, {"format": "int8_tensorwise", "convrot": True}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}, {"format": "nvfp4"}),
    "w4a8": (_GROUPED, {}, {"format": "asym_w4a8_int8", "convrot": True, "group_size": 16}),
    "w6a8": (_GROUPED, {"bits": 6}, {"format": "w6a8_int8"}),
    "convrot_w4a4": ("TensorCoreConvRotW4A4Layout", {}, {"format": "convrot_w4a4", "linear_dtype": "int8"}),
    "int8_convrot in 64s, as convert_to_quant marks it": (
        _INT8,
        _CONVROT | {"convrot_groupsize": 64},
        {"format": "int8_tensorwise", "orig_dtype": "torch.bfloat16", "convrot": True, "convrot_groupsize": 64}
        | {"per_row": True},
    ),
    "int8_convrot in 16s, under params": (
        _INT8,
        _CONVROT | {"convrot_groupsize": 16},
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 16}},
    ),
    "w4a8 in groups of 32, with fp32 scales": (
        _GROUPED,
        {"group_size": 32, "scale_dtype": torch.float32},
        {"format": "asym_w4a8_int8", "group_size": 32},
    ),
    "w4a8 without a codebook": (_GROUPED, {"codebook": False}, {"format": "asym_w4a8_int8"}),
}
_IN_64S = {"convrot_groupsize": 64}
# Its plain torch code takes these, and its CUDA kernels do not.
NOT_ON_A_GPU = {
    f"{name}, rotated in 64s": (layout, arguments | _IN_64S, options | _IN_64S)
    for name, (layout, arguments, options) in VARIANTS.items()
    if layout == _GROUPED
}


def marker(**options):
    return torch.tensor(list(json.dumps(options).encode()), dtype=torch.uint8)


def options_of(tensors, name):
    return json.loads(bytes(tensors[name.removesuffix("weight") + "comfy_quant"].tolist()))


def encoded(weights, variant, names):
    """The weights with these quantized."""
    tensors, (layout, arguments, options) = dict(weights), (VARIANTS | NOT_ON_A_GPU)[variant]
    for name in names:
        tensors |= layouts.QuantizedTensor.from_float(weights[name].float(), layout, **arguments).state_dict(name)
        tensors[name.removesuffix("weight") + "comfy_quant"] = marker(**options)
    return tensors


def decoded(tensors):
    """The weights that a file's tensors stand for."""
    layers = [name.removesuffix("comfy_quant") for name in tensors if name.endswith(".comfy_quant")]
    parts = tuple(layer + leaf for layer in layers for leaf in ("weight_", "comfy_quant", "input_scale", "pre_quant"))
    weights = {name: tensor for name, tensor in tensors.items() if not name.startswith(parts)}
    return weights | {f"{layer}weight": _decoded(tensors, f"{layer}weight") for layer in layers}


def _decoded(tensors, name):
    if options_of(tensors, name)["format"].startswith("float8"):
        return tensors[name].float() * tensors[f"{name}_scale"]
    return weight_of(tensors, name).dequantize() * tensors.get(name.removesuffix("weight") + "pre_quant_scale", 1)


def weight_of(tensors, name, dtype=torch.float32):
    """A file's layer as the library's quantized tensor."""
    options, data = options_of(tensors, name), tensors[name]
    options |= options.get("params", {})
    format, scale, rotation = options["format"], tensors.get(f"{name}_scale"), options.get("convrot_groupsize", 256)
    if format == "int8_tensorwise":
        layout, bits, own = _INT8, 8, {"convrot": options.get("convrot", False), "convrot_groupsize": rotation}
    elif format == "nvfp4":
        layout, bits, own, scale = VARIANTS[format][0], 4, {"block_scale": scale}, tensors[f"{name}_scale_2"]
    elif format == "convrot_w4a4":
        layout, bits, own = VARIANTS[format][0], 4, {"convrot_groupsize": rotation}
    else:
        layout, bits, scale = _GROUPED, 6 if format == "w6a8_int8" else 4, tensors[f"{name}_s_rel"]
        own = {"s_channel": tensors[f"{name}_s_channel"], "codebook": tensors.get(f"{name}_codebook")}
        own |= {"group_size": options.get("group_size", 16), "convrot_groupsize": rotation}
    shape = len(data), data.shape[1] * 8 // bits
    params = getattr(layouts, layout).Params(scale=scale, orig_dtype=dtype, orig_shape=shape, **own)
    return layouts.QuantizedTensor(data, layout, params)
