"""FP8 Optimize."""

from typing import Any

from comfy_api.latest import io

from . import folders, quantizing
from .host import contract
from .report import Report
from .schema import schema


class Fp8Optimize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftFp8Optimize",
            "FP8 Optimize",
            description="Merges the model's LoRAs, then rounds its linear layers once to 8, 6 or 4 bits.",
            search_aliases=["fp8 scaled", *quantizing.SEARCH_ALIASES],
            inputs=[
                io.Model.Input("model", tooltip="The model to shrink. Put LoRAs before this node to merge them."),
                *quantizing.inputs(),
            ],
            outputs=[io.Model.Output(tooltip="The quantized model.")],
        )

    @classmethod
    def validate_inputs(cls, format: str | None = None) -> bool | str:
        return quantizing.validate(format, "FP8 Optimize")

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return folders.cache_losses()

    @classmethod
    def execute(cls, model: Any, format: str = "fp8_e4m3fn", storage: str = "auto", **settings: Any) -> io.NodeOutput:
        contract.check_host("FP8 Optimize")
        from .host.model.quantize import quantize_model

        report, policy = Report(), quantizing.policy(format, **settings)
        made = quantize_model(model, policy, storage)
        return report.output(made.patcher, lines=made.lines, strips=quantizing.error_strips(made.errors))
