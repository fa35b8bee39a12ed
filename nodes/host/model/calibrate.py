"""Recording a MODEL's or a CLIP's inputs while the host runs it as usual, wherever it keeps the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

import comfy.patcher_extension
import nodes
import torch

from ....loaders.calibration.calibrate import recording, sampled_layers
from ....loaders.calibration.calibration import Calibration
from ....loaders.calibration.match import sample_of
from ....loaders.calibration.probes import Prober
from ....loaders.calibration.watch import LayerWatcher
from ....loaders.common import Meter
from .. import session
from ..contract import Patcher
from . import layers

_PROBED_PROMPTS = 2


def calibrate_model(model: Patcher, memory_gb: float, probe: bool, steps: int, **sampling: Any) -> Calibration:
    """A short run of the sampler, so that each noise level has the kind of latent that it will really get."""
    clone, calls = model.clone(), count()
    with _recording(clone, layers.PREFIX, memory_gb) as (calibration, prober):

        def predict(executor: Any, x: torch.Tensor, *arguments: Any, **options: Any) -> Any:
            if probe and next(calls) == steps // 2:
                prober.probe(lambda: x - executor(x, *arguments, **options), session.progress_bar())
            return executor(x, *arguments, **options)

        clone.add_wrapper_with_key(comfy.patcher_extension.WrappersMP.PREDICT_NOISE, "weightlift_probe", predict)
        nodes.common_ksampler(clone, steps=steps, sampler_name="euler", scheduler="simple", **sampling)
    return calibration


def calibrate_clip(clip: Any, prompts: Sequence[str], memory_gb: float, probe: bool) -> Calibration:
    clone, meter = clip.clone(), Meter(session.progress_bar(), len(prompts))

    def encode(prompt: str) -> torch.Tensor:
        encoded: torch.Tensor = clone.encode_from_tokens_scheduled(clone.tokenize(prompt))[0][0]
        return encoded

    with _recording(clone.patcher, "", memory_gb) as (calibration, prober):
        for prompt in prompts:
            encode(prompt)
            meter.advance(1)
        for prompt in prompts[:_PROBED_PROMPTS] if probe else ():
            prober.probe(partial(encode, prompt), session.progress_bar())
    return calibration


@contextmanager
def _recording(clone: Patcher, prefix: str, memory_gb: float) -> Iterator[tuple[Calibration, Prober]]:
    root = clone.model.get_submodule(prefix.removesuffix("."))
    watcher = LayerWatcher({name: layer for name, layer in root.named_modules() if layers.is_linear(layer)})
    # With a weight function, a fused kernel gives way to a plain product, and that has the weight which it returns.
    for name in watcher.layers:
        clone.add_weight_wrapper(f"{prefix}{name}.weight", partial(watcher.note_weight, name))
    with recording(watcher, memory_gb) as (calibration, prober):
        yield calibration, prober
    component = layers.component(clone, prefix)
    samples = {name: sample_of(component, name) for name in sampled_layers(calibration)}
    calibration.samples = {name: sample for name, sample in samples.items() if sample is not None}
