"""From a path to the set of files that it stands for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from ..common import WeightliftError, text
from ..families import FAMILIES
from .grouping import Group, is_tower
from .index import read_index
from .listing import Listing, Stamps, listing_of
from .windows import long_path

PIPELINE_FILES = ("model_index.json", "modular_model_index.json")
SCHEDULER_JSON = "scheduler/scheduler_config.json"
MODELOPT_JSON = "hf_quant_config.json"
SECOND_FOLDERS = tuple(family.second_folder.name for family in FAMILIES if family.second_folder)
TOKENIZER_JSON = "tokenizer/tokenizer.json"
DENOISERS = ("transformer", "transformer_2", "unet")
LISTED_MODELS = (*DENOISERS, "transformer_ref", "FL2VA", "Ref2VA")
"""The folders of a pipeline that hold a diffusion model. The last three are MiniMax H3's."""
TEXT_ENCODERS = ("text_encoder", "text_encoder_2", "text_encoder_3")
COMPANIONS = (*TEXT_ENCODERS, "vae")
STANDARD_NAMES = ("diffusion_pytorch_model", "model", "pytorch_model", "adapter_model")


@dataclass(frozen=True)
class ShardSet:
    """The files of one checkpoint. A single file is a set of one."""

    folder: Path
    group: Group
    alone: bool = False
    """Whether the folder holds no other checkpoint."""
    loose: bool = False
    """Whether nothing but their folder ties the files together."""
    notes: tuple[str, ...] = ()
    shown_as: str = ""
    """A label in place of its own, where another set has the same one."""

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self.group.files]

    @property
    def open_ended(self) -> bool:
        """Whether nothing says how many files there should be."""
        by_block = self.group.numbered and self.group.name.split(".")[0].split(" ")[0] == "block"
        return self.group.index is None and (self.loose or by_block)

    @property
    def variant(self) -> str:
        stem, _, variant = self.group.name.partition(".")
        return variant if stem in STANDARD_NAMES else ""

    @property
    def label(self) -> str:
        """How errors and reports name the set."""
        folder = self.folder.absolute()
        if self.shown_as or self.loose:
            return text.printable(self.shown_as) or folder.name
        standard = self.group.name.split(".")[0] in (*STANDARD_NAMES, "block")
        single = len(self.group.files) == 1 and not self.group.numbered
        name = self.group.files[0] if single else self.group.name
        if not standard:
            return text.printable(name)
        inside = [_folder_name(folder.parent)] if folder.name in (*LISTED_MODELS, *COMPANIONS, *SECOND_FOLDERS) else []
        return text.printable("/".join([*inside, _folder_name(folder), *([name] if single or "." in name else [])]))

    @property
    def name(self) -> str:
        """Its files' own name, with no folder's."""
        is_set = self.group.numbered or (self.group.index and len(self.group.files) > 1)
        return text.printable(Path(self.group.name if is_set else self.group.files[0]).name)

    @property
    def pipeline(self) -> Path | None:
        """The diffusers pipeline folder that this set is a part of."""
        parent = self.folder.absolute().parent
        return parent if _is_pipeline(parent) else None

    def beside(self, name: str) -> Path | None:
        """A file or folder of the pipeline whose diffusion model this is, with or without the pipeline's index."""
        folder = self.folder.absolute()
        # ComfyUI's own models/unet is no part of a pipeline.
        own = folder.name.lower()  # as it was typed, which on Windows need not be as it is spelled
        inside = own.startswith("transformer") or (self.pipeline and own in DENOISERS)
        return folder.parent / name if inside and (folder.parent / name).exists() else None

    @property
    def scales_file(self) -> Path | None:
        """The second file in which HunyuanVideo's makers keep the scales of FP8 weights."""
        stems = dict.fromkeys((Path(self.group.files[0]).stem, self.group.name)) if self.group.files else {}
        paths = (self.folder / f"{stem}_map{suffix}" for stem in stems for suffix in (".pt", ".safetensors"))
        return next((path for path in paths if path.name not in self.group.files and os.path.isfile(path)), None)

    @property
    def modelopt_config(self) -> Path | None:
        paths = (folder / MODELOPT_JSON for folder in (self.folder, self.pipeline) if folder)
        return next(filter(os.path.isfile, paths), None)

    @property
    def towers(self) -> list[Path]:
        """The vision towers beside a GGUF, of which one may be its own."""
        names = _listing(self.folder).names if self.group.is_gguf else ()
        return [self.folder / name for name in sorted(names) if is_tower(name) and name not in self.group.files]

    def companion(self, name: str) -> Path | None:
        """A config beside the files, unless it may as well be another checkpoint's."""
        path = self.folder / name
        ours = self.alone or self.group.name.split(".")[0].split(" ")[0] in STANDARD_NAMES
        return path if ours and path.is_file() else None

    @property
    def watched(self) -> list[Path]:
        """Every file whose change would change what loads."""
        configs = [self.companion(name) for name in ("config.json", "adapter_config.json")]
        others = [*configs, self.scales_file, self.modelopt_config, self.beside(SCHEDULER_JSON)]
        parts = [path for part in map(self.beside, SECOND_FOLDERS) if part and part.is_dir() for path in part.iterdir()]
        return [
            *self.files,
            *(self.folder / name for name in self.group.indexes),
            *filter(None, others),
            *sorted(parts),
            *self.towers,
        ]


