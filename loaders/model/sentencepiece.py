"""Writing a SentencePiece model. The numbers are those of the fields in its ModelProto."""

import struct
from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

_SCORE_AND_KIND = struct.Struct("<BfBB")  # two fields at once, since there may be a quarter of a million
_CONTROL_FIELDS = {"unknown": 45, "start": 46, "end": 47, "padding": 48}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Piece(NamedTuple):
    text: bytes
    score: float
    kind: int


def model(
    pieces: Sequence[Piece],
    *,
    is_bpe: bool = False,
    controls: Mapping[str, bytes] | None = None,
    character_map: bytes = b"",
    adds_space: bool = True,
    trims_spaces: bool = True,
) -> bytes:
    """`controls` are the pieces for `unknown`, `start`, `end` and `padding`, where they are not the usual ones."""
    listed = (
        _field(1, _field(1, text) + _SCORE_AND_KIND.pack(2 << 3 | 5, score, 3 << 3, kind))
        for text, score, kind in pieces
    )
    trainer = _field(3, 2 if is_bpe else 1) + _field(35, any(piece.kind == Kind.BYTE for piece in pieces))
    trainer += b"".join(_field(_CONTROL_FIELDS[role], piece) for role, piece in (controls or {}).items())
    normalizer = _field(2, character_map) + _field(3, adds_space) + _field(4, trims_spaces)
    return b"".join(listed) + _field(2, trainer) + _field(3, normalizer)


def _field(number: int, value: bytes | int) -> bytes:
    """One field in protobuf's wire format."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


@lru_cache(256)
def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
