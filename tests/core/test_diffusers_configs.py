"""Configs derived from a file in ComfyUI's names, proved by building diffusers' model from them."""

import json
from functools import cache

import diffusers
import pytest
import samples
import torch
from accelerate import init_empty_weights
from diffusers.models.transformers.transformer_wan_animate_2 import WanAnimate2KVCache

from support import diffusers_models, todays_models
from support.diffusers_models import _noise
from weightlift import Checkpoint, Recipe, bake
from weightlift.loaders.families import FAMILIES, detect
from weightlift.loaders.families.diffusers_configs import diffusers_config

MODELS = {name: model for name, model in diffusers_models.ARCHITECTURES.items() if name != "sd3"}
MODELS |= {name: parts["transformer"] for name, parts in todays_models.PIPELINES.items()}


def changed(name, **arguments):
    return MODELS[name][0], MODELS[name][1] | arguments


# The models that the host tests need at their full width are narrow here.
MODELS |= {
    "qwenimage": changed("qwenimage", num_attention_heads=1, joint_attention_dim=32),
    "zimage": changed("zimage", dim=384, n_heads=3, n_kv_heads=3, n_refiner_layers=1),
    "anima": changed("anima", num_attention_heads=1, text_embed_dim=32, adaln_lora_dim=8),
    "chroma": changed("chroma", num_attention_heads=1, joint_attention_dim=32, approximator_hidden_dim=48),
}
MODELS |= {
    "wan-flf": changed("wan-i2v", pos_embed_seq_len=514, eps=1e-2),
    "flux-schnell": changed("flux", guidance_embeds=False),
    "flux-fill": changed("flux", in_channels=384, out_channels=64),
    "flux3-base": changed("flux3", flow_map=False, cond_in_channels=64),
    "hunyuanvideo-i2v": changed("hunyuanvideo", in_channels=33, image_condition_type="latent_concat"),
    "hunyuanvideo15-sr": changed("hunyuanvideo15", in_channels=98, use_meanflow=True),
    "qwenimage-2511": changed("qwenimage", zero_cond_t=True),
    "qwenimage-layered": changed("qwenimage", use_additional_t_cond=True, use_layer3d_rope=True),
    "ltx25-unusual": changed(
        "ltx25",
        rope_type="interleaved",
        rope_theta=500.0,
        rope_double_precision=False,
        pos_embed_max_pos=10,
        base_height=512,
        base_width=1024,
        audio_pos_embed_max_pos=5,
        vae_scale_factors=(4, 16, 16),
        cross_attn_timestep_scale_multiplier=1,
        audio_ff_bias=False,
        use_prompt_adaln_single=False,
    ),
}


def empty(kind, config):
    with init_empty_weights():
        return getattr(diffusers, kind).from_config(config).eval()


