"""Two MODELs' predictions for the same inputs, with one of them on the card at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import nodes
import torch

from ....loaders.common import Meter, WeightliftError
from .. import session
from ..contract import Patcher

_MOST_FRAMES = 4


@dataclass(frozen=True)
class Settings:
    positive: Any
    negative: Any
    latent: Mapping[str, Any]
    steps: int
    cfg: float
    seed: int
    denoise: float


@dataclass
class _Run:
    """What a model got and gave at each step, on the CPU, and the latent that it ended with."""

    inputs: list[torch.Tensor] = field(default_factory=list)
    predictions: list[torch.Tensor] = field(default_factory=list)
    latent: Any = None


@dataclass(frozen=True)
class Comparison:
    errors: list[float]
    """At each step, in percent."""
    pictures: torch.Tensor | None
    """Each has the reference's on its left."""


def compare_models(reference: Patcher, model: Patcher, settings: Settings, vae: Any) -> Comparison:
    """The model gets the reference's inputs, so that a step's error does not carry over into the next.

    For its picture it runs once more, from its own steps.
    """
    _check_alike(reference, model)
    meter = Meter(session.progress_bar(), settings.steps * (2 if vae is None else 3))
    given = settings.latent
    ratios = given.get("downscale_ratio_spacial"), given.get("downscale_ratio_temporal")
    latent = comfy.sample.fix_empty_latent_channels(reference, given["samples"], *ratios)
    sigmas = comfy.samplers.KSampler(reference, settings.steps, "cpu", "euler", "simple", settings.denoise).sigmas

    def run(own: Patcher, inputs: Sequence[torch.Tensor] = ()) -> _Run:
        made, noise = _Run(), comfy.sample.prepare_noise(latent, settings.seed, given.get("batch_index"))
        sampler = comfy.samplers.KSAMPLER(_euler, {"made": made, "inputs": inputs, "meter": meter})
        arguments = (own, noise, settings.cfg, sampler, sigmas, settings.positive, settings.negative, latent)
        made.latent = comfy.sample.sample_custom(*arguments, given.get("noise_mask"), seed=settings.seed)
        return made

    expected = run(reference)
    _check_finite(expected, "reference")
    comfy.model_management.unload_all_models()
    found = run(model, expected.inputs)
    _check_finite(found, "model")
    pairs = zip(found.predictions, expected.predictions, strict=True)
    errors = [100 * float((ours - theirs).norm() / theirs.norm().clamp(min=1e-30)) for ours, theirs in pairs]
    return Comparison(errors, None if vae is None else _side_by_side(vae, expected.latent, run(model).latent))


def _euler(
    model: Any,
    x: torch.Tensor,
    sigmas: torch.Tensor,
    extra_args: dict[str, Any],
    made: _Run,
    inputs: Sequence[torch.Tensor],
    meter: Meter,
    **_: Any,
) -> torch.Tensor:
    """A prediction is the direction of a step: the velocity of a flow model, and the noise of an older one."""
    for step in range(len(sigmas) - 1):
        x = inputs[step].to(x) if inputs else x
        direction = (x - model(x, sigmas[step] * x.new_ones(len(x)), **extra_args)) / sigmas[step]
        made.inputs.append(x.to("cpu", copy=True))
        mask = extra_args.get("denoise_mask")  # outside it, any model gives the latent back
        made.predictions.append((direction if mask is None else direction * mask).float().cpu())
        x = x + direction * (sigmas[step + 1] - sigmas[step])
        meter.advance(1)
    return x


def _check_alike(reference: Patcher, model: Patcher) -> None:
    kinds = [(type(own.model.diffusion_model), type(own.model.latent_format)) for own in (reference, model)]
    if kinds[0] != kinds[1]:
        first, second = (type(own.model.model_config).__name__ for own in (reference, model))
        raise WeightliftError(
            f"Compare Models has a {first} as its reference and a {second} as its model, which cannot take the same "
            "inputs. Connect two versions of one model, such as before and after FP8 Optimize."
        )


def _check_finite(run: _Run, which: str) -> None:
    if not all(bool(prediction.isfinite().all()) for prediction in run.predictions):
        raise WeightliftError(
            f"Compare Models: the {which} gives NaN or infinite values, which would be a black picture. Lower its "
            "LoRAs' strengths, or load it in bf16."
        )


def _side_by_side(vae: Any, *latents: Any) -> torch.Tensor:
    """A few frames, evenly spread, of a clip or a batch."""
    decoded = []
    for latent in latents:
        (frames,) = nodes.VAEDecode().decode(vae, {"samples": latent})
        if frames.ndim != 4:
            raise WeightliftError("Compare Models shows only pictures, and this VAE gives none. Disconnect it.")
        decoded.append(frames[torch.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).round().long()])
    return torch.cat(decoded, 2)
