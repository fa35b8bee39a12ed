"""A LoRA reaches the latent, and no other model."""

import pytest
import samples
import torch

from support import answers, encoders, gpu, host, kitchen, quantized
from support.matrix import cases


@pytest.mark.parametrize("family", cases("h3", full=["wan-256", "ltx2"]))
def test_a_whole_lora_on_int8_convrot_is_as_right_as_with_stock(family):
    """Over three LoRAs, since a merge is rounded stochastically."""
    name, exact = gpu.model_file(family, "int8_convrot"), gpu.stored(family, "int8_convrot")[1]
    model, stock, errors = host.load(name), host.unet(name), []
    plain, stock_plain, expected_plain = gpu.sample(model), gpu.sample(stock), gpu.merged_latent(exact, family)
    for file, tensors in (gpu.lora(family, seed=seed) for seed in (1, 2, 3)):
        routes = [(host.stack(model, (file, 1.0), mode=mode), plain) for mode in ("auto", "runtime")]
        routes.append((host.stock_lora(stock, file, 1.0), stock_plain))
        expected = gpu.merged_latent(exact, family, (tensors, 1.0))
        errors.append([gpu.effect_error(gpu.sample(own), before, expected, expected_plain) for own, before in routes])
    merged, sidecars, theirs = torch.tensor(errors).mean(0)
    assert max(merged, sidecars) < min(0.2, 1.05 * theirs)


@pytest.mark.vram("dynamic", "classic")
@pytest.mark.parametrize("variant", [name for name in kitchen.VARIANTS if name.startswith("int8")])
def test_a_merge_keeps_the_rotation_that_an_int8_layer_has(variant):
    names = [f"{module}.weight" for module in quantized.main_linears(gpu.weights())]
    tensors = kitchen.encoded(gpu.weights(), variant, names)
    assert gpu.lora_effect(host.load(gpu.put(tensors)), kitchen.decoded(tensors), "wan-256", gpu.lora()) < 0.1


def test_patching_a_clone_leaves_no_lora_in_the_model_that_it_came_from():
    model, first, second = host.load(gpu.model_file(format="int8_convrot")), gpu.lora()[0], gpu.lora(seed=2)[0]
    plain, patched = gpu.sample(model), host.stack(model, (first, 1.0), mode="runtime")
    expected = gpu.sample(patched)
    later = [host.stock_lora(patched, second, 1.0), host.stack(patched, (second, 1.0), mode="merge")]
    assert torch.equal(gpu.sample(model), plain)
    assert not any(torch.equal(gpu.sample(own), expected) for own in later)
    assert torch.equal(gpu.sample(patched), expected)


@pytest.mark.vram("dynamic")
def test_a_model_merge_scales_sidecars_with_their_weights():
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    name, lora = gpu.model_file(), gpu.lora()[0]
    model, other = host.load(name), host.unet(name)
    with host.as_node():
        merged = ModelMergeSimple().merge(host.stack(model, (lora, 1.0), mode="runtime"), other, 0.25)[0]
    plain, expected = gpu.sample(model), gpu.sample(host.stock_lora(other, lora, 0.25))
    assert gpu.effect_error(gpu.sample(merged), plain, expected, plain) < 0.1


def test_stocks_bypass_lora_works_after_sidecars():
    model, first, second = host.load(gpu.model_file(format="fp8")), gpu.lora(), gpu.lora(seed=2, part="attn")
    patched, plain = host.stack(model, (first[0], 1.0)), gpu.sample(model)
    expected, both = gpu.sample(patched), gpu.sample(host.stack(patched, (second[0], 1.0)))
    bypassed = host.comfy.sd.load_bypass_lora_for_models(patched, None, second[1], 1.0, 0.0)[0]
    for _ in range(2):
        assert gpu.effect_error(gpu.sample(bypassed), expected, both, expected) < 0.05
    assert torch.equal(gpu.sample(patched), expected)
    assert torch.equal(gpu.sample(model), plain)


@pytest.mark.vram("dynamic")
def test_sidecars_are_saved_from_the_hosts_plain_clone(models):
    from safetensors.torch import load_file

    model, lora = host.load(gpu.model_file(format="fp8")), gpu.lora()
    with torch.inference_mode():
        table = host.put("loras", "table.safetensors", {"diffusion_model.blocks.0.diff_m": torch.ones(1, 6, 256)})
        plain_clone = host.stack(model, (lora[0], 1.0), (table, 1.0)).clone(disable_dynamic=True)
        host.comfy.sd.save_checkpoint(str(models / "saved.safetensors"), plain_clone)
    found = answers.dequantized({k.split(".", 2)[2]: t for k, t in load_file(models / "saved.safetensors").items()})
    exact, name = gpu.stored("wan-256", "fp8")[1], "blocks.1.ffn.2.weight"
    expected = answers.merged(exact, (lora[1], 1.0))
    assert answers.surviving_share(found[name], exact[name], expected[name]) == pytest.approx(1, abs=0.05)
    assert answers.error(found["blocks.0.modulation"], exact["blocks.0.modulation"] + 1) < 0.01


def test_a_text_encoders_sidecars_have_their_effect_and_leave_with_it():
    path = host.folder("text_encoders") / encoders.small_qwen_file()
    clip, module = host.call("OptimizeTextEncoder", encoders.small_qwen(path))[0], "model.layers.0.mlp.down_proj"
    lora = samples.random_lora({f"{module}.weight": (1024, 512)}, [module], 4, 0, None, 0.6)
    stem = "text_encoders.qwen3_06b.transformer"
    name = host.put("loras", "clip.safetensors", {key.replace("diffusion_model", stem): t for key, t in lora.items()})
    model, exact = host.load(gpu.model_file()), encoders.small_qwen(path)
    patched, plain = host.call("ApplyLoraStack", model, clip, host.rows((name, 1.0)))[1], encoders.encoded(clip)
    with host.as_node():
        theirs = host.nodes.LoraLoader().load_lora(None, exact, name, 0.0, 1.0)[1]
    assert gpu.effect_error(encoders.encoded(patched), plain, encoders.encoded(theirs), encoders.encoded(exact)) < 0.2
    assert torch.equal(encoders.encoded(clip), plain)
