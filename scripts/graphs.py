"""Building API graphs."""

from collections.abc import Iterable
from typing import Any

Step = tuple[str, dict[str, Any]]
"""A node's id and its inputs, less the model that it gets from the step before."""


def load(checkpoint: str, **inputs: Any) -> Step:
    return "WeightliftLoadShardedCheckpoint", {"checkpoint": checkpoint, **inputs}


def stack(rows: Iterable[tuple[str, float]], **inputs: Any) -> Step:
    values: dict[str, Any] = {}
    for number, (name, strength) in enumerate(rows, 1):
        values |= {f"loras.lora_{number}": name, f"loras.strength_{number}": strength}
    return "WeightliftApplyLoraStack", {"loras": str(len(values) // 2), **values, **inputs}


def fp8(**inputs: Any) -> Step:
    return "WeightliftFp8Optimize", inputs


def offload(**inputs: Any) -> Step:
    return "WeightliftBlockOffloadLoader", inputs


def chain(*steps: Step) -> dict[str, Any]:
    """Nodes "1", "2" and so on, each taking the model of the one before."""
    return {
        str(number): {"class_type": kind, "inputs": inputs | ({"model": [str(number - 1), 0]} if number > 1 else {})}
        for number, (kind, inputs) in enumerate(steps, 1)
    }


def sampled(*steps: Step, seed: int = 1, side: int = 8, sampler_steps: int = 2) -> dict[str, Any]:
    """The chain, then stock's KSampler and SaveLatent."""
    model, text = [str(len(steps)), 0], ["inputs", 0]
    settings = {"seed": seed, "steps": sampler_steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
    links = {"model": model, "positive": text, "negative": text, "latent_image": ["inputs", 1]}
    return chain(*steps) | {
        "inputs": {"class_type": "BlankInputs", "inputs": {"model": model, "side": side}},
        "sampler": {"class_type": "KSampler", "inputs": {**links, **settings, "denoise": 1.0}},
        "latent": {"class_type": "SaveLatent", "inputs": {"samples": ["sampler", 0], "filename_prefix": "latent"}},
    }
