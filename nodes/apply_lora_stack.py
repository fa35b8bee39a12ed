"""Apply LoRA Stack."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from comfy_api.latest import io

from ..loaders.checkpoint.discover import ShardSet, find_set
from ..loaders.common import WeightliftError, text
from . import folders
from .absent import Absent
from .host import contract, session
from .lora_rows import Row, check_rows, read_rows, read_stack, rows_input
from .report import Report, shaded_strip
from .schema import advanced, schema

_CHOICES = {"mode": ["auto", "merge", "runtime"], "on_unmatched": ["report", "error"]}
_NO_CLIP = "Apply LoRA Stack has no clip connected, so it gives none. Connect a text encoder's loader to it."
_LINKS = ("model", "clip", "lora_stack")


class ApplyLoraStack(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftApplyLoraStack",
            "Apply LoRA Stack",
            description="Applies up to 16 LoRAs from any trainer, and says how much of each one fits the model.",
            search_aliases=["lora loader", "multiple loras", "lycoris", "dora", "block weights", "weightlift"],
            accept_all_inputs=True,  # so that rows which the count leaves out are seen, and refused
            inputs=[
                io.Model.Input("model", tooltip="The model to change. It stays as it is; the output is a new one."),
                io.Clip.Input("clip", optional=True, tooltip="Connect it for LoRAs that also change the text encoder."),
                rows_input(folders.list_loras()),
                io.Custom("LORA_STACK").Input(
                    "lora_stack", optional=True, tooltip="Another pack's stack, applied before the rows."
                ),
                advanced(
                    _CHOICES["mode"],
                    "mode",
                    "auto",
                    "auto merges LoRAs into 16-bit and int8 models. On FP8 and 4 bits it computes them at each step, "
                    "since merging would weaken them.",
                ),
                advanced(
                    _CHOICES["on_unmatched"],
                    "on_unmatched",
                    "report",
                    "For a LoRA with some layers that the model lacks. One that matches nothing is always an error.",
                ),
            ],
            outputs=[
                io.Model.Output(tooltip="The model with the LoRAs."),
                io.Clip.Output(tooltip="The CLIP with the LoRAs, if one is connected."),
            ],
            later=[
                io.String.Output(display_name="trigger_words", tooltip="From the headers of the LoRAs that are on.")
            ],
        )

    @classmethod
    def validate_inputs(cls, loras: Any = None, **inputs: Any) -> bool:
        """It raises, since the host would repeat a message that is returned for each of the inputs."""
        for name, choices in _CHOICES.items():
            if (chosen := inputs.pop(name, None)) not in (None, *choices):
                raise WeightliftError(f"{name} is '{text.printable(chosen)}'. Choose one of {', '.join(choices)}.")
        check_rows(loras, {key: own for key, own in inputs.items() if key not in _LINKS}, "clip" in inputs)
        return True

    @classmethod
    def fingerprint_inputs(cls, loras: Any = None, **inputs: Any) -> object:
        values = {**inputs, **(loras if isinstance(loras, Mapping) else {})}
        names = [value for key, value in values.items() if key.removeprefix("loras.").startswith("lora_")]
        return folders.fingerprint(names, folders.LORAS), folders.INDIRECT.losses()

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any = None,
        loras: Any = None,
        lora_stack: Any = None,
        mode: str = "auto",
        on_unmatched: str = "report",
        **undeclared: Any,
    ) -> io.NodeOutput:
        contract.check_host("Apply LoRA Stack")
        from ..loaders.lora.stack import Lora, match_stack
        from .host.lora import targets
        from .host.lora.stack import apply_patches, apply_rows
        from .host.model import layers, settings
        from .host.model.patcher import converted
        from .host.model.source import keep_with, note_loras

        report, stacked, given, clip = Report(), read_stack(lora_stack), clip, clip or None
        listed = [*stacked, *read_rows(loras, undeclared)]
        rows = [row for row in listed if row.is_on(clip is not None)]
        sets = _told_apart(rows, [find_set(folders.resolve(row.name, folders.LORAS)) for row in rows])
        wanted = [
            Lora(found, row.strength, row.blocks, row.clip_strength) for found, row in zip(sets, rows, strict=True)
        ]
        target = targets.model_target(model)
        text_target = targets.clip_target(clip.patcher) if clip is not None else None
        stack = match_stack(wanted, target, text_target, on_unmatched == "error", session.use_mmap())
        stack.check_values(session.progress_bar())
        strips = [
            shaded_strip(seen.file.label, seen.magnitudes(), target.shapes, lambda norms: math.hypot(*norms))
            for seen in stack.coverage
        ]

        model = converted(model.clone())
        timed = [(seen, row.schedule) for seen, row in zip(stack.coverage, rows, strict=True)]
        lines = [f"{text.printable(row.name)}: off" for row in listed if not row.is_on(clip is not None)]
        lines += [f"{seen.file.label}: on the model {schedule}" for seen, schedule in timed if schedule]
        lines += apply_rows(model, timed, mode)
        lines += settings.apply(model, layers.PREFIX, stack.settings)
        if text_target is not None:
            clip = clip.clone()
            clip.patcher = converted(clip.patcher)
            clip_lines = apply_patches(clip.patcher, stack.text, "", mode)
            note_loras(clip.patcher, stack, is_clip=True)
            lines += [f"CLIP: {line}" for line in clip_lines]
        note_loras(model, stack, is_clip=False)
        indirect = [path for found, row in zip(sets, rows, strict=True) if row in stacked for path in found.watched]
        keep_with(model, folders.watch(indirect))
        return report.output(
            model,
            clip or (Absent(_NO_CLIP) if given is None else given),
            lines=[*(stack.lines() or ["no LoRAs: the model is unchanged"]), *lines],
            strips=strips,
            later=[", ".join(stack.trigger_words())],
        )


def _told_apart(rows: list[Row], sets: list[ShardSet]) -> list[ShardSet]:
    """Files of one name in different folders are shown with their folders."""
    return [
        replace(found, shown_as=row.name.replace("\\", "/"))
        if any(other.label == found.label and other.folder != found.folder for other in sets)
        else found
        for row, found in zip(rows, sets, strict=True)
    ]
