"""Text encoders and VAEs: alone, in full checkpoints, in diffusers pipelines and from the Hub."""

import copy
import inspect
import os
import shutil
from unittest import mock

import diffusers
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from support import answers, diffusers_models, disk, files, host, served
from support.hub import serving

CLIP_L = transformers.CLIPTextConfig(
    hidden_size=768, intermediate_size=3072, num_attention_heads=12, projection_dim=768
)


def hollow(folder, build):
    """A full-size text encoder of zeros, under the names that transformers gives it."""
    with torch.device("meta"):
        model = build()
    tied = "encoder.embed_tokens.weight"
    files.write_hollow(folder / "model.safetensors", {n: t.shape for n, t in model.state_dict().items() if n != tied})


def t5_xxl(kind=transformers.T5EncoderModel, **config):
    return kind(
        kind.config_class(
            d_model=4096, d_ff=10240, num_layers=24, num_heads=64, feed_forward_proj="gated-gelu", **config
        )
    )


@pytest.fixture(scope="module")
def clip_l(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = transformers.CLIPTextModel(CLIP_L).half().eval(), tmp_path_factory.mktemp("clip")
    model.save_pretrained(folder, max_shard_size="100MB")
    yield model.float(), folder
    shutil.rmtree(folder)


@torch.inference_mode()
def encoded(clip):
    tokens = clip.tokenize("a red fox")
    return [[token for token, _ in next(iter(tokens.values()))[0]]], clip.encode_from_tokens(tokens)


def test_sharded_t5_equals_the_single_file_through_stock(models):
    theirs = transformers.T5EncoderModel(transformers.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12))
    theirs.save_pretrained(models / "text_encoders" / "t5", max_shard_size="150MB")
    clip, report = host.call("LoadShardedTextEncoder", "t5", "stable_audio")
    assert "t5: 3 files" in report or "t5: 4 files" in report
    single = host.put("text_encoders", "single.safetensors", theirs.state_dict())
    with torch.inference_mode():
        stock = host.nodes.CLIPLoader().load_clip(single, "stable_audio")[0]
    assert answers.error(encoded(clip)[1], encoded(stock)[1]) < 1e-6
    with answers.refused("short.safetensors", "encoder.block.7.layer.0.SelfAttention.v.weight", "missing"):
        short = {name: t for name, t in theirs.state_dict().items() if "block.7.layer.0.SelfAttention.v" not in name}
        host.call("LoadShardedTextEncoder", host.put("text_encoders", "short.safetensors", short), "stable_audio")


@pytest.mark.parametrize("prefix", ["lora_te1_", "lora_te_", "text_encoder."])
def test_text_encoder_loras_merge_as_peft_does(models, clip_l, prefix):
    theirs, folder = clip_l
    shutil.copytree(folder, models / "text_encoders" / "clip", copy_function=os.link)
    clip = host.call("LoadShardedTextEncoder", "clip")[0]
    wrapped = get_peft_model(
        copy.deepcopy(theirs), LoraConfig(r=4, lora_alpha=2, target_modules=["q_proj", "fc2"], init_lora_weights=False)
    )
    weights, loras = served.sample_files("flux")
    lora = dict(loras[0][0])
    for name, tensor in wrapped.state_dict().items():
        module, found, half = name.removeprefix("base_model.model.").removeprefix("text_model.").partition(".lora_")
        stem = prefix + ("text_model_" + module.replace(".", "_") if prefix.endswith("_") else module)
        lora |= {f"{stem}.lora_{half[0]}.weight": tensor} if found else {}
    rows = host.rows((host.put("loras", "both.safetensors", lora), 1.0, 0.5))
    _, patched, report, _ = host.call("ApplyLoraStack", host.stock(weights), clip, rows, on_unmatched="error")
    assert "not applied" not in report
    (tokens, plain), found = encoded(clip), encoded(patched)[1]
    assert answers.error(plain, theirs(torch.tensor(tokens)).last_hidden_state.detach()) < 1e-5
    expected = wrapped.merge_and_unload()(torch.tensor(tokens)).last_hidden_state.detach()
    assert answers.error(found, expected) < 2e-3 < 0.02 < answers.error(plain, expected)
    assert "24 text-encoder layers are not applied" in host.call("ApplyLoraStack", host.stock(weights), loras=rows)[2]
    layout = {"lora_te1_": "kohya", "lora_te_": "comfy", "text_encoder.": "diffusers"}[prefix]
    host.call("SaveLora", host.stock(weights), "again", patched, layout=layout)
    (models / "output" / "again_00001_.safetensors").rename(models / "loras" / "again.safetensors")
    with host.as_node():
        again = host.nodes.LoraLoader().load_lora(None, clip, "again.safetensors", 0, 1.0)[1]
    assert answers.error(encoded(again)[1], found) < 2e-3


