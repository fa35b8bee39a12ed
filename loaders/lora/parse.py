"""From a LoRA file to its adapters, whatever the dialect."""

import hashlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import torch

from ..checkpoint.batches import released_in_batches
from ..checkpoint.mapping import Checkpoint
from ..checkpoint.spec import as_buffer
from ..common import WeightliftError, text
from ..families.experts import expert_named, expert_trained
from ..families.names import has_effect, is_adapter_key
from ..quant.recognise import find_quantized
from . import adapters
from .adapters import Adapter, MalformedError
from .adapters.base import Tensors
from .dialects import Key, as_written, parse_key, whole_tensor_key
from .scales import STOCK, Scales

_KINDS = "LoRA, LoCon, LoHa, LoKr, DoRA, GLoRA, OFT or LyCORIS BOFT"
_EMBEDDINGS = ("bundle_emb.", "emb_params", "string_to_param", "clip_l", "clip_g", "t5")
_GLORA_PART = re.compile(r"\.(?:[ab][12m]\.weight|alpha|dora_scale)$")
_LYCORIS_PREFIX = re.compile(r"(?:lora|oft|lycoris)_")
_BOOKKEEPING = re.compile(r"\.(?:(?:lora_)?(?:rank|dim|dropout)|config)$")
_DEEPEST_PART = 3
_DIGESTED_TENSORS, _DIGESTED_VALUES = 16, 1024


@dataclass(frozen=True)
class Module:
    """What a LoRA does to one module of a model."""

    stem: str
    name: str
    for_text: bool
    changes: list[tuple[str, Adapter]]
    may_expand: bool = False
    dialect: str = ""
    is_bare: bool = False
    per_head: bool = False
    """Whether its trainer has a fused q, k and v as the model's makers store it."""
    gate_first: bool = False
    """Whether its trainer has the halves of a gated layer in ComfyUI's order under diffusers' name."""

    @property
    def is_replacement(self) -> bool:
        return all(isinstance(adapter, adapters.Replacement) for _, adapter in self.changes)

    @property
    def replaces(self) -> bool:
        return any(isinstance(adapter, adapters.Replacement) for _, adapter in self.changes)

    def tensors(self) -> Iterator[torch.Tensor]:
        for _, adapter in self.changes:
            yield from adapter.tensors()


