"""The trainer's scale where it is not a tensor: in the header, or in PEFT's adapter_config.json."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ..checkpoint import safe_json
from ..checkpoint.mapping import Checkpoint
from ..common import WeightliftError, text
from .dialects import as_written
from .header import plain_config, positive_numbers, was_rewritten

_METADATA_KEY = "lora_adapter_metadata"
_PEFT_ENTRIES = ("lora_config", "peft_config", "adapter_config")
_SPLIT_QKV = re.compile(r'"split_qkv":\s*"True"')
_RS_LORA = re.compile(r'"rs_lora":\s*"?(?:[Tt]rue|1)')
_CONV_DIM = re.compile(r'"conv_dim":\s*"?([0-9.]+)')
# These start as a part of the base weight, which PEFT takes out of the model whenever it loads them.
_CHANGES_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_NOT_A_SUM = ("alora_invocation_tokens", "layer_replication", "use_qalora", "use_bdlora", "arrow_config", "kasa_config")
_PLAIN = re.compile(r"[\w.-]+")
_MOST_REGEXES = 256
_MOST_REPEATS = 3
_MOST_GROUPS = 6
_LONGEST_MATCHED = 160


class Patterns:
    """PEFT's per-module values: each key is a regex for the end of a module's name, and the first that fits wins."""

    def __init__(self, values: Any, label: str) -> None:
        if not isinstance(values, Mapping):
            raise WeightliftError(
                f"{label} has a rank or alpha pattern that is not a table. Correct it, or export the LoRA again."
            )
        self._values = [_number(value, label) for value in values.values()]
        # diffusers lists every module by name; looking those up keeps the cost linear.
        self._plain: dict[str, int] = {key: i for i, key in enumerate(values) if _PLAIN.fullmatch(key)}
        self._regexes = [(i, _compile(key, label)) for i, key in enumerate(values) if key not in self._plain]
        if len(self._regexes) > _MOST_REGEXES:
            raise WeightliftError(
                f"{label} has more than the limit of {_MOST_REGEXES} patterns. Export it with alphas."
            )

    def get(self, module: str) -> float | None:
        parts = module.split(".")
        found = [self._plain[end] for i in range(len(parts)) if (end := ".".join(parts[i:])) in self._plain]
        found += [i for i, regex in self._regexes if regex.match(module[-_LONGEST_MATCHED:])]
        return self._values[min(found)] if found else None


class ScaleRule:
    """One component's LoraConfig, or its LoHa or LoKr one."""

    def __init__(self, config: Mapping[str, Any], label: str) -> None:
        _check_is_plain(config, label)
        alpha, rank = config.get("lora_alpha", config.get("alpha")), config.get("r", config.get("rank"))
        self._alpha = None if alpha is None else _number(alpha, label)
        self._rank = None if rank is None else _number(rank, label)
        self._alphas = Patterns(config.get("alpha_pattern") or {}, label)
        self._ranks = Patterns(config.get("rank_pattern") or {}, label)
        self._stabilised = bool(config.get("use_rslora"))
        self.transposed = bool(config.get("fan_in_fan_out"))
        terms = _number(config.get("num_cayley_neumann_terms", 5), label)
        self.neumann_terms = min(max(int(terms), 1), 64) if config.get("use_cayley_neumann", True) else None

    def rank_of(self, module: str) -> float | None:
        return self._ranks.get(module) or self._rank

    def scale(self, module: str, rank: int | None) -> float:
        """alpha / rank, or alpha / sqrt(rank) for rsLoRA."""
        for_module, divisor = self._alphas.get(module), rank or self.rank_of(module)
        alpha = self._alpha if for_module is None else for_module
        if alpha is None or not divisor or divisor < 0:
            return 1.0
        return alpha / (math.sqrt(divisor) if self._stabilised else divisor)


