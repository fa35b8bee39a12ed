"""What the nodes' schemas share."""

from collections.abc import Sequence
from typing import Any

from comfy_api.latest import io

from ..loaders.common import WeightliftError

CATEGORY = "loaders/weightlift"
CALIBRATION = io.Custom("WEIGHTLIFT_CALIBRATION")


def schema(
    node_id: str, display_name: str, outputs: Sequence[io.Output] = (), later: Sequence[io.Output] = (), **rest: Any
) -> io.Schema:
    """A schema with the report between `outputs` and `later`. A cached run shows it again."""
    if not hasattr(io.Schema, "has_intermediate_output"):
        raise WeightliftError("Weightlift needs ComfyUI 0.30.0 or later, and this one is older. Update ComfyUI.")
    report = io.String.Output(display_name="report", tooltip="What was done, as text.")
    return io.Schema(
        node_id=node_id,
        display_name=display_name,
        category=CATEGORY,
        outputs=[*outputs, report, *later],
        has_intermediate_output=True,
        **rest,
    )


def option(kind: Any, name: str, default: object, tooltip: str, **rest: Any) -> io.Input:
    """An input that API JSON may leave out. `kind` is a type of `io`, or the choices of a combo."""
    if isinstance(kind, (list, tuple, dict)):
        kind, rest["options"] = io.Combo, list(kind)
    return kind.Input(name, default=default, optional=True, tooltip=tooltip, **rest)


def advanced(kind: Any, name: str, default: object, tooltip: str, **rest: Any) -> io.Input:
    """An option that the editor folds away."""
    return option(kind, name, default, tooltip, advanced=True, **rest)
