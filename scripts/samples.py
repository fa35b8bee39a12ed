"""Small random-weight instances of real architectures, and LoRAs for them, for the demo, tests and benchmarks."""

import ctypes
import json
import os
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from in_process import import_comfyui
from safetensors.torch import save_file

Shapes = Mapping[str, tuple[int, ...]]

_SET_SPARSE = 0x900C4
_MOST_DRAWN = 1_048_583  # larger tensors repeat their values; a prime, so that no two rows are alike
_TWO_STREAMS = {
    "in_channels": 16,
    "out_channels": 16,
    "vec_in_dim": 768,
    "context_in_dim": 64,
    "hidden_size": 128,
    "mlp_ratio": 4.0,
    "num_heads": 1,
    "depth": 2,
    "depth_single_blocks": 3,
    "axes_dim": [16, 56, 56],
    "qkv_bias": True,
    "guidance_embed": True,
}
_WAN = {"image_model": "wan2.1", "model_type": "t2v", "in_dim": 16, "out_dim": 16}
_LTX2 = {
    "num_layers": 2,
    "caption_channels": 256,
    "rope_type": "split",
    "use_middle_indices_grid": True,
    "causal_temporal_positioning": True,
    "av_ca_timestep_scale_multiplier": 1000.0,
    "connector_num_layers": 1,
    "connector_num_attention_heads": 32,
    **dict.fromkeys(("attention_head_dim", "audio_attention_head_dim", "connector_attention_head_dim"), 8),
    **dict.fromkeys(("cross_attention_dim", "audio_cross_attention_dim"), 256),
}
HEADERS = {"ltx2": {"config": json.dumps({"transformer": _LTX2})}}
"""Metadata for the families whose settings ComfyUI reads from a file's header."""
CONFIGS: dict[str, dict[str, Any]] = {
    "wan": _WAN | {"dim": 128, "num_heads": 1, "ffn_dim": 256, "num_layers": 4},
    "flux": _TWO_STREAMS | {"image_model": "flux", "theta": 10000, "patch_size": 2, "txt_ids_dims": []},
    "hunyuanvideo": _TWO_STREAMS
    | {"image_model": "hunyuan_video", "theta": 256, "patch_size": [1, 2, 2], "vision_in_dim": None}
    | dict.fromkeys(("byt5", "meanflow", "use_cond_type_embedding", "meanflow_sum"), False),
    # These are 256 wide, as int8 convrot needs.
    "wan-256": _WAN | {"dim": 256, "num_heads": 2, "ffn_dim": 512, "num_layers": 2},
    "wan-256-deep": _WAN | {"dim": 256, "num_heads": 2, "ffn_dim": 512, "num_layers": 6},
    "h3": {"image_model": "minimax_h3", "num_layers": 2, "token_refiner_num_layers": 1, "num_attention_heads": 2}
    | dict.fromkeys(("hidden_size", "ffn_hidden_size", "time_embed_hidden_size", "time_embed_dim"), 256)
    | {"text_dim": 64},
    "ltx2": _LTX2 | {"image_model": "ltxav"},
    "wan-1.3b": _WAN | {"dim": 1536, "num_heads": 12, "ffn_dim": 8960, "num_layers": 30},
    "wan-14b": _WAN | {"dim": 5120, "num_heads": 40, "ffn_dim": 13824, "num_layers": 40},
}


def shapes_of(architecture: str, **changes: Any) -> dict[str, tuple[int, ...]]:
    """The tensors of ComfyUI's own model."""
    import_comfyui()
    import comfy.model_detection

    config = comfy.model_detection.model_config_from_unet_config(CONFIGS.get(architecture, {}) | changes)
    config.set_inference_dtype(torch.float32, None)
    with mock.patch("comfy.memory_management.aimdo_enabled", False):  # or layers are built without their weights
        model = config.get_model({}, device=torch.device("meta")).diffusion_model
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def random_weights(shapes: Shapes, dtype: torch.dtype = torch.float32, seed: int = 0) -> dict[str, torch.Tensor]:
    """Values of a size that keeps activations in range: norms near one, and matrices scaled by their width."""
    generator, weights = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        count = torch.Size(shape).numel()
        drawn = torch.randn(min(count, _MOST_DRAWN), generator=generator)
        if len(shape) > 1 and name.endswith("weight"):
            drawn *= torch.Size(shape[1:]).numel() ** -0.5
        else:
            drawn = drawn * 0.1 + name.endswith(("weight", "gamma"))
        whole, rest = divmod(count, _MOST_DRAWN)
        drawn = drawn.to(dtype)
        weights[name] = torch.cat([*[drawn] * whole, drawn[:rest]]).view(shape)
    return weights


def block_linears(shapes: Shapes) -> list[str]:
    matrices = (name for name, shape in shapes.items() if len(shape) == 2 and name.endswith(".weight"))
    return [name.removesuffix(".weight") for name in matrices if "blocks." in name]


def random_lora(
    shapes: Shapes, modules: Iterable[str], rank: int, seed: int, alpha: float | None = None, size: float = 0.1
) -> dict[str, torch.Tensor]:
    """kohya's spelling if there is an alpha, else lora_A and lora_B. `size` is the product's share of the weight."""
    generator = torch.Generator().manual_seed(seed)
    tensors: dict[str, torch.Tensor] = {}
    for module in modules:
        rows, *rest = shapes[f"{module}.weight"]
        down = torch.randn(rank, *rest, generator=generator) * torch.Size(rest).numel() ** -0.5
        up = torch.randn(rows, rank, *[1] * (len(rest) - 1), generator=generator) * size * rank**-0.5
        if alpha is None:
            tensors |= {f"diffusion_model.{module}.lora_A.weight": down, f"diffusion_model.{module}.lora_B.weight": up}
        else:
            stem = "lora_unet_" + module.replace(".", "_")
            tensors |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
            tensors[f"{stem}.alpha"] = torch.tensor(alpha)
    return tensors


def append_zeros(path: Path, nbytes: int) -> None:
    """Lengthen a file by a hole, which takes no disk. On Windows, `truncate` would write every zero."""
    with path.open("r+b") as stream:
        if sys.platform == "win32":
            handle, returned = ctypes.c_void_p(import_module("msvcrt").get_osfhandle(stream.fileno())), ctypes.c_ulong()
            ctypes.windll.kernel32.DeviceIoControl(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(returned), None)
        if nbytes:
            stream.seek(nbytes - 1, os.SEEK_END)
            stream.write(b"\0")


def shard_name(number: int, total: int) -> str:
    return f"diffusion_pytorch_model-{number:05}-of-{total:05}.safetensors"


def write_shards(
    folder: Path, tensors: Mapping[str, torch.Tensor], total: int, metadata: dict[str, str] | None = None
) -> list[Path]:
    """Numbered shards and their index, as diffusers lays them out."""
    folder.mkdir(parents=True, exist_ok=True)
    file_of = {name: shard_name(i * total // len(tensors) + 1, total) for i, name in enumerate(tensors)}
    files = sorted(set(file_of.values()))
    for file in files:
        save_file({name: tensors[name] for name in tensors if file_of[name] == file}, folder / file, metadata)
    index = {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": file_of}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    return [folder / file for file in files]
