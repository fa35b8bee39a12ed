"""Small random-weight diffusers pipelines of this year's families, and running them beside ComfyUI's models."""

import inspect
import json
from contextlib import ExitStack

import diffusers
import samples
import torch
from accelerate import init_empty_weights
from torch import nn

from support.diffusers_models import _noise, _packed, _unpacked

_HEADS = {"num_attention_heads": 2, "num_layers": 2}
_LTX = {
    **_HEADS,
    "attention_head_dim": 32,
    "cross_attention_dim": 64,
    "caption_channels": 48,
    "rope_type": "split",
    "audio_num_attention_heads": 2,
    "audio_attention_head_dim": 16,
    "audio_cross_attention_dim": 32,
}
_LTX_23 = _LTX | dict.fromkeys(("gated_attn", "cross_attn_mod", "audio_gated_attn", "audio_cross_attn_mod"), True)
_LTX_23 |= {"use_prompt_embeddings": False}
_LTX_25 = _LTX_23 | {"ff_bias": False, "use_keyframes_abs_pos_embedding": True}


def _connectors(video, audio, **more):
    sizes = {"caption_channels": 48, "text_proj_in_factor": 2, "rope_type": "split"}
    for kind, width in (("video", video), ("audio", audio)):
        sizes |= {f"{kind}_connector_num_attention_heads": 2, f"{kind}_connector_attention_head_dim": width // 2}
        sizes |= {f"{kind}_connector_num_layers": 1, f"{kind}_hidden_dim": width}
    return "LTX2TextConnectors", sizes | more


_GATED = _connectors(64, 32, video_gated_attn=True, audio_gated_attn=True, per_modality_projections=True)
_FLUX_2 = _HEADS | {"num_single_layers": 2, "joint_attention_dim": 48}
_H3 = _HEADS | {"hidden_size": 64, "ffn_dim": 96, "text_dim": 32, "time_embed_hidden_dim": 48, "time_embed_dim": 40}
_KREA = {"num_key_value_heads": 1, "intermediate_size": 768, "text_hidden_dim": 80, "text_intermediate_size": 256}
_ANIMATE = {"num_layers": 5, "attention_head_dim": 48, "ffn_dim": 64, "text_dim": 32, "added_kv_proj_dim": 96}
_COSMOS = {"num_attention_heads": 16, "num_layers": 1, "rope_scale": (1.0, 4.0, 4.0), "extra_pos_embed_type": None}
# Each folder's class and config. ComfyUI fixes the widths of Chroma and Anima.
PIPELINES = {
    "h3": {"transformer": ("MiniMaxH3Transformer3DModel", _H3 | {"norm_eps": 1e-2, "rope_theta": 500.0})},
    "ltx2": {"transformer": ("LTX2VideoTransformer3DModel", _LTX), "connectors": _connectors(48, 48)},
    "ltx23": {"transformer": ("LTX2VideoTransformer3DModel", _LTX_23), "connectors": _GATED},
    "ltx25": {"transformer": ("LTX2VideoTransformer3DModel", _LTX_25), "connectors": _GATED},
    "krea2": {"transformer": ("Krea2Transformer2DModel", _HEADS | _KREA)},
    "flux2": {"transformer": ("Flux2Transformer2DModel", _FLUX_2)},
    "klein": {"transformer": ("Flux2Transformer2DModel", _FLUX_2 | {"guidance_embeds": False})},
    "animate": {"transformer": ("WanAnimateTransformer3DModel", _HEADS | _ANIMATE)},
    "hunyuanvideo15": {"transformer": ("HunyuanVideo15Transformer3DModel", _HEADS | {"text_embed_dim": 48})},
    "anima": {"transformer": ("CosmosTransformer3DModel", _COSMOS), "text_conditioner": ("AnimaTextConditioner", {})},
    "chroma": {"transformer": ("ChromaTransformer2DModel", {"num_layers": 1, "num_single_layers": 1})},
    "qwenimage21": {"transformer": ("QwenImage21Transformer2DModel", _HEADS | {"context_in_dim": 48})},
    "flux3": {"transformer": ("Flux3Transformer2DModel", _FLUX_2 | {"flow_map": True})},
    "animate2": {
        "transformer": ("WanAnimate2Transformer3DModel", {"dim": 96, "ffn_dim": 64, "num_heads": 2, "num_layers": 2})
    },
}


def has_ltx_25():
    from comfy.ldm.lightricks.av_model import LTXAVModel

    return "ff_bias" in inspect.signature(LTXAVModel).parameters


def empty(name):
    """The pipeline's modules, by their folders."""
    with init_empty_weights():
        parts = {folder: getattr(diffusers, kind)(**config) for folder, (kind, config) in PIPELINES[name].items()}
    return nn.ModuleDict(parts).eval()


def build(name):
    pipeline = empty(name)
    weights = samples.random_weights({key: tuple(t.shape) for key, t in pipeline.named_parameters()})
    for key in (key for key in weights if key.startswith("transformer.motion_encoder") and weights[key].ndim > 1):
        weights[key] /= weights[key].std()  # these layers scale their weights themselves
    pipeline.load_state_dict(weights, assign=True, strict=False)
    return pipeline.requires_grad_(False)


def save(pipeline, folder, max_shard_size="300KB"):
    for name, module in pipeline.items():
        module.save_pretrained(folder / name, max_shard_size=max_shard_size)
    index = {name: ["diffusers", type(module).__name__] for name, module in pipeline.items()}
    (folder / "modular_model_index.json").write_text(json.dumps(index))
    return folder


def _flat(*outputs):
    return torch.cat([output.flatten() for output in outputs])


def _h3(theirs, ours):
    """At pure noise both streams have one timestep. Where the tokens sit is ComfyUI's to say."""
    from comfy.ldm.minimax import model as layout

    video, audio, text = _noise(1, 24, 2, 4, 4), _noise(1, 32, 2, 3), _noise(1, 6, 32)
    packed, options = layout.PackedLayout(6, 2, 4, 4, 3), {"minimax_h3_sigma_shift_audio": 12.0}
    rows = {kind: torch.arange(first, last) for first, last, kind in packed.segments}
    tags = torch.cat([torch.full_like(rows[kind], {"video": 0, "text": 1, "audio": 2}[kind]) for kind in rows])
    inputs = layout.patchify_video(video)[None], layout.pack_audio(audio)[None], text, torch.tensor([0.25])
    out = theirs["transformer"](
        *inputs, tags * 0, tags, packed.position_ids, rows["video"], rows["audio"], rows["text"]
    )
    expected = _flat(layout.unpatchify_video(out.sample[0], 2, 2, 2), layout.unpack_audio(out.audio_sample[0]))
    return -expected, _flat(*ours([video, audio], torch.tensor([750.0]), text, options))


def _ltx2(theirs, ours):
    """ComfyUI's audio attends to the video after that has attended to the audio, and diffusers' before. So each of the
    two attentions is compared with the other one muted."""
    runs = []
    for muted in ("audio_to_video_attn", "video_to_audio_attn"):
        with ExitStack() as hooks:
            for block in (*theirs["transformer"].transformer_blocks, *ours.transformer_blocks):
                hooks.enter_context(block.get_submodule(muted).register_forward_hook(lambda _, __, out: out * 0))
            runs.append(_ltx2_once(theirs, ours))
    return [_flat(*outputs) for outputs in zip(*runs, strict=True)]


def _ltx2_once(theirs, ours):
    transformer, connectors = theirs["transformer"], theirs["connectors"]
    video, audio, t = _noise(1, 128, 2, 3, 3), _noise(1, 8, 4, 16), torch.tensor([0.5])
    widths = [
        connector.learnable_registers.shape[1] for connector in (connectors.video_connector, connectors.audio_connector)
    ]
    texts = [_noise(1, 6, width) for width in widths]
    mask = torch.full((1, 1, 1, 1024), -1e9).index_fill(3, torch.arange(6), 0)
    contexts = [
        connector(nn.functional.pad(text, (0, 0, 0, 1018)), mask)[0]
        for connector, text in zip((connectors.video_connector, connectors.audio_connector), texts, strict=True)
    ]
    sizes = {"num_frames": 2, "height": 3, "width": 3, "fps": 25, "audio_num_frames": 4}
    if transformer.config.use_keyframes_abs_pos_embedding:
        sizes["video_keyframes_mask"] = (torch.arange(18) < 9)[None, :, None]
    tokens = video.flatten(2).mT, audio.transpose(1, 2).flatten(2)
    out = transformer(*tokens, *contexts, t * 1000, sigma=t * 1000, **sizes)
    expected = _flat(out.sample.mT, out.audio_sample.unflatten(2, (8, 16)).transpose(1, 2))
    context = ours.preprocess_text_embeds(texts[0] if widths[0] == widths[1] else torch.cat(texts, 2), unprocessed=True)
    return expected, _flat(*ours([video, audio], (t, t), context, frame_rate=25))


def _grid(axes):
    return torch.tensor([[0.0, row, column, 0.0][:axes] for row in range(4) for column in range(4)])


def _krea2(theirs, ours):
    x, t, text = _noise(1, 16, 8, 8), torch.tensor([0.5]), _noise(1, 6, 12, 80)
    tokens = theirs["transformer"](_packed(x), text, t, torch.cat([torch.zeros(6, 3), _grid(3)])).sample
    return _unpacked(tokens), ours(x, t, text.flatten(2))


def _flux2(theirs, ours):
    x, t, text = _noise(1, 128, 4, 4), torch.tensor([0.5]), _noise(1, 6, 48)
    guidance = torch.tensor([3.5]) if theirs["transformer"].config.guidance_embeds else None
    text_ids = nn.functional.pad(torch.arange(6.0)[:, None], (3, 0))
    tokens = theirs["transformer"](x.flatten(2).mT, text, t, _grid(4), text_ids, guidance).sample
    return tokens.mT.reshape(x.shape), ours(x, t, text, guidance=guidance)


def _animate(theirs, ours):
    x, t, text, image = _noise(1, 36, 2, 4, 4), torch.tensor([500.0]), _noise(1, 512, 32), _noise(1, 257, 1280)
    pose, face = _noise(1, 16, 1, 4, 4), _noise(1, 3, 1, 512, 512)
    expected = theirs["transformer"](x, t, text, image, pose, face).sample
    return expected, ours(x, t, text, clip_fea=image, pose_latents=pose, face_pixel_values=face)


def _hunyuanvideo15(theirs, ours):
    x, t, text, glyphs = _noise(1, 65, 2, 4, 4), torch.tensor([500.0]), _noise(1, 6, 48), _noise(1, 3, 1472)
    image, masks = _noise(1, 5, 1152), [torch.ones(1, length, dtype=torch.long) for length in (6, 3)]
    expected = theirs["transformer"](x, t, text, masks[0], None, glyphs, masks[1], image).sample
    return expected, ours(x, t, text, txt_byt5=glyphs, clip_fea=image)


def _anima(theirs, ours):
    x, t, text, ids = _noise(1, 16, 1, 8, 8), torch.tensor([0.5]), _noise(1, 6, 1024), torch.arange(5)[None] * 7
    context = theirs["text_conditioner"](text, ids)
    expected = theirs["transformer"](x, t, context, padding_mask=torch.zeros(1, 1, 8, 8)).sample
    return expected, ours(x, t, text, t5xxl_ids=ids)


def _chroma(theirs, ours):
    x, t, text = _noise(1, 16, 8, 8), torch.tensor([0.5]), _noise(1, 6, 4096)
    # ComfyUI makes the 344 modulation vectors of the published model, whatever the depth.
    theirs["transformer"].time_text_embed = type(theirs["transformer"].time_text_embed)(16, 344)
    tokens = theirs["transformer"](_packed(x), text, t, _grid(3), torch.zeros(6, 3)).sample
    return _unpacked(tokens), ours(x, t, text, torch.zeros(1))


@torch.inference_mode()
def run_both(name, theirs, ours):
    """The outputs of diffusers' pipeline and ComfyUI's model on the same input."""
    return globals()["_ltx2" if name.startswith("ltx") else "_flux2" if name == "klein" else f"_{name}"](theirs, ours)


@torch.no_grad()
def with_peft_lora(pipeline, path):
    """Save a PEFT LoRA on every linear layer that ComfyUI's model has, as a pipeline does, and merge it by PEFT."""
    import peft

    from support import files

    torch.manual_seed(0)
    linears = [name for name, layer in pipeline.named_modules() if type(layer) is nn.Linear and "text_proj" not in name]
    wrapped = peft.get_peft_model(
        pipeline, peft.LoraConfig(r=4, lora_alpha=4, target_modules=linears, init_lora_weights=False)
    )
    tensors = peft.get_peft_model_state_dict(wrapped)
    files.save(path, {name.removeprefix("base_model.model."): tensor for name, tensor in tensors.items()})
    return wrapped.merge_and_unload(), len(linears)
