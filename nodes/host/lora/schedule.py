"""What a sampler's run needs beyond the layers' hooks: the schedules' levels, and whatever is computed ahead of use.

That is the small tensors, which models read without calling their layers; the conditioning, for which some models run
layers before the first step; and Qwen-Image 2.1's cache.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import nn

from ....loaders.checkpoint.spec import is_wide_float
from ....loaders.lora.schedule import Schedule
from ....loaders.lora.sidecar import Sidecar
from ..contract import Patcher
from ..model import layers
from . import paging, sidecars
from .hooks import attributes, takes_function

_RUN = "weightlift_run"


def enable(clone: Patcher, schedules: dict[Schedule, str]) -> None:
    """`schedules` come with their LoRAs' names."""
    if not clone.get_callbacks(CallbacksMP.ON_PRE_RUN, _RUN):
        clone.add_callback_with_key(CallbacksMP.ON_PRE_RUN, _RUN, _start)
        clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, _RUN, _stop)
    if schedules and sidecars.SCHEDULES not in clone.attachments:
        clone.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, _RUN, _before_step)
        clone.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, _RUN, _predict_noise)
        _turn_cache_off(clone.model_options)
    if schedules:
        clone.set_attachments(sidecars.SCHEDULES, clone.attachments.get(sidecars.SCHEDULES, {}) | schedules)


class _Run:
    def __init__(self, patcher: Patcher) -> None:
        self.undo, self._updates = ExitStack(), list[Callable[[], None]]()
        sampling, built = patcher.get_model_object("model_sampling"), sidecars.built(patcher)
        self._sigma: torch.Tensor | None = None
        self._sigmas = {
            schedule: schedule.sigmas(sampling.percent_to_sigma, float(sampling.sigma_max))
            for schedule in patcher.attachments.get(sidecars.SCHEDULES, ())
        }
        self._levels = self._move_to(float("inf"))
        for key in {*patcher.patches, *built}:
            if not takes_function(*layers.owner(patcher, key)):
                self._rewrite(patcher, key, built.get(key))
        paths = {key.rsplit(".", up)[0] for key in built if self._sigmas for up in (1, 2)}
        if watched := list(map(patcher.model.get_submodule, paths)):
            encode = partial(self._extra_conds, patcher.model.extra_conds, watched)
            self.undo.enter_context(attributes(patcher.model, extra_conds=encode))

    def before_step(self, sigma: torch.Tensor) -> None:
        if sigma is not self._sigma and (levels := self._move_to(float(sigma.max()))) != self._levels:
            self._levels = levels
            for update in self._updates:
                update()
        self._sigma = sigma

    def _move_to(self, sigma: float) -> list[float]:
        return [schedule.move_to(sigma, sigmas) for schedule, sigmas in self._sigmas.items()]

    def _rewrite(self, patcher: Patcher, key: str, sidecar: Sidecar | None) -> None:
        """Give a small tensor the values that it has with its LoRAs, also those that the host leaves to its cast."""
        layer, name = layers.owner(patcher, key)
        functions = getattr(layer, f"{name}_function", [])
        left = [function for function in functions if getattr(function, "is_lowvram_patch", False)]
        if sidecar is None and (not left or layers.is_linear(layer)):
            return
        stored, factors = getattr(layer, name), paging.pager(patcher).factors
        dtype = stored.dtype if is_wide_float(stored.dtype) else layers.compute_dtype(patcher)
        # Rounded as the host rounds a pending patch, so that a schedule at its full level gives the same values.
        base = stored.to(patcher.load_device, comfy.model_management.lora_compute_dtype(patcher.load_device), copy=True)
        for function in left:
            base = function(base)

        def update() -> None:
            vars(layer)[name] = (sidecar.added_to_weight(factors(sidecar), base) if sidecar else base).to(dtype)

        rest = {f"{name}_function": [function for function in functions if function not in left]} if left else {}
        self.undo.enter_context(attributes(layer, **{name: None}, **rest))
        self._updates.append(update)
        update()

    def _extra_conds(self, encode: Callable[..., Any], watched: list[nn.Module], **inputs: Any) -> Any:
        def again() -> None:
            for name, new in encode(**inputs).items():
                conds[name].cond = new.cond

        called: list[None] = []
        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: called.append(None)))
            conds = encode(**inputs)
        self._updates += [again] if called else []
        return conds


def _start(patcher: Patcher) -> None:
    _stop(patcher)
    vars(patcher)[_RUN] = _Run(patcher)


def _stop(patcher: Patcher) -> None:
    if run := vars(patcher).pop(_RUN, None):
        run.undo.close()


def _before_step(patcher: Patcher, sigma: torch.Tensor, options: dict[str, Any]) -> None:
    _turn_cache_off(options)  # a later node may have turned it on
    if run := vars(patcher).get(_RUN):
        run.before_step(sigma)


def _predict_noise(predict: Any, x: torch.Tensor, sigma: torch.Tensor, options: dict[str, Any], *rest: Any) -> Any:
    """The host's callback comes too late for the conditioning, and not every guider comes through here."""
    _before_step(predict.class_obj.model_patcher, sigma, options)
    return predict(x, sigma, options, *rest)


def _turn_cache_off(options: dict[str, Any]) -> None:
    options.setdefault("transformer_options", {})["qwen_image21_cache"] = {"device": "off"}
