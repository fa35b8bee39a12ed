"""Pictures from google/ddpm-cifar10-32, a trained diffusion model, with its convolutions rounded as matrices."""

import importlib
from collections.abc import Iterator
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import harness
import rounded
import torch
from environment import import_pack
from harness import Row
from torch import nn

_REPOSITORY = "google/ddpm-cifar10-32"
_STEPS, _SEEDS, _CALIBRATION_SEEDS = 10, range(32), range(1000, 1008)
_FORMATS = ("nvfp4", "w4a8", "w6a8", "int8_convrot")


class _AsMatrix(nn.Module):
    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.kernel, self.options = convolution.kernel_size, (convolution.stride, convolution.padding)
        self.linear = nn.Linear(convolution.weight[0].numel(), convolution.out_channels)
        self.linear.weight, self.linear.bias = nn.Parameter(convolution.weight.flatten(1)), convolution.bias  # type: ignore[assignment]
        self.unfolds = False

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        stride, padding = self.options
        if self.unfolds:  # so that the calibration sees the matrix's inputs
            self.linear(nn.functional.unfold(x, self.kernel, padding=padding, stride=stride).mT)  # type: ignore[arg-type]
        weight = self.linear.weight.view(-1, x.shape[1], *self.kernel)
        return nn.functional.conv2d(x, weight, self.linear.bias, stride, padding)


def unet() -> Any:
    """The first and the last convolution stay as they are."""
    model = importlib.import_module("diffusers").UNet2DModel.from_pretrained(_REPOSITORY).eval()
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Conv2d) and "block" in name:
            model.set_submodule(name, _AsMatrix(layer))
    return model.requires_grad_(False)


def pictures(model: Any, seeds: range) -> torch.Tensor:
    scheduler = importlib.import_module("diffusers").DDIMScheduler.from_pretrained(_REPOSITORY)
    scheduler.set_timesteps(_STEPS)
    x = torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
    for timestep in scheduler.timesteps:
        x = scheduler.step(model(x, timestep).sample, timestep, x).prev_sample
    return x.clamp(-1, 1)


@torch.no_grad()
def errors() -> dict[str, list[list[float]]]:
    """For each format, ours and the peer's: each picture's root mean square error, in percent of the range."""
    model = unet()
    expected, matrices = pictures(model, _SEEDS), [own for own in model.modules() if isinstance(own, _AsMatrix)]
    for unfolds in (True, False):
        for matrix in matrices:
            matrix.unfolds = unfolds
        if unfolds:
            with import_pack().calibrate(model, probe=False) as calibration:
                pictures(model, _CALIBRATION_SEEDS)

    def judged(own: Any) -> list[float]:
        return [50 * float(error.square().mean().sqrt()) for error in pictures(own, _SEEDS) - expected]

    return {
        format: [judged(rounded.by_us(model, format, calibration=calibration)), judged(rounded.by_peer(model, format))]
        for format in _FORMATS
    }


def rows(folder: Path) -> Iterator[Row]:
    for format, (ours, theirs) in harness.fresh(errors).items():
        for name, own in (("calibrated", ours), (rounded.PEER, theirs)):
            psnr = (40 - 20 * torch.tensor(own).log10()).tolist()
            print(format, name, "PSNR, least and quartiles:", *(f"{db:.1f}" for db in (min(psnr), *quantiles(psnr))))
        print(format, "is better for", sum(a < b for a, b in zip(ours, theirs, strict=True)), "of", len(ours), "seeds")
        yield Row(
            f"ddpm-cifar10-32 in {format}: a picture's error", median(ours), median(theirs), "%", rounded.PEER, within=1
        )
