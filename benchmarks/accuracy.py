"""The error of each rotated or packed format on trained text encoders, against comfy-kitchen's quantizer."""

import copy
import importlib
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import prompts
import torch
from environment import import_pack
from formats import LAYOUTS, by_library
from harness import Row

_MODELS = {"google/flan-t5-base": "T5EncoderModel", "HuggingFaceTB/SmolLM2-135M": "LlamaModel"}


def _percent(found: torch.Tensor, expected: torch.Tensor) -> float:
    return 100 * float((found - expected).norm() / expected.norm())


@torch.no_grad()
def errors(repository: str) -> dict[str, list[float]]:
    """For each format: the weights' error and the output's, ours and then the library's, in percent."""
    pack, transformers = import_pack(), importlib.import_module("transformers")
    exact = getattr(transformers, _MODELS[repository]).from_pretrained(repository, dtype=torch.float32).eval()
    tokens = [
        transformers.AutoTokenizer.from_pretrained(repository)(p, return_tensors="pt").input_ids for p in prompts.FREE
    ]
    linear = [name for name, layer in exact.named_modules() if isinstance(layer, torch.nn.Linear)]

    def judged(model: Any) -> list[float]:
        pairs = [[own.get_submodule(name) for own in (model, exact)] for name in linear]
        weights = [_percent(*(layer(torch.eye(layer.in_features)) for layer in pair)) for pair in pairs]
        outputs = (torch.cat([own(ids).last_hidden_state[0] for ids in tokens]) for own in (model, exact))
        return [math.sqrt(sum(error**2 for error in weights) / len(weights)), _percent(*outputs)]

    def ours(format: str) -> Any:
        model = copy.deepcopy(exact)
        pack.load_into(model, pack.Recipe(exact.state_dict(), format=format), device="cpu")
        return model

    found = {"fp8_e4m3fn": judged(ours("fp8_e4m3fn"))}
    for format in LAYOUTS:
        theirs = copy.deepcopy(exact)
        for weight in (theirs.get_submodule(name).weight for name in linear):
            weight.copy_(by_library(weight, format).dequantize())
        found[format] = [*judged(ours(format)), *judged(theirs)]
    return found


def rows(folder: Path) -> Iterator[Row]:
    for repository in _MODELS:
        name, found = repository.partition("/")[2], harness.fresh(errors, repository)
        print(name, {format: [round(error, 3) for error in own] for format, own in found.items()})
        for format in LAYOUTS:
            weights, output, their_weights, their_output = (round(error, 2) for error in found[format])
            yield Row(f"{name} in {format}: weights' error", weights, their_weights, "%", "comfy-kitchen", within=1)
            yield Row("Its output's error", output, their_output, "%", "comfy-kitchen")
