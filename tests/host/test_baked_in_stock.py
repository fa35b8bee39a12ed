"""What `bake` writes as a single file, in stock's loaders: for every model class and text encoder of the host."""

import math
import re
from unittest import mock

import pytest
import samples
import torch
from in_process import as_node
from safetensors.torch import load_file

from support import answers, architectures, diffusers_models, encoders, files, host
from support.architectures import CLASSES, SKETCHES, file_shapes, shapes_in, stock_model
from support.quantized import QuantizedTensor
from weightlift import Recipe, WeightliftError, bake
from weightlift.loaders.plan import output_specs
from weightlift.loaders.quant.codec import options_tensor

comfy = host.comfy
_MOST_REAL_BYTES = 50e6
_FIRSTS = {}

pytestmark = pytest.mark.filterwarnings("ignore:To copy construct from a tensor")  # the host's x4 upscaler


def baked_without_values(tmp_path, shapes, metadata, **options):
    """What `bake` would write for a model of any size: its real markers, and zeros that take no memory."""
    source = files.write_hollow(tmp_path / "hollow.safetensors", shapes, metadata=metadata)
    with mock.patch("weightlift.loaders.library.bake.write_plan", return_value=([], [])) as write:
        bake(Recipe(source, **options), tmp_path / "baked.safetensors")
    plan, _, header = write.call_args.args[:3]
    specs, steps = output_specs(plan.tasks), [step for step in plan.steps if step.codec]
    tensors = {name: torch.zeros((), dtype=spec.dtype).expand(spec.shape) for name, spec in specs.items()}
    return tensors | {step.part_name("comfy_quant"): options_tensor(step.options) for step in steps}, header(plan)


@as_node()
def assert_layers_take_markers(module, tensors, shapes):
    """Every marker reaches a layer that then holds a quantized weight of its full shape."""
    layers = [name.removesuffix(".comfy_quant") for name in tensors if name.endswith(".comfy_quant")]
    kinds = {re.sub(r"[0-9]+", "#", layer): layer for layer in layers}
    for path in kinds.values():
        layer = module.get_submodule(path)
        own = {name.removeprefix(f"{path}."): t for name, t in tensors.items() if name.rpartition(".")[0] == path}
        layer.factory_kwargs = getattr(layer, "factory_kwargs", {}) | {"device": "meta"}
        layer.load_state_dict({name: t for name, t in own.items() if name != "bias"}, strict=False)
        assert isinstance(layer.weight, QuantizedTensor), path
        assert layer.weight.shape == shapes[f"{path}.weight"]
    assert layers


@pytest.mark.parametrize("name", [name for name in CLASSES if name in SKETCHES])
def test_each_architecture_is_read_by_stock_as_it_was_quantized(tmp_path, models, name):
    """With every matrix asked for, in a packed format, so that any narrower choice holds too."""
    sketch, shapes = SKETCHES[name], file_shapes(name)
    tensors, header = baked_without_values(tmp_path, shapes, sketch.metadata, format="nvfp4", quantize_include="*")
    config = comfy.model_detection.model_config_from_unet(dict(tensors), "", metadata=header)
    source = comfy.model_detection.model_config_from_unet(architectures.zeros(shapes), "", metadata=sketch.metadata)
    assert (type(config), config.unet_config) == (CLASSES[name], source.unet_config)
    if not architectures.is_first_of_its_kind(name, _FIRSTS):
        return
    model, plain = architectures.build(config, sketch, shapes).diffusion_model, stock_model(name)
    assert_layers_take_markers(model, config.process_unet_state_dict(tensors), shapes_in(plain.diffusion_model))
    if 4 * sum(map(math.prod, shapes.values())) < _MOST_REAL_BYTES:
        check_real_values(models, shapes, sketch.metadata)


@as_node()
def values(model):
    parameters = model.model.diffusion_model.named_parameters()
    return {name: (t.dequantize() if isinstance(t, QuantizedTensor) else t.data).float() for name, t in parameters}


def check_real_values(models, shapes, metadata):
    source = host.put("diffusion_models", "source.safetensors", samples.random_weights(shapes), metadata)
    folder = models / "diffusion_models"
    bake(Recipe(folder / source, format="int8_convrot"), folder / "baked.safetensors")
    theirs = values(host.unet("baked.safetensors"))
    answers.assert_close(theirs, values(host.load("baked.safetensors")), 1e-6)
    answers.assert_close(theirs, values(host.unet(source)), 0.02)


