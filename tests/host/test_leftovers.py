"""What a file holds beside its model is used, named or refused, and a refusal gives a remedy that can work."""

import json

import diffusers
import pytest
import samples
import torch
from safetensors import safe_open

from support import answers, diffusers_models, files, host, served
from weightlift import Recipe, bake


@pytest.fixture
def wan():
    return served.sample_files("wan")[0]


def refusal_of(name):
    with answers.refused(name.removesuffix(".safetensors")) as refusal:
        host.load(name)
    assert "ownload" not in str(refusal.value)
    return str(refusal.value)


@pytest.mark.parametrize("extra", ["blocks.1.audio_attn.q.weight", "task_bias.weight", "blocks.0.ffn.0.lora_A.weight"])
def test_a_weight_that_the_model_would_run_without_is_refused_until_it_is_excluded(wan, extra):
    name = host.put("diffusion_models", "relative.safetensors", wan | {extra: torch.ones(4, 128)})
    message = refusal_of(name)
    assert extra in message
    assert "exclude_keys" in message
    assert ("update ComfyUI" in message) == ("lora" not in extra)
    answers.assert_same(host.weights_of(host.load(name, exclude_keys=extra)), wan)


def test_a_relative_in_diffusers_layout_is_not_built_as_the_older_model():
    theirs = diffusers_models.build("flux").state_dict() | {"ip_embedder.proj.weight": torch.ones(128, 16)}
    message = refusal_of(host.put("diffusion_models", "relative.safetensors", theirs))
    assert "ip_embedder.proj.weight" in message
    assert "update ComfyUI" not in message


def test_what_has_no_effect_is_named_in_the_report(wan):
    inner = wan | {"repa_projectors.0.weight": torch.ones(8, 128), "model_type.Wan": torch.ones(1)}
    full = {f"model.diffusion_model.{name}": t for name, t in inner.items()} | {"vocoder.conv.weight": torch.ones(9, 9)}
    report = host.call("LoadShardedCheckpoint", host.put("checkpoints", "full.safetensors", full))[3]
    assert [name for name in ("repa_projectors.0.weight", "model_type.Wan", "vocoder") if name not in report] == []


@pytest.mark.parametrize(
    "kind",
    ["SanaTransformer2DModel", "Lumina2Transformer2DModel", "MochiTransformer3DModel", "CosmosTransformer3DModel"],
)
def test_a_whole_diffusers_folder_without_a_table_is_refused_as_that(models, kind):
    with torch.device("meta"):
        model = getattr(diffusers, kind)(num_layers=1)
    folder = models / "diffusers" / "other" / "transformer"
    files.write_hollow(folder / "model.safetensors", {name: t.shape for name, t in model.state_dict().items()})
    model.save_config(folder)
    (folder.parent / "model_index.json").write_text(json.dumps({"_class_name": f"{kind[:6]}Pipeline"}))
    message = refusal_of("other")
    assert f"diffusers' layout ({kind})" in message
    assert "pdate" not in message


@pytest.mark.parametrize(
    ("name", "cause"),
    [("controlnet_blocks.0.weight", "is a ControlNet"), ("body.0.rdb1.conv1.weight", "is not a diffusion model")],
)
def test_a_file_of_another_kind_is_not_told_to_update(name, cause):
    message = refusal_of(host.put("diffusion_models", "other.safetensors", {name: torch.ones(8, 8)}))
    assert cause in message
    assert "pdate" not in message


def small_sdxl(folder, scheduler):
    with torch.device("meta"):  # Segmind Vega, the smallest that ComfyUI knows
        unet = diffusers.UNet2DConditionModel(
            down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
            up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
            mid_block_type="UNetMidBlock2D",
            block_out_channels=[320, 640, 1280],
            transformer_layers_per_block=[1, 1, 2],
            attention_head_dim=[5, 10, 20],
            cross_attention_dim=2048,
            use_linear_projection=True,
            addition_embed_type="text_time",
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
        )
    files.write_hollow(folder / "unet" / "model.safetensors", {name: t.shape for name, t in unet.state_dict().items()})
    scheduler.save_pretrained(folder / "scheduler")
    (folder / "model_index.json").write_text("{}")


