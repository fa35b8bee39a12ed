"""diffusers' `load_lora_weights` as the judge of a saved LoRA."""

import copy
import logging
from unittest import mock

import diffusers.loaders
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open

LOADERS = {
    "wan": "Wan",
    "animate": "Wan",
    "flux": "Flux",
    "chroma": "Flux",
    "flux2": "Flux2",
    "klein": "Flux2",
    "flux3": "Flux3",
    "hunyuanvideo": "HunyuanVideo",
    "framepack": "HunyuanVideo",
    "ltxvideo": "LTXVideo",
    "ltx2": "LTX2",
    "ltx23": "LTX2",
    "qwenimage": "QwenImage",
    "qwenimage21": "QwenImage",
    "zimage": "ZImage",
    "h3": "MiniMaxH3",
    "krea2": "Krea2",
    "anima": "Anima",
    "sd3": "SD3",
    "sdxl": "StableDiffusionXL",
}
"""By model, how the name of its pipeline's mixin starts."""


def merged_by_diffusers(name, modules, path):
    """A copy of a pipeline's modules, by their folders, with the file loaded and merged. Every tensor must be taken."""
    mixin, modules = getattr(diffusers.loaders, f"{LOADERS[name]}LoraLoaderMixin"), copy.deepcopy(modules)
    pipeline = type("Pipeline", (mixin,), {"components": dict(modules.items()), "hf_device_map": None})()
    vars(pipeline).update(dict.fromkeys(mixin._lora_loadable_modules) | dict(modules.items()))
    with mock.patch.object(logging.Logger, "warning") as warning:
        pipeline.load_lora_weights(path)
    assert not [call for call in warning.call_args_list if "unexpected keys" in str(call)]
    adapted = [(parent, own, layer) for parent in modules.modules() for own, layer in parent.named_children()]
    adapted = [own for own in adapted if isinstance(own[2], BaseTunerLayer)]
    with safe_open(path, "pt") as file:
        assert len(adapted) == sum(key.endswith("lora_A.weight") for key in file.keys())  # noqa: SIM118
    with torch.no_grad():
        for parent, own, layer in adapted:
            layer.merge()
            setattr(parent, own, layer.get_base_layer())
    return modules
