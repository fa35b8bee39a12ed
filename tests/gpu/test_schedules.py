"""LoRAs that follow the steps, on a GPU."""

import pytest
import torch

from support import gpu, host, schedules

SCHEDULE = (0.0, 1.0, "out")


def lora_with_a_bias():
    tensors = gpu.lora(size=0.6)[1] | {"diffusion_model.blocks.0.ffn.2.diff_b": torch.linspace(-1, 1, 256)}
    return host.put("loras", "timed.safetensors", tensors), tensors


@pytest.mark.parametrize("format", ["bf16", "int8_convrot"])
def test_a_lora_follows_the_steps_resident_or_offloaded(format):
    (name, lora), exact = lora_with_a_bias(), gpu.stored("wan-256", format)[1]
    model = host.load(gpu.model_file(format=format))
    expected, before = (schedules.expected(exact, lora, levels) for levels in (schedules.LEVELS[SCHEDULE], [0]))
    patched = host.stack(model, schedules.row(name, SCHEDULE))
    for route in (patched, host.offload(patched)):
        assert gpu.effect_error(schedules.chained(route), schedules.chained(model), expected, before) < 0.1


@pytest.mark.counted
@pytest.mark.parametrize("offloaded", [False, True])
def test_a_step_uploads_no_more_than_with_a_constant_lora_and_waits_once_more(offloaded):
    name, model = gpu.lora()[0], host.load(gpu.model_file(format="int8_convrot"))
    routes = (host.stack(model, row, mode="runtime") for row in ((name, 1.0), schedules.row(name, SCHEDULE)))
    constant, timed = (gpu.step_counts(host.offload(route) if offloaded else route) for route in routes)
    assert timed.of("wait") <= constant.of("wait") + 1
    assert timed.of("up") <= constant.of("up")


@pytest.mark.parametrize("route", ["resident", "on a small card", "streamed"])
@pytest.mark.parametrize("timed", [False, True])
def test_a_small_norm_that_is_read_without_a_call_gets_its_lora(route, timed, monkeypatch):
    """H3 reads its q_norm's weight. Where the host offloads that layer, stock's LoRA is lost."""
    key, change = "blocks.0.attn.q_norm", torch.linspace(-4, 4, 128)
    name = host.put("loras", "norm.safetensors", {f"diffusion_model.{key}.diff": change})
    weights, levels = gpu.weights("h3"), schedules.LEVELS[SCHEDULE] if timed else [1]
    files = [
        gpu.put(weights | {f"{key}.weight": weights[f"{key}.weight"] + (level * change).bfloat16()}, "h3")
        for level in levels
    ]
    model = host.load(gpu.model_file("h3"))
    expected, plain = schedules.chained(*map(host.unet, files)), schedules.chained(model)
    patched = host.stack(model, schedules.row(name, SCHEDULE) if timed else (name, 1.0))
    if route == "on a small card":
        gpu.management.unload_all_models()
        monkeypatch.setattr(gpu.management, "vram_state", gpu.management.VRAMState.NO_VRAM)
    found = schedules.chained(host.offload(patched, 0) if route == "streamed" else patched)
    assert gpu.effect_error(found, plain, expected, plain) < 0.2
    assert torch.equal(schedules.chained(model), plain)


@pytest.mark.parametrize("timed", [False, True])
def test_so_does_an_embedding_that_dynamic_vram_pages(timed):
    """Wan S2V reads its trainable_cond_mask so. This gives a small Wan one like it, too large to be left unpaged."""

    def latent(table, *rows):
        model = host.load(gpu.model_file())
        ffn = model.model.diffusion_model.blocks[0].ffn
        model.model.diffusion_model.mask = mask = host.comfy.ops.manual_cast.Embedding(64, 256)
        mask.weight = torch.nn.Parameter(table.half(), requires_grad=False)
        model = gpu.patched(model, blocks__0__ffn__forward=lambda x: type(ffn).forward(ffn, x + mask.weight[1].to(x)))
        return gpu.sample(host.stack(model, *rows))

    change = torch.linspace(-2, 2, 256).expand(64, 256).contiguous()
    name = host.put("loras", "mask.safetensors", {"diffusion_model.mask.diff": change})
    found = latent(0 * change, schedules.row(name, SCHEDULE) if timed else (name, 1.0))
    assert gpu.effect_error(found, plain := latent(0 * change), latent(change), plain) < 0.05