def llama(width, *layers, norm="post_attention_layernorm", **others):
    shapes = {f"model.layers.0.{norm}.weight": (width,), "model.layers.0.self_attn.k_proj.weight": (1, 1)}
    return shapes | {f"model.layers.{n}.self_attn.q_norm.weight": (1,) for n in layers} | others


def gemma(*layers, **others):
    return llama(1, *layers, norm="post_feedforward_layernorm", **others)


def clip(layer):
    return {f"text_model.encoder.layers.{layer}.mlp.fc1.weight": (1, 1)}


def t5(rows, layer="wi_1"):
    return {
        f"encoder.block.23.layer.1.DenseReluDense.{layer}.weight": (rows, 1),
        "encoder.final_layer_norm.weight": (1,),
    }


def qwen35(width):
    names = ("linear_attn.A_log", "input_layernorm.weight")
    return {f"model.language_model.layers.0.{name}": (width,) for name in names}


def qwen3_vl(width):
    return {
        "model.visual.deepstack_merger_list.0.norm.weight": (1,),
        "model.visual.merger.linear_fc2.weight": (width, 1),
    }


# The few tensors by which the host tells each of its encoders.
CLUES = {
    "CLIP_L": clip(0),
    "CLIP_H": clip(22),
    "CLIP_G": clip(30),
    "T5_XXL": t5(10240),
    "T5_XL": t5(5120),
    "T5_XXL_OLD": t5(1, "wi"),
    "T5_BASE": {"encoder.block.0.layer.0.SelfAttention.k.weight": (768, 1)},
    "BYT5_SMALL_GLYPH": {"encoder.block.0.layer.0.SelfAttention.k.weight": (384, 1)},
    "T5_GEMMA": {"model.encoder.layers.0.pre_self_attn_layernorm.weight": (1,)},
    "JINA_CLIP_2": {"model.encoder.layers.0.mixer.Wqkv.weight": (1, 1)},
    "GEMMA_2_2B": gemma(),
    "GEMMA_3_4B": gemma(0),
    "GEMMA_4_E2B": gemma(34),
    "GEMMA_4_E4B": gemma(41),
    "GEMMA_4_12B": gemma(47),
    "GEMMA_4_31B": gemma(59),
    "GEMMA_3_12B": gemma(47) | {"model.layers.5.self_attn.v_proj.weight": (1, 1)},
    "GEMMA_3_4B_VISION": gemma(0) | {"vision_model.embeddings.patch_embedding.weight": (1,)},
    "GPT_OSS_20B": dict.fromkeys(("layers.0.self_attn.sinks", "layers.0.mlp.experts.gate_up_proj.weight"), (1,)),
    "QWEN25_3B": llama(1) | {"model.layers.0.self_attn.k_proj.bias": (256,)},
    "QWEN25_7B": llama(1) | {"model.layers.0.self_attn.k_proj.bias": (512,)},
    **{f"QWEN3_{size}": llama(n, 0) for size, n in (("06B", 1024), ("2B", 2048), ("4B", 2560), ("8B", 4096))},
    **{
        f"QWEN35_{size}": qwen35(n)
        for size, n in (("08B", 1024), ("2B", 2048), ("4B", 2560), ("9B", 4096), ("27B", 5120))
    },
    "QWEN3VL_4B": qwen3_vl(2560),
    "QWEN3VL_8B": qwen3_vl(4096),
    "QWEN3VL_32B": {
        "visual.deepstack_merger_list.0.norm.weight": (1,),
        "model.layers.49.self_attn.q_proj.weight": (1, 1),
    },
    "MISTRAL3_24B": llama(5120) | {"model.layers.39.post_attention_layernorm.weight": (1,)},
    "MISTRAL3_24B_PRUNED_FLUX2": llama(5120),
    "MINISTRAL_3_3B": llama(3072),
    "LLAMA3_8": llama(4096),
}


