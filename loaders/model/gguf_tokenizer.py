"""The tokenizers that ComfyUI wants beside UMT5, Gemma and Mistral, rebuilt from a GGUF's header."""

import base64
import json
import struct
from collections.abc import Collection, Mapping
from itertools import takewhile
from typing import Any

from ..checkpoint.files import WeightFile
from ..checkpoint.gguf_header import read_header
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError
from ..families.companions import needs_sentencepiece
from ..families.llama_cpp import ARCHITECTURE
from . import sentencepiece
from .sentencepiece import Kind, Piece

SENTENCEPIECE, TEKKEN = "spiece_model", "tekken_model"
"""The tensors in which ComfyUI's files carry them."""
_PREFIX = "tokenizer.ggml."
_GEMMA_CONTROLS = {"unknown": b"<unk>", "start": b"<bos>", "end": b"<eos>", "padding": b"<pad>"}
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_LETTER = {0x100 + n: byte for n, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))}
"""GPT-2's tokenizer, and so llama.cpp, spells the bytes that do not print with the letters from U+0100."""


def rebuilt(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, bytes]:
    """By the name of its tensor; nothing where ComfyUI has the tokenizer itself. `names` are transformers'."""
    architecture = checkpoint.metadata.get(ARCHITECTURE, "")
    if architecture.startswith("qwen") or not needs_sentencepiece(names):
        return {}
    header = read_header(WeightFile(checkpoint.files[0], checkpoint.label, use_mmap=False))
    fields = {name.removeprefix(_PREFIX): value for name, value in header.fields.items() if name.startswith(_PREFIX)}
    try:
        if architecture in ("llama", "mistral3"):
            return {TEKKEN: _tekken(fields)} if fields.get("pre") == b"tekken" else {}
        if fields["model"] != (b"llama" if architecture == "gemma3" else b"t5"):
            raise ValueError
        return {SENTENCEPIECE: _gemma(fields) if architecture == "gemma3" else _umt5(fields)}
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, struct.error):
        raise WeightliftError(
            f"{checkpoint.label}: its header lacks the tokenizer that ComfyUI needs for {architecture}. "
            "Use a GGUF that llama.cpp made from the makers' own files, or the safetensors version."
        ) from None


def _pieces(fields: Mapping[str, Any]) -> list[Piece]:
    """Without those that only fill the list up to the embedding's rows."""
    pieces = [Piece(*own) for own in zip(fields["tokens"], fields["scores"], fields["token_type"], strict=True)]
    while pieces[-1].kind == Kind.UNUSED:
        pieces.pop()
    return pieces


def _umt5(fields: Mapping[str, Any]) -> bytes:
    return sentencepiece.model(
        _pieces(fields),
        character_map=bytes(byte & 0xFF for byte in fields.get("precompiled_charsmap", ())),
        adds_space=bool(fields.get("add_space_prefix", True)),
        trims_spaces=bool(fields.get("remove_extra_whitespaces", True)),
    )


def _gemma(fields: Mapping[str, Any]) -> bytes:
    """llama.cpp makes every special token a control, which no text would give, and respells runs of spaces."""

    def original(piece: Piece) -> Piece:
        if piece.text in _GEMMA_CONTROLS.values():
            return piece._replace(kind=Kind.UNKNOWN if piece.text == _GEMMA_CONTROLS["unknown"] else Kind.CONTROL)
        if piece.kind in (Kind.CONTROL, Kind.USER_DEFINED):
            return Piece(piece.text.replace(b" ", "▁".encode()), 0.0, Kind.USER_DEFINED)
        return piece

    pieces = list(map(original, _pieces(fields)))
    return sentencepiece.model(pieces, is_bpe=True, controls=_GEMMA_CONTROLS, adds_space=False, trims_spaces=False)


def _tekken(fields: Mapping[str, Any]) -> bytes:
    """Mistral's tekken.json: the special tokens, and then the others by their rank."""
    tokens, special = fields["tokens"], len(list(takewhile(lambda kind: kind != Kind.NORMAL, fields["token_type"])))
    plain = (token.decode().translate(_BYTE_OF_LETTER).encode("latin-1") for token in tokens[special:])
    content = {
        "config": {"default_vocab_size": len(tokens), "default_num_special_tokens": special},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(own).decode()} for rank, own in enumerate(plain)],
        "special_tokens": [
            {"rank": rank, "token_str": token.decode(), "is_control": True}
            for rank, token in enumerate(tokens[:special])
        ],
    }
    return json.dumps(content).encode()
