"""Save LoRA."""

from typing import Any

from comfy_api.latest import io

from . import folders
from .host import contract
from .report import Report
from .schema import option, schema
from .written import Written

_PREFIX = "loras/weightlift"
_WRITTEN = Written()


class SaveLora(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftSaveLora",
            "Save LoRA",
            description="Writes the LoRAs on a model as one LoRA file: merged, converted or made smaller.",
            search_aliases=["merge loras", "convert lora", "resize lora", "shrink lora", "extract lora", "weightlift"],
            is_output_node=True,
            hidden=[io.Hidden.unique_id],
            inputs=[
                io.Model.Input("model", tooltip="The model with its LoRAs, before FP8 Optimize."),
                option(io.String, "filename_prefix", _PREFIX, "A name in the output folder. A number is added."),
                io.Clip.Input("clip", optional=True, tooltip="With it, the LoRAs' text-encoder part is saved too."),
                option(
                    io.Int,
                    "max_rank",
                    0,
                    "A lower rank gives a smaller file, and the report says how much that loses. 0 loses nothing.",
                    min=0,
                    max=4096,
                ),
                option(
                    ["comfy", "kohya", "diffusers"],
                    "layout",
                    "comfy",
                    "Whose names the file has. ComfyUI reads comfy and kohya; take diffusers for that library.",
                ),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return _WRITTEN.losses(cls)

    @classmethod
    def execute(
        cls, model: Any, filename_prefix: str = _PREFIX, clip: Any = None, max_rank: int = 0, layout: Any = "comfy"
    ) -> io.NodeOutput:
        contract.check_host("Save LoRA")
        from ..loaders.execute.files import Destination
        from ..loaders.export.file import check_options
        from .host.lora.export import save_lora

        check_options(max_rank, layout)
        report, stem = Report(), folders.output_stem(filename_prefix, folders.LORAS)
        path = stem.with_name(f"{stem.name}.safetensors")
        lines = save_lora(model, clip or None, max_rank, layout, Destination(path))
        _WRITTEN.note(cls, [path])
        return report.output(lines=[*lines, folders.offer(path, folders.LORAS)])
