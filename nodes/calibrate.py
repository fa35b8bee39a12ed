"""Calibrate, and Calibrate Text Encoder."""

from typing import TYPE_CHECKING, Any

from comfy_api.latest import io

from ..loaders.common import WeightliftError
from .host import contract
from .report import Report
from .schema import CALIBRATION, advanced, option, schema

if TYPE_CHECKING:
    from ..loaders.calibration.calibration import Calibration

_ALIASES = ["gptq", "imatrix", "error feedback", "4-bit", "quantization", "weightlift"]
_OUTPUT = CALIBRATION.Output(
    display_name="calibration", tooltip="For FP8 Optimize or Optimize Text Encoder, or another Calibrate to add to."
)


def _shared_inputs() -> list[io.Input]:
    return [
        CALIBRATION.Input(
            "calibration", optional=True, tooltip="An earlier one of this model, which this one adds to."
        ),
        advanced(
            io.Float,
            "memory_gb",
            3.0,
            "The calibration's size in RAM at most. With more, a large model gets a little more exact.",
            min=1e-6,
            max=256.0,
            step=0.1,
            round=False,
        ),
        advanced(
            io.Boolean,
            "probe",
            True,
            "Also find the layers that matter most, for auto and size_gb. It takes up to 33 more steps, or 66 more "
            "prompts, once in a chain.",
        ),
    ]


def _probes(probe: bool, earlier: "Calibration | None") -> bool:
    return probe and not (earlier and earlier.is_probed)


def _output(
    report: Report, made: "Calibration", earlier: "Calibration | None", probe: bool, user: str
) -> io.NodeOutput:
    whole = made if earlier is None else earlier + made
    few = [name for name, layer in whole.layers.items() if not layer.moments.is_enough]
    lines = [whole.summary(), *([] if earlier is None else ["this run was added to the earlier calibration"])]
    if whole.is_probed:
        lines.append("auto and size_gb will give more bits to the layers that matter most")
    elif probe:
        lines.append("the layers that matter most were not found: put any node that skips steps after this one")
    if 2 * len(few) > len(whole.layers):
        lines.append("most layers have too few inputs: chain more prompts, or use a larger latent")
    if any(record.width < record.columns for record in whole.records):
        lines.append("it was cut down to fit memory_gb; with more, the result is a little more exact")
    lines.append(f"connect it to the calibration input of {user}, for auto, int8_convrot, or 4 or 6 bits")
    return report.output(whole, lines=lines)


class Calibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftCalibrate",
            "Calibrate",
            description="Records the model's inputs in a short run, so that FP8 Optimize rounds it with less error.",
            search_aliases=_ALIASES,
            inputs=[
                io.Model.Input("model", tooltip="The model with its LoRAs, before FP8 Optimize. It may be offloaded."),
                io.Conditioning.Input("positive", tooltip="A prompt like those that you will use."),
                io.Latent.Input("latent_image", tooltip="As for the sampler. A smaller one is faster."),
                io.Conditioning.Input("negative", optional=True, tooltip="Needed for a cfg over 1."),
                option(io.Int, "steps", 6, "They are spread over the whole range of noise.", min=1, max=1000),
                option(io.Float, "cfg", 1.0, "As for the sampler.", min=0.0, max=100.0, step=0.1),
                advanced(io.Int, "seed", 0, "For the noise.", min=0, max=2**64 - 1, control_after_generate=False),
                advanced(
                    io.Float, "denoise", 1.0, "Under 1, only the lower noise levels.", min=0.01, max=1.0, step=0.01
                ),
                *_shared_inputs(),
            ],
            outputs=[_OUTPUT],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        positive: Any,
        latent_image: Any,
        negative: Any = None,
        steps: int = 6,
        cfg: float = 1.0,
        seed: int = 0,
        denoise: float = 1.0,
        calibration: Any = None,
        memory_gb: float = 3.0,
        probe: bool = True,
    ) -> io.NodeOutput:
        contract.check_host("Calibrate")
        from .host.model.calibrate import calibrate_model

        if negative is None and cfg != 1:
            raise WeightliftError(f"Calibrate has a cfg of {cfg:g} and no negative. Connect one, or set cfg to 1.")
        report, prompts = Report(), {"positive": positive, "negative": positive if negative is None else negative}
        sampling = {"latent": latent_image, "steps": steps, "seed": seed, "cfg": cfg, "denoise": denoise}
        made = calibrate_model(model, memory_gb, _probes(probe, calibration), **prompts, **sampling)
        return _output(report, made, calibration, probe, "FP8 Optimize")


class CalibrateTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftCalibrateTextEncoder",
            "Calibrate Text Encoder",
            description="Records a CLIP's inputs, so that Optimize Text Encoder rounds it better to 4 or 6 bits.",
            search_aliases=_ALIASES,
            inputs=[
                io.Clip.Input("clip", tooltip="The text encoder with its LoRAs, before Optimize Text Encoder."),
                io.String.Input("prompts", multiline=True, tooltip="One on each line. A hundred varied ones do well."),
                *_shared_inputs(),
            ],
            outputs=[_OUTPUT],
        )

    @classmethod
    def execute(
        cls, clip: Any, prompts: str, calibration: Any = None, memory_gb: float = 3.0, probe: bool = True
    ) -> io.NodeOutput:
        contract.check_host("Calibrate Text Encoder")
        from .host.model.calibrate import calibrate_clip

        report, listed = Report(), [line for line in prompts.splitlines() if line.strip()]
        if not listed:
            raise WeightliftError("Calibrate Text Encoder has no prompts. Paste some of yours, one on each line.")
        return _output(
            report,
            calibrate_clip(clip, listed, memory_gb, _probes(probe, calibration)),
            calibration,
            probe,
            "Optimize Text Encoder",
        )
