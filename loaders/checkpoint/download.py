"""One file of one commit into the Hub's cache: verified before it is kept, and going on from where a try stopped.

huggingface_hub throws away a file that it has not finished, checks no hash, and cannot be cancelled. So the bytes come
through its session, and go into the cache by its documented layout.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from huggingface_hub import constants, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from ..common import WeightliftError
from . import safe_json
from .grouping import is_weights
from .header import read_header
from .hub_errors import TIMEOUT_SECONDS, is_hub_error, patiently
from .windows import long_path
from .writer import check_space, writing

_LARGEST_REQUEST = 10 * 10**9  # the Hub's servers send at most 50 GB in one answer
_HASHED_BYTES = 1 << 22
_CHUNK_BYTES = 1 << 20
_SHA1_LENGTH = 40
_SNAPSHOT_LENGTH = len("/snapshots/") + _SHA1_LENGTH
_LOCK_POLL_SECONDS = 0.2
_ELSEWHERE = "set HF_HOME to another disk"
_TAG = re.compile(r"[\w-]{1,128}", re.ASCII)

Count = Callable[[int], None]
"""Called with how many bytes of the file are here. It cancels by raising."""


def cache_folder(repo_id: str) -> Path:
    return long_path(Path(constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--")), _SNAPSHOT_LENGTH)


@dataclass(frozen=True)
class HubFile:
    repo_id: str
    commit: str
    name: str
    size: int | None = None
    digest: str | None = None
    """As the repository's listing gives it: a large file's SHA-256, or git's SHA-1."""

    @property
    def url(self) -> str:
        return hf_hub_url(self.repo_id, self.name, revision=self.commit)

    @property
    def path(self) -> Path:
        return cache_folder(self.repo_id) / "snapshots" / self.commit / self.name

    def is_whole(self, path: Path) -> bool:
        """Whether a copy in the cache has this file's size, where that is known, and a header or JSON that reads."""
        if not path.is_file() or self.size not in (None, path.stat().st_size):
            return False
        try:
            if is_weights(self.name):
                with path.open("rb") as stream:
                    read_header(stream, path.stat().st_size, self.name)
            else:
                safe_json.read_object(path)
        except WeightliftError:
            return False
        return True

    def described(self, tick: Callable[[], None]) -> "HubFile":
        """The same file with its size, and its digest unless it is in the cache. A mirror's listing may lack both."""
        if self.is_whole(self.path):
            return replace(self, size=self.path.stat().st_size)
        if self.size is not None and self.digest:
            return self
        known = patiently(lambda: get_hf_file_metadata(self.url, timeout=TIMEOUT_SECONDS), tick)
        # For a small file, a mirror's tag may be anything.
        is_digest = is_weights(self.name) or len(known.etag or "") == _SHA1_LENGTH
        return replace(self, size=known.size or 0, digest=self.digest or (known.etag if is_digest else None))


def download(file: HubFile, count: Count) -> Path:
    """The path of a `described` file in the cache."""
    if file.is_whole(file.path):
        return file.path
    repository, size = cache_folder(file.repo_id), file.size or 0
    tag = file.digest if _TAG.fullmatch(file.digest or "") else hashlib.sha256(file.url.encode()).hexdigest()[:32]
    blob, partial = repository / "blobs" / str(tag), repository / "blobs" / f"{tag}.weightlift.incomplete"
    with _locked(repository.parent / ".locks" / repository.name / f"{tag}.lock", lambda: count(0)):
        for path in (file.path, blob):
            if path.is_file() and not file.is_whole(path) and not _is_intact(file, path, lambda: count(0)):
                with writing(repository, _ELSEWHERE):
                    path.unlink()
        if not (blob.is_file() or file.path.is_file()):
            with writing(repository, _ELSEWHERE):
                blob.parent.mkdir(parents=True, exist_ok=True)
                partial.touch()
                if partial.stat().st_size > size:
                    partial.write_bytes(b"")
            check_space(blob.parent, size - partial.stat().st_size, f"Free some space, or {_ELSEWHERE}.")
            while partial.stat().st_size < size:
                patiently(lambda: _append(file.url, partial, size, count), lambda: count(0))
            if not _is_intact(file, partial, lambda: count(size)):
                partial.unlink()
                raise WeightliftError(
                    f"{file.repo_id}: {file.name} was damaged on its way, and is deleted. Download it again."
                )
            partial.replace(blob)
        with writing(repository, _ELSEWHERE):
            _link(blob, file.path)
    return file.path


@contextmanager
def _locked(path: Path, tick: Callable[[], None]) -> Iterator[None]:
    """Hold the lock that huggingface_hub takes for the same file."""
    lock = FileLock(path)
    with writing(path.parent, _ELSEWHERE):
        path.parent.mkdir(parents=True, exist_ok=True)
    while not lock.is_locked:
        with writing(path.parent, _ELSEWHERE), suppress(Timeout):
            lock.acquire(timeout=_LOCK_POLL_SECONDS)
        if not lock.is_locked:
            tick()
    try:
        yield
    finally:
        lock.release()


def _append(url: str, partial: Path, size: int, count: Count) -> None:
    held = partial.stat().st_size
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if held or size > _LARGEST_REQUEST:
        headers["Range"] = f"bytes={held}-{min(held + _LARGEST_REQUEST, size) - 1}"
    try:
        with _response(url, headers) as (status, chunks):
            with writing(partial.parent, _ELSEWHERE):
                os.truncate(partial, here := held if status == 206 else 0)  # a server may ignore the range
            for chunk in chunks:
                with writing(partial.parent, _ELSEWHERE), partial.open("ab") as stream:
                    here += stream.write(chunk)
                count(here)
                if here > size:
                    return
    except Exception as error:
        if not is_hub_error(error) or partial.stat().st_size <= held:
            raise  # a try that got further does not count as a failure
    if partial.stat().st_size <= held:
        raise ConnectionError("the server's answer ended early")


@contextmanager
def _response(url: str, headers: dict[str, str]) -> Iterator[tuple[int, Iterator[bytes]]]:
    """The session is requests' before huggingface_hub 1.0, and httpx's from then on."""
    session: Any = get_session()
    is_httpx, options = callable(session.stream), {"headers": headers, "timeout": TIMEOUT_SECONDS}
    with session.stream("GET", url, **options) if is_httpx else session.get(url, stream=True, **options) as response:
        hf_raise_for_status(response)
        chunks = response.iter_bytes if is_httpx else response.iter_content
        yield response.status_code, chunks(min(constants.DOWNLOAD_CHUNK_SIZE, _CHUNK_BYTES))


def _is_intact(file: HubFile, path: Path, tick: Callable[[], None]) -> bool:
    size, expected = path.stat().st_size, file.digest or ""
    if size != file.size:
        return False
    if not re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", expected):  # a mirror's own kind of tag
        return True
    is_sha1 = len(expected) == _SHA1_LENGTH  # git's, or a mirror's plain one
    digests = [hashlib.sha1(b"blob %d\0" % size), hashlib.sha1()] if is_sha1 else [hashlib.sha256()]
    with path.open("rb") as stream:
        while chunk := stream.read(_HASHED_BYTES):
            for digest in digests:
                digest.update(chunk)
            tick()
    return expected in [digest.hexdigest() for digest in digests]


def _link(blob: Path, path: Path) -> None:
    if path.is_file():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except OSError:  # as on most of Windows
        blob.replace(path)
