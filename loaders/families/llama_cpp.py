"""llama.cpp's names for the text encoders and vision towers that ComfyUI uses, and transformers' names for them."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from .table import split_suffix

ARCHITECTURE, PROJECTOR = "general.architecture", "clip.projector_type"
SUPPORTED = "T5, UMT5, Qwen 2.5, Qwen 3, Gemma 3, Mistral and Llama"
DERIVED = ("rope_freqs.weight",)
"""What the converter computes from a model's settings, as ComfyUI and transformers do themselves."""

Modules = Mapping[str, str]
"""transformers' name for each of llama.cpp's. `#` stands for a block's number."""

_NUMBER = re.compile(r"(?<=blk\.)[0-9]+|(?<=deepstack\.)[0-9]+")


def _within(ours: str, theirs: str, **modules: str) -> dict[str, str]:
    return {f"{ours}.{name}": f"{theirs}.{own}" for name, own in modules.items()}


def _t5_side(ours: str, theirs: str, last: int) -> dict[str, str]:
    parts = {f"attn_{part}": f"0.SelfAttention.{part}" for part in "qkvo"}
    parts |= {f"cross_attn_{part}": f"1.EncDecAttention.{part}" for part in "qkvo"}
    parts |= {f"ffn_{ours}": f"{last}.DenseReluDense.{own}" for ours, own in (("gate", "wi_0"), ("up", "wi_1"))}
    return {f"{ours}.output_norm": f"{theirs}.final_layer_norm"} | _within(
        f"{ours}.blk.#",
        f"{theirs}.block.#.layer",
        **parts,
        attn_norm="0.layer_norm",
        attn_rel_b="0.SelfAttention.relative_attention_bias",
        cross_attn_norm="1.layer_norm",
        cross_attn_rel_b="1.EncDecAttention.relative_attention_bias",
        ffn_norm=f"{last}.layer_norm",
        ffn_down=f"{last}.DenseReluDense.wo",
    )


_T5 = {"token_embd": "shared", "output": "lm_head"} | _t5_side("enc", "encoder", 1) | _t5_side("dec", "decoder", 2)
_ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_GATED = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_LLAMA = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"} | _within(
    "blk.#",
    "model.layers.#",
    **_ATTENTION,
    **_GATED,
    attn_output="self_attn.o_proj",
    attn_q_norm="self_attn.q_norm",
    attn_k_norm="self_attn.k_norm",
    attn_norm="input_layernorm",
    ffn_norm="post_attention_layernorm",
)
_GEMMA = _LLAMA | _within(
    "blk.#",
    "model.layers.#",
    post_attention_norm="post_attention_layernorm",
    ffn_norm="pre_feedforward_layernorm",
    post_ffw_norm="post_feedforward_layernorm",
)
_QWEN_BLOCK = {"attn_qkv": "attn.qkv", "attn_out": "attn.proj", "ln1": "norm1", "ln2": "norm2"}
_QWEN_25_TOWER = _within("v.blk.#", "visual.blocks.#", **_QWEN_BLOCK, **_GATED) | {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0",
    "mm.2": "visual.merger.mlp.2",
}
_QWEN_3_TOWER = {
    **_within("v.blk.#", "visual.blocks.#", **_QWEN_BLOCK, ffn_up="mlp.linear_fc1", ffn_down="mlp.linear_fc2"),
    **_within("v.deepstack.#", "visual.deepstack_merger_list.#", norm="norm", fc1="linear_fc1", fc2="linear_fc2"),
    **_within("v", "visual", patch_embd="patch_embed.proj", position_embd="pos_embed", post_ln="merger.norm"),
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
}
_GEMMA_TOWER = {
    **_within("v", "vision_model.embeddings", patch_embd="patch_embedding", position_embd="position_embedding"),
    **_within("v.blk.#", "vision_model.encoder.layers.#", **_ATTENTION, attn_out="self_attn.out_proj"),
    **_within("v.blk.#", "vision_model.encoder.layers.#", ln1="layer_norm1", ln2="layer_norm2"),
    **_within("v.blk.#", "vision_model.encoder.layers.#", ffn_up="mlp.fc1", ffn_down="mlp.fc2"),
    **_within("mm", "multi_modal_projector", input_projection="mm_input_projection", soft_emb_norm="mm_soft_emb_norm"),
    "v.post_ln": "vision_model.post_layernorm",
}


@dataclass(frozen=True)
class Tower:
    """A vision tower, which llama.cpp keeps in a second file, the `mmproj`."""

    projector: str
    modules: Modules
    is_needed: bool = False
    """Whether ComfyUI would take the language model alone for another one."""


@dataclass(frozen=True)
class Architecture:
    modules: Modules
    interleaved: bool = False
    """Whether the two halves of each head of q and k are interleaved."""
    norms_plus_one: bool = False
    tower: Tower | None = None


ARCHITECTURES = {
    **dict.fromkeys(("t5", "t5encoder"), Architecture(_T5)),
    **dict.fromkeys(("llama", "mistral3"), Architecture(_LLAMA, interleaved=True)),
    **dict.fromkeys(("qwen2", "qwen3"), Architecture(_LLAMA)),
    "qwen2vl": Architecture(_LLAMA, tower=Tower("qwen2.5vl_merger", _QWEN_25_TOWER)),
    "qwen3vl": Architecture(_LLAMA, tower=Tower("qwen3vl_merger", _QWEN_3_TOWER, is_needed=True)),
    "gemma3": Architecture(_GEMMA, norms_plus_one=True, tower=Tower("gemma3", _GEMMA_TOWER)),
}


def is_language_model(names: Collection[str]) -> bool:
    return any(name.startswith(("blk.", "enc.blk.")) for name in names)


def is_tower(names: Collection[str]) -> bool:
    return any(name.startswith("v.blk.") for name in names) and not is_language_model(names)


def transformers_names(names: Collection[str], modules: Modules) -> dict[str, str]:
    """For those of llama.cpp's names that `modules` has."""
    deepstack = sorted({int(name.split(".")[2]) for name in names if re.match(r"v\.deepstack\.[0-9]{1,9}\.", name)})
    found = {}
    for name in names:
        module, suffix = split_suffix(name)
        if theirs := modules.get(_NUMBER.sub("#", module)):
            number = "".join(_NUMBER.findall(module))
            if "deepstack" in module:  # numbered by the block that it follows, and in transformers in turn
                number = str(deepstack.index(int(number)))
            is_ungated = theirs.endswith("wi_1") and name.replace("ffn_up", "ffn_gate") not in names
            theirs = theirs.replace("#", number).removesuffix("_1" if is_ungated else "") + suffix
            found[name] = theirs.replace("mm_input_projection.weight", "mm_input_projection_weight")
    return found
