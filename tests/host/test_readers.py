"""Stock's nodes that read a MODEL's or a CLIP's weights, after each of ours: as after stock's, or refused by name."""

import importlib
import re
from contextlib import contextmanager
from unittest import mock

import pytest
import samples
import torch
from environment import comfyui_dir
from in_process import as_node
from safetensors.torch import load_file

from support import answers, encoders, files, host, quantized

comfy = host.comfy
READERS = {
    "nodes_attention_multiply.py": "test_attention_multiply",
    "nodes_lora_extract.py": "test_extract_and_save_lora",
    "nodes_lt.py": "test_get_ic_lora_parameters",
    "nodes_model_merging.py": "test_model_merges",
    "nodes_train.py": "test_train_lora",
    "nodes_hooks.py": "test_hook_loras",
    "hooks.py": "test_hook_loras",
    "controlnet.py": "test_controlnets_that_take_the_models_weights",
    "sd.py": "test_model_save",
    "sampler_helpers.py": "test_hook_loras",
}
"""The host's files that have such code, each with its test. Deep clones and compiling are in the server's tests."""
_READS = re.compile(
    r"get_key_patches\(|model_state_dict\(|state_dict_for_saving\(|get_attachment\(|model\.state_dict\(|"
    r"patch_weight_to_device\(|add_hook_patches\(|register_all_hook_patches\(|add_weight_wrapper\(|mp\.model\.named_"
)
_NO_NODES = re.compile(r"model_(?:patcher|base|management)|supported_models|lora\.py|clip_vision|bg_removal")

# Each gives a model with the LoRA, and how far rounding may take what a reader gets from it.
CHAINS = {
    "stack": (lambda name, lora: host.stack(host.load(name), lora), 0.01),
    "sidecars": (lambda name, lora: host.stack(host.load(name), lora, mode="runtime"), 0.01),
    "fp8": (lambda name, lora: host.fp8(host.stack(host.load(name), lora)), 0.25),
    "int8, then sidecars": (
        lambda name, lora: host.stack(host.fp8(host.load(name), format="int8_convrot"), lora, mode="runtime"),
        0.1,
    ),
    "stock's int8, then a merge": (lambda name, lora: host.stack(host.unet(f"int8_{name}"), lora), 0.1),
    "offload": (lambda name, lora: host.offload(host.stack(host.load(name), lora)), 0.01),
    "all four": (lambda name, lora: host.offload(host.fp8(host.stack(host.load(name), lora), format="int8")), 0.1),
}
QUANTIZED = [chain for chain in CHAINS if CHAINS[chain][1] > 0.01]
SHAPES = samples.shapes_of("wan-256")
WEIGHTS = samples.random_weights(SHAPES)
LINEARS = quantized.main_linears(WEIGHTS)
LORA, OTHER = (samples.random_lora(SHAPES, LINEARS, 4, n, None, 0.4) for n in (1, 2))
HEADER = {"reference_downscale_factor": "2"}


def node(module, name, *arguments, **inputs):
    kind = getattr(importlib.import_module(f"comfy_extras.{module}"), name)
    with as_node():
        if hasattr(kind, "define_schema"):
            return kind.execute(*arguments, **inputs).args
        return getattr(kind(), kind.FUNCTION)(*arguments, **inputs)


class Models:
    """The same model and LoRA through our nodes and through stock's, and stock's model without the LoRA."""

    def __init__(self, chain):
        name = host.put("diffusion_models", "wan.safetensors", WEIGHTS)
        if chain.startswith("stock's"):
            host.put("diffusion_models", f"int8_{name}", quantized.quantize(WEIGHTS, "int8_convrot")[0])
        lora, (make, self.tolerance) = host.put("loras", "lora.safetensors", LORA, HEADER), CHAINS[chain]
        self.chain, self.base = chain, host.unet(name)
        self.ours, self.theirs = make(name, (lora, 1.0)), host.stock_lora(host.unet(name), lora, 1.0)

    def check(self, read):
        """What a reader gives after ours is what it gives after stock's, as a share of the LoRA's part in it."""
        ours, theirs, plain = map(read, (self.ours, self.theirs, self.base))
        assert answers.error(ours - plain, theirs - plain) < self.tolerance


@pytest.fixture(params=CHAINS)
def made(request):
    return Models(request.param)


def taken(pattern):
    (path,) = host.folder("loras").parent.glob(f"output/{pattern}*")
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    path.unlink()
    return tensors


def test_every_reader_in_the_host_has_a_test():
    paths = (*comfyui_dir().glob("comfy_extras/*.py"), *comfyui_dir().glob("comfy/*.py"), comfyui_dir() / "nodes.py")
    found = {path.name for path in paths if _READS.search(path.read_text(encoding="utf-8"))}
    assert {name for name in found if not _NO_NODES.match(name)} == READERS.keys()
    assert set(READERS.values()) <= globals().keys()


