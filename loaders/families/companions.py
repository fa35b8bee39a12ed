"""The names of a diffusers pipeline's text encoders and VAE, as ComfyUI has them."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

COMFY_PREFIX = "model.diffusion_model."
_CONNECTOR = re.compile(r"(?:video|audio)_embeddings_connector\.")
_T5_XXL_HIDDEN = 10240
_UNQUANTIZED = {
    **{f"{prefix}encoder.layers.0.mlp.fc1.weight": "a CLIP" for prefix in ("", "text_model.")},
    "transformer.resblocks.0.ln_1.weight": "a CLIP",
    "model.encoder.layers.0.mixer.Wqkv.weight": "a Jina CLIP",
    "model.encoder.layers.0.pre_self_attn_layernorm.weight": "a T5Gemma",
    "bert.encoder.layer.0.attention.self.query.weight": "a BERT",
}
_FIRST_LAYERS = (
    *_UNQUANTIZED,
    "encoder.block.0.layer.0.SelfAttention.k.weight",
    *(f"{prefix}layers.0.input_layernorm.weight" for prefix in ("", "model.", "model.language_model.")),
)
_WAN_SHARED: tuple[_Rule, ...] = (
    (r"(?<=\d\.)norm1\.", "residual.0."),
    (r"(?<=\d\.)conv1\.", "residual.2."),
    (r"(?<=\d\.)norm2\.", "residual.3."),
    (r"(?<=\d\.)conv2\.", "residual.6."),
    (r"conv_shortcut", "shortcut"),
    (r"^quant_conv", "conv1"),
    (r"^post_quant_conv", "conv2"),
    (r"conv_in", "conv1"),
    (r"norm_out", "head.0"),
    (r"conv_out", "head.2"),
    (r"mid_block\.resnets\.(\d)", lambda m: f"middle.{2 * int(m[1])}"),
    (r"mid_block\.attentions\.0", "middle.1"),
)
_WAN_21: tuple[_Rule, ...] = (
    (r"down_blocks", "downsamples"),
    (r"up_blocks\.(\d)\.resnets\.(\d)", lambda m: f"upsamples.{4 * int(m[1]) + int(m[2])}"),
    (r"up_blocks\.(\d)\.upsamplers\.0", lambda m: f"upsamples.{4 * int(m[1]) + 3}"),
)
_WAN_22: tuple[_Rule, ...] = (
    (r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples"),
    (r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.2"),
    (r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.3"),
)
_LTX: tuple[_Rule, ...] = (
    (r"_blocks:", "_blocks."),
    (r"resnets", "res_blocks"),
    (r"conv_shortcut\.conv", "conv_shortcut"),
    (r"norm3", "norm3.norm"),
    (r"^decoder\.(?=time_embedder|scale_shift_table)", "decoder.last_"),
    (r"^latents_(mean|std)$", r"per_channel_statistics.\1-of-means"),
)


def vae_names(names: Collection[str]) -> dict[str, str]:
    """ComfyUI converts diffusers' image and HunyuanVideo VAEs itself, but not LTX-Video's or Wan's."""
    if "latents_mean" in names and "decoder.conv_in.conv.weight" in names:
        return _renamed(names, (*_ltx_stages(names), *_LTX))
    if "decoder.norm_out.gamma" not in names:
        return _renamed(names, ())
    nested = any(".upsampler." in name for name in names)
    return _renamed(names, (*_WAN_SHARED, *(_WAN_22 if nested else _WAN_21)))


