"""Wan Animate, Animate 2 and S2V."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch

from .table import Config, KeyMapping, halves, optional, precise, same, within
from .wan import WAN

_MOTION_STAGES = 7
_AUDIO_INJECTORS = 12


def _blur_kernel(config: Config) -> torch.Tensor:
    taps = torch.tensor([1.0, 3.0, 3.0, 1.0], dtype=torch.float32, device="cpu") / 8
    return taps.outer(taps)


def _activation(comfy: str, diffusers: str) -> KeyMapping:
    return KeyMapping(comfy, f"{diffusers}.act_fn", shapes=((1, -1, 1, 1), (-1,)))


def _motion_convolutions() -> Iterator[KeyMapping]:
    yield from (KeyMapping("0.0", "conv_in"), _activation("0.1", "conv_in"))
    for stage in range(_MOTION_STAGES):
        yield from within(
            str(stage + 1),
            f"res_blocks.{stage}",
            KeyMapping("conv1.0", "conv1"),
            _activation("conv1.1", "conv1"),
            KeyMapping("conv2.1", "conv2"),
            _activation("conv2.2", "conv2"),
            KeyMapping("skip.1", "conv_skip"),
            *optional(*(KeyMapping(f"{name}.0.kernel", computed=_blur_kernel) for name in ("conv2", "skip"))),
        )
    yield KeyMapping(str(_MOTION_STAGES + 1), "conv_out")


WAN_ANIMATE = replace(
    WAN,
    title="Wan Animate",
    markers=(("face_encoder.padding_tokens", "patch_embedding"), ("pose_patch_embedding", "face_encoder.out_proj")),
    base=WAN,
    mappings=(
        *WAN.mappings,
        KeyMapping("pose_patch_embedding"),
        *precise(*within("motion_encoder.enc.net_app.convs", "motion_encoder", *_motion_convolutions())),
        *(KeyMapping(f"motion_encoder.enc.fc.{n}", f"motion_encoder.motion_network.{n}") for n in range(5)),
        KeyMapping("motion_encoder.dec.direction", "motion_encoder.motion_synthesis_weight", suffixes=(".weight", "")),
        *(
            KeyMapping(f"face_encoder.{name}.conv", f"face_encoder.{name}")
            for name in ("conv1_local", "conv2", "conv3")
        ),
        *same("face_encoder.padding_tokens", "face_encoder.out_proj"),
        *precise(
            *within(
                "face_adapter.fuser_blocks.#",
                "face_adapter.#",
                KeyMapping("linear1_q", "to_q"),
                KeyMapping("linear1_kv", ("to_k", "to_v"), split=halves),
                KeyMapping("linear2", "to_out"),
                KeyMapping("q_norm", "norm_q"),
                KeyMapping("k_norm", "norm_k"),
            )
        ),
    ),
)

_INJECTOR = ("q", "k", "v", "o", "norm_q", "norm_k")
_AUDIO_ENCODER = ("padding_tokens", "final_linear", "conv1_local.conv", "conv1_global.conv", "conv2.conv", "conv3.conv")

WAN_S2V = replace(
    WAN,
    title="Wan S2V",
    markers=(("casual_audio_encoder.weights", "patch_embedding"), ("trainable_cond_mask", "frame_packer.proj")),
    base=WAN,
    mappings=(
        *WAN.mappings,
        *same("trainable_cond_mask", "cond_encoder", "casual_audio_encoder.weights"),
        *same(*(f"casual_audio_encoder.encoder.{name}" for name in _AUDIO_ENCODER)),
        *same("frame_packer.proj", "frame_packer.proj_2x", "frame_packer.proj_4x"),
        *precise(
            *same(*(f"audio_injector.injector.{n}.{name}" for n in range(_AUDIO_INJECTORS) for name in _INJECTOR)),
            KeyMapping("audio_injector.injector_adain_layers.#.linear"),
        ),
    ),
)


def _as_animate_2(mapping: KeyMapping) -> KeyMapping:
    """Its makers wrap each block, and diffusers renames only the layers inside attentions."""
    attention = re.match(r"blocks\.#\.(?:self|cross)_attn\.", mapping.comfy)
    diffusers = attention[0] + mapping.names("diffusers")[0].split(".", 3)[3] if attention else ""
    return replace(mapping, diffusers=diffusers, original=re.sub(r"^blocks\.#", "blocks.#.block", mapping.comfy))


# In ComfyUI's layout it has the names of Wan 2.1 I2V, and only the header tells them apart.
WAN_ANIMATE_2 = replace(
    WAN,
    title="Wan Animate 2",
    markers=(("head.modulation", "blocks.0.block.self_attn.q"), ("head.modulation", "blocks.0.self_attn.to_q")),
    base=WAN,
    settings=lambda config: (WAN.settings(config) if WAN.settings else {}) | {"model_type": "animate2"},
    host_version="0.33.0",
    mappings=tuple(map(_as_animate_2, WAN.mappings)),
)