def find_set(path: Path, variant: str = "", strict: bool = True) -> ShardSet:
    """The set that a weight file, an index or a folder stands for, whole or not."""
    if os.path.isdir(path := long_path(path)):
        return _from_folder(path, variant, strict)
    if not os.path.lexists(path):
        raise WeightliftError(f"{text.printable(path)} does not exist. Check the path.")
    if path.name.lower() in PIPELINE_FILES:
        return _from_folder(path.parent, variant, strict)
    listing = _listing(path.parent)
    named = listing.by_file.get(path.name.lower(), [])
    # A name in other letter case picks a group only where no group has that exact name.
    group = next((own for own in named if path.name in (*own.files, *own.indexes)), next(iter(named), None))
    if group is None:
        return ShardSet(path.parent, Group(path.stem, (path.name,)))
    alike = (own for own in listing.groups if group.is_gguf or not own.is_gguf)  # a config is never only a GGUF's
    real = list(islice((own for own in alike if _is_present(path.parent, own)), 2))
    return _noting_orphans(_with_whole_index(ShardSet(path.parent, group, alone=real == [group])), listing.groups, real)


def list_sets(root: Path, components: tuple[str, ...] = LISTED_MODELS, visited: Stamps | None = None) -> Iterator[str]:
    """One path, relative to `root`, for each set under it. Of a pipeline, only these `components` are listed.

    The folders that it looks into are added to `visited`.
    """
    seen, waiting = set[tuple[int, int]](), [(long_path(root), "")]
    while waiting:
        folder, prefix = waiting.pop()
        if visited is not None:
            visited.add(folder)
        try:
            status, listing = folder.stat(), listing_of(folder)
        except OSError:
            continue
        if status.st_ino and (status.st_dev, status.st_ino) in seen:  # a link back to a folder above
            continue
        seen.add((status.st_dev, status.st_ino))
        is_plain = listing.names.isdisjoint(PIPELINE_FILES)
        wanted = (name for name in reversed(listing.subfolders) if is_plain or name in components)
        waiting += [(long_path(folder / name), f"{prefix}{name}/") for name in wanted if not name.startswith(".")]
        for group in listing.groups:
            if present := [name for name in group.files if name in listing.names and not is_tower(name)]:
                yield prefix + present[0]


