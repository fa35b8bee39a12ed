"""This year's families, proved by running diffusers' pipeline and ComfyUI's model on the same weights and input."""

import pytest
import samples
from safetensors import safe_open

from support import answers, files, host, todays_models
from weightlift import Recipe, bake

TOLERANCE = 3e-4
SMALL = ("h3", "ltx2", "ltx23", "ltx25", "krea2", "flux2", "klein", "animate", "hunyuanvideo15")


@pytest.mark.parametrize("name", [*SMALL, "anima", "chroma"])
def test_a_pipeline_and_a_lora_on_every_layer_give_diffusers_output_in_the_nodes_and_baked(
    models, name, narrow, monkeypatch
):
    kind, config = todays_models.PIPELINES[name]["transformer"]
    monkeypatch.setitem(todays_models.PIPELINES[name], "transformer", (kind, config | narrow))
    theirs = todays_models.build(name)
    folder = todays_models.save(theirs, models / "diffusers" / name, "300KB" if name in SMALL else "500MB")
    if name == "ltx25" and not todays_models.has_ltx_25():
        with answers.refused("ltx25/transformer", "ff.net.0.proj.bias", "update ComfyUI"):
            host.load(name)
        return
    if name == "anima" and not todays_models.has_ltx_25():  # such a host also gives every Anima the published depth
        with answers.refused("anima/transformer", "blocks.1.", "update ComfyUI"):
            host.load(name)
        return
    model = host.load(name)
    plain, found = todays_models.run_both(name, theirs, host.loaded(model))
    assert answers.error(found, plain) < TOLERANCE

    lora = models / "loras" / "peft.safetensors"
    theirs, layers = todays_models.with_peft_lora(theirs, lora)
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows((lora.name, 1.0)), on_unmatched="error")
    expected, found = todays_models.run_both(name, theirs, host.loaded(patched))
    assert answers.error(found, expected) < TOLERANCE < answers.error(plain, expected) / 100
    assert f"{layers}/{layers} layers" in report
    host.comfy.model_management.unload_all_models()
    del model, patched

    bake(Recipe(folder, [lora], strict=True), models / "diffusion_models" / "baked.safetensors")
    _, found = todays_models.run_both(name, theirs, host.loaded(host.unet("baked.safetensors")))
    assert answers.error(found, expected) < TOLERANCE


def stock_weights(name):
    """Stock's state dict for a baked pipeline, and the header that goes with it."""
    with safe_open(host.folder("diffusion_models") / name, "pt") as file:
        header = {key: value for key, value in file.metadata().items() if key == "config"}
    return {key: t.clone() for key, t in host.unet(name).model.diffusion_model.state_dict().items()}, header


@pytest.mark.parametrize("name", [name for name in SMALL if name != "ltx25"])
def test_shards_and_trainers_loras_in_comfyuis_names_give_stocks_output(models, name):
    theirs = todays_models.build(name)
    bake(todays_models.save(theirs, models / "source"), models / "diffusion_models" / "single.safetensors")
    weights, header = stock_weights("single.safetensors")
    samples.write_shards(models / "diffusion_models" / "shards", weights, 3, header)
    shapes = {key: tuple(t.shape) for key, t in weights.items()}
    linears = [
        key.removesuffix(".weight") for key, shape in shapes.items() if key.endswith(".weight") and len(shape) == 2
    ]
    ours, stock = host.load("shards"), host.unet("single.safetensors")
    plain = todays_models.run_both(name, theirs, host.loaded(stock))[1]
    assert answers.error(todays_models.run_both(name, theirs, host.loaded(ours))[1], plain) < 1e-5
    loras = [samples.random_lora(shapes, linears, 4, seed, alpha, 0.3) for seed, alpha in enumerate((None, 2.0))]
    rows = [(host.put("loras", f"{n}.safetensors", lora), 1.0) for n, lora in enumerate(loras)]
    merged = answers.merged(weights, *((lora, 1.0) for lora in loras))
    reference = host.unet(
        host.put("diffusion_models", "merged.safetensors", {k: t.float() for k, t in merged.items()}, header)
    )
    expected = todays_models.run_both(name, theirs, host.loaded(reference))[1]
    found = todays_models.run_both(name, theirs, host.loaded(host.stack(ours, *rows, on_unmatched="error")))[1]
    assert answers.error(found, expected) < TOLERANCE < answers.error(plain, expected) / 100


@pytest.mark.parametrize("name", ["h3", "ltx23", "flux2", "krea2"])
def test_a_baked_folder_and_a_saved_model_keep_the_settings(models, name):
    theirs = todays_models.build(name)
    bake(todays_models.save(theirs, models / "source"), models / "diffusion_models" / "set", max_shard_size="300KB")
    model = host.load("set")
    host.call("SaveCheckpoint", model, "saved")
    (models / "output" / "saved_00001_.safetensors").rename(models / "diffusion_models" / "saved.safetensors")
    for loaded in (model, host.unet("saved.safetensors")):
        expected, found = todays_models.run_both(name, theirs, host.loaded(loaded))
        assert answers.error(found, expected) < TOLERANCE


@pytest.mark.parametrize(("name", "folder"), [("ltx2", "connectors"), ("anima", "text_conditioner")])
def test_the_transformer_alone_is_refused_with_what_it_lacks(models, name, folder):
    shapes = {key: tensor.shape for key, tensor in todays_models.empty(name)["transformer"].state_dict().items()}
    path = files.write_hollow(models / "diffusers" / name / "transformer" / "model.safetensors", shapes)
    for load in (lambda: host.load(name), lambda: bake(path, models / "out.safetensors")):
        with answers.refused(f"{name}/transformer", "only the transformer", f"`{folder}` folder") as refusal:
            load()
        assert "again" not in str(refusal.value)


@pytest.mark.parametrize(("name", "version"), [("qwenimage21", "0.37.0"), ("flux3", "0.42.0")])
def test_a_family_that_this_host_lacks_names_the_version(models, name, version):
    todays_models.save(todays_models.build(name), models / "diffusers" / name)
    if any(kind.__name__.lower() == name for kind in host.comfy.supported_models.models):
        assert type(host.load(name).model.model_config).__name__.lower() == name
        return
    with answers.refused(f"{name}/transformer", "which this ComfyUI does not have", f"Update ComfyUI to {version}"):
        host.load(name)


def test_s2v_and_scail_are_accounted_for_and_take_loras_in_diffusers_names(models):
    for kind, more in (("s2v", {}), ("scail", {"in_dim": 20})):
        weights = samples.random_weights(samples.shapes_of("wan-256", model_type=kind, **more))
        samples.write_shards(models / "diffusion_models" / kind, weights, 3)
        model, _, _, report = host.call("LoadShardedCheckpoint", kind)
        assert "relative" not in report
        pair = samples.random_lora({"x.weight": (256, 256)}, ["x"], 4, 0)
        lora = {key.replace("diffusion_model.x", "transformer.blocks.1.attn1.to_v"): t for key, t in pair.items()}
        down, up = pair.values()
        found = host.weights_of(host.stack(model, (host.put("loras", "l.safetensors", lora), 1.0)))
        changed = "blocks.1.self_attn.v.weight"
        answers.assert_close(found, weights | {changed: weights[changed].double() + up.double() @ down.double()})
