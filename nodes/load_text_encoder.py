"""Load Sharded Text Encoder."""

from typing import Any

from comfy_api.latest import io

from ..loaders.checkpoint.discover import find_set
from ..loaders.common import text
from . import folders
from .host import contract, session
from .report import Report
from .schema import option, schema

_NONE = "None"
_MORE = ("encoder_2", "encoder_3", "encoder_4")


def _chosen(*names: str | None) -> list[str | None]:
    return [name for name in names if name != _NONE]


class LoadShardedTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        found = folders.list_encoders()
        return schema(
            "WeightliftLoadShardedTextEncoder",
            "Load Sharded Text Encoder",
            description="Loads up to four text encoders, each a single file or a set of shards, as one CLIP.",
            search_aliases=["clip loader", "t5", "gguf", "split", "shards", "diffusers", "weightlift"],
            inputs=[
                io.Combo.Input(
                    "encoder",
                    options=found,
                    tooltip="A file or a set in models/text_encoders, or in a diffusers pipeline.",
                ),
                option(
                    session.clip_types(), "type", "stable_diffusion", "The model that it is for, as in stock Load CLIP."
                ),
                *(
                    option(
                        [_NONE, *found],
                        name,
                        _NONE,
                        "A further encoder, for models that use several, such as Flux.",
                        advanced=name != _MORE[0],
                    )
                    for name in _MORE
                ),
            ],
            outputs=[io.Clip.Output(tooltip="The text encoders.")],
        )

    @classmethod
    def validate_inputs(
        cls, encoder: str | None = None, encoder_2: str = _NONE, encoder_3: str = _NONE, encoder_4: str = _NONE
    ) -> bool | str:
        verdicts = (
            folders.validate(name, folders.ENCODERS) for name in _chosen(encoder, encoder_2, encoder_3, encoder_4)
        )
        return next((verdict for verdict in verdicts if verdict is not True), True)

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> object:
        names = _chosen(*(inputs.get(name) for name in ("encoder", *_MORE)))
        return folders.fingerprint(names, folders.ENCODERS), folders.cache_losses()

    @classmethod
    def execute(
        cls,
        encoder: str,
        type: str = "stable_diffusion",
        encoder_2: str = _NONE,
        encoder_3: str = _NONE,
        encoder_4: str = _NONE,
    ) -> io.NodeOutput:
        contract.check_host("Load Sharded Text Encoder")
        from ..loaders.checkpoint.mapping import Checkpoint
        from .host.load import encoders

        report = Report()
        paths = [
            folders.resolve(name, folders.ENCODERS) for name in (encoder, *_chosen(encoder_2, encoder_3, encoder_4))
        ]
        sets = [Checkpoint(find_set(path), mmap=session.use_mmap()) for path in paths]
        lines = [f"{s.label}: {text.count(len(s.files), 'file')}, {text.size(s.nbytes)}" for s in sets]
        clip = encoders.load_clip(sets, type, session.progress_bar(), lines)
        return report.output(clip, lines=[*lines, *(note for checkpoint in sets for note in checkpoint.notes)])
