"""Load Sharded Checkpoint."""

from typing import Any

import torch
from comfy_api.latest import io

from ..loaders.checkpoint.discover import find_set
from ..loaders.checkpoint.filters import KeyFilter
from . import folders
from .absent import loader_parts
from .host import contract
from .report import Report
from .schema import advanced, option, schema

DTYPES = {"default": None, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def loader_options() -> list[io.Input]:
    return [
        option(
            DTYPES,
            "weight_dtype",
            "default",
            "default uses the files as they are, and takes the least RAM. Any other converts the weights once.",
        ),
        advanced(
            io.String,
            "include_keys",
            "",
            "Load only these tensors. Give parts of their names, separated by commas. Empty loads all.",
        ),
        advanced(
            io.String,
            "exclude_keys",
            "",
            "Leave out these tensors, such as text_encoder or vae. Leaving out a weight of the model is refused.",
        ),
    ]


def loader_outputs() -> list[io.Output]:
    return [
        io.Model.Output(tooltip="The diffusion model."),
        io.Clip.Output(tooltip="The text encoders of a full checkpoint or a pipeline. For others, use Load CLIP."),
        io.Vae.Output(tooltip="The VAE of a full checkpoint or a pipeline. For others, use Load VAE."),
    ]


class LoadShardedCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        checkpoint = io.Combo.Input(
            "checkpoint",
            options=folders.list_models(),
            tooltip=(
                "A file or a set of shards in models/diffusion_models, checkpoints or diffusers. A set is listed once."
            ),
        )
        return schema(
            "WeightliftLoadShardedCheckpoint",
            "Load Sharded Checkpoint",
            description=(
                "Loads a single file, a GGUF, a set of shards or a diffusers folder, and refuses one that is not whole."
            ),
            search_aliases=[
                "split",
                "shards",
                "diffusers",
                "multi-part",
                "gguf",
                "unet loader",
                "load model",
                "weightlift",
            ],
            inputs=[checkpoint, *loader_options()],
            outputs=loader_outputs(),
        )

    @classmethod
    def validate_inputs(cls, checkpoint: str | None = None) -> bool | str:
        return folders.validate(checkpoint, folders.MODELS)

    @classmethod
    def fingerprint_inputs(cls, checkpoint: str | None = None, **_: Any) -> object:
        return folders.fingerprint([checkpoint], folders.MODELS), folders.cache_losses()

    @classmethod
    def execute(
        cls, checkpoint: str, weight_dtype: str = "default", include_keys: str = "", exclude_keys: str = ""
    ) -> io.NodeOutput:
        contract.check_host("Load Sharded Checkpoint")
        from .host.load.checkpoint import load_checkpoint

        report = Report()
        found = find_set(folders.resolve(checkpoint, folders.MODELS))
        loaded = load_checkpoint(found, DTYPES[weight_dtype], KeyFilter(include_keys, exclude_keys))
        return report.output(loaded.model, *loader_parts(loaded.parts, found.label), lines=loaded.lines)