def test_a_schedulers_settings_reach_the_sampler_and_a_saved_file(models):
    scheduler = diffusers.EulerDiscreteScheduler(
        1000, 0.00085, 0.012, "scaled_linear", prediction_type="v_prediction", rescale_betas_zero_snr=True
    )
    small_sdxl(models / "diffusers" / "xl", scheduler)
    model = host.load("xl")
    host.call("SaveCheckpoint", model, "saved")
    (models / "output" / "saved_00001_.safetensors").rename(models / "diffusion_models" / "saved.safetensors")
    bake(Recipe(models / "diffusers" / "xl", format="fp8_e4m3fn"), models / "diffusion_models" / "baked.safetensors")
    with answers.refused("v-prediction", "diffusers' names"):
        bake(Recipe(models / "diffusers" / "xl", layout="diffusers"), models / "other.safetensors")
    bake(models / "diffusers" / "xl", models / "diffusion_models" / "set", max_shard_size="1GB")
    baked = [host.load(name) for name in ("baked.safetensors", "set")]
    for loaded in (model, host.unet("saved.safetensors", "fp8_e4m3fn"), host.unet("baked.safetensors"), *baked):
        sampling = loaded.get_model_object("model_sampling")
        assert isinstance(sampling, host.comfy.model_sampling.V_PREDICTION)
        assert answers.error(sampling.sigmas[:990], scheduler.sigmas[:-1].flip(0)[:990]) < 1e-3


@pytest.mark.parametrize("prefix", ["ema_model", "generator_ema", "discriminator"])
def test_a_trainers_other_networks_are_named_and_not_refused(wan, prefix):
    name = host.put("diffusion_models", "wan.safetensors", wan | {f"{prefix}.{n}": t + 1 for n, t in wan.items()})
    assert f"does not use: {prefix}." in host.call("LoadShardedCheckpoint", name)[-1]


def test_save_keeps_the_sources_header(models, wan):
    header = {"config": json.dumps({"vae": {"scale": 3}, "transformer": {"eps": 0.01}}), "license": "Apache-2.0"}
    name = host.put("diffusion_models", "wan.safetensors", wan, header)
    for number, model in enumerate((host.load(name), host.fp8(host.unet(name))), 1):
        host.call("SaveCheckpoint", model, "saved")
        with safe_open(models / "output" / f"saved_{number:05}_.safetensors", "pt") as file:
            config = json.loads(file.metadata()["config"])
            assert (config["vae"], config["transformer"]["eps"], file.metadata()["license"]) == (
                {"scale": 3},
                0.01,
                "Apache-2.0",
            )


@pytest.mark.parametrize("loader", [host.load, host.unet])
def test_the_stack_warns_of_the_other_expert_and_of_a_lora_that_the_model_holds(models, wan, loader):
    shapes = {name: tuple(tensor.shape) for name, tensor in wan.items()}
    lora = host.put(
        "loras", "style_high_noise.safetensors", samples.random_lora(shapes, samples.block_linears(shapes), 4, 0)
    )
    model = loader(host.put("diffusion_models", "wan_low_noise.safetensors", wan))
    patched, _, report, _ = host.call("ApplyLoraStack", model, loras=host.rows((lora, 1.0)))
    assert "made for the high_noise expert, and this model is the low_noise one" in report
    assert "merged in" not in report
    host.call("SaveCheckpoint", patched, "saved")
    (models / "output" / "saved_00001_.safetensors").rename(models / "diffusion_models" / "saved.safetensors")
    report = host.call("ApplyLoraStack", host.fp8(loader("saved.safetensors")), loras=host.rows((lora, 1.0)))[2]
    assert "saved with it merged in" in report
    assert "low_noise one" in report
