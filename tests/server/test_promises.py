"""What was released keeps working. The files in tests/promises are never edited; a later release adds its own."""

import json

import graphs
import pytest
import torch
from environment import ROOT
from safetensors.torch import load_file

from support import answers, kitchen, promises, served
from weightlift import Checkpoint, Recipe, load_into
from weightlift.__main__ import main

FOLDER = ROOT / "tests" / "promises"
RELEASED = json.loads((FOLDER / "surface.json").read_text())


@pytest.fixture(params=sorted(FOLDER.glob("surface*.json")), ids=lambda path: path.stem)
def surface(request):
    return json.loads(request.param.read_text())


def test_node_schemas(server, surface):
    today = promises.nodes(server)
    for name, released in surface["nodes"].items():
        promises.assert_extends(today[name]["inputs"], released["inputs"], name)
        assert today[name]["outputs"][: len(released["outputs"])] == released["outputs"]


@pytest.mark.parametrize("part", ["library", "command"])
def test_signatures_and_flags(part, surface):
    today = getattr(promises, part)()
    for name, released in surface[part].items():
        promises.assert_extends(today[name], released, name)


def test_the_comparison_notices_a_break():
    released = RELEASED["library"]["bake"]
    tightened = [item | {"required": True} for item in released]
    for broken in (released[1:], released[::-1], [*released, {"name": "new", "required": True}], tightened):
        with pytest.raises(AssertionError):
            promises.assert_extends(broken, released, "bake")


def test_api_json_gives_the_latent_of_its_settings(server):
    history = server.run(json.loads((FOLDER / "api.json").read_text()))
    saved = next(output["latents"][0]["filename"] for output in history["outputs"].values() if "latents" in output)
    found = load_file(server.base / "output" / saved)["latent_tensor"]
    assert answers.error(found, served.latent(server, served.unet("wan_merged.safetensors"))) < 0.03


def test_a_new_node_has_the_format_auto_and_api_json_without_one_keeps_fp8(server):
    for name in ("WeightliftFp8Optimize", "WeightliftOptimizeTextEncoder"):
        assert server.call(f"/object_info/{name}")[name]["input"]["optional"]["format"][1]["default"] == "auto"
    outputs = server.run(graphs.sampled(graphs.load("wan"), graphs.fp8(), seed=25))["outputs"]
    assert "layers to fp8_e4m3fn" in outputs["2"]["text"][0]


def test_baked_file_of_format_1_opens_whole(capsys):
    path = FOLDER / "baked_v1.safetensors"
    answers.assert_same(Checkpoint(path), load_file(path))
    weight = answers.dequantized(dict(Recipe(path).stream()))["blocks.0.fc.weight"]
    assert answers.decibels(weight, torch.arange(32.0).view(4, 8) + 0.5) > 28
    assert main(["inspect", str(path), "--json"]) == 0
    recipe = json.loads(capsys.readouterr().out)["recipe"]
    assert (recipe["format_version"], recipe["format"], recipe["loras"][0]["strength"]) == (1, "fp8_e4m3fn", 0.5)


@pytest.mark.parametrize("format", kitchen.FORMATS)
def test_baked_files_in_the_packed_formats_open_whole(format):
    path, layer = FOLDER / f"baked_v1_{format}.safetensors", torch.nn.Linear(256, 16, bias=False)
    answers.assert_same(dict(Recipe(path).stream()), load_file(path))
    model = torch.nn.ModuleDict({"blocks": torch.nn.Sequential(layer)})
    load_into(model, path)
    assert answers.decibels(model.blocks(torch.eye(256)).T, torch.arange(4096.0).square().sin().view(16, 256)) > 18


def test_a_calibration_of_format_1_opens_whole():
    weights = {"blocks.0.weight": torch.arange(1024.0).square().sin().view(16, 64)}
    inputs = torch.arange(800.0).square().sin().view(200, 4) @ torch.arange(256.0).square().cos().view(4, 64)
    plain, fed = (
        kitchen.decoded(dict(Recipe(weights, format="nvfp4", calibration=own).stream()))["blocks.0.weight"]
        for own in (None, FOLDER / "calibration_v1.safetensors")
    )
    expected = inputs @ weights["blocks.0.weight"].T
    assert answers.error(inputs @ fed.T, expected) < answers.error(inputs @ plain.T, expected) / 2


def test_a_probed_calibration_still_chooses_the_layer_to_raise():
    weights = {f"blocks.{n}.weight": torch.arange(4096.0).add(n).square().sin().view(64, 64) for n in range(4)}
    recipe = Recipe(weights, format="nvfp4", size_gb=0.000019, calibration=FOLDER / "calibration_v1_probed.safetensors")
    assert [name for name, t in recipe.stream() if t.dtype == torch.int8] == ["blocks.2.weight"]


def test_every_node_and_input_is_explained(server):
    for name in promises.nodes(server):
        node = server.call(f"/object_info/{name}")[name]
        groups = [
            node["input"],
            *(
                option["inputs"]
                for option in node["input"]["required"].get("loras", [0, {"options": []}])[1]["options"][:1]
            ),
        ]
        assert all(
            spec[1].get("tooltip")
            for group in groups
            for kind in ("required", "optional")
            for spec in group.get(kind, {}).values()
        )
        assert node["description"]
        assert (ROOT / "web" / "docs" / f"{name}.md").read_text().startswith(f"# {node['display_name']}\n")
