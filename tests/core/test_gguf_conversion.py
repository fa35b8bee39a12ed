"""A GGUF's layers in ComfyUI's formats: which ones, with how much more error, and rounded once."""

import json
import re
from collections import Counter

import gguf_samples
import pytest
import samples
import torch
from safetensors import safe_open

from support import answers, diffusers_models, files, kitchen, llama_cpp, todays_models, toy
from support.matrix import FULL
from weightlift import Checkpoint, Recipe, bake, load_into
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.families import FAMILIES, detect
from weightlift.loaders.families.gguf_shapes import unfolded
from weightlift.loaders.model.host import Host
from weightlift.loaders.model.stored import StoredComponent
from weightlift.loaders.plan import Policy, plan
from weightlift.loaders.quant import CODECS, NARROW
from weightlift.loaders.quant.gguf_error import GGUF_DB

NAME = "blocks.1.up.weight"
LAYERS = samples.random_weights({f"blocks.{n}.up.weight": (128, 512) for n in range(1, 9)})
HOSTS = {"0.30.0": ["nvfp4"], "0.33.0": ["nvfp4", "w4a8"], "0.38.0": ["nvfp4", "w4a8", "w6a8"]}
BITS = {"nvfp4": 4.5, "w4a8": 4.5, "w6a8": 6.5, "int8_convrot": 8}


def converted(path, formats=NARROW, room=0):
    """Each layer's format, the tensors and the notes, as a loader would make them."""
    made = plan(StoredComponent.of(Checkpoint(path)), {}, Policy(gguf=Host(tuple(formats), room, True)))
    tensors = {name: t for result in Executor("cpu").run(made.tasks) for name, t in result.tensors().items()}
    return {step.name: step.codec.name for step in made.steps if step.codec}, tensors, "\n".join(made.notes)


@llama_cpp.needed
@pytest.mark.parametrize("kind", [kind for kind in GGUF_DB if FULL or not kind.startswith(("IQ1", "IQ2", "IQ3"))])
def test_the_table_has_the_error_of_llama_cpps_quantizer(tmp_path, kind):
    weights = {NAME: LAYERS[NAME][:16]}
    exact = gguf_samples.write(tmp_path / "a.gguf", weights, kind)
    assert answers.decibels(exact[NAME], weights[NAME]) == pytest.approx(GGUF_DB[kind], abs=0.4)


@llama_cpp.needed
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_K", "Q5_0", "Q4_K", "Q4_0", "IQ4_XS", "Q3_K", "Q2_K"])
def test_a_layer_gets_the_hosts_narrowest_format_that_adds_at_most_one_and_a_half_db(tmp_path, kind):
    """Each format's error is comfy-kitchen's own, against the original."""
    exact = gguf_samples.write(path := tmp_path / "a.gguf", {NAME: LAYERS[NAME]}, kind)

    def added(tensors):
        return answers.decibels(exact[NAME], LAYERS[NAME]) - answers.decibels(
            kitchen.decoded(tensors)[NAME], LAYERS[NAME]
        )

    costs = {format: added(kitchen.encoded(exact, format, [NAME])) for format in BITS}
    for formats in HOSTS.values():
        fitting = [format for format in formats if costs[format] <= 1.5] or ["int8_convrot"]
        chosen, tensors, _ = converted(path, [CODECS[format] for format in formats])
        assert chosen[NAME] in fitting
        assert BITS[chosen[NAME]] == min(BITS[format] for format in fitting)
        assert added(tensors) == pytest.approx(costs[chosen[NAME]], abs=0.1)


def test_where_only_the_gguf_would_fit_the_most_exact_mix_that_fits_is_taken(tmp_path):
    gguf_samples.write(path := tmp_path / "a.gguf", LAYERS, lambda name: "Q8_0" if name == NAME else "Q5_0")
    stored, (usual, tensors, _) = Checkpoint(path).nbytes, converted(path)
    size = sum(t.nbytes for name, t in tensors.items() if "comfy_quant" not in name)
    assert Counter(usual.values()) == {"w6a8": 7, "int8_convrot": 1}
    assert converted(path, room=size)[0] == converted(path, room=stored - 1)[0] == usual
    errors = []
    for room in (stored, size - 1):
        chosen, tensors, notes = converted(path, room=room)
        step = 128 * 512 * 2 // 8
        assert room - step < sum(t.nbytes for name, t in tensors.items() if "comfy_quant" not in name) <= room
        assert chosen[NAME] == "int8_convrot"  # the GGUF has kept it exact
        assert "so that it fits your card" in notes
        errors.append(sum(answers.error(t, LAYERS[name]) for name, t in kitchen.decoded(tensors).items()))
    assert errors[1] < errors[0]


def test_where_no_mix_fits_it_says_so(tmp_path):
    gguf_samples.write(path := tmp_path / "a.gguf", LAYERS, "Q4_0")
    chosen, _, notes = converted(path, room=Checkpoint(path).nbytes)
    assert (set(chosen.values()), "no mix of these formats does" in notes) == ({"w6a8"}, True)