def test_get_ic_lora_parameters(made):
    later = host.stack(made.ours, (host.put("loras", "other.safetensors", OTHER, {"format": "pt"}), 1.0))
    for model in (made.theirs, made.ours, later):
        assert node("nodes_lt", "GetICLoRAParameters", model)[0] == {"reference_downscale_factor": 2}


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.each_value
def test_model_merges(made, first):
    other = host.stock(WEIGHTS)

    def read(model):
        pair = (model, other) if first else (other, model)
        return host.sample(node("nodes_model_merging", "ModelMergeSimple", *pair, 0.8 if first else 0.2)[0], steps=1)

    made.check(read)


@pytest.mark.parametrize("kind", ["full_diff", "standard"])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.each_value
def test_extract_and_save_lora(made, sign, kind):
    difference = node("nodes_model_merging", "ModelSubtract", *(made.ours, made.base)[::sign], 1.0)[0]
    node("nodes_lora_extract", "LoraSave", "extracted", 4, kind, False, difference)
    saved, expected = taken("extracted"), answers.merged(WEIGHTS, (LORA, 1.0))
    for module in LINEARS:
        own = {name.rpartition(f"{module}.")[2]: t.float() for name, t in saved.items() if f".{module}." in name}
        change = own["diff"] if kind == "full_diff" else own["lora_up.weight"] @ own["lora_down.weight"]
        limit = made.tolerance + 0.2 * (kind == "standard")  # it clips its factors
        assert answers.error(sign * change, expected[f"{module}.weight"] - WEIGHTS[f"{module}.weight"]) < limit


def test_a_lora_that_follows_the_steps_cannot_be_extracted():
    made = Models("stack")
    model = host.stack(made.base, ("lora.safetensors", 1.0, 1.0, "", True, 0.0, 0.5))
    with answers.refused("lora.safetensors", "follows the steps"):
        difference = node("nodes_model_merging", "ModelSubtract", model, made.base, 1.0)[0]
        node("nodes_lora_extract", "LoraSave", "extracted", 4, "full_diff", False, difference)


def test_model_save(made):
    def read(model):
        node("nodes_model_merging", "ModelSave", model, "saved")
        return host.sample(host.stock(taken("saved")), steps=1)

    made.check(read)


def test_attention_multiply(made):
    """That node is for UNets, so this gives Wan's layers the patches that it makes."""

    def read(model):
        clone = model.clone()
        for key in (key for key in model.model_state_dict() if key.endswith(("self_attn.v.weight", "ffn.2.weight"))):
            clone.add_patches({key: (None,)}, 0.0, 0.5)
        return host.sample(clone, steps=1)

    made.check(read)


def hooked(model, hooks):
    return host.sample(model, lambda text: [[text[0][0], text[0][1] | {"hooks": hooks}]], steps=1)


def test_hook_loras(made):
    name = host.put("loras", "hook.safetensors", OTHER)

    def read(model):
        return hooked(model, node("nodes_hooks", "CreateHookLoraModelOnly", name, 1.0)[0])

    if made.chain not in QUANTIZED:
        return made.check(read)
    before = host.sample(made.ours, steps=1)
    with answers.refused("hook LoRA", "quantized", "Apply LoRA Stack"):
        read(made.ours)
    assert torch.equal(host.sample(made.ours, steps=1), before)
    return None


def test_train_lora(made):
    from blank_inputs import BlankInputs

    def read(model):
        text, latent = BlankInputs().make(model, 8)
        latent["samples"] += torch.randn(latent["samples"].shape, generator=torch.Generator().manual_seed(0))
        options = dict.fromkeys(("batch_size", "steps", "grad_accumulation_steps", "checkpoint_depth"), 1)
        options |= dict.fromkeys(("gradient_checkpointing", "offloading", "bucket_mode", "bypass_mode"), False)
        options |= {"learning_rate": 1e-3, "rank": 2, "optimizer": "SGD", "loss_function": "MSE", "seed": 0}
        options |= {"training_dtype": "fp32", "lora_dtype": "fp32", "algorithm": "LoRA", "existing_lora": "[None]"}
        options["quantized_backward"] = False
        torch.manual_seed(0)
        inputs = {name: [value] for name, value in (options | {"model": model, "latents": latent}).items()}
        losses = next(out for out in node("nodes_train", "TrainLoraNode", positive=[text], **inputs) if "loss" in out)
        return torch.tensor(losses["loss"])

    made.tolerance = max(3 * made.tolerance, 0.01)  # a loss is one number
    made.check(read)


