"""A file's names and shapes for each of ComfyUI's model classes, taken from its own model on the meta device."""

import copy
import functools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import samples
import torch
from in_process import import_comfyui

from support.matrix import FULL

import_comfyui()

import comfy.model_detection  # noqa: E402
import comfy.supported_models  # noqa: E402

CLASSES = {kind.__name__: kind for kind in comfy.supported_models.models}


@dataclass(frozen=True)
class Sketch:
    """The little that a class's `unet_config` leaves open."""

    settings: dict = field(default_factory=dict)
    clues: dict = field(default_factory=dict)
    """A few tensors' shapes, from which the host's detection works out the settings."""
    header: dict | None = None
    """Settings that the host reads from a file's header."""
    beside: dict = field(default_factory=dict)
    """Tensors that a file holds and the diffusion model's state dict does not."""
    published: Callable = dict
    """Turns the model's shapes into a file's, where the host detects only the latter."""
    device: str = "meta"

    @property
    def metadata(self):
        return {"config": json.dumps({"transformer": self.header})} if self.header else None


def given(**settings):
    return Sketch(settings)


def clued(clues, **settings):
    return Sketch(settings, clues)


def blocks(stem, count=2):
    return {f"{stem}.{n}.": (1,) for n in range(count)}


def unet(depths=(1, 1, 1, 1, 1, 1, 0, 0), widths=(1, 2, 4, 4), middle=1, **settings):
    each = len(depths) // len(widths)
    common = {"image_size": 32, "use_spatial_transformer": True, "legacy": False, "in_channels": 4, "out_channels": 4}
    return common | {
        "channel_mult": list(widths),
        "num_res_blocks": [each] * len(widths),
        "transformer_depth": list(depths),
        "transformer_depth_middle": middle,
        "transformer_depth_output": [depth for depth in depths[::each] for _ in range(each + 1)],
        **settings,
    }


def xl(*depths, middle):
    return Sketch(unet(depths, (1, 2, 4), middle, **_LABELLED))


def wan(header=None, **settings):
    return Sketch(samples.CONFIGS["wan"] | {"num_layers": 2} | settings, header=header)


def flux(**settings):
    return Sketch(samples.CONFIGS["flux"] | settings)


def hunyuan(**settings):
    return Sketch(samples.CONFIGS["hunyuanvideo"] | settings)


def cosmos(channels):
    return clued({"blocks.block0.blocks.0.block.attn.to_q.0.weight": (4096, 4096), _PATCHES: (4096, 4 * channels + 4)})


def predict2(channels):
    return clued({"blocks.0.mlp.layer1.weight": (1,), _PATCHES: (2048, 4 * channels + 4)} | blocks("blocks"))


def lumina(width, text):
    return {"cap_embedder.1.weight": (width, text), "noise_refiner.0.attention.k_norm.weight": (1,)} | blocks("layers")


def seconds(*names, learnt=True):
    """Stable Audio's embedders of a clip's start and length."""
    shapes = {"1.weight": (768, 256 + learnt), "1.bias": (768,)} | ({"0.weights": (128,)} if learnt else {})
    return {
        f"conditioner.conditioners.seconds_{name}.embedder.embedding.{leaf}": shape
        for name in names
        for leaf, shape in shapes.items()
    }


def joined_modulation(shapes):
    """PixelDiT's files hold as one layer the two modulations of each pixel block."""
    return {
        name.replace("_msa.", ".0."): (2 * shape[0], *shape[1:]) if "adaLN_modulation_msa." in name else shape
        for name, shape in shapes.items()
        if "adaLN_modulation_mlp." not in name
    }


_PATCHES = "x_embedder.proj.1.weight"
_LABELLED = {"num_classes": "sequential"}
_VIDEO_UNET = Sketch(
    unet(video_kernel_size=[3, 1, 1], merge_strategy="learned_with_images", merge_factor=0.0, **_LABELLED)
    | {"extra_ff_mix_layer": True, "use_spatial_context": True}
)
_CHROMA = {
    "double_blocks.0.img_attn.norm.key_norm.weight": (128,),
    "distilled_guidance_layer.norms.0.weight": (5120,),
} | blocks("single_blocks")
_HUNYUAN_15 = {"vec_in_dim": None, "byt5": True, "use_cond_type_embedding": True, "guidance_embed": False}
_HUNYUAN_15 |= {"depth_single_blocks": 0, "out_channels": 32, "patch_size": [1, 1, 1]}
_HUNYUAN_3D = given(
    in_channels=64, context_in_dim=64, hidden_size=128, num_heads=16, depth=2, depth_single_blocks=2, mlp_ratio=4.0
)
_COGVIDEO = given(num_attention_heads=2, num_layers=2, text_embed_dim=64, use_rotary_positional_embeddings=True)
_PIXART = {"t_block.1.weight": (1,)} | blocks("blocks")
_KANDINSKY = {"num_text_blocks": 1, "num_visual_blocks": 2, "ff_dim": 256}
_LTX2 = json.loads(samples.HEADERS["ltx2"]["config"])["transformer"]

