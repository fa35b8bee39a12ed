"""Save Sharded Checkpoint."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from comfy_api.latest import io

from ..loaders.checkpoint.windows import long_path
from ..loaders.common import WeightliftError
from . import folders
from .host import contract
from .report import Report
from .schema import option, schema
from .written import Written

_SINGLE, _BY_SIZE, _BY_BLOCK = "single file", "by size", "by block"
_WRITTEN = Written()


class SaveCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftSaveCheckpoint",
            "Save Sharded Checkpoint",
            description=("Writes a model or a text encoder, with its LoRAs and quantization, to the output folder."),
            search_aliases=["bake", "merge lora", "export", "save model", "split", "weightlift"],
            is_output_node=True,
            hidden=[io.Hidden.unique_id],
            inputs=[
                io.Model.Input("model", optional=True, tooltip="The model to write."),
                option(
                    io.String,
                    "filename_prefix",
                    "diffusion_models/weightlift",
                    "A name in the output folder. A number is added, so nothing is overwritten.",
                ),
                option(
                    [_SINGLE, _BY_SIZE, _BY_BLOCK],
                    "split",
                    _SINGLE,
                    "A single file also loads without this pack. The others make a folder with an index.",
                ),
                option(
                    io.Float,
                    "max_shard_gb",
                    5.0,
                    "The size of a shard, when splitting by size.",
                    min=1e-06,
                    max=1000.0,
                    step=0.1,
                    round=False,
                ),
                io.Clip.Input("clip", optional=True, tooltip="Text encoders to write, each to a file of its own."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return _WRITTEN.losses(cls)

    @classmethod
    def execute(
        cls,
        model: Any = None,
        filename_prefix: str = "diffusion_models/weightlift",
        split: str = _SINGLE,
        max_shard_gb: float = 5.0,
        clip: Any = None,
    ) -> io.NodeOutput:
        contract.check_host("Save Sharded Checkpoint")
        from ..loaders.execute.files import Destination
        from .host.model.save import save_clip, save_model

        paths, clip = list[Path](), clip or None

        def destination(prefix: str, kinds: Sequence[str]) -> Destination:
            stem = folders.output_stem(prefix, kinds)
            path = stem.with_name(f"{stem.name}.safetensors") if split == _SINGLE else stem
            paths.append(path)
            return Destination(path, int(max_shard_gb * 1e9) if split == _BY_SIZE else None, split == _BY_BLOCK)

        if model is None and clip is None:
            raise WeightliftError("Save Sharded Checkpoint has nothing to write. Connect a model, a clip or both.")
        report = Report()
        lines = (
            [] if model is None else save_model(model, destination(filename_prefix, folders.MODELS), clip is not None)
        )
        lines += [folders.offer(path, folders.MODELS) for path in paths]
        if clip is not None:  # ComfyUI lists text encoders from the output's clip folder
            prefix = re.sub(r"^diffusion_models(?=[/\\])", "clip", filename_prefix)
            lines += save_clip(clip, lambda encoder: destination(f"{prefix}_{encoder}", folders.ENCODERS))
            lines += [folders.offer(path, folders.ENCODERS) for path in paths[model is not None :]]
        files = (file for path in map(long_path, paths) for file in (path.iterdir() if path.is_dir() else [path]))
        _WRITTEN.note(cls, files)
        return report.output(lines=lines)
