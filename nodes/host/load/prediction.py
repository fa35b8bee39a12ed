"""What a UNet predicts and how its noise is scheduled, which files give as markers beside the weights."""

from collections.abc import Collection
from typing import Any

import comfy.model_base
import comfy.model_sampling
import torch

from ....loaders.model.pipeline import V_PREDICTION, ZERO_TERMINAL_SNR
from ..contract import Patcher

UNREAD_MARKERS = "it is sampled as v-prediction; after ComfyUI's own loader, that takes ModelSamplingDiscrete"


def apply_markers(model: Any, names: Collection[str]) -> list[str]:
    """Make a fresh model follow the markers among these names, and return those. The host reads them only for SDXL."""
    kinds = comfy.model_base.ModelType
    markers = [name for name in (V_PREDICTION, ZERO_TERMINAL_SNR) if name in names]
    if not markers or model.model_type not in (kinds.EPS, kinds.V_PREDICTION):
        return []
    config = model.model_config
    model.model_type = kinds.V_PREDICTION if V_PREDICTION in markers else model.model_type
    config.sampling_settings = config.sampling_settings | ({"zsnr": True} if ZERO_TERMINAL_SNR in markers else {})
    model.model_sampling = comfy.model_base.model_sampling(config, model.model_type)
    return markers


def markers_of(patcher: Patcher) -> dict[str, torch.Tensor]:
    """The markers that give a saved file this model's sampling, with what ModelSampling nodes have set."""
    sampling, kinds = patcher.get_model_object("model_sampling"), comfy.model_sampling
    limits = {"sigma_min": sampling.sigma_min, "sigma_max": sampling.sigma_max}
    if isinstance(sampling, kinds.ModelSamplingDiscrete):
        wanted = {V_PREDICTION: isinstance(sampling, kinds.V_PREDICTION), ZERO_TERMINAL_SNR: sampling.zsnr}
        return {name: torch.empty(0) for name in wanted if wanted[name]}
    if type(patcher.model).__name__ != "SDXL" or not isinstance(sampling, kinds.ModelSamplingContinuousEDM):
        return {}
    if isinstance(sampling, kinds.EDM):
        space = patcher.model.latent_format
        has_statistics = hasattr(space, "latents_mean")
        return {"edm_mean": space.latents_mean.clone(), "edm_std": space.latents_std.clone()} if has_statistics else {}
    return {f"edm_vpred.{name}": value.detach().float().cpu() for name, value in limits.items()}
