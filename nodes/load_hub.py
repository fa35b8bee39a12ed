"""Load Sharded Checkpoint (Hub)."""

from typing import Any

from comfy_api.latest import io

from ..loaders.checkpoint.filters import KeyFilter
from . import folders
from .absent import loader_parts
from .host import contract, session
from .load_checkpoint import DTYPES, loader_options, loader_outputs
from .report import Report
from .schema import advanced, option, schema


class LoadHubCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftLoadHubCheckpoint",
            "Load Sharded Checkpoint (Hub)",
            description="Downloads one model, as safetensors or GGUF, from the Hugging Face Hub, and loads it.",
            search_aliases=["hugging face", "huggingface", "download", "repo", "diffusers", "gguf", "weightlift"],
            inputs=[
                io.String.Input("repo_id", tooltip="The repository, as owner/name."),
                option(
                    io.String,
                    "subfolder",
                    "",
                    "The model's folder, such as transformer. Empty takes a whole pipeline, with its CLIP and VAE.",
                ),
                advanced(io.String, "revision", "", "A branch, tag or commit. Empty is main."),
                advanced(io.String, "variant", "", "Such as fp16, for model.fp16.safetensors; or Q4_K_M, for a GGUF."),
                *loader_options(),
            ],
            outputs=loader_outputs(),
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return folders.INDIRECT.losses(), folders.cache_losses()

    @classmethod
    def execute(
        cls,
        repo_id: str,
        subfolder: str = "",
        revision: str = "",
        variant: str = "",
        weight_dtype: str = "default",
        include_keys: str = "",
        exclude_keys: str = "",
    ) -> io.NodeOutput:
        contract.check_host("Load Sharded Checkpoint (Hub)")
        from ..loaders.checkpoint import hub
        from .host.load.checkpoint import load_checkpoint
        from .host.model.source import keep_with

        report, whole = Report(), not subfolder.strip()
        found = hub.fetch(repo_id.strip(), subfolder, revision.strip(), variant.strip(), session.progress_bar(), whole)
        loaded = load_checkpoint(found, DTYPES[weight_dtype], KeyFilter(include_keys, exclude_keys), whole)
        keep_with(loaded.model, folders.watch(folders.watched(found)))
        return report.output(loaded.model, *loader_parts(loaded.parts, found.label), lines=loaded.lines)
