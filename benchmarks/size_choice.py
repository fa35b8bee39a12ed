"""Which layers `size_gb` raises to 8 bits, judged by trained text encoders' output on text that no calibration saw."""

import copy
import importlib
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import harness
import rounded
import torch
from calibrated_encoders import texts
from environment import import_pack
from harness import Row

_SMOL = "HuggingFaceTB/SmolLM2-135M"
_CASES = [("google/flan-t5-base", "T5EncoderModel", "w4a8"), *((_SMOL, "LlamaModel", own) for own in ("w4a8", "nvfp4"))]
_SHARES = {0.15: 1.0, 0.3: 1.0, 0.5: 0.0}  # of the way to 8 bits, and the dB by which probes should be ahead there
_WIDE = "int8_convrot"


def _planned(model: Any, format: str, **options: Any) -> dict[str, tuple[str, int]]:
    """Each quantized layer's format and bytes, as the pack would write it."""
    recipe = import_pack().Recipe(model.state_dict(), format=format, **options)
    steps = importlib.import_module("weightlift.loaders.execute.executor").Executor("cpu").measured(recipe.plan()).steps
    layers = {step.name.removesuffix(".weight"): step for step in steps}
    return {name: (s.codec.name, s.codec.nbytes(s.spec.shape)) for name, s in layers.items() if s.codec}


def _greedy(errors: Mapping[str, float], costs: Mapping[str, int], spare: int) -> set[str]:
    raised = set()
    for name in sorted(costs, key=lambda name: -errors[name] / costs[name]):
        if costs[name] <= spare:
            spare -= costs[name]
            raised.add(name)
    return raised


@torch.no_grad()
def decibels(repository: str, kind: str, format: str) -> dict[str, dict[str, list[float]]]:
    """By the way of choosing, and then by the set of prompts: the output's signal to noise at each share."""
    pack, (subjects, unseen) = import_pack(), texts(repository)
    exact = getattr(importlib.import_module("transformers"), kind).from_pretrained(repository, dtype=torch.float32)
    weights = {name: layer.weight for name, layer in rounded.linear_layers(exact.eval().requires_grad_(False)).items()}
    with pack.calibrate(exact) as calibration:
        for x in subjects["calibrated"]:
            exact(x)
    narrow, eight_bits = _planned(exact, format), _planned(exact, _WIDE)
    costs = {name: eight_bits[name][1] - own[1] for name, own in narrow.items() if own[0] == format}
    # Rounding a layer does not depend on the others, so each is rounded once and the mixes are put together.
    plain, fed = (
        {own: rounded.linear_layers(rounded.by_us(exact, own, calibration=given)) for own in (format, _WIDE)}
        for given in (None, calibration)
    )
    mix = copy.deepcopy(exact)

    def outputs(model: Any) -> dict[str, torch.Tensor]:
        kept = slice(1 if repository == _SMOL else 0, None)  # its first token, as in calibrated_encoders
        return {name: torch.cat([model(x).last_hidden_state[0, kept] for x in own]) for name, own in unseen.items()}

    def by_size(spare: int, **options: Any) -> set[str]:
        least = sum(t.nbytes for name, t in exact.state_dict().items() if name.removesuffix(".weight") not in narrow)
        size = least + sum(nbytes for _, nbytes in narrow.values()) + spare + 300_000  # with a header
        chosen = _planned(exact, format, size_gb=size / 1e9, **options)
        return {name for name in costs if chosen.get(name, ("",))[0] != format}

    def squared(name: str, found: torch.Tensor, inputs: torch.Tensor | None = None) -> float:
        pair = (own if inputs is None else own @ inputs.T for own in (found, weights[name]))
        return rounded.percent(*pair) ** 2

    on_outputs = {n: squared(n, fed[format][n].weight, calibration.layers[n].moments.sketch) for n in costs}
    on_weights = {n: squared(n, plain[format][n].weight) for n in costs}
    expected, found = outputs(exact), dict[str, dict[str, list[float]]]()
    for share in _SHARES:
        spare = round(share * sum(costs.values()))
        probed, ruled = by_size(spare, calibration=calibration), by_size(spare)
        ways = {  # each peer gets the bytes that we have used
            "probes": (fed, probed),
            "each layer's output error": (fed, _greedy(on_outputs, costs, sum(costs[name] for name in probed))),
            "the rule, calibrated": (fed, ruled),
            "the rule": (plain, ruled),
            "each weight's error": (plain, _greedy(on_weights, costs, sum(costs[name] for name in ruled))),
        }
        for way, (layers, raised) in ways.items():
            for name in weights:
                mix.set_submodule(name, layers[_WIDE if name in raised else format][name])
            for on, output in outputs(mix).items():
                snr = 40 - 20 * math.log10(rounded.percent(output, expected[on]))
                found.setdefault(way, {}).setdefault(on, []).append(snr)
    return found


def rows(folder: Path) -> Iterator[Row]:
    for repository, kind, format in _CASES:
        name, found = f"{repository.partition('/')[2]} in {format}", harness.fresh(decibels, repository, kind, format)
        for way, by_prompts in found.items():
            print(name, way, *(f"{on} {[round(db, 1) for db in own]}" for on, own in by_prompts.items()), sep="; ")
        for on in found["probes"]:
            for number, (share, ahead) in enumerate(_SHARES.items()):
                peer = "each layer's output error"
                ours, theirs = (100 * 10 ** (-found[way][on][number] / 20) for way in ("probes", peer))
                yield Row(f"{name}, {share:.0%} raised, on {on}", ours, theirs, "%", peer, within=10 ** (-ahead / 20))
