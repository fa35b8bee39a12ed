"""A text encoder that llama.cpp has converted, as transformers has it: names, rows and norms."""

import re
from collections.abc import Mapping
from dataclasses import replace

import torch

from ..checkpoint.gguf_header import Kind
from ..checkpoint.gguf_tensor import GgufTensor
from ..checkpoint.lazy import FileTensor, HeldTensor, JoinedTensor, LazyTensor
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.spec import DTYPE_CODES
from ..common import WeightliftError, text
from ..families import llama_cpp
from ..families.companions import saved_encoder_names
from ..families.llama_cpp import ARCHITECTURE, ARCHITECTURES, SUPPORTED, Architecture, Modules
from .gguf_tower import find_tower, joined_as_in_transformers

_WRAPPER = re.compile(r"text_encoders\.\w+\.(?:transformer\.)?")
_WORDS = "model.embed_tokens.weight"
_GEMMA_WORDS, _GEMMA_ROWS = 262_144, 262_208


def describe(checkpoint: Checkpoint) -> str:
    """What a GGUF is, if it is one of llama.cpp's."""
    if not checkpoint.is_gguf:
        return ""
    if llama_cpp.is_tower(checkpoint):
        return "a vision tower (mmproj)"
    kind = text.printable(checkpoint.metadata.get(ARCHITECTURE, "unnamed"))
    return f"a language model ({kind})" if llama_cpp.is_language_model(checkpoint) else ""


def as_in_transformers(checkpoint: Checkpoint) -> tuple[dict[str, LazyTensor], Checkpoint | None, list[str]]:
    """The tensors of a language model and of its vision tower, that tower's file, and notes.

    Any other GGUF has kept its model's names.
    """
    if not describe(checkpoint):
        return _without_wrapper(_in_16_bits(checkpoint)), None, []
    label, name = checkpoint.label, checkpoint.metadata.get(ARCHITECTURE, "")
    if llama_cpp.is_tower(checkpoint):
        raise WeightliftError(
            f"{label} is a vision tower (mmproj). Pick its language model, which finds it in the same folder."
        )
    if name not in ARCHITECTURES:
        raise WeightliftError(
            f"{label} is {describe(checkpoint)}, and as GGUF only {SUPPORTED} are read. Use its safetensors version."
        )
    architecture = ARCHITECTURES[name]
    stored = {key: tensor for key, tensor in _in_16_bits(checkpoint).items() if key not in llama_cpp.DERIVED}
    tensors = _renamed(_with_plain_heads(stored, checkpoint, architecture), architecture.modules, label)
    tower, notes = find_tower(checkpoint, architecture.tower) if architecture.tower else (None, [])
    if tower and architecture.tower:
        tensors |= _renamed(joined_as_in_transformers(_in_16_bits(tower)), architecture.tower.modules, tower.label)
    tensors = _as_gemma(tensors) if architecture.norms_plus_one else tensors
    return {ours: tensors[name] for name, ours in saved_encoder_names(tensors).items()}, tower, notes


def _without_wrapper(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """stable-diffusion.cpp gives an encoder that is alone in its file the prefix that it has in a whole checkpoint."""
    prefixes = {found[0] if (found := _WRAPPER.match(name)) else "" for name in tensors}
    prefix = prefixes.pop() if len(prefixes) == 1 else ""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}


def _in_16_bits(checkpoint: Checkpoint) -> dict[str, LazyTensor]:
    """A quantized tensor that goes to no format is decoded to bf16, whose own error is well below Q8_0's."""
    return {n: t.as_dtype(torch.bfloat16) if isinstance(t, GgufTensor) else t for n, t in checkpoint.lazy.items()}


def _renamed(tensors: Mapping[str, LazyTensor], modules: Modules, label: str) -> dict[str, LazyTensor]:
    names = llama_cpp.transformers_names(tensors, modules)
    if unknown := [name for name in tensors if name not in names]:
        raise WeightliftError(
            f"{label} is a variant that is not read as GGUF: it has {text.some(unknown, 2)}. "
            "Use its safetensors version."
        )
    return {names[name]: tensor for name, tensor in tensors.items()}


def _with_plain_heads(
    tensors: dict[str, LazyTensor], checkpoint: Checkpoint, architecture: Architecture
) -> dict[str, LazyTensor]:
    metadata, found = checkpoint.metadata, dict(tensors)
    queries = metadata.get(key := f"{metadata[ARCHITECTURE]}.attention.head_count", "")
    counts = {".attn_q": queries, ".attn_k": metadata.get(f"{key}_kv", queries)} if architecture.interleaved else {}
    for name, tensor in tensors.items():
        count = counts.get("." + name.rpartition(".")[0].rpartition(".")[2])
        if count is None:
            continue
        heads = int(count) if count.isdecimal() and len(count) < 10 else 0
        if isinstance(tensor, FileTensor) and tensor.spec.dtype in (torch.float32, torch.float16, torch.bfloat16):
            kind = Kind(DTYPE_CODES[tensor.spec.dtype], 1, tensor.spec.dtype.itemsize)
            tensor = GgufTensor(tensor.file, kind, tensor.offset, tensor.spec)
        if not (isinstance(tensor, GgufTensor) and heads and tensor.spec.rows % (2 * heads) == 0):
            raise WeightliftError(
                f"{checkpoint.label} is damaged: its header has no count of heads that fits {text.printable(name)}. "
                "Download it again."
            )
        found[name] = replace(tensor, head_rows=tensor.spec.rows // heads)
    return found


def _as_gemma(tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
    """llama.cpp adds one to its norms, and has cut off the last rows of its embedding, which no token uses."""
    norms = (name for name in tensors if name.endswith("norm.weight") and not name.startswith("vision_model."))
    found = tensors | {name: HeldTensor(tensors[name].read().float() - 1, tensors[name].label) for name in norms}
    words = tensors.get(_WORDS)
    if words and _GEMMA_WORDS <= words.spec.rows < _GEMMA_ROWS and "model.layers.33.input_layernorm.weight" in tensors:
        zeros = torch.zeros(_GEMMA_ROWS - words.spec.rows, words.spec.columns, dtype=words.spec.dtype, device="cpu")
        found[_WORDS] = JoinedTensor([(words, 0, words.spec.rows), (HeldTensor(zeros, words.label), 0, len(zeros))])
    return found