@as_node()
def stock_encoder(kind, tensors):
    """The encoder that stock's loader builds for a file, without its weights and its tokenizer."""

    def without_weights(target, model_options, **_):
        options = {"device": "meta", "dtype": torch.bfloat16, "model_options": model_options}
        return target.clip(**target.params | options)

    parts, clip_type = [dict(tensors)], comfy.sd.CLIPType.STABLE_DIFFUSION
    if kind.startswith("BYT5"):  # it comes only beside another
        parts, clip_type = [*parts, architectures.zeros(CLUES["QWEN25_7B"])], comfy.sd.CLIPType.HUNYUAN_IMAGE
    with mock.patch.object(comfy.sd, "CLIP", without_weights), torch.device("meta"):
        built = comfy.sd.load_text_encoder_state_dicts(parts, None, clip_type, {})
    encoders = [own for own in (built, *built.children()) if hasattr(own, "transformer")]
    return encoders[-1].transformer, parts[0]


@pytest.mark.parametrize("kind", [kind.name for kind in comfy.sd.TEModel])
def test_each_text_encoder_is_read_by_stock_as_it_was_quantized_or_is_refused(tmp_path, kind):
    from weightlift.loaders.families.companions import saved_encoder_names

    plain = stock_encoder(kind, architectures.zeros(CLUES[kind]))[0]
    lazy = (
        (path, own)
        for path, own in plain.named_modules()
        if hasattr(own, "in_features") and not hasattr(own, "num_experts")
    )
    shapes = {f"{path}.weight": (own.out_features, own.in_features) for path, own in lazy} | shapes_in(plain)
    published = {name: shapes[own] for own, name in saved_encoder_names(list(shapes)).items()}
    published = (CLUES[kind] if kind == "GPT_OSS_20B" else {}) | published  # its experts have no weight until loaded
    assert comfy.sd.detect_te_model(architectures.zeros(published)).name == kind
    try:
        tensors, _ = baked_without_values(tmp_path, published, None, format="int8_convrot")
    except WeightliftError as error:
        assert "ComfyUI's own loader cannot read" in str(error)
        marker = {"any.comfy_quant": options_tensor({"format": "int8_tensorwise"})}
        built = stock_encoder(kind, architectures.zeros(published) | marker)[0]
        assert not any("MixedPrecision" in type(layer).__qualname__ for layer in built.modules())
        return
    assert comfy.sd.detect_te_model(tensors).name == kind
    assert_layers_take_markers(*stock_encoder(kind, tensors), shapes)


def test_an_encoder_in_transformers_bare_names_is_baked_under_those_that_stock_needs(models):
    path = models / "text_encoders" / encoders.small_qwen_file()
    bare = {name.removeprefix("model."): tensor for name, tensor in load_file(path).items()}
    (baked,) = bake(Recipe(bare, format="int8_convrot"), models / "baked.safetensors").files
    found, expected = (encoders.encoded(encoders.small_qwen(file)) for file in (baked, path))
    assert 0 < answers.error(found, expected) < 0.03


@pytest.mark.parametrize(("name", "layout"), [("sd3", None), ("flux", "diffusers")])
def test_a_model_that_keeps_diffusers_names_is_quantized_only_into_a_folder(models, name, layout):
    tensors, folder = diffusers_models.build(name).state_dict(), models / "diffusion_models"
    small = Recipe(tensors, format="fp8_e4m3fn", layout=layout)
    with answers.refused("drops the scales", "diffusers' names", "--max-shard-size"):
        bake(small, folder / "small.safetensors")
    bake(small, folder / "small", max_shard_size="1GB")
    bake(Recipe(folder / "small", layout=layout), folder / "again.safetensors")
    expected = host.sample(host.stock(tensors))
    for model in (host.load("small"), host.unet("again.safetensors")):
        assert answers.error(host.sample(model), expected) < 0.05


@pytest.mark.parametrize("name", ["SD15", "SD20", "SDXL", "SDXLRefiner", "SSD1B", "KOALA_700M", "Segmind_Vega"])
def test_a_unets_names_are_those_of_the_hosts_own_map(name):
    from weightlift.loaders.families import unet

    shapes, config = file_shapes(name), stock_model(name).model_config.unet_config
    theirs = {d: c for d, c in comfy.utils.unet_to_diffusers(config).items() if c in shapes and "class_emb" not in d}
    assert set(theirs.values()) == shapes.keys()
    assert unet.comfy_names(theirs) == theirs
    assert unet.diffusers_names(shapes) == {own: other for other, own in theirs.items()}