SKETCHES = {
    "LotusD": Sketch(unet(context_dim=1024, **_LABELLED)),
    "Stable_Zero123": Sketch(unet(), beside={"cc_projection.weight": (768, 772), "cc_projection.bias": (768,)}),
    **dict.fromkeys(("SD15", "SD15_instructpix2pix", "SD20"), Sketch(unet())),
    **dict.fromkeys(("SD21UnclipL", "SD21UnclipH"), Sketch(unet(**_LABELLED))),
    **dict.fromkeys(("SDXL", "SDXL_instructpix2pix"), xl(0, 0, 2, 2, 10, 10, middle=1)),
    "SDXLRefiner": Sketch(unet((0, 0, 4, 4, 4, 4, 0, 0), **_LABELLED)),
    "SSD1B": xl(0, 0, 2, 2, 4, 4, middle=-1),
    "KOALA_700M": xl(0, 2, 5, middle=-2),
    "KOALA_1B": xl(0, 2, 6, middle=6),
    "Segmind_Vega": xl(0, 0, 1, 1, 2, 2, middle=-1),
    "SD_X4Upscaler": Sketch(unet((0, 0, 1, 1, 1, 1, 1, 1), (1, 2, 2, 4))),
    **dict.fromkeys(("SVD_img2vid", "SV3D_u", "SV3D_p"), _VIDEO_UNET),
    "Stable_Cascade_C": clued({"clf.1.weight": (1,), "clip_txt_mapper.weight": (1536, 1280)}),
    "Stable_Cascade_B": clued(
        {"clf.1.weight": (1,), "clip_mapper.weight": (1,), "down_blocks.1.0.channelwise.0.weight": (2304, 576)}
    ),
    "SD3": given(
        input_size=None,
        depth=2,
        adm_in_channels=64,
        num_patches=64,
        pos_embed_max_size=8,
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 64, "out_features": 128}},
    ),
    "StableAudio": Sketch({"depth": 2}, beside=seconds("start", "total")),
    "StableAudio3": Sketch(
        {"depth": 2, "global_cond_type": "adaLN", "timestep_features_type": "expo", "norm_type": "rms_norm"}
        | {"attn_kwargs": {"qk_norm": "rms"}, "num_memory_tokens": 4, "local_add_cond_dim": 65},
        beside=seconds("total", learnt=False),
    ),
    "AuraFlow": given(n_double_layers=1, n_layers=3),
    "PixArtAlpha": clued(_PIXART | {"ar_embedder.mlp.0.weight": (1,)}),
    "PixArtSigma": clued(_PIXART),
    "HunyuanDiT": given(depth=4, hidden_size=128),
    "HunyuanDiT1": given(depth=2, hidden_size=1408, size_cond=True, use_style_cond=True),
    **dict.fromkeys(("Flux", "FluxInpaint", "FluxSchnell", "LongCatImage"), flux()),
    "Flux2": clued(
        dict.fromkeys(
            ("double_blocks.0.img_attn.norm.key_norm.weight", "double_stream_modulation_img.lin.weight"), (1,)
        )
        | {"img_in.weight": (128, 128), "txt_in.weight": (128, 64)}
        | blocks("single_blocks")
    ),
    "Chroma": clued(_CHROMA),
    "ChromaRadiance": clued(_CHROMA | {"nerf_blocks.0.norm.weight": (64,), "img_in_patch.weight": (3072, 3, 16, 16)}),
    "GenmoMochi": clued({"t5_yproj.weight": (1,)}),
    "LTXV": given(num_layers=2, attention_head_dim=8, cross_attention_dim=256),
    "LTXAV": Sketch(_LTX2, header=_LTX2),
    "MiniMaxH3": Sketch(samples.CONFIGS["h3"]),
    **dict.fromkeys(("HunyuanVideo", "HunyuanVideoI2V", "HunyuanVideoSkyreelsI2V"), hunyuan()),
    **dict.fromkeys(("HunyuanVideo15", "HunyuanVideo15_SR_Distilled"), hunyuan(in_channels=65, **_HUNYUAN_15)),
    "HunyuanImage21": hunyuan(in_channels=64, out_channels=64, patch_size=[1, 1], axes_dim=[64, 64], byt5=True),
    "HunyuanImage21Refiner": hunyuan(in_channels=128, out_channels=64),
    "CosmosT2V": cosmos(16),
    "CosmosI2V": cosmos(17),
    "CosmosT2IPredict2": predict2(16),
    "CosmosI2VPredict2": predict2(17),
    "Anima": predict2(16),
    "Lumina2": clued(lumina(2304, 2304)),
    "ZImage": clued(lumina(3840, 2560), pad_tokens_multiple=32),
    "ZImagePixelSpace": clued(lumina(3840, 2560), patch_size=32, in_channels=3, decoder_in_channels=3072),
    "PiD": Sketch(published=joined_modulation),
    "PixelDiTT2I": Sketch(published=lambda shapes: {f"core.{n}": s for n, s in joined_modulation(shapes).items()}),
    **dict.fromkeys(("WAN21_T2V", "WAN21_I2V", "WAN21_FunControl2V", "WAN21_Camera", "WAN22_Camera"), wan()),
    **dict.fromkeys(("WAN22_S2V", "WAN21_HuMo", "WAN22_WanDancer"), wan()),
    "WAN22_T2V": wan(in_dim=48),
    "WAN21_CausalAR_T2V": wan({"causal_ar": True}),
    "WAN21_FlowRVS": wan({"model_type": "flow_rvs"}),
    "WAN21_Vace": wan(vace_layers=2, vace_in_dim=96),
    "WAN22_Animate": wan(in_dim=36, num_layers=5),
    "WAN_Animate2": wan({"model_type": "animate2"}, in_dim=36),
    **dict.fromkeys(("WAN21_SCAIL", "WAN21_SCAIL2"), wan(in_dim=20)),
    **dict.fromkeys(("Hunyuan3Dv2", "Hunyuan3Dv2mini"), _HUNYUAN_3D),
    "Hunyuan3Dv2_1": given(in_channels=64, hidden_size=128, depth=8, guidance_cond_proj_dim=None),
    "HiDream": clued({"caption_projection.0.linear.weight": (1,)}),
    "SeedVR2": clued({"blocks.31.mlp.all.proj_in_gate.weight": (1,)}),
    "ACEStep": clued({"genre_embedder.weight": (1,)}),
    "ACEStep15": Sketch(
        {"num_dit_layers": 2, "num_heads": 8, "encoder_num_heads": 8}
        | dict.fromkeys(("hidden_size", "intermediate_size", "encoder_hidden_size", "encoder_intermediate_size"), 256),
        device="cpu",  # its constructor reads a tensor's value
    ),
    "Omnigen2": clued({"time_caption_embed.timestep_embedder.linear_1.bias": (1,)}),
    "Boogu": given(num_layers=2, num_double_stream_layers=1, num_refiner_layers=1),
    "MageFlow": given(in_channels=128, num_layers=2),
    **dict.fromkeys(("QwenImage", "Ideogram4", "Lens"), given(num_layers=2)),
    "JoyImage": given(num_layers=2, hidden_size=128, num_attention_heads=1),
    "Krea2": given(layers=2),
    "Kandinsky5": Sketch(_KANDINSKY),
    "Kandinsky5Image": Sketch(_KANDINSKY | {"axes_dims": (32, 48, 48)}),
    **dict.fromkeys(("CogVideoX_T2V", "CogVideoX_I2V", "CogVideoX_Inpaint"), _COGVIDEO),
    "DepthAnything3": given(backbone_name="vits"),
    **dict.fromkeys(("TripoSplat", "HiDreamO1", "MiniMaxMusic3", "RT_DETR_v4", "ErnieImage"), Sketch()),
    **dict.fromkeys(("SAM3", "SAM31"), Sketch()),
    "Trellis2": clued(dict.fromkeys(("img2shape.t_embedder.mlp.0.weight", "shape2txt.t_embedder.mlp.0.weight"), (1,))),
}


