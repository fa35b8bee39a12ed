"""How trainers spell a tensor's name: a prefix, the module, and an ending that gives the tensor's role."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from ..families.names import unwrapped

_OTHER_MODEL = r"(?i:control|vae|text|clip|(?<![a-z])te[0-9]?(?![a-z]))"
# (prefix, whose spelling it is, whether it is for a text encoder). The first that fits wins.
_PREFIXES = (
    (r"(?:lora|oft)_(?:prior_)?te[0-9]?_", "kohya", True),
    (r"text_encoder(?:s|_[0-9])?\.|te[0-9]?\.", "diffusers", True),
    (r"lora_llama_|(?:clip_[lg]|t5|llama)\.", "OneTrainer", True),
    (r"(?:lora|oft)_(?:prior_)?unet_+", "kohya", False),
    (r"lora_transformer_", "OneTrainer", False),
    (r"lycoris_", "LyCORIS", False),
    (r"(?:transformer\.|unet\.)?base_model\.model\.", "PEFT", False),
    (r"(?:model\.)?diffusion_model\.", "ComfyUI", False),
    (r"transformer(?:_ref)?\.|unet\.", "diffusers", False),
    (r"(?:pipe\.)?dit\.", "DiffSynth", False),
    # Trainers that descend from kohya's put a name of their own in front, as in `Hunyuan_video_I2V_lora_`.
    (rf"(?!\w*?{_OTHER_MODEL}\w*?_lora_)(?:[A-Za-z][A-Za-z0-9]*_){{1,6}}lora_(?:unet_)?(?=\w+$)", "kohya", False),
)
_PREFIX = re.compile("|".join(f"({pattern})" for pattern, _, _ in _PREFIXES))

_NAMED = r"(?:\.(?!weight|bias)[\w-]+)?"  # PEFT's name for the adapter, which DiffSynth leaves in
_BARE = r"(?<!\.mlp)(?<!\.ff)\."  # Krea 2 has layers called `up` and `down`
# (ending, role). The one that starts earliest in the name wins.
_ENDINGS = (
    (rf"\.lora_A{_NAMED}(?:\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|{_BARE})down\.weight", "down"),
    (rf"\.lora_B{_NAMED}(?:\.weight)?|(?:\.lora_|[._]lora\.|\.lora_linear_layer\.|{_BARE})up\.weight", "up"),
    (rf"\.lora_B{_NAMED}\.bias|\.lora_up\.bias", "up_bias"),
    (rf"\.lora_embedding_A{_NAMED}", "embedding_down"),
    (rf"\.lora_embedding_B{_NAMED}", "embedding_up"),
    (r"\.lora_mid\.weight", "mid"),
    (r"\.alpha", "alpha"),
    (r"\.lora_alpha", "lora_alpha"),
    *((rf"\.{role}", role) for role in ("dora_log_multiplier", "dora_multiplier", "initial_norm")),
    (r"\.dora_scale", "dora_scale"),
    (rf"\.magnitude|\.lora_magnitude_vector{_NAMED}(?:\.weight)?", "magnitude"),
    (r"\.diff|\.w_norm", "diff"),
    (r"\.diff_b|\.b_norm", "diff_b"),
    (r"\.scalar", "scalar"),  # LyCORIS multiplies it in as it saves, and leaves it aside as it loads
    *((rf"\.{role}", role) for role in ("diff_m", "reshape_weight", "set_weight", "set_bias")),
    *((rf"\.lokr_{part}{_NAMED}", f"lokr_{part}") for part in ("w1", "w2", "w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")),
    *((rf"\.hada_{part}{_NAMED}", f"hada_{part}") for part in ("w1_a", "w1_b", "w2_a", "w2_b", "t1", "t2")),
    *((rf"\.{part}\.weight", f"glora_{part}") for part in ("a1", "a2", "b1", "b2", "bm")),
    *((rf"\.{role}", role) for role in ("oft_blocks", "rescale")),
    (r"\.oft_R\.scaled_oft", "scaled_oft"),
    (rf"\.oft_R{_NAMED}\.weight", "oft_R"),
    (
        rf"\.(?:oft_\w+|boft_\w+|glora_\w+|ia3_l|on_input|vera_lambda_\w+|lora_E|[ab][12]){_NAMED}(?:\.weight)?",
        "unsupported",
    ),
    (rf"(?:\.base_layer|\.modules_to_save{_NAMED})?\.(?:weight|scale)", "set_weight"),
    (rf"(?:\.base_layer|\.modules_to_save{_NAMED})?\.bias", "set_bias"),
)
_ENDING = re.compile(r"(?=\.|_lora\.)(?:" + "|".join(f"({pattern})" for pattern, _ in _ENDINGS) + r")\Z")
_LONGEST_ENDING = 120

_DIFFSYNTH_FLUX = (
    *(
        (rf"^blocks\.([0-9]+)\.{theirs.format(letter)}$", rf"double_blocks.\1.{stream}_{ours}")
        for letter, stream in (("a", "img"), ("b", "txt"))
        for theirs, ours in (
            (r"attn\.{}_to_qkv", "attn.qkv"),
            (r"attn\.{}_to_out", "attn.proj"),
            (r"ff_{}\.([02])", r"mlp.\2"),
            (r"norm1_{}\.linear", "mod.lin"),
        )
    ),
    (r"^(single_blocks\.[0-9]+)\.to_qkv_mlp$", r"\1.linear1"),
    (r"^(single_blocks\.[0-9]+)\.proj_out$", r"\1.linear2"),
    (r"^(single_blocks\.[0-9]+)\.norm\.linear$", r"\1.modulation.lin"),
)
# Trainers' own names for modules.
_RENAMES = tuple(
    (re.compile(pattern), name)
    for pattern, name in (
        (r"processor\.qkv_lora1$", "img_attn.qkv"),
        (r"processor\.qkv_lora2$", "txt_attn.qkv"),
        (r"processor\.proj_lora1$", "img_attn.proj"),
        (r"processor\.proj_lora2$", "txt_attn.proj"),
        (r"(single_blocks\.[0-9]+)\.(?:processor\.qkv|linear1_qkv)$", r"\1.linear1.qkv"),
        (r"(single_blocks\.[0-9]+)\.processor\.proj$", r"\1.linear2"),
        (r"processor\.to_out$", "to_out.0"),
        (r"processor\.(?=to_)", ""),
        (r"^(blocks_[0-9]+_(?:self|cross)_attn)_to_out_0$", r"\1_o"),  # ai-toolkit's LoKr for Wan
        (r"(?<=mlp\.)fc0$", "fc1"),  # OneTrainer's HunyuanVideo
        (r"^txt_in\.t_embedder\.linear_1$", "txt_in.t_embedder.mlp.0"),
        (r"^txt_in\.t_embedder\.linear_2$", "txt_in.t_embedder.mlp.2"),
        *_DIFFSYNTH_FLUX,
        (r"^embeddings_connector(?=[._])", "video_embeddings_connector"),  # musubi's LTX-2
    )
)


@dataclass(frozen=True)
class Key:
    stem: str
    """The name without its ending: prefix and module as the file has them."""
    module: str
    role: str
    for_text: bool
    dialect: str
    is_bare: bool = False
    """Whether the name is one word, which may as well be a trainer's own."""


