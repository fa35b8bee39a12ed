"""Optimize Text Encoder."""

from typing import Any

from comfy_api.latest import io

from . import folders, quantizing
from .host import contract
from .report import Report
from .schema import schema


class OptimizeTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftOptimizeTextEncoder",
            "Optimize Text Encoder",
            description="Merges a CLIP's LoRAs, then rounds its linear layers once to 8, 6 or 4 bits.",
            search_aliases=["clip", "t5", "fp8", *quantizing.SEARCH_ALIASES],
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder to shrink. Put LoRAs before this node to merge them."),
                *quantizing.inputs(),
            ],
            outputs=[io.Clip.Output(tooltip="The quantized text encoder.")],
        )

    @classmethod
    def validate_inputs(cls, format: str | None = None) -> bool | str:
        return quantizing.validate(format, "Optimize Text Encoder")

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return folders.cache_losses()

    @classmethod
    def execute(cls, clip: Any, format: str = "fp8_e4m3fn", storage: str = "auto", **settings: Any) -> io.NodeOutput:
        contract.check_host("Optimize Text Encoder")
        from .host.model.quantize import quantize_clip

        report, policy = Report(), quantizing.policy(format, **settings)
        result, made = quantize_clip(clip, policy, storage)
        return report.output(result, lines=made.lines, strips=quantizing.error_strips(made.errors))
