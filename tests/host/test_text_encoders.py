"""Optimize Text Encoder, and saving a CLIP."""

import shutil

import pytest
import samples
import torch
import transformers
from safetensors.torch import load_file

from support import answers, encoders, files, host, kitchen, quantized, served
from support.matrix import cases
from weightlift import Recipe, bake
from weightlift.loaders.families.companions import saved_encoder_names

QUERY = "model.layers.1.self_attn.q_proj"


def optimized(clip, *arguments, **inputs):
    return host.call("OptimizeTextEncoder", clip, *arguments, **inputs)


def output():
    return host.folder("loras").parent / "output"


@pytest.mark.parametrize(("model", "layers"), cases(("smollm", 210), full=[("flan_t5", 84)]))
def test_trained_encoders_come_out_as_with_the_hosts_quantizer(request, model, layers):
    build, folder = getattr(encoders, model), request.getfixturevalue(model)
    clip, words = (
        build(folder),
        transformers.AutoTokenizer.from_pretrained(folder)(encoders.PROMPT, return_tensors="pt"),
    )
    kind = transformers.T5EncoderModel if model == "flan_t5" else transformers.LlamaModel
    theirs, exact = kind.from_pretrained(folder, dtype=torch.float32).requires_grad_(False), encoders.encoded(clip)
    weights = {name: tensor.bfloat16().float() for name, tensor in theirs.state_dict().items()}
    theirs.load_state_dict(weights)
    exact = exact[:, : words.input_ids.shape[1]]  # without the padding
    assert answers.error(exact, theirs(words.input_ids).last_hidden_state) < 1e-3
    names = [f"{name}.weight" for name, layer in theirs.named_modules() if isinstance(layer, torch.nn.Linear)]
    assert len(names) == layers
    for format in ("int8_convrot", "nvfp4"):
        rounded = dict(weights)
        for name in names:
            narrow = format == "int8_convrot" and weights[name].shape[1] % 256
            variant = "int8_convrot in 64s, as convert_to_quant marks it" if narrow else format
            rounded |= kitchen.decoded(kitchen.encoded({name: weights[name]}, variant, [name]))
        theirs.load_state_dict(rounded)
        small, _ = optimized(clip, format)
        found, expected = encoders.encoded(small)[:, : exact.shape[1]], theirs(words.input_ids).last_hidden_state
        assert answers.error(found, exact) < 1.05 * answers.error(expected, exact) < 0.5
        assert small.patcher.model_size() < 0.7 * clip.patcher.model_size()
    assert torch.equal(encoders.encoded(clip)[:, : exact.shape[1]], exact)


@pytest.mark.parametrize("format", cases(quantized.HOST_FORMATS[-1], full=["fp8_e4m3fn", *quantized.HOST_FORMATS[:-1]]))
def test_a_saved_encoder_with_its_lora_gives_the_graphs_output_in_stock(format):
    path = host.folder("text_encoders") / encoders.small_qwen_file()
    clip, weights = encoders.small_qwen(path), load_file(path)
    down, up = samples.random_lora({f"{QUERY}.weight": (2048, 1024)}, [QUERY], 4, 0, None, 0.5).values()
    stem = f"text_encoders.qwen3_06b.transformer.{QUERY}"
    lora = host.put("loras", "lora.safetensors", {f"{stem}.lora_A.weight": down, f"{stem}.lora_B.weight": up})
    clip = host.call("ApplyLoraStack", host.stock(served.sample_files("wan")[0]), clip, host.rows((lora, 1.0)))[1]
    small, report = optimized(clip, format)
    assert f"14 layers to {format}" in report
    assert "merged into 1 weight" in report
    host.call("SaveCheckpoint", clip=small)
    (saved,) = (output() / "clip").iterdir()
    assert torch.equal(encoders.encoded(encoders.small_qwen(saved)), encoders.encoded(small))
    base, found = weights[f"{QUERY}.weight"], kitchen.decoded(load_file(saved))[f"{QUERY}.weight"]
    assert answers.surviving_share(found, base, base.double() + up.double() @ down.double()) == pytest.approx(
        1, abs=0.03
    )


