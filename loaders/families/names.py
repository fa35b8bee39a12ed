"""What a tensor's name says in a model of any family."""

import math
import re
from collections.abc import Iterable, Mapping

from .blocks import block_of

# torch.compile, activation checkpointing, FSDP and DDP each leave their own attribute in the names.
WRAPPERS = "_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module|_fpw_module|module"
_WRAPPER = re.compile(rf"(?<![^.])(?:{WRAPPERS})\.")
_ADAPTER = re.compile(
    r"[._]lora[._]|\.(?:lokr|hada|oft|boft|glora)_|_lora[12]\.|\.(?:diff(?:_[bm])?|[wb]_norm|set_weight)$"
    r"|^(?:lora|lycoris)_.*\.[ab][12]\.weight$"
)
_INPUT_LAYER = re.compile(
    r"(?:img_in|(?:all_)?x_embedder|patch_embed(?:ding)?|patchify_proj|video_patch_proj|proj_in|first|conv_in"
    r"|input_blocks\.0\.0)(?:\.|$)"
)
_NO_EFFECT = re.compile(
    "|".join(
        (
            # Other models in the same file.
            r"^(?:vae|audio_vae|vocoder|first_stage_model|cond_stage_model|conditioner|text_encoders?)\.",
            r"^(?:text_embedding_projection\.|connectors\.\w*text_proj_in\.)",
            r"^(?:\w+_ema|ema(?:_\w+)?|disc(?:riminator)?|critic)\.",
            # Only for training.
            r"^(?:_?[cu]?repa_projector|self_transcendence_projector|internal_guidance_head|nextlat_predictor)",
            r"^(?:logvar|loss|optimizer|accum_)|(?:_extra_state|num_batches_tracked)$",
            # Tables that the model or the sampler computes for itself.
            r"^(?:model_sampling\.|denoiser\.sigmas|(?:sqrt_|log_)?\w*alphas_cumprod|betas$|posterior_|pos_embedder\.)",
            r"(?:inv_freq|freqs|freqs_cis|position_ids|pos_embed\.pos_embed)$",
            # In published Z-Image, Krea 2 and pruned H3 files, and used by no model.
            r"^(?:norm_final\.weight|last\.(?:up|down)\.weight|adaln_(?:basis|mean))$",
            r"(?:input_scale|scale_input|output_scale|[kv]+_scale|comfy_quant|comfy_attention\.config)$",
        )
    )
)
_FEWEST_VALUES = 64


def unwrapped(name: str) -> str:
    """A name without the wrappers that were around the model or its parts while it trained."""
    return _WRAPPER.sub("", name)


def is_adapter_key(name: str) -> bool:
    """Whether a name can only be a LoRA's. A model may have an `up.weight` or an `alpha` too."""
    return _ADAPTER.search(name) is not None


def is_input_layer(name: str) -> bool:
    """Whether it is the layer that takes the latent, which variants give more channels."""
    return _INPUT_LAYER.match(name) is not None


def has_effect(name: str) -> bool:
    """Whether it may be a tensor that a model computes with, by its name."""
    return not _NO_EFFECT.search(name)


def has_inner_module(names: Iterable[str]) -> bool:
    """Whether some part is called `module`, which in a model of no known family may be its own name."""
    return any(".module." in re.sub(rf"^(?:(?:{WRAPPERS})\.)*|_\w+_module\.module\.", "", name) for name in names)


def weights_among(shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    """Those of a file's leftover tensors that a model would compute with, as opposed to markers and counters."""
    return [
        name
        for name, shape in shapes.items()
        if math.prod(shape) >= (1 if block_of(name) else _FEWEST_VALUES) and has_effect(name)
    ]