VAES = {
    "flux": lambda: diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[128, 256, 512, 512],
        layers_per_block=2,
        latent_channels=16,
        use_quant_conv=False,
        use_post_quant_conv=False,
    ),
    "wan": lambda: diffusers.AutoencoderKLWan(base_dim=8),
    "wan2.2-5b": lambda: diffusers.AutoencoderKLWan(
        base_dim=160, decoder_base_dim=256, z_dim=48, is_residual=True, in_channels=12, out_channels=12, patch_size=2
    ),
    "hunyuanvideo": diffusers.AutoencoderKLHunyuanVideo,
}


@pytest.mark.parametrize("name", VAES)
def test_a_pipelines_vae_gives_diffusers_output(models, name):
    folder, theirs = models / "diffusers" / "pipe", VAES[name]().eval()
    diffusers_models.build(name).save_pretrained(folder / "transformer")
    theirs.save_pretrained(folder / "vae")
    (folder / "model_index.json").write_text("{}")
    _, clip, vae, report = host.call("LoadShardedCheckpoint", "pipe")
    assert not clip
    assert vae is not None, report
    pixels = torch.rand(1, 3, *[1] * (name != "flux"), 32, 32) * 2 - 1
    with torch.inference_mode():
        latent = theirs.encode(pixels).latent_dist.mode()
        assert (
            answers.error(vae.first_stage_model.decode(latent).clamp(-1, 1), theirs.decode(latent).sample.clamp(-1, 1))
            < 1e-3
        )
        if name.startswith("wan"):
            assert answers.error(vae.first_stage_model.encode(pixels), latent) < 1e-3


LTX_095 = {
    "block_out_channels": (128, 256, 512, 1024, 2048),
    "down_block_types": ("LTXVideo095DownBlock3D",) * 4,
    "layers_per_block": (4, 6, 6, 2, 2),
    "spatio_temporal_scaling": (True,) * 4,
    "downsample_type": ("spatial", "temporal", "spatiotemporal", "spatiotemporal"),
    "decoder_block_out_channels": (256, 512, 1024),
    "decoder_layers_per_block": (5,) * 4,
    "decoder_spatio_temporal_scaling": (True,) * 3,
    "upsample_residual": (True,) * 3,
    "upsample_factor": (2,) * 3,
    "timestep_conditioning": True,
}


@pytest.mark.parametrize("config", [{}, LTX_095], ids=["0.9.0", "0.9.5"])
def test_ltx_vae_names_are_whole_and_undo_diffusers_own_conversion(models, config):
    from diffusers.loaders.single_file_utils import convert_ltx_vae_checkpoint_to_diffusers

    from weightlift.loaders.families.companions import vae_names

    with torch.device("meta"):
        theirs = diffusers.AutoencoderKLLTXVideo(**config).state_dict()
    back = convert_ltx_vae_checkpoint_to_diffusers(
        {f"vae.{ours}": theirs[name] for name, ours in vae_names(theirs).items()}
    )
    assert all(back[name] is tensor for name, tensor in theirs.items())
    folder, shapes = models / "diffusers" / "pipe", {name: tensor.shape for name, tensor in theirs.items()}
    diffusers_models.build("ltxvideo").save_pretrained(folder / "transformer")
    files.write_hollow(folder / "vae" / "diffusion_pytorch_model.safetensors", shapes, dict.fromkeys(shapes, "F32"))
    (folder / "model_index.json").write_text("{}")
    assert "VAE: loaded" in host.call("LoadShardedCheckpoint", "pipe")[3]
    del shapes["latents_std"]
    files.write_hollow(folder / "vae" / "diffusion_pytorch_model.safetensors", shapes, dict.fromkeys(shapes, "F32"))
    with answers.refused("pipe/vae", "std-of-means"):
        host.load("pipe")


