"""The tokenizer that ComfyUI wants as a tensor beside some text encoders: a pipeline's, or a GGUF's."""

import base64
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch

from ..checkpoint import safe_json
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError
from ..families.companions import needs_sentencepiece
from ..families.llama_cpp import is_language_model
from . import gguf_tokenizer, sentencepiece
from .gguf_tokenizer import SENTENCEPIECE
from .sentencepiece import Kind, Piece

_CONTROLS = ("<pad>", "<s>", "</s>")
_BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")


def tokenizer_tensors(checkpoint: Checkpoint, names: Collection[str]) -> dict[str, torch.Tensor]:
    """For an encoder with these names, unless ComfyUI has its tokenizer or the file does."""
    found, models = checkpoint.shard_set, {}
    if checkpoint.is_gguf and is_language_model(checkpoint):
        models = gguf_tokenizer.rebuilt(checkpoint, names)
    elif found and SENTENCEPIECE not in names and needs_sentencepiece(names):
        models = {SENTENCEPIECE: sentencepiece_model(found.folder, found.pipeline)}
    return {name: torch.frombuffer(bytearray(model), dtype=torch.uint8) for name, model in models.items() if model}


def sentencepiece_model(folder: Path, pipeline: Path | None) -> bytes:
    """The model that belongs with the text encoder in `folder`; empty if it has none."""
    folders = [folder, *([pipeline / "tokenizer"] if pipeline else [])]
    for name in ("spiece.model", "tokenizer.model", "tokenizer.json"):
        for path in (place / name for place in folders):
            if path.is_file():
                return _from_json(path) if path.suffix == ".json" else path.read_bytes()
    return b""


def _from_json(path: Path) -> bytes:
    """Hub downloads are JSON only, and transformers 5 saves nothing else."""
    content = safe_json.read_object(path)
    try:
        model = content["model"]
        if model.get("type") != "Unigram":
            return b""
        has_bytes = sum(_BYTE_PIECE.fullmatch(piece) is not None for piece, _ in model["vocab"]) == 256
        kinds = {token["content"]: Kind.USER_DEFINED for token in content.get("added_tokens") or ()}
        kinds |= dict.fromkeys(_CONTROLS, Kind.CONTROL) | {model["vocab"][model["unk_id"]][0]: Kind.UNKNOWN}
        pieces = []
        for piece, score in model["vocab"]:
            kind = Kind.BYTE if has_bytes and _BYTE_PIECE.fullmatch(piece) else kinds.get(piece, Kind.NORMAL)
            pieces.append(Piece(piece.encode(), float(score), kind))
        table = base64.b64decode(next(_character_maps(content.get("normalizer")), ""))
        return sentencepiece.model(pieces, character_map=table)
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
        raise WeightliftError(f"{path.parent.name}/{path.name} is not a tokenizer. Download it again.") from None


def _character_maps(normalizer: Any) -> Iterator[str]:
    for step in normalizer.get("normalizers", [normalizer]) if normalizer else ():
        if step.get("precompiled_charsmap"):
            yield step["precompiled_charsmap"]
