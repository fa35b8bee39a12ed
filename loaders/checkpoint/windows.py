"""What only Windows refuses: long paths, some names, and replacing a file that is in use. Elsewhere, nothing is."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..common import WeightliftError, text

_LONGEST_PATH, _LONGEST_NAME = 259, 255
_LONGEST_BELOW = 80  # what a pipeline's subfolder and a shard's name add to a path
_EXTENDED = "\\\\?\\"
_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]')
_DEVICE = re.compile(r"(?is)(con|prn|aux|nul|conin\$|conout\$|(?:com|lpt)[1-9\xb9\xb2\xb3]) *(?:\..*)?")
SHARING_ERRORS = (32, 33, 1224)


def long_path(path: Path, more: int = 0) -> Path:
    r"""A path that Windows takes at any length, as it takes the files below it, with `more` characters between.

    Unless long paths are switched on, it calls a file past 259 characters missing. `\\?\` in front lifts that limit.
    """
    if not psutil.WINDOWS:
        return path
    whole = os.path.abspath(path)
    if len(whole) + more + _LONGEST_BELOW <= _LONGEST_PATH or whole.startswith(_EXTENDED):
        return path
    return Path(_EXTENDED + (f"UNC{whole[1:]}" if whole.startswith("\\\\") else whole))


def check_name(path: Path, label: object, remedy: str = "Choose another name.") -> None:
    """Refuse a path that is to be made. Windows would change such a name, or write to a device or a hidden stream."""
    for name in path.parts[bool(path.anchor) :] if psutil.WINDOWS else ():
        if sign := _FORBIDDEN.search(name):
            fault = f"allows no {sign[0]!r} in a name"
        elif device := _DEVICE.fullmatch(name):
            fault = f"keeps the name '{device[1]}' for a device"
        elif name != ".." and name.endswith((".", " ")):
            fault = "allows no dot or space at the end of a name"
        elif len(name) > _LONGEST_NAME:
            fault, remedy = f"finds a name of {len(name)} characters too long", "Choose a shorter one."
        else:
            continue
        raise WeightliftError(f"{text.printable(label)} cannot be written: Windows {fault}. {remedy}")


def check_replaceable(paths: Sequence[Path]) -> None:
    """Refuse files that are read-only, or that any program has open or mapped."""
    if not (psutil.WINDOWS and paths):
        return
    users = _mapping_programs({path.name.lower() for path in paths})
    for path in paths:
        if not os.access(path, os.W_OK):
            raise WeightliftError(f"{path} is read-only. Clear that in its Properties, or choose another name.")
        user = next((name for mapped, name in users.items() if _is_same(mapped, path)), None)
        if user or _is_open(path):
            raise WeightliftError(
                f"{path} is in use by {user or 'a program'}, so Windows cannot replace it. "
                "Close that program or unload the model there, or choose another name."
            )


def _is_open(path: Path) -> bool:
    try:
        os.rename(path, path)  # changes nothing, and needs the access that replacing it does
    except OSError as error:
        return getattr(error, "winerror", None) in SHARING_ERRORS
    return False


def _mapping_programs(names: set[str]) -> dict[str, str]:
    """By the path of each mapped file with such a name. A mapping outlives its open file, as in safetensors' reader."""
    found = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # another user's, or one that has ended
            for region in process.memory_maps():
                if os.path.basename(region.path).lower() in names:
                    found[region.path] = _called(process)
    return found


def _called(process: psutil.Process) -> str:
    if process.pid == os.getpid():
        return "this program"
    with suppress(psutil.Error, OSError):
        return f"{process.name()} (process {process.pid})"
    return f"process {process.pid}"


def _is_same(mapped: str, path: Path) -> bool:
    with suppress(OSError):
        return os.path.samefile(long_path(Path(mapped)), path)
    return False
