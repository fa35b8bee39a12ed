"""Telling from its first bytes what a file really is."""

from typing import Literal

from ..common import WeightliftError

SNIFF_BYTES = 256


def container(start: bytes, label: str) -> Literal["safetensors", "pickle", "gguf"]:
    """The kind of weight file that starts with these bytes; anything else is refused as what it is."""
    lowered = start.lstrip(b"\xef\xbb\xbf \t\r\n").lower()
    if not start:
        raise WeightliftError(f"{label} is empty (0 bytes). Download it again.")
    if start.startswith(b"GGUF"):
        return "gguf"
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "safetensors"
    if lowered.startswith(b"version https://git-lfs"):
        raise WeightliftError(
            f"{label} is a Git LFS pointer, not the weights. Run `git lfs pull`, or download the file."
        )
    if lowered.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<!--")):
        raise WeightliftError(f"{label} is an HTML page, not weights. Log in if the site asks, and download the file.")
    if lowered.startswith(b'{"'):
        raise WeightliftError(f"{label} is JSON text, not weights; perhaps a server's error. Download it again.")
    if start.startswith(b"PK\x03\x04") or (start[0] == 0x80 and start[1:2] in b"\x02\x03\x04\x05" and any(start[4:8])):
        return "pickle"
    if not any(start):
        raise WeightliftError(f"{label} starts with zeros, as an unfinished download does. Download it again.")
    return "safetensors"
