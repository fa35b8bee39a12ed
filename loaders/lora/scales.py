"""The multiplier of each module's factors: ComfyUI's, unless the file shows that its trainer had another."""

import math
from collections.abc import Mapping

from ..checkpoint.mapping import Checkpoint
from ..common import text
from .adapters import MalformedError, rank_of
from .adapters.base import Tensors
from .config import ScaleRules
from .dialects import Key, as_written

STOCK = "ComfyUI's Load LoRA"


class Scales:
    """`modules` are a file's tensors, by stem and role."""

    def __init__(self, checkpoint: Checkpoint, modules: Mapping[str, Tensors]) -> None:
        self.rules = ScaleRules(checkpoint)
        alphas = [own[role] for own in modules.values() for role in ("alpha", "lora_alpha") if role in own]
        ranks = {stem: rank for stem, own in modules.items() if (rank := rank_of(own))}
        objection = "" if alphas else self.rules.objection(ranks)
        self._by_rules = not (alphas or objection)
        stated = (self.rules.of(stem).scale(as_written(stem), rank) for stem, rank in ranks.items())
        self._set_aside = objection if objection and any(scale != 1 for scale in stated) else ""
        # One alpha of zero turns a layer off. If all are, it is the trainers' way to say "the rank".
        self._all_zero = bool(alphas) and not any(bool(alpha.float().any()) for alpha in alphas)
        self._differences: dict[str, set[float]] = {}

    def of(self, key: Key, tensors: Tensors, rank: int | None) -> float:
        alpha = _number(tensors, "alpha") if rank else None  # where there is no rank, trainers write any number
        stock = scale = alpha / rank if rank and alpha is not None else 1.0
        causes = []
        if self._by_rules and (rank or self.rules.are_pefts):
            scale, causes = self.rules.of(key.stem).scale(as_written(key.stem), rank), [self.rules.source]
        elif self._all_zero:
            scale, causes = 1.0, ["its alphas of 0, which trainers take for the rank"]
        elif rank and alpha is None and (named := _number(tensors, "lora_alpha")) is not None:
            scale, causes = named / rank, ["its lora_alpha tensors"]
        saved = float(tensors["alpha"]) if "alpha" in tensors and tensors["alpha"].numel() == 1 else None
        factors = {
            "split_qkv in its header": self.rules.joined_parts(key.module, rank, alpha),
            "rs_lora in its header": self.rules.rank_stabilised(rank, saved, "glora_a1" in tensors),
        }
        causes = causes if scale != stock else []
        for cause, factor in factors.items():
            if factor != 1:
                scale, causes = scale * factor, [*causes, cause]
        if causes:
            self._differences.setdefault(" and ".join(causes), set()).add(scale / stock if stock else math.inf)
        return scale

    def notes(self) -> list[str]:
        if self._set_aside:
            return [f"the alpha in {self.rules.source} is not applied, as in {STOCK}: {self._set_aside}"]
        return [f"it has its trained strength, from {cause}: {_times(own)}" for cause, own in self._differences.items()]


def _times(ratios: set[float]) -> str:
    if math.inf in ratios:
        return f"{STOCK} gives it no effect"
    ends = dict.fromkeys(f"{ratio:.3g}" for ratio in (min(ratios), max(ratios)))
    return f"{' to '.join(ends)} times what {STOCK} gives"


def _number(tensors: Tensors, role: str) -> float | None:
    if role not in tensors:
        return None
    if tensors[role].numel() != 1:
        raise MalformedError(f"has an {role} of {text.dims(tensors[role].shape)}, which is not one number")
    if not math.isfinite(value := float(tensors[role])):
        raise MalformedError(f"holds NaN or infinite values in its {role}")
    return value