@pytest.mark.parametrize("chain", ["stack", "fp8"])
def test_controlnets_that_take_the_models_weights(chain):
    """A difference ControlNet adds `model_state_dict` to its own weights, and a Control-LoRA copies the model's."""
    made = Models(chain)
    with as_node():
        comfy.model_management.load_models_gpu([made.ours])
        found = made.ours.model_state_dict()
        for name, expected in answers.merged(WEIGHTS, (LORA, 1.0)).items():
            own = torch.zeros(expected.shape)
            own += found[f"diffusion_model.{name}"].type(own.dtype).to(own.device)
            assert answers.error(own, expected) < (0.04 if chain == "fp8" else 1e-5)
    if chain == "fp8":
        control = comfy.controlnet.ControlLora({})
        with answers.refused("Control-LoRA", "quantized"):
            host.sample(made.ours, lambda text: [[text[0][0], text[0][1] | {"control": control}]])


CLIP_CHAINS = {
    "stack": (lambda clip, stack: stack(clip, "auto"), 0.01),
    "sidecars": (lambda clip, stack: stack(clip, "runtime"), 0.01),
    "int8": (lambda clip, stack: host.call("OptimizeTextEncoder", stack(clip, "auto"), "int8_convrot")[0], 0.1),
    "fp8, then sidecars": (lambda clip, stack: stack(host.call("OptimizeTextEncoder", clip)[0], "auto"), 0.25),
}


@pytest.mark.parametrize("reader", ["CLIPMergeSimple", "CLIPSave", "LoraSave"])
@pytest.mark.parametrize("chain", CLIP_CHAINS)
@pytest.mark.each_value
def test_readers_of_a_clip(models, chain, reader):
    path = models / "text_encoders" / encoders.small_qwen_file()
    weights, (base, plain) = load_file(path), (encoders.small_qwen(path) for _ in range(2))
    modules = [name.removesuffix(".weight") for name in weights if name.endswith("proj.weight")]
    lora = samples.random_lora({name: t.shape for name, t in weights.items()}, modules, 4, 0, None, 0.4)
    name = host.put(
        "loras", "peft.safetensors", {k.replace("diffusion_model", "base_model.model"): t for k, t in lora.items()}
    )
    (make, tolerance), model = CLIP_CHAINS[chain], host.stock(WEIGHTS)
    ours = make(base, lambda clip, mode: host.call("ApplyLoraStack", model, clip, host.rows((name, 1.0)), mode=mode)[1])
    key, expected = f"{modules[0]}.weight", answers.merged(weights, (lora, 1.0))
    if reader == "LoraSave":
        difference = node("nodes_model_merging", "CLIPSubtract", ours, plain, 1.0)[0]
        node("nodes_lora_extract", reader, "extracted", 4, "full_diff", False, None, difference)
        change = taken("extracted")[f"text_encoders.qwen3_06b.transformer.{modules[0]}.diff"]
    elif reader == "CLIPSave":
        node("nodes_model_merging", reader, ours, "clip")
        saved = {k.removeprefix("qwen3_06b.transformer."): t for k, t in taken("clip").items()}
        clip = encoders.small_qwen(files.save(models / "saved.safetensors", saved))
        change = weight_of(clip, key) - weights[key]
    else:
        change = weight_of(node("nodes_model_merging", reader, plain, ours, 0.0)[0], key) - weights[key]
    assert answers.error(change, expected[key] - weights[key]) < tolerance + 0.02  # the encoder is in bf16


@as_node()
def weight_of(clip, key):
    weight = clip.patcher.patch_weight_to_device(
        f"qwen3_06b.transformer.{key}", torch.device("cpu"), return_weight=True
    )
    return (weight.dequantize() if isinstance(weight, quantized.QuantizedTensor) else weight).float()


@contextmanager
def failing_once(name):
    """One product runs out of memory, as it may on a full card."""
    real, errors = getattr(torch, name), [torch.cuda.OutOfMemoryError("CUDA out of memory")]

    def once(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    with mock.patch.object(torch, name, once):
        yield


@pytest.mark.parametrize("then", ["Fp8Optimize", "BlockOffloadLoader", "SaveCheckpoint"])
def test_a_stock_adapter_that_fails_inside_our_pass_fails_the_job(models, cache_dir, then):
    lokr = {f"diffusion_model.blocks.1.self_attn.q.lokr_w{n}": torch.randn(16, 16) * 0.2 for n in (1, 2)}
    model = host.stock_lora(host.stock(WEIGHTS), host.put("loras", "lokr.safetensors", lokr), 1.0)
    inputs = {"Fp8Optimize": {"storage": "disk"}, "BlockOffloadLoader": {"resident_blocks": 0, "source": "disk"}}
    with failing_once("kron"), answers.refused("blocks.1.self_attn.q.weight", "could not apply a LoRA"):
        host.call(then, model, **inputs.get(then, {}))
    assert not [
        path for path in (*cache_dir.glob("*"), *models.glob("output/**/*")) if path.is_file() and path.stat().st_size
    ]
    host.call(then, model, **inputs.get(then, {}))
