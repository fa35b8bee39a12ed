"""Fetching one set from the Hugging Face Hub into its usual cache."""

import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..common import Meter, Progress, WeightliftError, text
from .discover import (
    COMPANIONS,
    DENOISERS,
    MODELOPT_JSON,
    PIPELINE_FILES,
    SCHEDULER_JSON,
    SECOND_FOLDERS,
    TEXT_ENCODERS,
    TOKENIZER_JSON,
    ShardSet,
    choose,
    find_set,
    preferred,
)
from .grouping import GGUF, SAFETENSORS, group_files, is_index, is_tower, is_weights
from .hub_errors import TIMEOUT_SECONDS, explain, is_hub_error, patiently, status_of
from .index import Index, read_index, stays_inside
from .tower_names import towers_named_for
from .windows import check_name

if TYPE_CHECKING:
    from .download import HubFile

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_CONFIGS = ("config.json", "adapter_config.json", MODELOPT_JSON)
_COMMIT = re.compile("[0-9a-f]{40}")
_MAIN = "main"
_SAFE = (*SAFETENSORS, GGUF)


def is_repo_id(source: str) -> bool:
    """Whether a source reads as `owner/name` or `owner/name:variant`, and not as a path on this machine."""
    local = os.path.lexists(source.split("/")[0]) or is_weights(source.partition(":")[0]) or source.endswith(".json")
    return _REPO_ID.fullmatch(source.partition(":")[0]) is not None and not local


def fetch(
    repo_id: str,
    subfolder: str = "",
    revision: str = "",
    variant: str = "",
    progress: Progress | None = None,
    companions: bool = False,
) -> ShardSet:
    """Download the safetensors or GGUF files of one set, and its JSON. What the cache has is not fetched again.

    With `companions`, a pipeline's text encoders and VAE come too. Where the Hub fails, the cache answers.
    """
    subfolder = subfolder.strip().replace("\\", "/").rstrip("/")
    repo_id, _, tag = repo_id.partition(":")
    if tag and variant and tag != variant:
        raise WeightliftError(f"{text.printable(repo_id)} is given two variants. Leave out the one after the colon.")
    variant = variant or tag
    if not _REPO_ID.fullmatch(repo_id):
        raise WeightliftError(f"'{text.printable(repo_id)}' is not a Hub id. Give it as owner/name.")
    if not all(stays_inside(part) for part in (subfolder, revision) if part):
        raise WeightliftError(f"{repo_id}: the subfolder or revision points outside the repository. Correct it.")
    try:
        from .download import cache_folder
    except ImportError:
        raise WeightliftError(
            f"{repo_id} is not a path here, and Hub ids need `pip install huggingface_hub`."
        ) from None
    cached = partial(_from_cache, cache_folder(repo_id), subfolder, revision or _MAIN, variant)
    repository = None
    try:
        repository = _Repository.listed(repo_id, revision or _MAIN, progress, is_patient=lambda: not cached())
        return repository.download_set(subfolder, variant, companions)
    except Exception as error:
        if not is_hub_error(error):
            raise
        cause, remedy = explain(error, revision, listed=repository is not None)
        # Where the very snapshot that was being filled has the model, it is the rest of the request that is lacking.
        if (found := cached()) is None or (repository and repository.commit in found.folder.parts):
            raise WeightliftError(f"{repo_id} {cause}. {remedy}") from None
        why = f"{repo_id} {cause}" if repository or status_of(error) else "the Hub cannot be reached"
        return replace(found, notes=(*found.notes, f"{why}, so this is the copy in the Hub cache, which may be older"))