@dataclass(frozen=True)
class LoraFile:
    label: str
    name: str
    """The same without a folder's name."""
    dialect: str
    modules: list[Module]
    strays: list[str]
    """Tensors that are no part of an adapter."""
    paths: list[Path]
    settings: dict[str, torch.Tensor]
    """JSON for modules of ComfyUI, such as the attention kernel to use, by its name in the model."""
    notes: list[str] = field(default_factory=list)
    """Where it is read otherwise than ComfyUI reads it."""
    expert: str = ""
    """Which of Wan 2.2's experts its name or its header says that it is for, if any."""
    metadata: dict[str, str] = field(default_factory=dict)

    @cached_property
    def digest(self) -> str:
        """Of a sample of its values, to know it again under any name."""
        tensors = [tensor for module in sorted(self.modules, key=lambda m: m.stem) for tensor in module.tensors()]
        digest = hashlib.sha256()
        for tensor in tensors[:: len(tensors) // _DIGESTED_TENSORS | 1]:
            digest.update(as_buffer(tensor.flatten()[:_DIGESTED_VALUES].clone()))
        return digest.hexdigest()[:16]

    @property
    def ranks(self) -> list[int]:
        return sorted({adapter.rank for module in self.modules for _, adapter in module.changes if adapter.rank})

    @property
    def description(self) -> str:
        """As in "rank 64, kohya"."""
        found = {adapter.kind for module in self.modules for _, adapter in module.changes}
        kinds, ranks = sorted(found & {"DoRA", "LoHa", "LoKr", "GLoRA", "OFT"}), self.ranks
        rank = [f"rank {ranks[0]}" + (f"-{ranks[-1]}" if len(ranks) > 1 else "")] if ranks else []
        return ", ".join([*rank, *kinds, self.dialect])

    def check_values(self) -> None:
        for module in released_in_batches(self.modules, Module.tensors):
            if not all(map(_is_finite, module.tensors())):
                raise WeightliftError(
                    f"{self.label}: {text.printable(module.stem)} holds NaN or infinite values. "
                    "Its training diverged or the file is damaged; use an earlier epoch, or download it again."
                )


def parse_lora(checkpoint: Checkpoint) -> LoraFile:
    label = checkpoint.label
    if not any(map(is_adapter_key, checkpoint)) and not all(map(_GLORA_PART.search, checkpoint)):
        kind = "an adapter of a kind that is not supported" if _has_unsupported(checkpoint) else "not a LoRA"
        raise WeightliftError(f"{label} is {kind} (it has {text.some(checkpoint, 2)}). Pick a {_KINDS} file.")
    keys: dict[str, Key] = {}
    grouped: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    dialects: Counter[str] = Counter()
    strays, settings, unknown = [], {}, []
    for name, tensor in find_quantized(checkpoint.lazy).items():
        key, spec = parse_key(name), tensor.spec
        if spec.nbytes and (key is None or key.role.startswith("set_")):
            # A layer's own weight or bias may come whole beside its factors.
            unknown.append(name if key is None or name.endswith(".scale") else key.stem)
        if (
            key is None
            and spec.dtype.is_floating_point
            and spec.rows * spec.columns > 1
            and not name.startswith(_EMBEDDINGS)
        ):
            key = whole_tensor_key(name)
        if name.endswith(".config") and tensor.spec.dtype == torch.uint8:
            settings[as_written(name)] = tensor.read()
        elif key is None:
            strays.append(name)
        elif key.role == "unsupported" or key.role in grouped[key.stem] or tensor.spec.dtype.is_complex:
            raise WeightliftError(
                f"{label}: {text.printable(name)} is a second adapter on its module, or one of a kind that is not "
                f"supported. Export a single {_KINDS}."
            )
        else:
            keys[key.stem] = key
            grouped[key.stem][key.role] = tensor.load(writable=False)
            dialects[key.dialect] += is_adapter_key(name) and not key.for_text
    _check_parts_known(label, grouped, unknown)
    scales, differences = Scales(checkpoint, grouped), dict[str, None]()
    by_lycoris = checkpoint.metadata.get("ss_network_module", "").startswith(("networks.oft", "lycoris"))
    modules = []
    for stem in released_in_batches(grouped, lambda stem: grouped[stem].values()):
        key, lycoris_oft = keys[stem], by_lycoris or _LYCORIS_PREFIX.match(stem) is not None
        modules.append(_module(key, grouped[stem], scales, lycoris_oft, label))
        differences |= dict.fromkeys(_differences(modules[-1], grouped[stem]))
    dialect = dialects.most_common(1)[0][0] if dialects else "unknown"
    names = (label, checkpoint.shard_set.folder.name) if checkpoint.shard_set else ()
    expert = expert_named(*names[:1]) or expert_trained(checkpoint.metadata) or expert_named(*names)
    notes = [*scales.notes(), *differences]
    files, metadata = checkpoint.files, checkpoint.metadata
    return LoraFile(label, checkpoint.name, dialect, modules, strays, files, settings, notes, expert, metadata)


def _check_parts_known(label: str, grouped: Mapping[str, Tensors], others: Iterable[str]) -> None:
    """Refuse a tensor under a trained layer's name that has no role: without it, the layer would be another."""
    trained = {stem for stem, tensors in grouped.items() if adapters.has_factors(tensors)}
    for name in others:
        layers = {name.rsplit(".", cut)[0] for cut in range(1, _DEEPEST_PART + 1)} - {name}
        if not trained.isdisjoint(layers) and has_effect(name) and not _BOOKKEEPING.search(name):
            raise WeightliftError(
                f"{label}: {text.printable(name)} is a part of an adapter that is not known, and the rest would give "
                f"another result without it. Have its trainer merge it or export a plain {_KINDS}."
            )


def _module(key: Key, tensors: Tensors, scales: Scales, lycoris_oft: bool, label: str) -> Module:
    rule = scales.rules.of(key.stem)
    conventions = adapters.Conventions(rule.transposed, rule.neumann_terms, lycoris_oft)
    try:
        changes = adapters.build(tensors, partial(scales.of, key, tensors), conventions)
    except MalformedError as error:
        raise WeightliftError(
            f"{label}: {text.printable(key.stem)} {error}. Export it again, or use another file."
        ) from None
    may_expand, gate_first = "reshape_weight" in tensors, scales.rules.gate_first
    return Module(
        key.stem, key.module, key.for_text, changes, may_expand, key.dialect, key.is_bare, gate_first=gate_first
    )


def _differences(module: Module, tensors: Tensors) -> Iterator[str]:
    """Notes on the formulas in which ComfyUI departs from the trainers."""
    for _, adapter in module.changes:
        if isinstance(adapter, adapters.DoRA) and "magnitude" in tensors:
            yield f"its DoRA lengths are applied, which {STOCK} leaves out"
        elif isinstance(adapter, adapters.DoRA) and adapter.by_row:
            yield f"its DoRA is applied as it was trained; {STOCK} measures each row before the change, not after it"
        elif isinstance(adapter, adapters.RowRotation) and not adapter.strength_twice:
            yield f"its OFT is applied as it was trained; {STOCK} limits it more tightly, and squares its strength"
        elif isinstance(adapter, adapters.RowRotation) and adapter.rescale is not None and not adapter.butterfly:
            yield f"its OFT's rescale is applied, which {STOCK} leaves out"
    if sum(suffix == "weight" for suffix, _ in module.changes) > 1:
        yield f"it has factors and a whole tensor for one layer, and both are applied; {STOCK} takes one"


def _is_finite(tensor: torch.Tensor) -> bool:
    extremes = torch.aminmax(tensor.float() if tensor.itemsize == 1 else tensor) if tensor.numel() else ()
    return all(map(math.isfinite, extremes))


def _has_unsupported(checkpoint: Checkpoint) -> bool:
    return any((key := parse_key(name)) and key.role == "unsupported" for name in checkpoint)
