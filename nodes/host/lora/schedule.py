"""What a sampler's run needs beyond the layers' hooks: the schedules' levels, and whatever is computed ahead of use.

That is the small tensors, which models read without calling their layers; the conditioning, for which some models run
layers before the first step; and Qwen-Image 2.1's cache.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import nn

from ....loaders.lora.schedule import Schedule
from ..contract import Patcher
from . import paging, sidecars
from .hooks import RUN
from .rewrite import override


def enable(clone: Patcher, schedules: dict[Schedule, str]) -> None:
    """`schedules` come with their LoRAs' names."""
    if not clone.get_callbacks(CallbacksMP.ON_PRE_RUN, RUN):
        clone.add_callback_with_key(CallbacksMP.ON_PRE_RUN, RUN, _start)
        clone.add_callback_with_key(CallbacksMP.ON_CLEANUP, RUN, _stop)
        clone.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, RUN, paging.note_need)
    if schedules and sidecars.SCHEDULES not in clone.attachments:
        clone.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, RUN, _before_step)
        clone.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, RUN, _predict_noise)
        _turn_cache_off(clone.model_options)
    if schedules:
        clone.set_attachments(sidecars.SCHEDULES, clone.attachments.get(sidecars.SCHEDULES, {}) | schedules)


class _Run:
    def __init__(self, patcher: Patcher) -> None:
        self.undo, self.rewrites, self._encodings = ExitStack(), list[Callable[[], None]](), list[Callable[[], None]]()
        self._sigma: torch.Tensor | None = None
        self._sigmas = {own: _sigmas(patcher, own) for own in patcher.attachments.get(sidecars.SCHEDULES, ())}
        self._levels = self._move_to(float("inf"))
        paths = {key.rsplit(".", up)[0] for key in sidecars.patches_of(patcher) if self._sigmas for up in (1, 2)}
        if watched := list(map(patcher.model.get_submodule, paths)):
            encode = partial(self._extra_conds, patcher.model.extra_conds, watched)
            override(patcher.model, "extra_conds", encode, self.undo)

    def before_step(self, sigma: torch.Tensor) -> None:
        if sigma is not self._sigma and (levels := self._move_to(float(sigma.max()))) != self._levels:
            self._levels = levels
            for update in (*self.rewrites, *self._encodings):
                update()
        self._sigma = sigma

    def _move_to(self, sigma: float) -> list[float]:
        return [schedule.move_to(sigma, sigmas) for schedule, sigmas in self._sigmas.items()]

    def _extra_conds(self, encode: Callable[..., Any], watched: list[nn.Module], **inputs: Any) -> Any:
        """Encode a conditioning, and keep how to do so again if that ran a layer with a LoRA, or its parent."""

        def again() -> None:
            for name, new in encode(**inputs).items():
                conds[name].cond = new.cond

        called: list[None] = []
        with ExitStack() as hooks:
            for module in watched:
                hooks.enter_context(module.register_forward_pre_hook(lambda *_: called.append(None)))
            conds = encode(**inputs)
        self._encodings += [again] if called else []
        return conds


def _sigmas(patcher: Patcher, schedule: Schedule) -> list[float]:
    sampling = patcher.get_model_object("model_sampling")
    return schedule.sigmas(sampling.percent_to_sigma, float(sampling.sigma_max))


def _start(patcher: Patcher) -> None:
    _stop(patcher)
    with patcher.use_ejected():  # the injection rewrites the small tensors, and so every load in between undoes that
        vars(patcher)[RUN] = _Run(patcher)


def _stop(patcher: Patcher) -> None:
    if RUN in vars(patcher):
        with patcher.use_ejected():
            vars(patcher).pop(RUN).undo.close()


def _before_step(patcher: Patcher, sigma: torch.Tensor, options: dict[str, Any]) -> None:
    _turn_cache_off(options)  # a later node may have turned it on
    if run := vars(patcher).get(RUN):
        run.before_step(sigma)


def _predict_noise(predict: Any, x: torch.Tensor, timestep: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    """The host's callback comes too late for the conditioning, and not every guider comes through here."""
    _before_step(predict.class_obj.model_patcher, timestep, {})
    return predict(x, timestep, *arguments, **options)


def _turn_cache_off(options: dict[str, Any]) -> None:
    options.setdefault("transformer_options", {})["qwen_image21_cache"] = {"device": "off"}
