"""The demo's trained Wan through the nodes: Compare Models' figure beside the error of the pictures, and its LoRA."""

import importlib
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

import models
import torch
from demo_inputs import SUBJECTS, TIMES, DemoInputs
from environment import ROOT, import_pack
from harness import Row, fresh
from in_process import as_node

_SEEDS, _STEPS = 8, 20
_LORA = "winter.safetensors"
_WITH_LORA = ("int8_convrot", "fp8_e4m3fn", "nvfp4")


class Studio:
    def __init__(self, folder: str) -> None:
        shutil.copytree(ROOT / "demo", folder, dirs_exist_ok=True)
        self.host, self.prompts = models.Host(folder), list(zip(SUBJECTS, TIMES, strict=True))
        self.model = self.host.load(f"model/{min(Path(folder, 'model').glob('*.safetensors')).name}")

    def pictures(self, model: Any) -> torch.Tensor:
        made = []
        for seed, prompt in enumerate(self.prompts):
            text, latent, vae = DemoInputs().make(*prompt, _SEEDS)
            (found,) = self.host.stock.common_ksampler(model, seed, _STEPS, 1.0, "euler", "simple", text, text, latent)
            made.append(vae.decode(found["samples"]))
        return torch.cat(made)

    def compared(self, model: Any) -> float:
        """With the node's defaults, on one picture's latent for each prompt."""
        inputs = (DemoInputs().make(*prompt)[:2] for prompt in self.prompts)
        return fmean(self.host.ours.CompareModels.execute(self.model, model, *own).args[0] for own in inputs)

    def optimized(self, format: str, **inputs: Any) -> Any:
        return self.host.ours.Fp8Optimize.execute(self.model, format, **inputs).args[0]

    def with_lora(self, model: Any, strength: float = 1.0) -> Any:
        rows = {"loras": "1", "lora_1": _LORA, "strength_1": strength}
        return self.host.ours.ApplyLoraStack.execute(model, loras=rows).args[0]

    def calibration(self, probe: bool) -> Any:
        made = None
        for seed, prompt in enumerate(self.prompts, 100):
            inputs = DemoInputs().make(*prompt, 4)[:2]
            made = self.host.ours.Calibrate.execute(self.model, *inputs, seed=seed, calibration=made, probe=probe).args[
                0
            ]
        return made


def _difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The median picture's root mean square error, in percent of the range."""
    return 100 * float((found - expected).flatten(1).square().mean(1).sqrt().median())


def by_format(folder: str) -> dict[str, dict[str, list[float]]]:
    """Compare Models' error and the pictures', for each format that this ComfyUI has, and for some other changes."""
    with as_node():
        studio = Studio(folder)
        has = importlib.import_module("comfy.quant_ops").QUANT_ALGOS
        codecs = importlib.import_module("weightlift.loaders.quant").CODECS
        formats = {name: studio.optimized(name) for name, codec in codecs.items() if codec.host_name in has}
        probed, unprobed = studio.calibration(True), studio.calibration(False)
        sizes = [formats[name].model_size() / 1e9 for name in ("nvfp4", "int8_convrot")]
        halfway = partial(studio.optimized, "nvfp4", size_gb=fmean(sizes))
        others = {
            **{f"{name}, calibrated": studio.optimized(name, calibration=probed) for name in ("int8_convrot", "nvfp4")},
            "halfway to 8 bits, calibrated": halfway(calibration=unprobed),
            "halfway to 8 bits, probed": halfway(calibration=probed),
            **{f"the LoRA at {strength}": studio.with_lora(studio.model, strength) for strength in (0.1, 1.0)},
        }
        expected = studio.pictures(studio.model)
        return {
            group: {name: [studio.compared(m), _difference(studio.pictures(m), expected)] for name, m in own.items()}
            for group, own in (("formats", formats), ("others", others))
        }


def with_lora(folder: str) -> dict[str, list[float]]:
    """The pictures' error with the LoRA on a quantized file, by us and by stock, against the LoRA in 16 bits."""
    with as_node():
        studio, pack, found = Studio(folder), import_pack(), {}
        stock, expected = studio.host.stock, studio.pictures(studio.with_lora(studio.model))
        for format in _WITH_LORA:
            name = f"{format}.safetensors"
            pack.bake(pack.Recipe(Path(folder, "model"), format=format), Path(folder, name), overwrite=True)
            (theirs,) = stock.UNETLoader().load_unet(name, "default")
            (theirs,) = stock.LoraLoaderModelOnly().load_lora_model_only(theirs, _LORA, 1.0)
            ours = studio.with_lora(studio.host.load(name))
            found[format] = [_difference(studio.pictures(own), expected) for own in (ours, theirs)]
    return found


def rows(folder: Path) -> Iterator[Row]:
    found = fresh(by_format, str(folder / "demo"))
    for name, (compared, pictures) in (found["formats"] | found["others"]).items():
        print(f"{name}: Compare Models {compared:.2f}%, pictures {pictures:.2f}%", flush=True)
    pairs = list(combinations(found["formats"].values(), 2))
    alike = sum((one[0] < other[0]) == (one[1] < other[1]) for one, other in pairs)
    yield Row("Pairs of formats that Compare Models orders as the pictures do", alike, len(pairs), "pairs", "all")
    probed, unprobed = (found["others"][f"halfway to 8 bits, {way}"][1] for way in ("probed", "calibrated"))
    yield Row("The pictures' error halfway from nvfp4 to 8 bits", probed, unprobed, "%", "without probes")
    for format, (ours, theirs) in fresh(with_lora, str(folder / "demo")).items():
        yield Row(f"The pictures' error with a LoRA on {format}", ours, theirs, "%", "stock", within=1.05)
