"""A pipeline's tokenizer as the SentencePiece model that ComfyUI wants beside Wan's text encoder."""

import base64
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..checkpoint import safe_json
from ..common import WeightliftError

SENTENCEPIECE = "spiece_model"
"""The tensor in which ComfyUI's files carry it."""
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6
_CONTROLS = ("<pad>", "<s>", "</s>")
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def sentencepiece_model(folder: Path, pipeline: Path | None) -> bytes:
    """The model that belongs with the text encoder in `folder`; empty if it has none."""
    folders = [folder, *([pipeline / "tokenizer"] if pipeline else [])]
    for name in ("spiece.model", "tokenizer.model", "tokenizer.json"):
        for path in (place / name for place in folders):
            if path.is_file():
                return _from_json(path) if path.suffix == ".json" else path.read_bytes()
    return b""


def _from_json(path: Path) -> bytes:
    """Hub downloads are JSON only, and transformers 5 saves nothing else. The fields are those of ModelProto."""
    content = safe_json.read_object(path)
    try:
        model = content["model"]
        if model.get("type") != "Unigram":
            return b""
        has_bytes = sum(_BYTE_PIECE.fullmatch(piece) is not None for piece, _ in model["vocab"]) == 256
        kinds = {token["content"]: _USER_DEFINED for token in content.get("added_tokens") or ()}
        kinds |= dict.fromkeys(_CONTROLS, _CONTROL) | {model["vocab"][model["unk_id"]][0]: _UNKNOWN}
        pieces = []
        for piece, score in model["vocab"]:
            kind = _BYTE if has_bytes and _BYTE_PIECE.fullmatch(piece) else kinds.get(piece, _NORMAL)
            pieces.append(_field(1, _field(1, piece.encode()) + _field(2, float(score)) + _field(3, kind)))
        table = base64.b64decode(next(_character_maps(content.get("normalizer")), ""))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise WeightliftError(f"{path.parent.name}/{path.name} is not a tokenizer. Download it again.") from None
    return b"".join(pieces) + _field(2, _field(35, int(has_bytes))) + _field(3, _field(2, table))


def _character_maps(normalizer: Any) -> Iterator[str]:
    for step in normalizer.get("normalizers", [normalizer]) if normalizer else ():
        if step.get("precompiled_charsmap"):
            yield step["precompiled_charsmap"]


def _field(number: int, value: bytes | float | int) -> bytes:
    """One field in protobuf's wire format."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
