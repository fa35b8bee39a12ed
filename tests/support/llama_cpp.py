"""Text encoders as llama.cpp converts them, with gguf-py's own table of names; and llama.cpp's programs."""

import re
import shutil
import subprocess
import sys
from functools import cache

import gguf
import gguf_samples
import pytest
import torch
from environment import llama_cpp_dir
from sentencepiece import SentencePieceProcessor

TOKEN = gguf.TokenType
_TOWER = re.compile(r"(?:^|\.)(?:visual|vision_tower|vision_model|multi_modal_projector)\.")
_PROJECTORS = {"qwen2vl": "qwen2.5vl_merger", "qwen3vl": "qwen3vl_merger", "gemma3": "gemma3"}
needed = pytest.mark.skipif(
    sys.platform != "linux" or not (shutil.which("micromamba") or llama_cpp_dir().is_dir()),
    reason="llama.cpp's quantizer needs micromamba, on Linux",
)


def run(program, *arguments):
    subprocess.run([llama_cpp_dir() / "bin" / program, *arguments], check=True, capture_output=True)


@cache
def _name_map(architecture):
    return gguf.get_tensor_name_map(next(k for k, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture), 64)


def _name(architecture, name):
    return _name_map(architecture).get_name(name, (".weight", ".bias"))


def _kind(kinds, name, tensor):
    is_matrix = tensor.ndim == 2 and not re.search("rel_b|position_embd", name)
    return (kinds if isinstance(kinds, str) else kinds(name)) if is_matrix else "F32"


def write(path, architecture, tensors, kinds="F32", heads=(1, 1), fields=lambda writer: None, **options):
    """The language model among transformers' tensors. Gives the values that the file has for them."""
    writer, exact = gguf.GGUFWriter(None, architecture, **options), {}
    writer.add_head_count(heads[0])
    writer.add_head_count_kv(heads[1])
    fields(writer)
    for name, tensor in tensors.items():
        theirs, order = _name(architecture, name.replace("language_model.", "")), torch.arange(len(tensor))
        if _TOWER.search(name) or theirs in writer.tensors[0]:
            continue
        if architecture in ("llama", "mistral3") and re.search("[qk]_proj", name):
            order = order.view(heads["k_proj" in name], 2, -1).mT.flatten()
        shift = architecture == "gemma3" and name.endswith("norm.weight")
        stored = gguf_samples.add(writer, theirs, tensor.float()[order] + shift, _kind(kinds, theirs, tensor))
        exact[name] = stored[order.argsort()] - float(shift)
    gguf_samples.finish(writer, path)
    return exact


def write_tower(path, architecture, tensors, width, kinds="F32", swapped=False):
    """The mmproj file. `swapped` is as early converters named the two layers of an MLP."""
    writer, exact = gguf.GGUFWriter(None, "clip"), {}
    writer.add_clip_projector_type(_PROJECTORS[architecture])
    writer.add_vision_projection_dim(width)

    def add(name, tensor):
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        name = re.sub("ffn_up|ffn_down", lambda own: swap[own[0]], name) if swapped else name
        return gguf_samples.add(writer, name, tensor, _kind(kinds, name, tensor))

    for name, tensor in ((name, tensor.float()) for name, tensor in tensors.items() if _TOWER.search(name)):
        own = re.sub(
            r"^(?:vision_tower\.)?(?:vision_model\.)?(?=embeddings|encoder|post_)", "@", name.removeprefix("model.")
        )
        own = own.replace("@", "vision_tower.vision_model.").replace("_weight", ".weight")
        if tensor.ndim == 5:
            exact[name] = torch.stack(
                [add(f"v.patch_embd.weight{n}", tensor[:, :, bool(n) + 0]) for n in ("", ".1")], 2
            )
        elif ".qkv." in own and architecture == "qwen2vl":
            parts = zip("qkv", tensor.chunk(3), strict=True)
            exact[name] = torch.cat([add(_name("clip", own.replace("qkv", part)), rows) for part, rows in parts])
        elif found := re.fullmatch(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.*)", own):
            exact[name] = add(f"v.deepstack.{5 + 6 * int(found[1])}.{found[2]}", tensor)
        elif found := re.fullmatch(r"visual\.merger\.(norm|linear_fc1|linear_fc2)(.*)", own):
            exact[name] = add({"m": "v.post_ln", "1": "mm.0", "2": "mm.2"}[found[1][-1]] + found[2], tensor)
        else:
            shift = float("soft_emb_norm" in own)
            exact[name] = add(_name("clip", own), tensor + shift) - shift
    gguf_samples.finish(writer, path)
    return exact


def sentencepiece_fields(model, kind, rows, special=(), added=(), **normalizer):
    """As the converter writes a SentencePiece model. `special` and `added` are what tokenizer_config.json lists."""
    words = SentencePieceProcessor(model_proto=model)
    checks = {TOKEN.UNKNOWN: words.IsUnknown, TOKEN.CONTROL: words.IsControl, TOKEN.BYTE: words.IsByte}

    def entry(number):
        if number >= len(words):
            return f"[PAD{number}]", -10000.0, TOKEN.UNUSED
        piece = words.IdToPiece(number)
        if piece in special or piece in added:
            return (piece, -1000.0, TOKEN.CONTROL) if piece in special else (piece.replace("▁", " "), -1000.0, 4)
        return piece, words.GetScore(number), next((own for own, has in checks.items() if has(number)), TOKEN.NORMAL)

    def fields(writer):
        tokens, scores, kinds = zip(*map(entry, range(rows)), strict=True)
        writer.add_tokenizer_model(kind)
        writer.add_token_list(tokens)
        writer.add_token_scores(scores)
        writer.add_token_types(list(map(int, kinds)))
        for name, value in normalizer.items():
            getattr(writer, f"add_{name}")(value)

    return fields


def tekken_fields(tokenizer, special):
    """From a byte-level BPE of the tokenizers library, whose first `special` tokens are controls."""

    def fields(writer):
        tokens = [tokenizer.id_to_token(number) for number in range(tokenizer.get_vocab_size())]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(tokens)
        writer.add_token_types([int(TOKEN.CONTROL if n < special else TOKEN.NORMAL) for n in range(len(tokens))])

    return fields


def config_fields(config):
    """What llama.cpp and transformers need to build the model."""

    def fields(writer):
        is_t5 = hasattr(config, "d_kv")
        writer.add_context_length(512)
        writer.add_vocab_size(config.vocab_size)
        writer.add_embedding_length(config.hidden_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_feed_forward_length(config.d_ff if is_t5 else config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.layer_norm_epsilon if is_t5 else config.rms_norm_eps)
        head = config.d_kv if is_t5 else getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        writer.add_key_length(head)
        writer.add_value_length(head)
        if is_t5:
            writer.add_relative_attn_buckets_count(config.relative_attention_num_buckets)
        else:
            writer.add_rope_dimension_count(head)

    return fields