class _Repository:
    """One commit of a repository, whatever its branch does meanwhile."""

    def __init__(self, repo_id: str, revision: str, files: "dict[str, HubFile]", progress: Progress | None) -> None:
        self.repo_id, self.revision, self.files = repo_id, revision, files
        self.commit = next((file.commit for file in files.values()), "")
        self._spellings: dict[str, list[str]] = {}
        for name in files:
            self._spellings.setdefault(os.path.normcase(name), []).append(name)
        self._meter = Meter(progress, 1)
        self._progress = progress

    @classmethod
    def listed(
        cls, repo_id: str, revision: str, progress: Progress | None, is_patient: Callable[[], bool]
    ) -> "_Repository":
        from huggingface_hub import HfApi

        from .download import HubFile

        request = partial(HfApi().model_info, repo_id, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS)
        tick = partial(Meter(progress, 1).advance, 0)
        info = patiently(request, tick, if_unreachable=False) if is_patient() else request()
        if not _COMMIT.fullmatch(commit := info.sha or ""):
            raise WeightliftError(f"{repo_id}: the Hub's answer names no commit. Check HF_ENDPOINT.")
        files = {
            own.rfilename: HubFile(repo_id, commit, own.rfilename, own.size, own.lfs.sha256 if own.lfs else own.blob_id)
            for own in info.siblings or ()
            if stays_inside(own.rfilename)
        }
        return cls(repo_id, revision, files, progress)

    def download_set(self, subfolder: str, variant: str, companions: bool) -> ShardSet:
        wanted, indexes = [], [name for name in PIPELINE_FILES if name in self.files]
        denoisers = [name for name in DENOISERS if self._names(name)]
        at_top = any(name.lower().endswith(SAFETENSORS) for name in self._names(""))
        at_top = at_top or any(name.lower().endswith(GGUF) for name in self._names("") if variant)
        if not subfolder and (indexes and denoisers if at_top else indexes or denoisers):
            if len(denoisers) != 1:
                raise WeightliftError(f"{self.repo_id} is a pipeline. Set the subfolder to one of {self._folders()}.")
            subfolder = denoisers[0]
            if companions and indexes:
                present = [name for name in COMPANIONS if any(n.endswith(SAFETENSORS) for n in self._names(name))]
                wanted = [*(file for name in present for file in self._set(name, variant, strict=False))]
                if TOKENIZER_JSON in self.files and TEXT_ENCODERS[0] in present:
                    wanted.append(TOKENIZER_JSON)
        files = self._set(subfolder, variant, strict=True)
        if subfolder in DENOISERS:  # these are parts of ComfyUI's diffusion model, or settings for it
            wanted += [file for name in SECOND_FOLDERS if self._names(name) for file in self._set(name, variant, False)]
            scheduled = subfolder == "unet" and SCHEDULER_JSON in self.files
            wanted += [*(indexes if scheduled or companions else ()), *([SCHEDULER_JSON] if scheduled else ())]
        # The weights come last, so that a snapshot which has them all has the rest too.
        described = [self._described(name) for name in (*wanted, *sorted(files, key=is_weights))]
        self._meter = Meter(self._progress, sum(file.size or 0 for file in described))
        for file in described:
            self._download(file)
        self._point_branch_at(self.commit)
        return find_set(self.files[files[0]].path)

    def _described(self, name: str) -> "HubFile":
        remedy = "Download the set by hand, and rename it."
        check_name(Path(name), f"{self.repo_id}: {name}", remedy)
        if len(twins := self._spellings[os.path.normcase(name)]) > 1:
            raise WeightliftError(
                f"{self.repo_id} has {text.some(twins)}, which on Windows would be one file in the Hub cache. {remedy}"
            )
        return self.files[name].described(self._tick)

    def _point_branch_at(self, commit: str) -> None:
        """Only now, so that an update which is cancelled leaves the branch at its last whole snapshot."""
        from .download import cache_folder

        reference = cache_folder(self.repo_id) / "refs" / self.revision
        with suppress(OSError):  # a read-only cache
            if self.revision != commit and _commit_in(reference) != commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(commit)

    def _tick(self) -> None:
        self._meter.advance(0)

    def _names(self, folder: str) -> list[str]:
        return [posixpath.basename(name) for name in self.files if posixpath.dirname(name) == folder]

    def _folders(self) -> str:
        return text.some(sorted({posixpath.dirname(n) or "(none)" for n in self.files if n.endswith(_SAFE)}), 8)

    def _set(self, folder: str, variant: str, strict: bool) -> list[str]:
        """The files of the set in a folder: weights first, then its index and configs."""
        label = posixpath.join(self.repo_id, folder).rstrip("/")
        names = self._names(folder)
        usable = [n for n in names if n.lower().endswith(_SAFE) or (is_index(n) and ".bin." not in n)]
        groups = group_files(usable, lambda name: self._index(posixpath.join(folder, name)))
        groups = [group for group in groups if group.files and (group.is_safetensors or group.is_gguf)]
        if not groups:
            elsewhere = f" Subfolders that have some: {self._folders()}." if self._folders() else ""
            raise WeightliftError(
                f"{label} has no safetensors or GGUF files, and pickles are not downloaded.{elsewhere}"
            )
        group = choose(preferred(groups, variant), variant, label, strict)
        if group.fault or not set(group.files) <= set(names):
            raise WeightliftError(f"{label}: {group.fault or 'its index names files that are not in the repository.'}")
        files = (*group.files, *group.indexes, *(name for name in _CONFIGS if name in names))
        towers = towers_named_for(group.files[0], filter(is_tower, names))
        towers.sort(key=lambda name: ("f16" not in name.lower(), name))
        return [posixpath.join(folder, name) for name in (*files, *towers[: group.is_gguf])]

    def _index(self, name: str) -> Index:
        from .download import download

        return read_index(download(self._described(name), lambda _: self._tick()))

    def _download(self, file: "HubFile") -> None:
        from .download import download

        counted = 0

        def count(here: int) -> None:
            nonlocal counted
            more, counted = max(here - counted, 0), max(here, counted)
            self._meter.advance(more)

        download(file, count)
        count(file.size or 0)


def _from_cache(repository: Path, subfolder: str, revision: str, variant: str) -> ShardSet | None:
    """The set in the revision's snapshot. Other programs move `main` before they finish, so another may stand in."""
    commits = [_commit_in(repository / "refs" / revision) or revision]
    if revision == _MAIN and commits != [_MAIN]:
        named = {_commit_in(path) for path in (repository / "refs").rglob("*")}
        snapshots = sorted(repository.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        commits += [path.name for path in snapshots if path.name not in named]
    for commit in commits:
        with suppress(WeightliftError):
            found = find_set(repository / "snapshots" / commit / subfolder, variant)
            is_safe = found.group.is_safetensors or found.group.is_gguf
            if is_safe and not found.group.fault and all(path.is_file() for path in found.files):
                return found
    return None


def _commit_in(reference: Path) -> str:
    return reference.read_text().strip() if reference.is_file() else ""