def zeros(shapes):
    """Tensors that take no memory. They are not on the meta device, as detection reads a few values."""
    return {name: torch.zeros(()).expand(shape) for name, shape in shapes.items()}


def shapes_in(module):
    return {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def build(config, sketch, shapes):
    """The host's model without its weights."""
    config.set_inference_dtype(torch.float32, None)
    return config.get_model(zeros(shapes), device=torch.device(sketch.device))


@functools.cache
def file_shapes(name):
    sketch, kind = SKETCHES[name], CLASSES[name]
    found = comfy.model_detection.detect_unet_config(zeros(sketch.clues), "") if sketch.clues else {}
    model = build(kind(copy.deepcopy(found | sketch.settings | kind.unet_config)), sketch, sketch.beside)
    return sketch.published(shapes_in(model.diffusion_model)) | sketch.beside


def stock_model(name):
    """What stock detects and builds for the class's file."""
    sketch, shapes = SKETCHES[name], file_shapes(name)
    config = comfy.model_detection.model_config_from_unet(zeros(shapes), "", metadata=sketch.metadata)
    return build(config, sketch, shapes)


def is_first_of_its_kind(name, firsts):
    """Many classes are one network with other settings. `firsts` keeps the first class that asks for each."""
    layers = frozenset(re.sub(r"[0-9]+", "#", key) for key in file_shapes(name))
    return FULL or firsts.setdefault(layers, name) == name
