"""Recording a MODEL's or a CLIP's inputs while the host runs it as usual, wherever it keeps the weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import nodes

from ....loaders.calibration.calibration import Calibration
from ....loaders.calibration.match import probe_of
from ....loaders.calibration.watch import InputTracker, probed
from ....loaders.common import Meter
from .. import session
from ..contract import Patcher
from . import layers


def calibrate_model(model: Patcher, memory_gb: float, **sampling: Any) -> Calibration:
    """A short run of the sampler, so that each noise level has the kind of latent that it will really get."""
    clone = model.clone()
    with _recording(clone, layers.PREFIX, memory_gb) as calibration:
        nodes.common_ksampler(clone, sampler_name="euler", scheduler="simple", **sampling)
    return calibration


def calibrate_clip(clip: Any, prompts: Sequence[str], memory_gb: float) -> Calibration:
    clone, meter = clip.clone(), Meter(session.progress_bar(), len(prompts))
    with _recording(clone.patcher, "", memory_gb) as calibration:
        for prompt in prompts:
            clone.encode_from_tokens_scheduled(clone.tokenize(prompt))
            meter.advance(1)
    return calibration


@contextmanager
def _recording(clone: Patcher, prefix: str, memory_gb: float) -> Iterator[Calibration]:
    root = clone.model.get_submodule(prefix.removesuffix("."))
    linear = {name: layer for name, layer in root.named_modules() if layers.is_linear(layer)}
    tracker = InputTracker(linear, memory_gb)
    # With a weight function, a fused kernel gives way to a plain product, and that has the weight which it returns.
    for name in linear:
        clone.add_weight_wrapper(f"{prefix}{name}.weight", partial(tracker.note_weight, name))
    with tracker.recording() as calibration:
        yield calibration
    component = layers.component(clone, prefix)
    probes = {name: probe_of(component, name) for name in probed(calibration)}
    calibration.probes = {name: probe for name, probe in probes.items() if probe is not None}
