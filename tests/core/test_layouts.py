"""The tensor names of published checkpoints and LoRAs."""

import pytest

from support import files
from weightlift.loaders.families.guess import guess_families
from weightlift.loaders.inspection import Inspection
from weightlift.loaders.lora.dialects import parse_key
from weightlift.loaders.lora.stack import Lora

DIALECTS = {
    "kohya": "kohya",
    "musubi": "kohya",
    "onetrainer": "OneTrainer",
    "xlabs": "XLabs",
    "diffusers": "diffusers",
    "diffusion_pipe": "diffusion-pipe",
    "simpletuner": "LyCORIS",
}


@pytest.mark.parametrize("layout", files.layouts("checkpoint-*"))
def test_family_is_detected_and_nothing_is_thought_missing(tmp_path, layout):
    found = Inspection(
        files.write_hollow(tmp_path / "m.safetensors", layout["tensors"], layout.get("dtypes"))
    ).as_json()
    assert (found["family"], found["missing"]) == (layout["family"], [])


@pytest.mark.parametrize("layout", files.layouts("lora-*"))
def test_dialect_and_family_are_detected(layout):
    keys = [parse_key(name) for name in layout["tensors"]]
    assert None not in keys
    model = [key for key in keys if not key.for_text]
    expected = next((dialect for writer, dialect in DIALECTS.items() if layout["writer"].startswith(writer)), "")
    assert any(expected in key.dialect for key in model)
    modules = (key.module + ".modulation" * (key.role == "diff_m") for key in model)
    assert layout["family"] in [family.name for family in guess_families(modules)]


@pytest.mark.parametrize("layout", files.layouts("lora-flux-*"))
def test_flux_loras_leave_no_module_of_flux_unmatched(tmp_path, layout):
    from weightlift.loaders.lora.target import Target

    model = files.write_hollow(
        tmp_path / "flux.safetensors", files.layouts("checkpoint-flux-bfl")[0].values[0]["tensors"]
    )
    if layout["complete"]:
        lora = files.write_hollow(tmp_path / "lora.safetensors", layout["tensors"])
        (found,) = Inspection(model, [Lora(lora)]).as_json()["loras"]
        assert found["matched"] > 200
        assert [name for name in found["unmatched"] if not name.startswith("lora_te")] == []
    else:
        target = Target(Inspection(model).weights.shapes)
        assert all(target.find(key.stem, key.module) for key in map(parse_key, layout["tensors"]))
