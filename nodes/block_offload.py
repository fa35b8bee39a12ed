"""Block Offload Loader."""

from typing import Any

from comfy_api.latest import io

from ..loaders.common import text
from ..loaders.common.memory import STORAGES
from . import folders
from .host import contract
from .report import Report
from .schema import advanced, option, schema


class BlockOffloadLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftBlockOffloadLoader",
            "Block Offload Loader",
            description="Keeps some blocks on the GPU and streams the rest from RAM or disk, within a fixed budget.",
            search_aliases=[
                "block swap",
                "blockswap",
                "low vram",
                "out of memory",
                "oom",
                "offload",
                "stream",
                "weightlift",
            ],
            inputs=[
                io.Model.Input("model", tooltip="The model, after its LoRAs and FP8 Optimize."),
                option(
                    io.Int,
                    "resident_blocks",
                    -1,
                    "How many blocks stay on the GPU. -1 keeps as many as the budget allows.",
                    min=-1,
                    max=10000,
                ),
                option(
                    io.Float,
                    "budget_gb",
                    0.0,
                    "The most GPU memory for weights. With 0, and resident_blocks at -1, ComfyUI manages it.",
                    min=0.0,
                    max=10000.0,
                    step=0.1,
                    round=False,
                ),
                option(
                    STORAGES,
                    "source",
                    "auto",
                    "Where streamed blocks are kept. disk needs almost no RAM; auto uses RAM while there is plenty.",
                ),
                advanced(
                    io.Int,
                    "prefetch",
                    1,
                    "How many blocks are fetched ahead. Each takes one more block's VRAM.",
                    min=0,
                    max=16,
                ),
            ],
            outputs=[io.Model.Output(tooltip="The model, for any sampler.")],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return folders.cache_losses()

    @classmethod
    def execute(
        cls, model: Any, resident_blocks: int = -1, budget_gb: float = 0.0, source: str = "auto", prefetch: int = 1
    ) -> io.NodeOutput:
        contract.check_host("Block Offload Loader")
        from ..loaders.offload.placement import Options
        from .host.offload.ring import offload

        report = Report()
        made = offload(model, Options(resident_blocks, budget_gb, source, prefetch))
        if made.placement is None:
            return report.output(made.patcher, lines=made.lines)
        cells = [
            {"kind": tier, "tip": f"{name}: {tier}, {text.size(made.placement.sizes[name])}"}
            for name, tier in made.placement.tiers.items()
        ]
        return report.output(made.patcher, lines=made.lines, strips=[{"label": "blocks", "cells": cells}])
