"""Save Calibration and Load Calibration."""

from typing import Any

from comfy_api.latest import io

from . import folders
from .host import session
from .report import Report
from .schema import CALIBRATION, option, schema
from .written import Written

_PREFIX = "calibrations/weightlift"
_WRITTEN = Written()


class SaveCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return schema(
            "WeightliftSaveCalibration",
            "Save Calibration",
            description="Writes a calibration to the output folder, for Load Calibration or `weightlift bake`.",
            is_output_node=True,
            hidden=[io.Hidden.unique_id],
            inputs=[
                CALIBRATION.Input("calibration", tooltip="The one to write."),
                option(io.String, "filename_prefix", _PREFIX, "A name in the output folder. A number is added."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> object:
        return _WRITTEN.losses(cls)

    @classmethod
    def execute(cls, calibration: Any, filename_prefix: str = _PREFIX) -> io.NodeOutput:
        report, stem = Report(), folders.output_stem(filename_prefix, folders.CALIBRATIONS)
        path = calibration.save(stem.with_name(f"{stem.name}.safetensors"))
        _WRITTEN.note(cls, [path])
        return report.output(lines=[calibration.summary(), folders.offer(path, folders.CALIBRATIONS)])


class LoadCalibration(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "A file in models/calibrations or output/calibrations."
        return schema(
            "WeightliftLoadCalibration",
            "Load Calibration",
            description="Loads a calibration that was saved.",
            inputs=[io.Combo.Input("file", options=folders.list_calibrations(), tooltip=tooltip)],
            outputs=[CALIBRATION.Output(display_name="calibration", tooltip="For the node that quantizes.")],
        )

    @classmethod
    def validate_inputs(cls, file: str | None = None) -> bool | str:
        return folders.validate(file, folders.CALIBRATIONS)

    @classmethod
    def fingerprint_inputs(cls, file: str | None = None) -> object:
        return folders.fingerprint([file], folders.CALIBRATIONS)

    @classmethod
    def execute(cls, file: str) -> io.NodeOutput:
        from ..loaders.calibration.calibration import Calibration

        report = Report()
        calibration = Calibration.load(folders.resolve(file, folders.CALIBRATIONS), session.use_mmap())
        return report.output(calibration, lines=[f"{calibration.label}: {calibration.summary()}"])