class ScaleRules:
    """The rule for each component of a file: a pipeline saves them all in one table, under prefixes."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        plain = (key for key in _PEFT_ENTRIES if checkpoint.metadata.get(key, "").startswith('{"'))
        entry = _METADATA_KEY if _METADATA_KEY in checkpoint.metadata else next(plain, _METADATA_KEY)
        stored = checkpoint.metadata.get(entry)
        self._label = f"{checkpoint.label}: its {entry if stored else 'adapter_config.json'}"
        config = safe_json.parse_object(stored, self._label) if stored else checkpoint.config("adapter_config.json")
        self.source = "its adapter_config.json" if config and not stored else "its header"
        self._metadata = checkpoint.metadata
        self._config = config or plain_config(self._metadata)
        self.are_pefts = bool(config)
        """PEFT also scales a LoKr whose parts have no rank."""
        self._rules: dict[str, ScaleRule] = {}
        self.gate_first = any(key.endswith("swiglu_gate_first") and value is True for key, value in config.items())

    def objection(self, ranks: Mapping[str, int]) -> str:
        """Why factors of these ranks, by stem, may no longer be those that the rules were written for; if so."""
        stated = {stem: self.of(stem).rank_of(as_written(stem)) for stem in ranks}
        unstated = {rank for stem, rank in ranks.items() if stated[stem] is None}
        if len(unstated) > 1 or any(stated[stem] not in (None, rank) for stem, rank in ranks.items()):
            return "its layers have other ranks than that is for"
        return "its header says that it was resized, converted or merged" if was_rewritten(self._metadata) else ""

    def rank_stabilised(self, rank: int | None, alpha: float | None, is_glora: bool) -> float:
        """What LyCORIS's `rs_lora` multiplies by, for the two kinds whose saved alpha does not show it."""
        arguments = self._metadata.get("ss_network_args", "")
        if not _RS_LORA.search(arguments):
            return 1.0
        if rank:
            return math.sqrt(rank) if is_glora else 1.0
        # A LoKr of two whole parts has no rank. It saves dim ** 1.5 as its alpha, which fp16 may not hold.
        dims = positive_numbers(self._metadata.get("ss_network_dim"), *_CONV_DIM.findall(arguments))
        fitting = (
            dim for dim in dims if alpha is None or math.isinf(alpha) or math.isclose(alpha, dim**1.5, rel_tol=0.01)
        )
        return math.sqrt(next(fitting, 1.0))

    def joined_parts(self, module: str, rank: int | None, alpha: float | None) -> int:
        """How many LoRAs kohya's `split_qkv` joined along the rank when it saved, leaving alpha as that of one."""
        parts = 3 if module.endswith("_qkv") else 4 if module.endswith("_linear1") else 1
        if parts == 1 or not rank or not _SPLIT_QKV.search(self._metadata.get("ss_network_args", "")):
            return 1
        try:  # a file that was resized or corrected no longer fits its settings
            trained = parts * int(self._metadata["ss_network_dim"]), float(self._metadata["ss_network_alpha"])
        except (KeyError, ValueError):
            return 1
        return parts if trained == (rank, alpha) else 1

    def of(self, stem: str) -> ScaleRule:
        component = stem.partition(".")[0] + "."
        if not any(component + key in self._config for key in ("r", "lora_alpha")):
            component = ""
        if component not in self._rules:
            own = {k.removeprefix(component): v for k, v in self._config.items() if k.startswith(component)}
            self._rules[component] = ScaleRule(own, self._label)
        return self._rules[component]


def _check_is_plain(config: Mapping[str, Any], label: str) -> None:
    """Refuse the kinds of PEFT adapter that have a plain LoRA's tensors, and another meaning."""
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower().startswith(_CHANGES_BASE):
        raise WeightliftError(
            f"{label} says that it was started with {text.printable(start)}, so it fits only a model with that start "
            "taken out of its weights. Have PEFT save it as a plain LoRA (path_initial_model_for_weight_conversion), "
            "or merge it there."
        )
    if variant := next((key for key in _NOT_A_SUM if config.get(key)), None):
        raise WeightliftError(f"{label} sets {variant}, which only PEFT can run. Use a plain LoRA.")


def _number(value: Any, label: str) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise WeightliftError(
            f"{label} gives '{text.printable(value)}' as a rank or alpha. Correct it, or export the LoRA again."
        )
    return float(value)


def _compile(key: str, label: str) -> re.Pattern[str]:
    """A pattern from a file, unless matching it could take for ever."""
    bare = re.sub(r"\\[^0-9]|\[[^\]]*\]", "x", key)
    repeats = len(re.findall(r"[*+{]", bare))
    costly = repeats > _MOST_REPEATS or bare.count("(") + bare.count("?") > _MOST_GROUPS or re.search(r"\)[*+{]", bare)
    try:
        if not costly:
            return re.compile(rf"(.*\.)?({key})$")
    except (re.error, OverflowError, RecursionError):
        pass
    raise WeightliftError(
        f"{label} has the pattern '{text.printable(key)}', which is invalid or too costly. Simplify it."
    )