def _ltx_stages(names: Collection[str]) -> Iterator[_Rule]:
    """ComfyUI numbers the stages in the order that they run, and each version of the VAE has different ones."""
    down = [f"down_blocks.{n}.{part}" for n in range(4) for part in ("resnets", "downsamplers.0", "conv_out")]
    up = [f"up_blocks.{n}.{part}" for n in range(4) for part in ("conv_in", "upsamplers.0", "resnets")]
    middle = "mid_block.resnets"
    for side, flat, stages in (("encoder", "down", [*down, middle]), ("decoder", "up", [middle, *up])):
        present = [stage for stage in stages if any(name.startswith(f"{side}.{stage}.") for name in names)]
        for number, stage in enumerate(present):
            block = re.escape(f"{side}.{stage.removesuffix('.resnets')}.")
            ahead = "(?=resnets|time_embedder)" if stage.endswith("resnets") else ""
            # The colon keeps a later rule from taking the new number for an old one.
            yield f"^{block}{ahead}", f"{side}.{flat}_blocks:{number}."


def text_encoder_names(names: Collection[str]) -> dict[str, str]:
    """transformers saves a bare CLIP or Llama without the prefix that it has inside a larger model."""
    rules: tuple[_Rule, ...] = ()
    if "encoder.layers.0.mlp.fc1.weight" in names:
        rules = ((r"^(?!text_projection)", "text_model."),)
    elif "layers.0.input_layernorm.weight" in names and "layers.0.self_attn.sinks" not in names:
        rules = ((r"^", "model."),)
    elif "model.language_model.layers.0.self_attn.k_proj.bias" in names:
        rules = ((r"^model\.language_model\.", "model."), (r"^model\.visual\.", "visual."))
    elif "encoder.embed_tokens.weight" in names and "shared.weight" not in names:
        rules = ((r"^encoder\.embed_tokens", "shared"),)
    return _renamed(names, rules)


def saved_encoder_names(names: Collection[str]) -> dict[str, str]:
    """The names by which ComfyUI knows a file, for those of the encoder that it built.

    It tells Qwen3.5 and the smaller Qwen3-VL by transformers' names, and then shortens them. It takes LTX-2's
    connectors from under the diffusion model's prefix.
    """
    is_vl = any(name.startswith("visual.deepstack_merger_list.") for name in names)
    by_long_names = any(".linear_attn." in name for name in names) or (
        is_vl and not any(name.startswith("model.layers.49.") for name in names)
    )

    def long_name(name: str) -> str:
        if name.startswith("model.lm_head."):
            return name.removeprefix("model.")
        return re.sub(r"^visual\.", "model.visual.", re.sub(r"^model\.", "model.language_model.", name))

    prefixed = {name: COMFY_PREFIX + name for name in names if _CONNECTOR.match(name)}
    return {name: long_name(name) if by_long_names else name for name in names} | prefixed


def _renamed(names: Collection[str], rules: Sequence[_Rule]) -> dict[str, str]:
    renamed = {name: name for name in names}
    for pattern, replacement in rules:
        renamed = {name: re.sub(pattern, replacement, now) for name, now in renamed.items()}
    return renamed


def unquantized_encoder(shapes: Mapping[str, tuple[int, ...]]) -> tuple[str, str] | None:
    """If ComfyUI builds this encoder from plain layers whatever its file says: its kind, and its names' prefix."""
    last = "encoder.block.23.layer.1.DenseReluDense"
    is_xxl = f"{last}.wi.weight" in shapes or shapes.get(f"{last}.wi_1.weight", (0,))[0] == _T5_XXL_HIDDEN
    if "encoder.final_layer_norm.weight" in shapes and not is_xxl:
        return "a T5 below XXL", "encoder."
    if "vision_model.encoder.layers.0.mlp.fc1.weight" in shapes and not is_text_encoder(shapes):
        return "an image encoder", ""
    return next(((kind, "") for name, kind in _UNQUANTIZED.items() if name in shapes), None)


def needs_sentencepiece(names: Collection[str]) -> bool:
    """Whether ComfyUI wants its tokenizer in the file. It has T5's, and takes a T5 that brings one for a UMT5."""
    is_t5, is_umt5 = (
        f"encoder.block.{n}.layer.0.SelfAttention.relative_attention_bias.weight" in names for n in (0, 1)
    )
    return is_umt5 or not is_t5


def is_text_encoder(names: Collection[str]) -> bool:
    return any(name in names for name in _FIRST_LAYERS)