@lru_cache(maxsize=8192)  # the LoRAs of a stack, and each run with other strengths, repeat the names
def parse_key(name: str) -> Key | None:
    """What a tensor's name says, or None if it is no part of an adapter."""
    ending = _ENDING.search(name, max(len(name) - _LONGEST_ENDING, 1))
    if ending is None or ending.lastindex is None:
        return None
    return _key(name[: ending.start()], _ENDINGS[ending.lastindex - 1][1], ending[0])


def whole_tensor_key(name: str) -> Key:
    """For a name with no ending, such as that of a model's table."""
    return replace(_key(name, "set_weight", ""), is_bare="." not in name)


def _key(stem: str, role: str, ending: str) -> Key:
    prefix = _PREFIX.match(unwrapped(stem))
    _, dialect, for_text = _PREFIXES[prefix.lastindex - 1] if prefix and prefix.lastindex else ("", "PEFT", False)
    module = as_written(stem)
    if re.search(r"processor\.(?:qkv|proj)", module):
        dialect = "XLabs"
    elif ".default" in ending and dialect not in ("ComfyUI", "kohya"):
        dialect = "DiffSynth"
    elif dialect == "ComfyUI" and re.match(r"\.lora_[AB]", ending):
        dialect = "diffusion-pipe/ai-toolkit"
    return Key(stem, _renamed(module), role, for_text, dialect)


def as_written(stem: str) -> str:
    """A stem's module before any renaming."""
    stem = unwrapped(stem)
    prefix = _PREFIX.match(stem)
    return stem[prefix.end() :] if prefix else stem


@lru_cache(maxsize=4096)  # a module's tensors repeat its name
def _renamed(module: str) -> str:
    for pattern, replacement in _RENAMES:
        module = pattern.sub(replacement, module)
    return module
