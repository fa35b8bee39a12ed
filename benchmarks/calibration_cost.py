"""The time and the memory of calibrating and of rounding with feedback, at Wan 1.3B's shapes."""

from collections.abc import Iterator
from pathlib import Path

import models
import torch
from blank_inputs import BlankInputs
from harness import Row, fresh, measured, warm

_SIDE, _STEPS = 32, 2


@torch.inference_mode()
def run(folder: str, name: str, calibrated: bool) -> dict[str, dict[str, float]]:
    """A short run of the model with its LoRAs, streamed from disk; then FP8 Optimize to nvfp4."""
    host = models.Host(folder)
    warm(models.shards(folder, name))
    model, calibration = host.load(name, with_loras=True), None
    streamed = host.ours.BlockOffloadLoader.execute(model, 1, source="disk").args[0]
    (((_, extras),), latent), text = BlankInputs().make(model, _SIDE), torch.randn(1, 512, 4096)
    conditioning = [[text, extras]]
    with measured() as running:
        if calibrated:
            calibration, report = host.ours.Calibrate.execute(
                streamed, conditioning, latent, steps=_STEPS, probe=False
            ).args
            print(report)
        else:
            host.stock.common_ksampler(streamed, 0, _STEPS, 1.0, "euler", "simple", conditioning, conditioning, latent)
    with measured() as rounding:
        host.ours.Fp8Optimize.execute(model, "nvfp4", storage="ram", calibration=calibration)
    return {"running": running | {"size": calibration.nbytes / 1e9 if calibration else 0}, "rounding": rounding}


def rows(folder: Path) -> Iterator[Row]:
    name = models.wan(folder)
    ours, plain = (fresh(run, str(folder), name, calibrated) for calibrated in (True, False))
    for stage, what, peer in (
        ("running", "Calibrate", "the same steps alone"),
        ("rounding", "nvfp4 with it", "without"),
    ):
        yield Row(what, ours[stage]["seconds"], plain[stage]["seconds"], "s", peer)
        yield Row("Its peak private memory", ours[stage]["private"], plain[stage]["private"], "GB", peer)
    yield Row("The calibration's size", ours["running"]["size"], 3, "GB", "the limit", within=1)
