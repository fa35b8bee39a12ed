"""Trained encoders' output error with a calibration, on inputs that it never saw, beside other quantizers'."""

import importlib
import importlib.util
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import calibrated_pictures
import harness
import prompts
import rounded
import torch
from environment import import_pack
from harness import Row

_T5, _SMOL, _VIT = "google/flan-t5-base", "HuggingFaceTB/SmolLM2-135M", "google/vit-base-patch16-224"
_MODELS = {_T5: "T5EncoderModel", _SMOL: "LlamaModel", _VIT: "ViTModel"}
_CALIBRATED_ON, _UNSEEN = 200, 16
_THREE_DB = 10 ** (-3 / 20)

Inputs = list[torch.Tensor]


def texts(repository: str) -> tuple[dict[str, Inputs], dict[str, Inputs]]:
    """The sets to calibrate on, and those to judge by."""
    tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(repository)
    drawn = prompts.pictures(_CALIBRATED_ON + _UNSEEN)
    sets = [drawn[:_CALIBRATED_ON], prompts.manual(_CALIBRATED_ON), drawn[_CALIBRATED_ON:], prompts.FREE]
    own, other, alike, free = ([tokenizer(p, return_tensors="pt").input_ids for p in lines] for lines in sets)
    subjects = {"calibrated": own} | ({"on Python's manual": other} if repository == _T5 else {})
    return subjects, {"like prompts": alike, "free prompts": free}


def _images() -> tuple[dict[str, Inputs], dict[str, Inputs]]:
    drawn = calibrated_pictures.pictures(calibrated_pictures.unet(), range(40))
    large = list(torch.nn.functional.interpolate(drawn, size=224, mode="bicubic").split(1))
    return {"calibrated": large[:32]}, {"pictures": large[32:]}


@torch.no_grad()
def errors(repository: str) -> dict[str, dict[str, float]]:
    """By the way of rounding, and then by the set of inputs: the last hidden state's error, in percent."""
    pack, options = import_pack(), {"add_pooling_layer": False} if repository == _VIT else {}
    kind = getattr(importlib.import_module("transformers"), _MODELS[repository])
    exact = kind.from_pretrained(repository, dtype=torch.float32, **options).eval().requires_grad_(False)
    subjects, unseen = _images() if repository == _VIT else texts(repository)

    def outputs(model: Any) -> dict[str, torch.Tensor]:
        # Every quantizer loses a language model's first token, its attention sink, which would drown the rest.
        kept = slice(1 if repository == _SMOL else 0, None)
        return {name: torch.cat([model(x).last_hidden_state[0, kept] for x in own]) for name, own in unseen.items()}

    def judged(model: Any) -> dict[str, float]:
        return {name: rounded.percent(output, expected[name]) for name, output in outputs(model).items()}

    expected, found = outputs(exact), {}
    formats = ("nvfp4", "w4a8", "w6a8", "int8_convrot")
    for format in (*formats, *(("Q4_0", "Q5_0") if importlib.util.find_spec("gguf") else ())):
        found[format] = judged(rounded.by_peer(exact, format))
    for subject, inputs in subjects.items():
        with pack.calibrate(exact, probe=False) as calibration:
            for x in inputs:
                exact(x)
        for format in formats if subject == "calibrated" else formats[:2]:
            found[f"{format} {subject}"] = judged(rounded.by_us(exact, format, calibration=calibration))
        if repository == _T5 and subject == "calibrated":
            found |= {name: judged(model) for name, model in _in_narrow_blocks(exact, inputs)}
    return found


def _in_narrow_blocks(exact: Any, inputs: Inputs) -> Iterator[tuple[str, Any]]:
    pack = import_pack()
    with pack.calibrate(exact, memory_gb=0.08, probe=False) as narrow:  # blocks 256 wide, as at 14B
        for x in inputs:
            exact(x)
    for format in ("nvfp4", "w4a8"):
        yield f"{format} in blocks of 256", rounded.by_us(exact, format, calibration=narrow)


def rows(folder: Path) -> Iterator[Row]:
    for repository in _MODELS:
        name, found = repository.partition("/")[2], harness.fresh(errors, repository)
        for way, by_inputs in found.items():
            format = way.split()[0]
            gains = (
                f"{on} {error:.2f}% ({rounded.decibels(error, found[format][on])})" for on, error in by_inputs.items()
            )
            print(name, way, *gains, sep="; ", flush=True)
            target = _THREE_DB if repository == _T5 and format in ("nvfp4", "w4a8") else None
            for on, error in by_inputs.items() if way.endswith("calibrated") else ():
                yield Row(f"{name} in {way}, on {on}", error, found[format][on], "%", rounded.PEER, within=target)