def shapes_of(model):
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def arguments_of(name, c):
    """The positional and keyword inputs for a model whose config is `c`."""
    t, mask, kind = torch.tensor([0.5]), torch.ones(1, 6, dtype=torch.long), name.partition("-")[0]

    def text(key):
        return _noise(1, 6, c[key])

    def tokens(count=16):
        return _noise(1, count, c.in_channels)

    def video():
        return _noise(1, c.in_channels, 2, 4, 4)

    def ids(count, axes):
        return _noise(count, axes).abs() * 5

    if kind.startswith("wan") or kind == "animate":
        image = _noise(2 if c.pos_embed_seq_len else 1, 257, 1280) if c.image_dim else None
        more = {"control_hidden_states": _noise(1, 96, 2, 4, 4)} if "vace_layers" in c else {}
        if kind == "animate":
            more = {"pose_hidden_states": _noise(1, 16, 1, 4, 4), "face_pixel_values": _noise(1, 3, 1, 512, 512)}
        return (video(), t * 1000, _noise(1, 512, c.text_dim), image), more
    if kind == "animate2":
        inputs = [_noise(16, 2, 4, 4)], t, [text("text_dim")[0]], [_noise(20, 2, 4, 4)]
        return (*inputs, WanAnimate2KVCache(2), "extract", 8, _noise(1, 257, 1280), torch.tensor([[2, 2, 2]])), {}
    if kind == "flux":
        inputs = tokens(), text("joint_attention_dim"), _noise(1, 768), t, ids(16, 3), ids(6, 3)
        return inputs, {"guidance": t} if c.guidance_embeds else {}
    if kind in ("chroma", "flux2", "klein", "flux3"):
        axes = len(c.axes_dims_rope)
        more = {key: t for key, on in (("guidance", "guidance_embeds"), ("target_timestep", "flow_map")) if c.get(on)}
        return (tokens(), text("joint_attention_dim"), t, ids(16, axes), ids(6, axes)), more
    if kind == "hunyuanvideo":
        return (video(), t * 1000, text("text_embed_dim"), mask, _noise(1, 768), t * 1000), {}
    if kind == "hunyuanvideo15":
        inputs = video(), t * 1000, text("text_embed_dim"), mask, t if c.use_meanflow else None
        return (*inputs, text("text_embed_2_dim"), mask, text("image_embed_dim")), {}
    if kind == "ltxvideo":
        return (tokens(18), text("caption_channels"), t * 1000, mask, 2, 3, 3, (8 / 25, 32, 32)), {}
    if kind.startswith("ltx2"):
        keys = ["caption_channels"] * 2 if kind == "ltx2" else ["cross_attention_dim", "audio_cross_attention_dim"]
        sizes = {"num_frames": 2, "height": 3, "width": 3, "audio_num_frames": 4, "sigma": t * 1000}
        return (tokens(18), tokens(4), *map(text, keys), t * 1000), sizes
    if kind == "qwenimage":
        more = {"additional_t_cond": torch.tensor([1])} if c.use_additional_t_cond else {}
        return (tokens(32), text("joint_attention_dim"), None, t, [[(1, 4, 4)] * 2]), more
    if kind == "qwenimage21":
        return (tokens(), text("context_in_dim"), t, [[(1, 4, 4)]], (torch.arange(10) > 5)[None]), {}
    if kind == "zimage":
        return ([_noise(16, 1, 8, 8)], t, [text("cap_feat_dim")[0]]), {}
    if kind == "krea2":
        return (tokens(), _noise(1, 6, 12, 80), t, ids(22, 3)), {}
    if kind == "anima":
        return (video(), t, text("text_embed_dim")), {"padding_mask": torch.zeros(1, 1, 4, 4)}
    rows, tags = torch.arange(14), torch.tensor([1] * 6 + [2] * 4 + [0] * 4)
    inputs = _noise(1, 4, 96), _noise(1, 4, 32), text("text_dim"), t, tags * 0, tags, ids(14, 3)
    return (*inputs, rows[10:], rows[6:10], rows[:6]), {}


@torch.inference_mode()
def output_of(name, model, config):
    if name == "framepack":
        return diffusers_models.run_framepack(model)
    if name == "animate":  # its motion encoder takes seconds, and has no setting that shapes do not show
        model.motion_encoder.forward = lambda faces: faces[:, 0, 0]
    positional, keywords = arguments_of(name, config)
    outputs = model(*positional, **keywords, return_dict=False)
    return torch.cat([tensor.flatten() for output in outputs for tensor in output])


@cache
def described(name):
    """A small model's family, shapes and header."""
    model = empty(*MODELS[name])
    family = detect(model.state_dict())
    return family, shapes_of(model), family.settings(model.config) if family.settings else {}


@pytest.mark.parametrize("name", MODELS)
def test_a_derived_config_gives_the_original_output(tmp_path, name):
    theirs = empty(*MODELS[name])
    weights = samples.random_weights({key: tuple(t.shape) for key, t in theirs.named_parameters()})
    theirs.load_state_dict(weights, assign=True, strict=False)
    theirs.save_pretrained(tmp_path / "transformer")
    family = detect(weights)
    if family.second_folder:
        kind, config = todays_models.PIPELINES[name.partition("-")[0]][family.second_folder.name]
        small = {"source_dim": 32, "target_dim": 32, "model_dim": 32, "num_layers": 1, "num_attention_heads": 2}
        second = getattr(diffusers, kind)(**(config or small))
        second.save_pretrained(tmp_path / family.second_folder.name)
    # In ComfyUI's names Animate 2 is taken for Wan 2.1 I2V.
    recipe = Recipe(tmp_path / "transformer", layout="original" if name == "animate2" else "comfy")
    single = Checkpoint(bake(recipe, tmp_path / "single.safetensors").files[0])
    settings = json.loads(single.metadata.get("config", "{}")).get("transformer", {})
    settings |= {key: True for key, marker in family.flags.items() if marker in single}
    tensors = dict(Recipe(tmp_path / "single.safetensors", layout="diffusers").stream())

    config = diffusers_config(family, {key: tuple(t.shape) for key, t in tensors.items()}, settings)
    assert config["_class_name"] == type(theirs).__name__
    assert config.keys() <= {"_class_name", *theirs.config}
    ours = empty(config["_class_name"], json.loads(json.dumps(config)))
    others = (*family.flags.values(), *(f"{folder}." for folder in (family.second_folder or ())[:1]))
    ours.load_state_dict({key: t for key, t in tensors.items() if not key.startswith(others)}, assign=True)
    expected = output_of(name, theirs, theirs.config)
    assert expected.isfinite().all()
    torch.testing.assert_close(output_of(name, ours, theirs.config), expected, rtol=1e-5, atol=1e-5)


