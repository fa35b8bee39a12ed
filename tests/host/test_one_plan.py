"""The nodes, `bake` and `load_into` ask one planner, and get the same plan."""

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, host, served
from weightlift import Recipe, bake, load_into
from weightlift.loaders import plan as planner


@pytest.fixture
def plan_of(monkeypatch):
    """Runs something, and gives what the planner last decided for each weight."""
    plans, notes = [], planner._notes
    monkeypatch.setattr(planner, "_notes", lambda steps, policy: plans.append(steps) or notes(steps, policy))

    def described(patches):
        return [(patch.adapter.kind, patch.adapter.rank, patch.spans, strength) for patch, strength in patches]

    def plan_of(run):
        plans.clear()
        run()
        return {s.name: (s.action, s.codec, s.spec, described(s.patches), described(s.sidecars)) for s in plans[-1]}

    return plan_of


def torch_wan():
    from comfy.ldm.wan.model import WanModel

    return WanModel(**samples.CONFIGS["wan"], operations=torch.nn, device="meta")


def test_the_nodes_bake_and_load_into_get_the_same_plan(models, plan_of):
    weights, loras = served.sample_files("wan", torch.bfloat16)
    rows = [(host.put("loras", f"{n}.safetensors", tensors), strength) for n, (tensors, strength) in enumerate(loras)]
    files = [(models / "loras" / name, strength) for name, strength in rows]
    model = host.load(host.put("diffusion_models", "wan.safetensors", weights))
    recipe = Recipe(models / "diffusion_models" / "wan.safetensors", files, "fp8_e4m3fn", quantize_exclude="ffn.2")

    by_nodes = plan_of(lambda: host.fp8(host.stack(model, *rows), format="fp8_e4m3fn", exclude_keys="ffn.2"))
    assert by_nodes == plan_of(lambda: bake(recipe, models / "diffusion_models" / "fp8.safetensors"))
    assert by_nodes == plan_of(lambda: load_into(torch_wan(), recipe))
    layers = ("head.head", "blocks.0.ffn.2", "blocks.0.ffn.0", "blocks.0.cross_attn.q")
    assert [by_nodes[f"{layer}.weight"][0] for layer in layers] == ["view", "merge", "quantize", "quantize"]
    assert [strength for *_, strength in by_nodes["blocks.0.self_attn.o.weight"][3]] == [1.0, 0.6]

    # On an FP8 model, whatever runs it gets sidecars, and whatever writes it merges.
    model, recipe = host.load("fp8.safetensors"), Recipe(models / "diffusion_models" / "fp8.safetensors", files)
    to_run = plan_of(lambda: host.stack(model, *rows))
    to_write = plan_of(lambda: host.call("SaveCheckpoint", host.stack(model, *rows), "saved"))
    assert to_run == plan_of(lambda: load_into(torch_wan(), recipe))
    assert to_write == plan_of(lambda: bake(recipe, models / "baked.safetensors"))
    assert [plan["blocks.0.ffn.0.weight"][0] for plan in (to_run, to_write)] == ["sidecar", "merge"]
    answers.assert_same(
        load_file(models / "output" / "saved_00001_.safetensors"), load_file(models / "baked.safetensors")
    )


@pytest.mark.parametrize("then", [lambda m: m, host.offload, lambda m: host.fp8(m, include_keys="blocks.3.ffn.0")])
def test_a_column_dora_on_to_qkv_follows_a_stock_lora_in_the_nodes(then):
    weights, loras = served.sample_files("wan")
    names, generator = [f"blocks.1.self_attn.{x}.weight" for x in "qkv"], torch.manual_seed(0)
    up, down, lengths = (torch.rand(shape, generator=generator) for shape in ((384, 2), (2, 128), (1, 128)))
    parts = {"lora_B.weight": up, "lora_A.weight": down, "dora_scale": lengths}
    dora = host.put("loras", "dora.safetensors", {f"blocks.1.attn1.to_qkv.{name}": t for name, t in parts.items()})
    model = host.stock_lora(host.stock(weights), host.put("loras", "first.safetensors", loras[0][0]), 1.0)
    before = torch.cat([answers.merged(weights, loras[0])[name] for name in names])
    moved = before + up.double() @ down.double()
    found = host.weights_of(then(host.stack(model, (dora, 0.5))))
    expected = before.lerp(moved * lengths / moved.norm(dim=0), 0.5)
    assert answers.error(torch.cat([found[name] for name in names]), expected) < 1e-6
