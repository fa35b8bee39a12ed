"""Watching what a job does to files, and Windows' limit on a path's length."""

import builtins
import io
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

on_windows = pytest.mark.skipif(os.name != "nt", reason="only Windows has this; `dev.py windows` runs it")


def needs_to_change_a_mapped_file():
    if os.name == "nt":
        pytest.skip("only Windows lets no mapped file be cut, replaced or deleted")


def held(folder):
    """The names of the files in a folder that this process has mapped or open."""
    process = psutil.Process()
    paths = [Path(region.path) for region in process.memory_maps()]
    if os.name == "nt":  # Wine does not list a process's handles, but an open file cannot be renamed
        paths += [path for path in folder.rglob("*") if path.is_file() and not _can_rename(path)]
    else:
        paths += [Path(file.path) for file in process.open_files()]
    return {path.name for path in paths if any(own.parts[-2:] == folder.parts[-2:] for own in path.parents)}


def _can_rename(path):
    try:
        path.rename(path)
    except PermissionError:
        return False
    return True


def watch_writes(monkeypatch):
    """A list that gets, for each write into an existing file, the gap that it leaves before it, and its length."""
    writes, real = [], Path.open

    class Watched(io.FileIO):
        def write(self, data):
            writes.append((max(self.tell() - os.fstat(self.fileno()).st_size, 0), len(data)))
            return super().write(data)

    def opening(path, mode="r", *more, **options):
        return Watched(str(path), mode) if mode == "r+b" else real(path, mode, *more, **options)

    monkeypatch.setattr(Path, "open", opening)
    return writes


def assert_front_to_back(writes, paths):
    """No gap, which NTFS would fill with zeros, and every tensor's bytes once."""
    data = 0
    for path in paths:
        with open(path, "rb") as stream:
            data += path.stat().st_size - int.from_bytes(stream.read(8), "little")  # with the length, which is last
    assert (sum(gap for gap, _ in writes), sum(length for _, length in writes)) == (0, data)


HOLDERS = {
    "open": "held = open(path, 'rb')",
    "mapped": "import mmap; file = open(path, 'rb'); held = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)",
    "mapped, and closed": "import safetensors.torch; held = safetensors.torch.load_file(path)",
}


@contextmanager
def held_elsewhere(path, how):
    """Another program has the file."""
    program = f"import sys; path = sys.argv[1]; {HOLDERS[how]}; print(flush=True); sys.stdin.read()"
    with subprocess.Popen(
        [sys.executable, "-c", program, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        assert other.stdout.readline()
        yield


def limit_paths(monkeypatch):
    """Python's calls fail on a plain path of over 259 characters, as without LongPathsEnabled. Wine has no limit."""

    def is_long(path):
        is_path = isinstance(path, (str, os.PathLike))
        return is_path and not os.fspath(path).startswith("\\\\?\\") and len(os.path.abspath(path)) > 259

    def limited(real):
        def call(*arguments, **options):
            for path in filter(is_long, arguments[:2]):
                raise OSError(0, "The system cannot find the path specified", os.fspath(path), 3)
            return real(*arguments, **options)

        return call

    for name in "stat lstat listdir scandir mkdir rmdir rename replace unlink remove open utime truncate".split():  # noqa: SIM905
        monkeypatch.setattr(os, name, limited(getattr(os, name)))
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", limited(module.open))
    for name in ("isdir", "isfile", "exists", "lexists"):
        real = getattr(os.path, name)
        monkeypatch.setattr(os.path, name, lambda path, real=real: not is_long(path) and real(path))


def deep_folder(parent, length):
    """A new folder whose path has this many characters."""
    folder = parent
    while (left := length - len(str(folder)) - 1) > 0:
        folder /= "d" * (left if left <= 100 else 50)
    os.makedirs(f"\\\\?\\{folder}")
    return folder