DEFAULTS = {kind: {} for kind, _ in MODELS.values()} | {
    "CosmosTransformer3DModel": {"num_attention_heads": 16, "rope_scale": (1, 4, 4), "extra_pos_embed_type": None},
    "ZImageTransformer2DModel": {"axes_lens": (1536, 512, 512)},
    "LTX2VideoTransformer3DModel": {"perturbed_attn": True},
}


@pytest.mark.parametrize("kind", DEFAULTS)
def test_the_published_sizes_give_the_defaults_of_their_class(kind):
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**DEFAULTS[kind])
    shapes = shapes_of(model)
    family = next(described(name)[0] for name in MODELS if MODELS[name][0] == kind)
    header = family.settings(model.config) if family.needs_settings else {}
    config = diffusers_config(family, shapes, header)
    published = json.loads(model.to_json_string())
    if published.get("out_channels", 0) is None:
        published["out_channels"] = published["in_channels"]
    assert config == {key: published[key] for key in config}


@pytest.mark.parametrize("name", [name for name in MODELS if "-" not in name])
def test_a_lost_or_flattened_tensor_never_gives_another_config(name):
    family, shapes, settings = described(name)
    whole = diffusers_config(family, shapes, settings)
    assert whole
    assert diffusers_config(family, {}, settings) is None
    assert diffusers_config(family, dict.fromkeys(shapes, ()), settings) is None
    found = [
        diffusers_config(family, {key: shape for key, shape in shapes.items() if key != lost}, settings)
        for lost in [key for key in shapes if key.endswith(".weight")][::12]
    ]
    assert None in found
    assert all(config in (None, whole) for config in found)


@pytest.mark.parametrize(
    ("name", "tensors", "header"),
    [
        ("wan", {"patch_embedding_pose.weight": (96, 20, 1, 2, 2)}, {}),  # SCAIL
        ("wan", {"ref_conv.weight": (96, 16, 2, 2)}, {}),  # Fun Control
        ("wan", {"control_adapter.conv.weight": (96, 1536, 2, 2)}, {}),  # Fun Camera
        ("wan-i2v", {}, {"model_type": "animate2"}),
        *(("wan", {}, {"num_heads": heads}) for heads in (0, 5, 1.5, "2", None, True, float("nan"))),
        ("qwenimage", {"txt_norm.weight": (2560,)}, {}),  # Mage-Flow
        ("hunyuanvideo", {"x_embedder.proj.weight": (128, 64, 1, 1)}, {}),  # HunyuanImage
        ("flux", {"transformer_blocks.0.attn.norm_q.weight": (64,)}, {}),
        ("zimage", {"layers.0.attention.to_k.weight": (128, 384)}, {}),
        ("ltxvideo", {}, {"positional_embedding_theta": 500}),
        ("ltx2", {}, {"use_middle_indices_grid": False}),
        ("ltx2", {}, {"caption_proj_before_connector": True}),
        ("ltx2", {}, {"positional_embedding_max_pos": [20]}),
        ("ltx2", {}, {"rope_type": ["split"]}),
    ],
)
def test_what_diffusers_cannot_compute_has_no_config(name, tensors, header):
    family, shapes, settings = described(name)
    assert diffusers_config(family, shapes, settings)
    assert diffusers_config(family, shapes | tensors, settings | header) is None


def test_ltx_2_without_its_header_has_no_config():
    family, shapes, _ = described("ltx2")
    assert diffusers_config(family, shapes, {}) is None


def test_the_families_that_have_no_config():
    others = [family for family in FAMILIES if family not in {described(name)[0] for name in MODELS}]
    assert [family.title for family in others] == ["Wan S2V", "MiniMax H3", "SD3", "SDXL", "SD 1.5"]  # H3 pruned
    for family in others:
        _, shapes, settings = described("h3" if family.name == "h3" else "wan")
        assert diffusers_config(family, shapes, settings) is None