def test_flux_pipeline_and_full_checkpoint_give_model_clip_and_vae(models, clip_l):
    folder = models / "diffusers" / "flux"
    diffusers_models.build("flux").save_pretrained(folder / "transformer")
    VAES["flux"]().save_pretrained(folder / "vae")
    shutil.copytree(clip_l[1], folder / "text_encoder")
    hollow(folder / "text_encoder_2", t5_xxl)
    (folder / "model_index.json").write_text("{}")
    _, clip, vae, report = host.call("LoadShardedCheckpoint", "flux")
    assert "CLIP: loaded, 9." in report
    assert not host.call("LoadShardedCheckpoint", "flux", exclude_keys="text_encoder")[1]

    sd3 = host.stock(diffusers_models.build("sd3").state_dict())
    parts = {
        "model.diffusion_model.": host.weights_of(sd3),
        "first_stage_model.": vae.get_sd(),
        "text_encoders.clip_l.": clip.cond_stage_model.clip_l.state_dict(),
    }
    full = {prefix + name: tensor for prefix, tensors in parts.items() for name, tensor in tensors.items()}
    ours = host.call("LoadShardedCheckpoint", host.put("checkpoints", "full.safetensors", full))
    with torch.inference_mode():
        stock = host.nodes.CheckpointLoaderSimple().load_checkpoint("full.safetensors")
    assert answers.alike(host.sample(ours[0]), host.sample(stock[0]))
    answers.assert_same(
        ours[1].get_sd(), stock[1].get_sd() | {k: t for k, t in ours[1].get_sd().items() if "projection" in k}
    )
    answers.assert_same(ours[2].get_sd(), stock[2].get_sd())
    del full["first_stage_model.decoder.mid.block_1.conv1.weight"]
    with answers.refused("short.safetensors", "decoder.mid.block_1.conv1.weight"):
        host.load(host.put("checkpoints", "short.safetensors", full))

    node = host.extension.LoadShardedCheckpoint
    before = node.fingerprint_inputs(checkpoint="flux")
    disk.needs_to_change_a_mapped_file()
    files.cut(folder / "text_encoder_2" / "model.safetensors", 5)
    assert node.fingerprint_inputs(checkpoint="flux") != before
    with answers.refused("flux/text_encoder_2", "cut short by 5 bytes"):
        host.load("flux")


QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "num_attention_heads": 28}
QWEN_7B |= {"num_key_value_heads": 4}
QWEN_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
QWEN_4B = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_key_value_heads": 8}
ENCODERS = {
    "wan": {"text_encoder": lambda: t5_xxl(transformers.UMT5EncoderModel, vocab_size=256384)},
    "ltxvideo": {"text_encoder": t5_xxl},
    "hunyuanvideo": {
        "text_encoder": lambda: transformers.LlamaModel(
            transformers.LlamaConfig(vocab_size=128320, intermediate_size=14336, num_key_value_heads=8)
        ),
        "text_encoder_2": lambda: transformers.CLIPTextModel(CLIP_L),
    },
    "qwenimage": {
        "text_encoder": lambda: transformers.Qwen2_5_VLForConditionalGeneration(
            transformers.Qwen2_5_VLConfig(text_config=QWEN_7B, vision_config=QWEN_VISION)
        )
    },
    "zimage": {"text_encoder": lambda: transformers.Qwen3Model(transformers.Qwen3Config(**QWEN_4B))},
}


