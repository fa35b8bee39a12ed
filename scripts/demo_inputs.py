"""What the demo's model has for a text encoder and a VAE, and a node that gives both. It is not in the pack.

A word is a fixed vector. A latent is the picture itself, with each square of four pixels as twelve channels.
"""

from importlib import import_module
from typing import Any

import torch
from torch.nn.functional import pad, pixel_shuffle, pixel_unshuffle

SUBJECTS, TIMES = ("house", "tree", "tower"), ("noon", "sunset", "night")
SIDE = 32
_TEXT_WIDTH, _CHANNELS = 4096, 16
_SPREAD = 4.0  # so that a latent's deviation is about 1


def words(subject: str, time: str) -> torch.Tensor:
    numbers = torch.tensor([(*SUBJECTS, *TIMES).index(word) + 1 for word in (subject, time)])
    return torch.outer(numbers.double() / 3, torch.arange(_TEXT_WIDTH).double()).cos().float()


def to_latent(pictures: torch.Tensor) -> torch.Tensor:
    """From ComfyUI's pictures, which have their colours last, to latents of one frame."""
    squares = pixel_unshuffle((pictures.movedim(-1, 1) - 0.5) * _SPREAD, 2)
    return pad(squares, (0, 0, 0, 0, 0, _CHANNELS - squares.shape[1])).unsqueeze(2)


def to_pictures(latent: torch.Tensor) -> torch.Tensor:
    return (pixel_shuffle(latent[:, :12, 0].float(), 2) / _SPREAD + 0.5).clamp(0, 1).movedim(1, -1)


class Decoder:
    """As much of a VAE as VAE Decode calls."""

    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        """ComfyUI's samplers scale their result for Wan's own VAE."""
        return to_pictures(import_module("comfy.latent_formats").Wan21().process_in(latent))


class DemoInputs:
    RETURN_TYPES = ("CONDITIONING", "LATENT", "VAE")
    FUNCTION = "make"
    CATEGORY = "_for_testing"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:  # noqa: N802 - ComfyUI's name
        count = ("INT", {"default": 1, "min": 1})
        return {"required": {"subject": (list(SUBJECTS),), "time": (list(TIMES),), "pictures": count}}

    def make(self, subject: str, time: str, pictures: int = 1) -> tuple[Any, Any, Any]:
        latent = torch.zeros(pictures, _CHANNELS, 1, SIDE // 2, SIDE // 2)
        return [[words(subject, time)[None], {}]], {"samples": latent}, Decoder()


NODE_CLASS_MAPPINGS = {"DemoInputs": DemoInputs}