def test_a_lora_for_a_diffusion_model_that_is_built_from_a_language_model_is_not_put_on_the_clip():
    clip = encoders.small_qwen(host.folder("text_encoders") / encoders.small_qwen_file())
    module = QUERY.replace("model.", "language_model.")
    lora = host.put("loras", "o1.safetensors", samples.random_lora({f"{module}.weight": (2048, 1024)}, [module], 4, 0))
    with answers.refused(lora, "matches nothing in this model"):
        host.call("ApplyLoraStack", host.stock(served.sample_files("wan")[0]), clip, host.rows((lora, 1.0)))


def test_an_encoder_that_the_host_cannot_load_quantized_is_saved_and_loaded_dequantized(models):
    config = transformers.T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12)
    source = files.save(
        models / "text_encoders" / "t5.safetensors", transformers.T5EncoderModel(config).half().state_dict()
    )
    small, _ = optimized(host.call("LoadShardedTextEncoder", source.name, "stable_audio")[0], "int8_convrot")
    assert "saved dequantized" in host.call("SaveCheckpoint", None, "t5", clip=small)[0]
    shutil.move(output() / "t5_t5base_00001_.safetensors", models / "text_encoders" / "saved.safetensors")
    with answers.refused("t5.safetensors", "cannot read a T5 below XXL quantized"):
        bake(Recipe(source, format="int8_convrot"), models / "text_encoders" / "baked.safetensors")
    bake(Recipe(source, format="int8_convrot"), models / "text_encoders" / "baked", max_shard_size="1GB")
    with answers.refused("t5base", "Save Sharded Checkpoint"):
        small.state_dict_for_saving()
    with torch.inference_mode():
        stock = host.nodes.CLIPLoader().load_clip("saved.safetensors", "stable_audio")[0]
    for clip in (stock, host.call("LoadShardedTextEncoder", "baked", "stable_audio")[0]):
        assert answers.error(encoders.encoded(clip), encoders.encoded(small)) < 2e-3


def test_an_int8_embedding_stays_as_it_is():
    path, table = host.folder("text_encoders") / encoders.small_qwen_file(), "model.embed_tokens.weight"
    stored = kitchen.encoded(load_file(path), "int8_convrot", [table])
    clip = encoders.small_qwen(files.save(path.with_name("int8.safetensors"), stored))
    small = optimized(clip, "int8_convrot")[0]
    assert answers.error(encoders.encoded(small), encoders.encoded(clip)) < 0.05
    host.call("SaveCheckpoint", clip=small)
    assert torch.equal(load_file(next((output() / "clip").iterdir()))[table], stored[table])


def test_size_gb_holds_for_an_encoder():
    clip = encoders.small_qwen(host.folder("text_encoders") / encoders.small_qwen_file())
    size = optimized(clip, "nvfp4")[0].patcher.model_size() + 3_000_000
    assert size - 1_000_000 < optimized(clip, "nvfp4", size_gb=size / 1e9)[0].patcher.model_size() <= size


@pytest.mark.parametrize(("kind", "layers", "width"), [("QWEN3VL_4B", 36, 2560), ("QWEN3VL_32B", 50, 5120)])
def test_saved_names_are_those_by_which_the_host_tells_an_encoder(kind, layers, width):
    names = ["visual.deepstack_merger_list.0.norm.weight", "visual.merger.linear_fc2.weight"]
    leaves = ("self_attn.q_proj", "self_attn.q_norm", "post_attention_layernorm")
    names += [f"model.layers.{number}.{leaf}.weight" for number in range(layers) for leaf in leaves]
    assert (
        host.comfy.sd.detect_te_model(dict.fromkeys(saved_encoder_names(names).values(), torch.empty(width))).name
        == kind
    )


def test_save_with_nothing_connected_says_so():
    with answers.refused("nothing to write"):
        host.call("SaveCheckpoint")
