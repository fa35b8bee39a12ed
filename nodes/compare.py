"""Compare Models."""

from statistics import fmean
from typing import Any

from comfy_api.latest import io, ui

from ..loaders.common import WeightliftError, text
from .host import contract
from .report import Report
from .schema import advanced, option, schema


class CompareModels(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftCompareModels",
            "Compare Models",
            description="Runs two versions of a model on the same inputs, and gives the second's error in percent.",
            search_aliases=["quality", "error", "difference", "a/b", "side by side", "quantization", "weightlift"],
            is_output_node=True,
            inputs=[
                io.Model.Input("reference", tooltip="The model that counts as right, such as before FP8 Optimize."),
                io.Model.Input("model", tooltip="The model to judge."),
                io.Conditioning.Input("positive", tooltip="A prompt like those that you will use."),
                io.Latent.Input("latent_image", tooltip="As for the sampler. A smaller one is faster."),
                io.Vae.Input("vae", optional=True, tooltip="With it, the node shows both pictures side by side."),
                io.Conditioning.Input("negative", optional=True, tooltip="Needed for a cfg over 1."),
                option(io.Int, "steps", 4, "A few give the error. For good pictures, take your own.", min=1, max=1000),
                option(
                    io.Float,
                    "cfg",
                    1.0,
                    "As for the sampler. A higher one raises the error.",
                    min=0.0,
                    max=100.0,
                    step=0.1,
                ),
                advanced(io.Int, "seed", 0, "For the noise.", min=0, max=2**64 - 1, control_after_generate=False),
                advanced(
                    io.Float, "denoise", 1.0, "Under 1, only the lower noise levels.", min=0.01, max=1.0, step=0.01
                ),
            ],
            outputs=[io.Float.Output(display_name="error", tooltip="In percent; 0 for the same model.")],
        )

    @classmethod
    def execute(
        cls,
        reference: Any,
        model: Any,
        positive: Any,
        latent_image: Any,
        vae: Any = None,
        negative: Any = None,
        steps: int = 4,
        cfg: float = 1.0,
        seed: int = 0,
        denoise: float = 1.0,
    ) -> io.NodeOutput:
        contract.check_host("Compare Models")
        from .host.model.compare import Settings, compare_models

        if negative is None and cfg != 1:
            raise WeightliftError(f"Compare Models has a cfg of {cfg:g} and no negative. Connect one, or set cfg to 1.")
        settings = Settings(
            positive, positive if negative is None else negative, latent_image, steps, cfg, seed, denoise
        )
        vae = vae or None
        report, made = Report(), compare_models(reference, model, settings, vae)
        error = fmean(made.errors)
        lines = [f"error {error:.2f}% over {text.count(steps, 'step')}, against the reference"]
        lines += [] if error else ["the two models give the same predictions"]
        lines += ["connect a VAE to see both pictures" if vae is None else "the reference's picture is on the left"]
        largest = max(made.errors) or 1.0
        cells = [
            {"shade": round(own / largest, 3), "tip": f"step {n}: {own:.2f}%"} for n, own in enumerate(made.errors, 1)
        ]
        shown = {} if made.pictures is None else ui.PreviewImage(made.pictures).as_dict()
        return report.output(error, lines=lines, strips=[{"label": "error at each step", "cells": cells}], shown=shown)
