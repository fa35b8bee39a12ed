"""The one error type that bad input raises, and warnings for the log."""

import logging
import sys


class WeightliftError(Exception):
    """Input was refused. The message names the file, the cause and the remedy."""

    __module__ = "weightlift"  # ComfyUI shows this before the message, and names the pack by its whole path

    def __str__(self) -> str:
        return _loggable(super().__str__())


def warn(message: str) -> None:
    logging.getLogger("weightlift").warning(_loggable(message))


def _loggable(message: str) -> str:
    """Escape what the log cannot encode, as Python's own stderr would.

    ComfyUI's raises instead, which ends the thread that runs its jobs. Redirected, on Windows, it has only a code page.
    """
    encoding = getattr(sys.stderr, "encoding", None)
    if not encoding or getattr(sys.stderr, "errors", None) != "strict":
        return message
    return message.encode(encoding, "backslashreplace").decode(encoding)
