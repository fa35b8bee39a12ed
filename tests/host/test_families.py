"""Each table, proved by running diffusers' model and ComfyUI's on the same weights and input."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from support import answers, diffusers_models, host
from weightlift import Recipe, bake, load_into

TOLERANCE = 2e-4
RUNNABLE = [name for name in diffusers_models.ARCHITECTURES if name != "framepack"]
SMALL = [name for name in RUNNABLE if name not in ("qwenimage", "zimage")]


def with_peft_lora(model, folder, **config):
    """Train nothing, but save a PEFT LoRA on every linear layer and merge it by PEFT's own arithmetic."""
    torch.manual_seed(0)
    linears = [name for name, layer in model.named_modules() if type(layer) is torch.nn.Linear]
    wrapped = get_peft_model(
        model, LoraConfig(r=4, lora_alpha=2, target_modules=linears, init_lora_weights=False, **config)
    )
    wrapped.save_pretrained(folder)
    return wrapped.merge_and_unload()


@pytest.mark.parametrize("name", RUNNABLE)
def test_diffusers_folder_and_peft_lora_give_diffusers_output(models, name, narrow, monkeypatch):
    kind, config = diffusers_models.ARCHITECTURES[name]
    monkeypatch.setitem(diffusers_models.ARCHITECTURES, name, (kind, config | narrow))
    theirs = diffusers_models.build(name)
    theirs.save_pretrained(models / "diffusers" / name, max_shard_size="500MB" if name not in SMALL else "300KB")
    before = sorted(models.rglob("*"))
    model = host.load(name)
    plain, found = diffusers_models.run_both(name, theirs, host.loaded(model))
    assert answers.error(found, plain) < TOLERANCE
    assert sorted(models.rglob("*")) == before

    theirs = with_peft_lora(theirs, models / "loras" / "peft")
    patched, _, report, _ = host.call(
        "ApplyLoraStack", model, loras=host.rows(("peft/adapter_model.safetensors", 1.0)), on_unmatched="error"
    )
    expected, found = diffusers_models.run_both(name, theirs, host.loaded(patched))
    assert answers.error(found, expected) < TOLERANCE
    assert answers.error(plain, expected) > 100 * TOLERANCE
    assert "rank 4, PEFT" in report


@pytest.mark.parametrize("name", [name for name in SMALL if name != "sd3"])
def test_baked_file_runs_in_stock_and_converts_back(models, name):
    theirs = diffusers_models.build(name)
    theirs.save_pretrained(models / "source")
    out = models / "diffusion_models" / "baked.safetensors"
    bake(models / "source", out)
    with torch.inference_mode():
        stock = host.nodes.UNETLoader().load_unet(out.name, "default")[0]
    expected, found = diffusers_models.run_both(name, theirs, host.loaded(stock))
    assert answers.error(found, expected) < TOLERANCE
    assert load_file(out).keys() == stock.model.diffusion_model.state_dict().keys()

    again = diffusers_models.empty(name)
    load_into(again, out)
    answers.assert_same(again.state_dict(), theirs.state_dict())

    host.call("SaveCheckpoint", stock, "again")
    with torch.inference_mode():
        resaved = host.comfy.sd.load_diffusion_model(str(models / "output" / "again_00001_.safetensors"))
    assert torch.equal(diffusers_models.run_both(name, theirs, host.loaded(resaved))[1], found)


def test_hunyuanvideo_original_names_are_the_ones_that_stock_reads(models):
    theirs = diffusers_models.build("hunyuanvideo")
    original = dict(Recipe(theirs.state_dict(), layout="original").stream())
    assert {"double_blocks.0.img_attn_qkv.weight", "single_blocks.1.q_norm.weight"} <= original.keys()
    torch.save({"module": original, "iteration": 7}, models / "diffusion_models" / "mp_rank_00_model_states.pt")
    ours = host.load("mp_rank_00_model_states.pt")
    for model in (host.stock(original), ours):
        expected, found = diffusers_models.run_both("hunyuanvideo", theirs, host.loaded(model))
        assert answers.error(found, expected) < TOLERANCE


def test_framepack_is_refused_plainly(models):
    diffusers_models.build("framepack").save_pretrained(models / "diffusers" / "framepack")
    with answers.refused("framepack/", "is a FramePack model", "ComfyUI has no FramePack model", "weightlift bake"):
        host.load("framepack")


def test_sd3_with_a_part_of_a_fused_weight_missing(models):
    tensors = diffusers_models.build("sd3").state_dict()
    del tensors["transformer_blocks.1.attn.to_k.weight"]
    with answers.refused("sd3.safetensors", "transformer_blocks.1.attn.to_k.weight"):
        host.load(host.put("diffusion_models", "sd3.safetensors", tensors))
