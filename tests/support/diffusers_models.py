"""Small random-weight instances of diffusers' architectures, and running them beside ComfyUI's."""

import diffusers
import samples
import torch

_STREAMS = {"num_attention_heads": 1, "num_layers": 2, "num_single_layers": 2}
_WAN = {"num_attention_heads": 2, "attention_head_dim": 48, "ffn_dim": 64, "num_layers": 2, "text_dim": 32}
_HUNYUAN = _STREAMS | {"text_embed_dim": 64}
ARCHITECTURES = {
    "wan": ("WanTransformer3DModel", _WAN),
    "wan-i2v": ("WanTransformer3DModel", _WAN | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 96}),
    "wan2.2-i2v": ("WanTransformer3DModel", _WAN | {"in_channels": 36}),
    "wan2.2-5b": ("WanTransformer3DModel", _WAN | {"in_channels": 48, "out_channels": 48}),
    "wan-vace": ("WanVACETransformer3DModel", _WAN | {"num_layers": 4, "vace_layers": [0, 2]}),
    "flux": ("FluxTransformer2DModel", _STREAMS | {"joint_attention_dim": 64, "guidance_embeds": True}),
    "hunyuanvideo": ("HunyuanVideoTransformer3DModel", _HUNYUAN),
    "framepack": (
        "HunyuanVideoFramepackTransformer3DModel",
        _HUNYUAN | {"has_image_proj": True, "image_proj_dim": 16, "has_clean_x_embedder": True},
    ),
    "ltxvideo": (
        "LTXVideoTransformer3DModel",
        {
            "num_attention_heads": 2,
            "attention_head_dim": 32,
            "cross_attention_dim": 64,
            "num_layers": 2,
            "caption_channels": 32,
        },
    ),
    "qwenimage": ("QwenImageTransformer2DModel", {"num_layers": 1}),  # ComfyUI fixes the width of these two
    "zimage": ("ZImageTransformer2DModel", {"n_layers": 1, "cap_feat_dim": 32}),
    "sd3": (
        "SD3Transformer2DModel",
        {
            "sample_size": 16,
            "num_layers": 2,
            "num_attention_heads": 2,
            "joint_attention_dim": 32,
            "caption_projection_dim": 128,
            "pooled_projection_dim": 16,
            "pos_embed_max_size": 16,
        },
    ),
}


def empty(name):
    from accelerate import init_empty_weights

    kind, config = ARCHITECTURES[name]
    with init_empty_weights():
        return getattr(diffusers, kind)(**config).eval()


def build(name):
    model = empty(name)
    weights = samples.random_weights({key: tuple(t.shape) for key, t in model.named_parameters()})
    model.load_state_dict(weights, assign=True, strict=False)
    return model.requires_grad_(False)


def _noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


def _packed(x):
    return torch.nn.functional.pixel_unshuffle(x, 2).flatten(2).transpose(1, 2)


def _unpacked(tokens):
    return torch.nn.functional.pixel_shuffle(tokens.transpose(1, 2).unflatten(2, (4, 4)), 2)


def _wan(theirs, ours):
    x, t, text = _noise(1, theirs.config.in_channels, 2, 4, 4), torch.tensor([500.0]), _noise(1, 512, 32)
    their_extras, our_extras = {}, {}
    if theirs.config.image_dim:
        their_extras["encoder_hidden_states_image"] = our_extras["clip_fea"] = _noise(1, 257, 1280)
    if "vace_layers" in theirs.config:
        their_extras["control_hidden_states"] = _noise(1, 96, 2, 4, 4)
        our_extras = {"vace_context": _noise(1, 96, 2, 4, 4)[None], "vace_strength": [1.0]}
    return theirs(x, t, text, **their_extras).sample, ours(x, t, text, **our_extras)


def _flux(theirs, ours):
    x, t, text, pooled, guidance = (
        _noise(1, 16, 8, 8),
        torch.tensor([0.5]),
        _noise(1, 6, 64),
        _noise(1, 768),
        torch.tensor([3.5]),
    )
    grid = torch.tensor([[0.0, row, column] for row in range(4) for column in range(4)])
    tokens = theirs(_packed(x), text, pooled, t, grid, torch.zeros(6, 3), guidance).sample
    return _unpacked(tokens), ours(x, t, text, y=pooled, guidance=guidance)


def _hunyuanvideo(theirs, ours):
    x, t, text, pooled = _noise(1, 16, 2, 4, 4), torch.tensor([500.0]), _noise(1, 6, 64), _noise(1, 768)
    mask, guidance = torch.ones(1, 6, dtype=torch.long), torch.tensor([6.0])
    return theirs(x, t, text, mask, pooled, guidance * 1000).sample, ours(x, t, text, y=pooled, guidance=guidance)


def _ltxvideo(theirs, ours):
    x, t, text, mask = (
        _noise(1, 128, 2, 3, 3),
        torch.tensor([0.5]),
        _noise(1, 6, 32),
        torch.ones(1, 6, dtype=torch.long),
    )
    tokens = theirs(x.flatten(2).transpose(1, 2), text, t * 1000, mask, 2, 3, 3, (8 / 25, 32, 32)).sample
    return tokens.transpose(1, 2).view(x.shape), ours(x, t, text, mask, frame_rate=25)


def _qwenimage(theirs, ours):
    x, t, text = _noise(1, 16, 8, 8), torch.tensor([0.5]), _noise(1, 6, 3584)
    tokens = theirs(_packed(x), text, timestep=t, img_shapes=[[(1, 4, 4)]]).sample
    return _unpacked(tokens), ours(x[:, :, None], t, text)[:, :, 0]


def _zimage(theirs, ours):
    x, t, text = _noise(1, 16, 8, 8), torch.tensor([0.25]), _noise(1, 6, 32)
    return -theirs([x[0, :, None]], 1 - t, [text[0]]).sample[0].transpose(0, 1), ours(x, t, text, 6)


def _sd3(theirs, ours):
    x, t, text, pooled = _noise(1, 16, 8, 8), torch.tensor([500.0]), _noise(1, 6, 32), _noise(1, 16)
    return theirs(x, text, pooled, t).sample, ours(x, t, context=text, y=pooled)


@torch.inference_mode()
def run_both(name, theirs, ours):
    """The outputs of diffusers' model and ComfyUI's on the same input."""
    return globals()["_wan" if name.startswith("wan") else f"_{name}"](theirs, ours)


@torch.inference_mode()
def run_framepack(model):
    text, mask = _noise(1, 6, 64), torch.ones(1, 6, dtype=torch.bool)
    history = {"latents_clean": _noise(1, 16, 1, 8, 8), "indices_latents_clean": torch.tensor([0])}
    for scale in (2, 4):
        history[f"latents_history_{scale}x"] = _noise(1, 16, scale, 8, 8)
        history[f"indices_latents_history_{scale}x"] = torch.arange(scale) + 2 * scale
    arguments = (_noise(1, 16, 2, 8, 8), torch.tensor([500.0]), text, mask, _noise(1, 768), _noise(1, 3, 16))
    return model(*arguments, torch.tensor([1, 2]), torch.tensor([6000.0]), **history).sample
