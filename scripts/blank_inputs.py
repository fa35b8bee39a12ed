"""A node for the demo and the tests: inputs for a sampler where there is no text encoder. It is not in the pack."""

from importlib import import_module
from typing import Any

import torch

_TEXT_LAYERS = (
    "text_embedding.0",
    "txt_in.input_embedder",
    "txt_in",
    "caption_projection.linear_1",
    "cap_embedder.1",
    "context_embedder",
    "condition_proj",
)
_WITH_AUDIO = {"MiniMaxH3Model": ((24, 2, 4, 4), (32, 2, 4)), "LTXAVModel": ((128, 2, 4, 4), (8, 4, 16))}
"""The video and the audio latent of the models that make both."""


class BlankInputs:
    """Seeded random conditioning and an empty latent, in the sizes that a model takes."""

    RETURN_TYPES = ("CONDITIONING", "LATENT")
    FUNCTION = "make"
    CATEGORY = "_for_testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802 - ComfyUI's name
        return {"required": {"model": ("MODEL",), "side": ("INT", {"default": 8, "min": 2})}}

    def make(self, model: Any, side: int) -> tuple[Any, Any]:
        layers = dict(model.model.diffusion_model.named_modules())
        candidates = (*_TEXT_LAYERS, *(name for name in layers if name.endswith("attn2.to_k")))
        width = next(layers[name].in_features for name in candidates if hasattr(layers.get(name), "in_features"))
        pooled = getattr(layers.get("y_embedder.mlp.0"), "in_features", 1280 if "label_emb" in layers else 768)
        generator = torch.Generator().manual_seed(0)
        extras: dict[str, Any] = {"pooled_output": torch.randn(1, pooled, generator=generator)}
        streams = _WITH_AUDIO.get(type(layers[""]).__name__)
        if "audio_patchify_proj" in layers:
            width, extras["frame_rate"] = layers[""].cross_attention_dim + layers[""].audio_cross_attention_dim, 25
        elif "patchify_proj" in layers:
            extras["attention_mask"] = torch.ones(1, 8)
        kind = model.model.latent_format
        shape = (1, kind.latent_channels, *(2, side, side)[-kind.latent_dimensions :])
        latent = torch.zeros(shape)
        if streams:
            latent = import_module("comfy.nested_tensor").NestedTensor([torch.zeros(1, *part) for part in streams])
        return [[torch.randn(1, 8, width, generator=generator), extras]], {"samples": latent}


NODE_CLASS_MAPPINGS = {"BlankInputs": BlankInputs}
