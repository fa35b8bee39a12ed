"""Every model class of the host, loaded from shards and given a LoRA, against what stock does with one file."""

import json
import math
import re

import pytest
import samples
import torch
from in_process import as_node

from support import architectures, files, host
from support.architectures import CLASSES, SKETCHES, file_shapes, shapes_in, stock_model
from support.matrix import FULL, cases
from weightlift.nodes.host.model.patcher import independent_clone

NOT_TO_BE_CALLED = {
    **dict.fromkeys(("SD20", "SD_X4Upscaler"), "SD 1.5"),
    **dict.fromkeys(("LotusD", "SD21UnclipL", "SD21UnclipH", "SVD_img2vid", "SV3D_u", "SV3D_p"), "SDXL"),
    "HunyuanImage21Refiner": "HunyuanVideo",
    "LongCatImage": "Flux",
    "MageFlow": "Qwen-Image",
}
"""Other models that share a family's tensor names. A report may call them its relatives."""

_SHARDS = 3
_FIRSTS = {}
_MOST_REAL_BYTES = 50e6

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")  # the host's x4 upscaler


def write_hollow_shards(folder, shapes, metadata=None):
    names, file_of = list(shapes), {}
    for number in range(_SHARDS):
        part = names[number * len(names) // _SHARDS : (number + 1) * len(names) // _SHARDS]
        path = folder / samples.shard_name(number + 1, _SHARDS)
        file_of |= dict.fromkeys(part, path.name)
        files.write_hollow(path, {name: shapes[name] for name in part}, metadata=metadata)
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": file_of}))


def settings_of(model):
    """Without the dtype: on a CPU stock widens the weights, and ours stay as the files have them."""
    return {key: value for key, value in model.model_config.unet_config.items() if key != "dtype"}


def assert_same_model(ours, stock):
    assert type(ours.model_config) is type(stock.model_config)
    assert settings_of(ours) == settings_of(stock)
    assert ours.model_type == stock.model_type
    assert shapes_in(ours) == shapes_in(stock)


def check_real_values(models, name):
    metadata, weights = SKETCHES[name].metadata, samples.random_weights(file_shapes(name))
    samples.write_shards(models / "checkpoints" / "real", weights, _SHARDS, metadata)
    ours, stock = host.load("real"), host.unet(host.put("diffusion_models", "single.safetensors", weights, metadata))
    assert_same_model(ours.model, stock.model)
    torch.testing.assert_close(host.weights_of(ours), host.weights_of(stock), rtol=0, atol=0)


def check_lora(model, stock, alpha):
    import comfy.lora

    shapes, modules = shapes_in(stock.diffusion_model), stock.diffusion_model.named_modules(remove_duplicate=False)
    linears = [path for path, module in modules if isinstance(module, torch.nn.Linear)]
    # Blocks are alike, so of each list only the first and the last get a LoRA, unless the run is a full one.
    kinds = [{re.sub(r"[0-9]+", "#", path, count=1): path for path in order} for order in (linears, linears[::-1])]
    linears = linears if FULL else sorted({*kinds[0].values(), *kinds[1].values()})
    expected, lora = (
        {f"diffusion_model.{path}.weight" for path in linears},
        samples.random_lora(shapes, linears, 1, 1, alpha),
    )
    assert comfy.lora.load_lora(lora, comfy.lora.model_lora_keys_unet(stock, {})).keys() == expected != set()
    patched = host.stack(model, (host.put("loras", f"{alpha}.safetensors", lora), 1.0), on_unmatched="error")
    assert patched.patches.keys() == expected


@pytest.mark.parametrize("name", CLASSES)
def test_shards_load_as_stocks_single_file_and_take_a_lora(models, name):
    assert name in SKETCHES, "Add a sketch to tests/support/architectures.py."
    shapes, stock = file_shapes(name), stock_model(name)
    write_hollow_shards(models / "checkpoints" / "hollow", shapes, SKETCHES[name].metadata)
    model, _, _, report = host.call("LoadShardedCheckpoint", "hollow")
    assert type(model.model.model_config) is CLASSES[name]
    assert_same_model(model.model, stock)
    assert "does not use" not in report
    if not architectures.is_first_of_its_kind(name, _FIRSTS):
        return
    with as_node():  # as FP8 Optimize and Block Offload Loader copy it
        assert_same_model(independent_clone(model, "the test", dynamic=False).model, stock)
    for alpha in cases(1.0, full=[None]):  # with an alpha, it has kohya's names
        check_lora(model, stock, alpha)
    if 4 * sum(map(math.prod, shapes.values())) < _MOST_REAL_BYTES:
        check_real_values(models, name)


@pytest.mark.parametrize("kind", NOT_TO_BE_CALLED)
def test_a_model_is_not_reported_as_another(models, kind):
    write_hollow_shards(models / "checkpoints" / "hollow", file_shapes(kind))
    assert f"hollow: {NOT_TO_BE_CALLED[kind]}," not in host.call("LoadShardedCheckpoint", "hollow")[3]


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("Stable_Zero123", "model.diffusion_model."), ("StableAudio", "model.model."), ("StableAudio3", "model.model.")],
)
def test_weights_outside_the_models_prefix_reach_the_host(models, kind, prefix):
    beside = SKETCHES[kind].beside
    shapes = {key if key in beside else prefix + key: shape for key, shape in file_shapes(kind).items()}
    config = host.comfy.model_detection.model_config_from_unet(architectures.zeros(shapes), prefix)
    stock = architectures.build(config, SKETCHES[kind], shapes)
    assert type(config) is CLASSES[kind]
    write_hollow_shards(models / "checkpoints" / "hollow", shapes)
    assert_same_model(host.load("hollow").model, stock)