CLIP_FC1 = "clip_l.transformer.text_model.encoder.layers.1.mlp.fc1.weight"
LLAMA_UP = "llama.transformer.model.layers.1.mlp.up_proj.weight"
ONE_TRAINER = {
    "hunyuanvideo": {
        "lora_te2_text_model_encoder_layers_1_mlp_fc1": CLIP_FC1,
        "clip_l.text_model.encoder.layers.1.mlp.fc1": CLIP_FC1,
        "lora_te1_layers_1_mlp_up_proj": LLAMA_UP,
        "llama.layers.1.mlp.up_proj": LLAMA_UP,
    },
    "ltxvideo": {
        "t5.encoder.block.1.layer.0.SelfAttention.q": "t5xxl.transformer.encoder.block.1.layer.0.SelfAttention.q.weight"
    },
}


@pytest.mark.parametrize("name", ENCODERS)
def test_full_size_encoders_in_transformers_names_are_whole_and_not_copied(models, flan_t5, name):
    from weightlift.loaders.common.memory import private_memory
    from weightlift.nodes import folders

    folder = models / "diffusers" / "pipe"
    for part in ("transformer", "transformer_2"):
        hollow(folder / part, lambda: diffusers_models.empty(name))
        diffusers_models.empty(name).save_config(folder / part)
    for part, build in ENCODERS[name].items():
        hollow(folder / part, build)
    (folder / "tokenizer").mkdir()
    shutil.copy(flan_t5 / "tokenizer.json", folder / "tokenizer")
    (folder / "model_index.json").write_text("{}")
    assert [entry.split("/")[1] for entry in folders.list_models()] == ["transformer", "transformer_2"]
    assert [entry.split("/")[1] for entry in folders.list_encoders()] == list(ENCODERS[name])
    # As HiDream's Llama leaves the host's default options.
    shared = inspect.signature(host.comfy.sd.load_text_encoder_state_dicts).parameters["model_options"].default
    before = private_memory()
    with mock.patch.dict(shared, vocab_size=128256):
        model, clip, _, report = host.call("LoadShardedCheckpoint", folders.list_models()[1])
    assert clip is not None, report
    assert clip.tokenize("a red fox")
    assert private_memory() - before < 0.1 * clip.patcher.model_size()
    for stem, key in ONE_TRAINER.get(name, {}).items():
        rows, columns = clip.patcher.model.get_parameter(key).shape
        lora = {f"{stem}.lora_down.weight": torch.ones(1, columns), f"{stem}.lora_up.weight": torch.ones(rows, 1)}
        assert list(
            host.call("ApplyLoraStack", model, clip, host.rows((host.put("loras", "x.sft", lora), 1)))[
                1
            ].patcher.patches
        ) == [key]


def test_an_encoder_that_the_host_does_not_know_gives_none_and_says_so(models):
    folder = models / "diffusers" / "pipe"
    diffusers_models.build("ltxvideo").save_pretrained(folder / "transformer")
    transformers.T5EncoderModel(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9)).save_pretrained(
        folder / "text_encoder"
    )
    (folder / "model_index.json").write_text("{}")
    _, clip, _, report = host.call("LoadShardedCheckpoint", "pipe")
    assert not clip
    assert "CLIP: none. pipe/text_encoder" in report


def test_hub_node(tmp_path, monkeypatch):
    folder, theirs = tmp_path / "site" / "owner" / "wan", diffusers_models.build("wan")
    theirs.save_pretrained(folder / "transformer", max_shard_size="300KB")
    VAES["wan"]().save_pretrained(folder / "vae")
    (folder / "model_index.json").write_text("{}")
    with serving(tmp_path, monkeypatch) as site:
        model, _, vae, report = host.call("LoadHubCheckpoint", "owner/wan", "transformer")
        assert (bool(vae), [name for name in site.sent if not name.startswith("transformer/")]) == (False, [])
        assert report.startswith("owner/wan/transformer: Wan, diffusers layout")
        assert answers.error(*diffusers_models.run_both("wan", theirs, host.loaded(model))) < 2e-4
        assert host.call("LoadHubCheckpoint", "owner/wan")[2] is not None
        with answers.refused("not a Hub id"):
            host.call("LoadHubCheckpoint", str(folder))