def test_bake_writes_what_every_comfyui_reads_and_reports_sizes_and_the_error(tmp_path):
    exact = gguf_samples.write(path := tmp_path / "a.gguf", LAYERS, "Q4_0")
    baked = bake(path, tmp_path / "out.safetensors")
    found = files.read(baked.files[0])
    answers.assert_same(found, converted(path, [CODECS["nvfp4"]])[1])
    errors = [100 * answers.error(own[NAME], LAYERS[NAME]) for own in (exact, kitchen.decoded(found))]
    said = re.search(r"about (.*)% in the GGUF, and is (.*)% now", baked.report).groups()
    assert list(map(float, said)) == pytest.approx(errors, rel=0.03)
    assert "294.9 KB as GGUF -> 528.4 KB: 8 layers to int8_convrot" in baked.report
    assert "ComfyUI 0.38.0 or later, with w6a8" in baked.report
    with safe_open(baked.files[0], "pt") as file:
        assert json.loads(file.metadata()["weightlift"])["format"] == "int8_convrot"


@pytest.mark.parametrize("format", [None, "fp8_e4m3fn", "int8", "nvfp4", "w4a8"])
def test_loras_and_a_format_start_from_the_ggufs_own_values(tmp_path, format):
    exact = gguf_samples.write(path := tmp_path / "a.gguf", LAYERS, "Q8_0")
    lora = samples.random_lora({NAME: (128, 512)}, ["blocks.1.up"], 4, 0)
    found = dict(Recipe(path, [lora], format).stream())
    answers.assert_same(found, dict(Recipe(exact, [lora], format or "int8_convrot").stream()))
    merged = answers.merged(exact, (lora, 1.0))[NAME]
    assert answers.surviving_share(kitchen.decoded(found)[NAME], exact[NAME], merged) == pytest.approx(1, abs=0.05)


def test_layers_that_are_excluded_or_over_the_error_limit_come_out_in_16_bits(tmp_path):
    exact = gguf_samples.write(path := tmp_path / "a.gguf", LAYERS, "Q4_0")
    found = dict(Recipe(path, quantize_exclude="blocks.1.").stream())
    assert torch.equal(found[NAME], exact[NAME].bfloat16())
    assert found["blocks.2.up.weight"].dtype == torch.int8
    baked = bake(Recipe(path, max_error=0.1), tmp_path / "out.safetensors")
    answers.assert_same(files.read(baked.files[0]), {name: tensor.bfloat16() for name, tensor in exact.items()})
    assert "no effect" not in baked.report


def test_load_into_gives_a_module_that_runs_quantized_or_wide(tmp_path):
    exact = gguf_samples.write(path := tmp_path / "toy.gguf", toy.weights(width=64), "Q8_0", "sd.cpp")
    load_into(wide := toy.empty(width=64), Recipe(path, dtype=torch.float32))
    answers.assert_same(wide.state_dict(), exact)
    assert "to int8_convrot" in load_into(small := toy.empty(width=64), path)
    assert small.blocks[0].up.weight.dtype == torch.int8
    assert answers.error(small(toy.inputs().bfloat16()), wide(toy.inputs())) < 0.03


def diffusers_shapes(name):
    """A small model's tensors in diffusers' names."""
    if name in diffusers_models.ARCHITECTURES:
        return {key: tuple(t.shape) for key, t in diffusers_models.empty(name).state_dict().items()}
    parts = todays_models.empty(name).state_dict()
    return {key.removeprefix("transformer."): tuple(t.shape) for key, t in parts.items()}


MODELS = [name for name in (*diffusers_models.ARCHITECTURES, *todays_models.PIPELINES) if name != "sd3"]


@pytest.mark.parametrize("name", MODELS)
def test_diffusers_shapes_come_back_from_ggmls(name):
    shapes = diffusers_shapes(name)
    assert detect(shapes) in FAMILIES
    assert unfolded({key: gguf_samples.shape_in_sd_cpp(shape) for key, shape in shapes.items()}) == shapes
    assert unfolded(shapes) == shapes


@pytest.mark.slow
@pytest.mark.parametrize("name", ["animate", "anima"])
def test_the_larger_families_come_out_of_comfyuis_names_as_they_went_in(tmp_path, name):
    weights = dict(
        Recipe(todays_models.save(todays_models.build(name), tmp_path / name, "2GB"), layout="comfy").stream()
    )
    exact = gguf_samples.write(path := tmp_path / "a.gguf", weights, "Q8_0", "sd.cpp")
    answers.assert_same(dict(Recipe(path, dtype=torch.float32).stream()), exact)


@pytest.mark.parametrize("name", ["framepack", "qwenimage21", "flux3"])
@pytest.mark.parametrize("convention", ["city96", "sd.cpp"])
@pytest.mark.each_value
def test_the_families_that_this_comfyui_lacks_load_into_diffusers(tmp_path, name, convention):
    def empty():
        return diffusers_models.empty(name) if name == "framepack" else todays_models.empty(name)["transformer"]

    weights = dict(Recipe(samples.random_weights(diffusers_shapes(name)), layout="comfy").stream())
    exact = gguf_samples.write(path := tmp_path / "a.gguf", weights, "Q8_0", convention)
    load_into(found := empty(), Recipe(path, dtype=torch.float32))
    load_into(expected := empty(), exact)
    answers.assert_same(found.state_dict(), expected.state_dict())
