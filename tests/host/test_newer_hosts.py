"""What hosts after 0.33.0 add. No such host is at hand, so each test adds that one piece to the real one."""

import json
import sys
import types

import pytest
import samples
import torch
from safetensors.torch import load_file

from support import answers, host, served
from weightlift import Recipe, bake

SETTING = "blocks.1.self_attn.comfy_attention.config"


def encoded(name):
    return torch.tensor(list(json.dumps({"attention": name}).encode()), dtype=torch.uint8)


class Configurable(torch.nn.Module):
    """It has no parameter; its setting comes and goes through the state dict."""

    def __init__(self, setting=None):
        super().__init__()
        self.setting = setting

    def with_config(self, setting):
        return Configurable(setting)

    def _load_from_state_dict(self, tensors, prefix, *_):
        self.setting = tensors.pop(f"{prefix}config", None)

    def _save_to_state_dict(self, tensors, prefix, keep_vars):
        tensors.update({} if self.setting is None else {f"{prefix}config": self.setting})


@pytest.fixture
def wan():
    weights, loras = served.sample_files("wan")
    lora = loras[0][0] | {f"diffusion_model.{SETTING}": encoded("of the LoRA")}
    model = host.put("diffusion_models", "wan.safetensors", weights | {SETTING: encoded("of the file")})
    return model, host.put("loras", "lora.safetensors", lora)


@pytest.fixture
def configurable(monkeypatch):
    from comfy.ldm.wan.model import WanSelfAttention

    def build(self, *arguments, init=WanSelfAttention.__init__, **options):
        init(self, *arguments, **options)
        self.comfy_attention = Configurable()

    monkeypatch.setattr(WanSelfAttention, "__init__", build)


def setting_of(model):
    return json.loads(bytes(host.loaded(model).state_dict()[SETTING].tolist()))["attention"]


@pytest.mark.parametrize("then", [lambda model: model, host.fp8, host.offload])
def test_attention_settings_reach_the_model_and_the_saved_file(models, configurable, wan, then):
    model, _, _, report = host.call("LoadShardedCheckpoint", wan[0])
    assert "does not use" not in report
    for strength, expected in ((0.0, "of the file"), (1.0, "of the LoRA")):
        patched = then(host.stack(model, (wan[1], strength)))
        assert setting_of(patched) == expected
        host.call("SaveCheckpoint", patched, expected)
        assert torch.equal(load_file(models / "output" / f"{expected}_00001_.safetensors")[SETTING], encoded(expected))
    assert setting_of(model) == "of the file"


def test_a_host_without_them_says_so_and_bake_keeps_them(models, wan):
    model, _, _, report = host.call("LoadShardedCheckpoint", wan[0])
    assert f"does not use: {SETTING}" in report
    assert "1 attention setting not applied" in host.call("ApplyLoraStack", model, loras=host.rows((wan[1], 1.0)))[2]
    for loras, expected in (([], "of the file"), ([models / "loras" / wan[1]], "of the LoRA")):
        (path,) = bake(Recipe(models / "diffusion_models" / wan[0], loras), models / f"{expected}.safetensors").files
        assert torch.equal(load_file(path)[SETTING], encoded(expected))


def test_buffers_may_be_backed_up_with_their_module(wan):
    model = host.load(wan[0])
    block, original = model.model.diffusion_model.blocks[0], torch.arange(3.0)
    block.register_buffer("table", torch.zeros(3))
    model.backup_buffers["diffusion_model.blocks.0.table"] = block, original
    for node in (host.fp8, host.offload):
        assert torch.equal(node(host.stack(model, (wan[1], 1.0))).model.diffusion_model.blocks[0].table, original)
    host.call("SaveCheckpoint", model, "saved")


def test_the_patcher_is_told_whether_its_disk_is_fast(wan, monkeypatch):
    patchers, asked = host.comfy.model_patcher, []

    def init(self, *arguments, fast_disk=False, init=patchers.ModelPatcher.__init__, **options):
        init(self, *arguments, **options)
        self.fast_disk = fast_disk

    storage = types.SimpleNamespace(state_dict_fast_disk=lambda tensors: asked.append(len(tensors)) or True)
    monkeypatch.setitem(sys.modules, "comfy.storage", storage)
    monkeypatch.setattr(patchers.ModelPatcher, "__init__", init)
    model = host.load(wan[0])
    assert model.fast_disk
    assert asked[0] > 100
    assert model.cached_patcher_init[0](*model.cached_patcher_init[1]).fast_disk