def choose(groups: list[Group], variant: str, label: str, strict: bool = True) -> Group:
    """The checkpoint that a folder stands for. Unless `strict`, the plain files stand in for a missing variant."""
    if variant:
        fitting = [group for group in groups if group.is_variant(variant)]
        if strict and not fitting:
            raise WeightliftError(
                f"{label} has no '{text.printable(variant)}' variant, only {text.some(g.name for g in groups)}. "
                "Leave the variant out, or name one of these."
            )
        groups = fitting or groups
    standard = [g for g in groups if g.name.removesuffix(f".{variant}") in STANDARD_NAMES]
    related = all(group.name.split(".")[0].split(" ")[0] in STANDARD_NAMES for group in groups)
    if len(groups) > 1 and all(group.is_gguf for group in groups):
        raise WeightliftError(
            f"{label} holds {len(groups)} GGUF models ({text.some((g.name for g in groups), 4)}). Pick a file of the "
            "one that you want; on the Hub, give the end of its name as the variant, as in owner/name:Q4_K_M."
        )
    if len(groups) > 1 and (len(standard) != 1 or not related):
        raise WeightliftError(
            f"{label} holds {len(groups)} checkpoints ({text.some((g.files[0] for g in groups), 4)}). "
            "Pick a file of the one that you want."
        )
    return groups[0] if len(groups) == 1 else standard[0]


def preferred(groups: list[Group], variant: str) -> list[Group]:
    """Safetensors before pickles, and both before GGUF, unless only a GGUF has the variant."""
    ggufs = [group for group in groups if group.is_gguf and not is_tower(group.files[0])]
    others = [group for group in groups if group.is_safetensors] or [group for group in groups if not group.is_gguf]
    if variant and not any(group.is_variant(variant) for group in others):
        return [group for group in ggufs if group.is_variant(variant)] or others or ggufs or groups
    return others or ggufs or groups


def _from_folder(folder: Path, variant: str, strict: bool) -> ShardSet:
    label = text.printable(folder.absolute().name)
    groups = _listing(folder).groups
    real = [group for group in groups if _is_present(folder, group)]
    if _is_pipeline(folder) or not groups:
        inner = [name for name in DENOISERS if (folder / name).is_dir()]
        if len(inner) > 1:
            raise WeightliftError(f"{label} holds {' and '.join(inner)}. Pick one, as in {label}/{inner[0]}.")
        if inner:
            return _from_folder(folder / inner[0], variant, strict)
    if not groups:
        raise WeightliftError(f"{label} holds no weight files. Pick the folder that has the .safetensors files.")
    if not real:
        return _with_whole_index(ShardSet(folder, groups[0], alone=True))
    candidates = preferred(real, variant)
    stems = {group.name.split(".")[0].split(" (")[0] for group in candidates}
    free = not any(group.numbered or group.indexes or group.is_gguf for group in candidates)
    if free and not variant and len(candidates) > 1 and not stems <= set(STANDARD_NAMES):
        files = tuple(group.files[0] for group in candidates)
        return ShardSet(folder, Group(folder.name, files), alone=True, loose=True)
    chosen = ShardSet(
        folder,
        choose(candidates, variant, label, strict),
        alone=len(candidates) == 1 and (len(real) == 1 or not candidates[0].is_gguf),
    )
    return _noting_orphans(_with_whole_index(chosen), groups, real)


def _listing(folder: Path) -> Listing:
    try:
        return listing_of(folder)
    except OSError as error:
        raise WeightliftError(
            f"{text.printable(folder)} cannot be listed ({error.strerror}). Check the path."
        ) from None


def _with_whole_index(found: ShardSet) -> ShardSet:
    index = found.group.index
    return replace(found, group=replace(found.group, index=read_index(found.folder / index.name))) if index else found


def _is_pipeline(folder: Path) -> bool:
    return any((folder / name).is_file() for name in PIPELINE_FILES)


def _is_present(folder: Path, group: Group) -> bool:
    return any(os.path.lexists(folder / name) for name in group.files if "\0" not in name)


def _noting_orphans(found: ShardSet, groups: list[Group], real: list[Group]) -> ShardSet:
    """Say so when the only index beside a numbered set names files that are not there."""
    if not (found.alone and found.group.numbered and not found.group.index):
        return found
    orphans = [group.index for group in groups if group.index and group not in real]
    if len(orphans) != 1:
        return found
    orphans[0].check_confined()
    return replace(
        found, notes=(f"{orphans[0].name} is stale: it names files that are not here; the headers are used",)
    )


def _folder_name(folder: Path) -> str:
    """A folder's name; for a snapshot in the Hub cache, its repository's."""
    repository = folder.parent.parent.name
    if folder.parent.name == "snapshots" and repository.startswith("models--"):
        return repository.removeprefix("models--").replace("--", "/")
    return folder.name