def test_layers_with_sidecars_ask_to_be_called(wan):
    model = host.fp8(host.load(wan[0]))
    patched = host.stack(model, (wan[1], 1.0))
    assert host.loaded(patched).blocks[0].self_attn.q.comfy_force_forward
    assert not getattr(host.loaded(model).blocks[0].self_attn.q, "comfy_force_forward", False)


def test_fp8_is_refused_and_fp8_files_are_dequantized_where_the_device_has_none(wan, monkeypatch):
    from support import quantized

    tensors, exact = quantized.quantize(served.sample_files("wan")[0], "fp8")
    model = host.load(wan[0])
    model.load_device = torch.device("mps")
    for format in ("fp8_e4m3fn", "fp8_e5m2", "mxfp8"):
        with answers.refused("FP8 Optimize", "(mps) cannot hold FP8", "int8"):
            host.fp8(model, format=format)
    monkeypatch.setattr(host.comfy.model_management, "is_device_mps", lambda _: True)
    dequantized = host.load(host.put("diffusion_models", "fp8.safetensors", tensors))
    monkeypatch.undo()
    answers.assert_close(host.weights_of(dequantized), exact, 3e-3)


class CombinedLinear:
    """Once it has run, it keeps its layers' weights joined. It declines if one of them has a weight function."""

    def __init__(self, linears):
        self.linears, self._v_weight = linears, None

    def forward(self, x):
        if any(layer.weight_function for layer in self.linears):
            return NotImplemented
        if self._v_weight is None:
            self._v_weight = torch.cat([layer.weight.dequantize() for layer in self.linears])
        return torch.nn.functional.linear(x, self._v_weight, torch.cat([layer.bias for layer in self.linears]))


@pytest.mark.parametrize("order", ["merged", "sidecars"])
def test_a_combined_linear_computes_with_the_new_layers_and_their_sidecars(wan, monkeypatch, order):
    def forward(ffn, x):
        hidden = ffn.combined.forward(x)
        return ffn[2](ffn[1](ffn[0](x) if hidden is NotImplemented else hidden))

    def latent(model):
        host.sample(model)
        routes = {
            "merged": lambda: host.fp8(host.stack(model, lora)),
            "sidecars": lambda: host.stack(host.fp8(model), lora),
        }
        return host.sample(routes[order]())

    shapes = samples.shapes_of("wan")
    lora = host.put("loras", "ffn.safetensors", samples.random_lora(shapes, ["blocks.1.ffn.0"], 4, 0, size=0.5)), 1.0
    expected, model = latent(host.load(wan[0])), host.load(wan[0])
    monkeypatch.setattr(host.comfy.ops, "CombinedLinear", CombinedLinear, raising=False)
    ffn = model.model.diffusion_model.blocks[1].ffn
    forward.__module__ = type(model.model.diffusion_model).__module__  # it stands for the host's own code
    ffn.combined, ffn.forward = CombinedLinear((ffn[0],)), types.MethodType(forward, ffn)
    assert answers.error(latent(model), expected) < 1e-4


def test_qwen_image_21s_cache_is_off_under_a_schedule_whatever_a_later_node_says(wan):
    def caches(model):
        def note(apply, given):
            seen.add(given["c"]["transformer_options"]["qwen_image21_cache"]["device"])
            return apply(given["input"], given["timestep"], **given["c"])

        seen, clone = set(), model.clone()
        clone.model_options["transformer_options"]["qwen_image21_cache"] = {"device": "gpu"}
        clone.set_model_unet_function_wrapper(note)
        host.sample(clone)
        return seen

    model = host.load(wan[0])
    assert caches(host.stack(model, (wan[1], 1.0, None, "", True, 0.0, 0.5))) == {"off"}
    assert caches(host.stack(model, (wan[1], 1.0), mode="runtime")) == {"gpu"}
