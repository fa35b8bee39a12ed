"""GGUF text encoders through the node, beside stock's loader on the values that gguf-py decodes.

The models are ComfyUI's own, cut down as far as it still tells them by their shapes.
"""

import json
import re
from functools import partial
from importlib.util import find_spec

import gguf_samples
import pytest
import samples
import torch
from safetensors.torch import load_file
from sentencepiece import SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer

from support import answers, encoders, files, host, llama_cpp
from support.matrix import FULL
from weightlift import Recipe, bake

import comfy.text_encoders.qwen3vl  # isort: skip

llama, qwen3vl, qwen_vl = comfy.text_encoders.llama, comfy.text_encoders.qwen3vl, comfy.text_encoders.qwen_vl
LOAD = comfy.sd.load_text_encoder_state_dicts
WORDS = 400
SMALL = {"num_hidden_layers": 3, "intermediate_size": 256, "vocab_size": WORDS, "hidden_size": 256}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2}
GEMMA = SMALL | {"num_hidden_layers": 48, "hidden_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}
T5 = {"d_model": 64, "num_heads": 1, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "vocab_size": WORDS}
T5 |= {"dense_act_fn": "gelu_pytorch_tanh", "is_gated_act": True}
T5_MODEL = comfy.text_encoders.t5.T5
CASES = {  # llama.cpp's architecture, the node's type, the host's name for it, its class, and its settings
    "T5-XXL": ("t5encoder", "mochi", "t5xxl", T5_MODEL, T5 | {"model_type": "t5"}),
    "UMT5": ("t5encoder", "wan", "umt5xxl", T5_MODEL, T5 | {"model_type": "umt5"}),
    "Qwen 2.5": ("qwen2", "omnigen2", "qwen25_3b", llama.Qwen25_3B, SMALL | {"num_attention_heads": 2}),
    "Qwen 2.5 VL": (
        "qwen2vl",
        "qwen_image",
        "qwen25_7b",
        llama.Qwen25_7BVLI,
        SMALL | {"num_key_value_heads": 4, "hidden_size": 512},
    ),
    "Qwen 3": ("qwen3", "lumina2", "qwen3_4b", llama.Qwen3_4B, SMALL | {"hidden_size": 2560}),
    "Qwen 3 VL": ("qwen3vl", "stable_diffusion", "qwen3vl_8b", qwen3vl.Qwen3VL, SMALL),
    "Gemma 3": ("gemma3", "ltxv", "gemma3_12b", llama.Gemma3_12B, GEMMA),
    "Mistral": ("mistral3", "stable_diffusion", "ministral3_3b", llama.Ministral3_3B, SMALL | {"hidden_size": 3072}),
    "Llama": ("llama", "hidream", "llama", llama.Llama2, SMALL),
}
PICTURE = torch.rand(1, 56, 56, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def small_models(monkeypatch):
    """The host's own way to change an encoder's settings; and shallow towers, for which it has none."""
    settings = {f"{name}_model_config": own for _, _, name, _, own in CASES.values()}
    settings["_model_config"] = GEMMA  # it gives itself no name

    def with_settings(tensors, *given, model_options=None, embedding_directory=None, clip_type=None, **_):
        return LOAD(tensors, *(given or (embedding_directory, clip_type)), dict(settings))

    monkeypatch.setattr(comfy.sd, LOAD.__name__, with_settings)
    tower = partial(qwen_vl.Qwen2VLVisionTransformer, num_layers=1, intermediate_size=1536)
    monkeypatch.setattr(qwen_vl, "Qwen2VLVisionTransformer", tower)
    narrow = {"hidden_size": 64, "intermediate_size": 128}
    monkeypatch.setitem(qwen3vl.QWEN3VL_VISION, "qwen3vl_8b", narrow | {"depth": 2, "deepstack_visual_indexes": [0, 1]})
    for key, value in (narrow | {"num_hidden_layers": 1}).items():
        monkeypatch.setitem(llama.GEMMA3_VISION_CONFIG, key, value)


def tokenizer_of(name, folder):
    """What the GGUF's header has of it, and what ComfyUI's own file has."""
    if name not in ("UMT5", "Gemma 3"):
        return (llama_cpp.tekken_fields(byte_level(), 12) if name == "Mistral" else lambda writer: None), {}
    gemma = {"model_type": "bpe", "eos_piece": "<eos>", "bos_piece": "<bos>", "add_dummy_prefix": False}
    options = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, **(gemma if name == "Gemma 3" else {})}
    lines, stem = iter(json.__doc__.splitlines()), str(folder / "words")
    options |= {"vocab_size": 390, "byte_fallback": True, "normalization_rule_name": "identity", "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=lines, model_prefix=stem, **options)
    model = (folder / "words.model").read_bytes()
    fields = llama_cpp.sentencepiece_fields(model, "t5" if name == "UMT5" else "llama", WORDS)
    return fields, {"spiece_model": torch.frombuffer(bytearray(model), dtype=torch.uint8)}


def byte_level():
    words = ByteLevelBPETokenizer()
    special = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{n}>" for n in range(9))]
    words.train_from_iterator([json.__doc__], WORDS, special_tokens=special, show_progress=False)
    return words


def put(name, with_tower=True):
    """The GGUF's name, its values under the names of ComfyUI's own file, and its tokenizer's tensor."""
    (architecture, _, _, kind, settings), folder = CASES[name], host.folder("text_encoders")
    model = kind(settings, None, "meta", comfy.ops.manual_cast)
    tensors = samples.random_weights({key: tuple(t.shape) for key, t in model.state_dict().items()}, torch.bfloat16)
    tensors = {key.replace("model.lm_head", "lm_head"): tensor for key, tensor in tensors.items()}
    for key in tensors:  # or any error would grow through T5's unscaled attention, and through Gemma's depth
        tensors[key] /= 32 if "SelfAttention.q" in key else 1
        tensors[key] -= (
            0.9 * (name == "Gemma 3") * (2 if ".post_" in key else 1) if "_norm." in key or "layernorm" in key else 0
        )
    fields, tokenizer = tokenizer_of(name, folder)
    exact = llama_cpp.write(folder / "te-Q8_0.gguf", architecture, tensors, "Q8_0", (4, 2), fields)
    if with_tower and len(exact) < len(tensors):
        width = tensors["model.norm.weight"].numel()
        exact |= llama_cpp.write_tower(folder / "mmproj-F16.gguf", architecture, tensors, width, "F16")
    if name == "Qwen 3 VL":
        exact = {
            re.sub("^visual", "model.visual", re.sub("^model", "model.language_model", k)): t for k, t in exact.items()
        }
    return "te-Q8_0.gguf", exact, tokenizer


@host.as_node()
def by_stock(name, file):
    return host.nodes.CLIPLoader().load_clip(file, CASES[name][1])[0]


@host.as_node()
def encoded(clip, **more):
    def within_words(rows):
        if isinstance(rows, dict):
            return {key: within_words(own) for key, own in rows.items()}
        return [[(t % WORDS if isinstance(t, int) else t, 1.0) for t, *_ in row[-300:]] for row in rows]

    tokens = within_words(clip.tokenize(encoders.PROMPT, **more))
    if isinstance(tokens, list):  # Gemma 3 alone, which LTX-2 joins with a projection
        return clip.cond_stage_model.encode_token_weights(tokens)[0].float()
    found = clip.encode_from_tokens(tokens, return_dict=True)
    return found.get("conditioning_llama3", found["cond"]).float()


# ComfyUI 0.30.0 builds Mistral's tokenizer with a call that the pinned transformers no longer takes, from any file.
LEFT_OUT = {"T5-XXL": not FULL, "Mistral": find_spec("comfy.text_encoders.bpe_tokenizer") is None}


@pytest.mark.parametrize("name", [name for name in CASES if not LEFT_OUT.get(name)])
def test_an_encoder_gives_stocks_output_from_the_node_and_baked(name):
    (file, exact, tokenizer), folder = put(name), host.folder("text_encoders")
    clip, report = host.call("LoadShardedTextEncoder", file, CASES[name][1])
    assert "layers to int8_convrot" in report
    baked = files.read(bake(folder / file, folder / "baked.safetensors").files[0])
    if name == "Mistral":
        words = clip.tokenizer.ministral3_3b.tokenizer("é 狐, the json:\n a")["input_ids"]
        assert words[-len(expected := byte_level().encode("é 狐, the json:\n a").ids) :] == expected
        tokenizer = {"tekken_model": baked["tekken_model"]}
    stock = by_stock(name, host.put("text_encoders", "exact.safetensors", exact | tokenizer))
    assert clip.patcher.model_size() < 0.55 * stock.patcher.model_size()
    for more in [{}, *[{"images": [PICTURE]}] * ("VL" in name), *[{"image": PICTURE}] * (name == "Gemma 3")]:
        found = encoded(clip, **more)
        assert answers.error(found, encoded(stock, **more)) < 0.08
        assert answers.error(encoded(by_stock(name, "baked.safetensors"), **more), found) < 1e-3


def test_without_its_mmproj_an_encoder_takes_text_and_refuses_a_picture():
    expected = encoded(host.call("LoadShardedTextEncoder", put("Qwen 2.5 VL")[0], "qwen_image")[0])
    node = host.extension.LoadShardedTextEncoder
    before = node.fingerprint_inputs(encoder="te-Q8_0.gguf")
    (host.folder("text_encoders") / "mmproj-F16.gguf").rename(host.folder("loras") / "away.gguf")
    assert node.fingerprint_inputs(encoder="te-Q8_0.gguf") != before
    clip, report = host.call("LoadShardedTextEncoder", "te-Q8_0.gguf", "qwen_image")
    assert "takes no pictures" in report
    assert torch.equal(encoded(clip), expected)
    with answers.refused("te-Q8_0.gguf", "no vision tower", "mmproj"):
        encoded(clip, images=[PICTURE])


def test_optimize_and_save_start_from_the_ggufs_own_values(models):
    (file, exact, _), layer = put("Qwen 2.5"), "model.layers.1.mlp.up_proj"
    lora = samples.random_lora({f"{layer}.weight": (256, 256)}, [layer], 4, 0, None, 0.5)
    named = {key.replace("diffusion_model", "text_encoders.qwen25_3b.transformer"): t for key, t in lora.items()}
    model = host.stock(samples.random_weights(samples.shapes_of("wan")))
    clip = host.call("LoadShardedTextEncoder", file, "omnigen2")[0]
    clip = host.call("ApplyLoraStack", model, clip, host.rows((host.put("loras", "te.safetensors", named), 1.0)))[1]
    for format, own in (("int8_convrot", clip), ("nvfp4", host.call("OptimizeTextEncoder", clip, "nvfp4")[0])):
        host.call("SaveCheckpoint", clip=own)
        found = load_file(max((models / "output" / "clip").iterdir()))[f"{layer}.weight"]
        assert torch.equal(found, dict(Recipe(exact, [lora], format).stream())[f"{layer}.weight"])


def test_gemmas_cut_embedding_gets_its_rows_back(models):
    shapes = {"model.embed_tokens.weight": (262_144, 32), "model.layers.33.input_layernorm.weight": (32,)}
    exact = llama_cpp.write(models / "gemma.gguf", "gemma3", samples.random_weights(shapes), "Q8_0")
    words = dict(Recipe(models / "gemma.gguf", dtype=torch.float32).stream())["model.embed_tokens.weight"]
    assert len(words) == llama.Gemma3_12B_Config.vocab_size
    assert torch.equal(words[:262_144], exact["model.embed_tokens.weight"])


def test_an_encoder_from_stable_diffusion_cpp_has_transformers_names_under_a_prefix(models):
    file, exact, _ = put("Qwen 2.5")
    gguf_samples.write(
        models / "text_encoders/sd.gguf", {f"text_encoders.llm.{k}": t for k, t in exact.items()}, "Q8_0"
    )
    found, expected = (encoded(host.call("LoadShardedTextEncoder", own, "omnigen2")[0]) for own in ("sd.gguf", file))
    assert answers.error(found, expected) < 0.03


@pytest.mark.parametrize("change", [{"intermediate_size": 512}, {"vocab_size": 300}])
def test_a_model_of_another_size_is_refused(monkeypatch, change):
    """Such as Mistral 7B, which the host takes for Llama 3."""
    monkeypatch.setitem(CASES, "Llama", (*CASES["Llama"][:4], SMALL | change))
    with answers.refused("te-Q8_0.gguf", "is not one that this ComfyUI knows", "that of the nearest model"):
        host.call("LoadShardedTextEncoder", put("Llama")[0], "hidream")


@pytest.mark.parametrize("first", ["a.gguf", "a.safetensors", "a_int8_convrot.safetensors", "a_nvfp4.safetensors"])
def test_encoders_that_the_host_builds_from_plain_layers_get_their_values(models, monkeypatch, first):
    """ACE-Step's first encoder never takes quantized weights, and its second only if the first file has some."""
    folder, exact, settings = models / "text_encoders", {}, {k: v for k, v in SMALL.items() if k != "hidden_size"}
    for name, kind in (("a", "Qwen3_06B_ACE15"), ("b", "Qwen3_2B_ACE15_lm")):
        real = getattr(llama, f"{kind}_Config")
        monkeypatch.setattr(llama, f"{kind}_Config", lambda real=real, **given: real(**given | settings))
        model = getattr(llama, kind)({}, None, "meta", comfy.ops.manual_cast)
        tensors = samples.random_weights({key: tuple(t.shape) for key, t in model.state_dict().items()})
        exact[name] = llama_cpp.write(folder / f"{name}.gguf", "qwen3", tensors, "Q8_0")
    files.save(folder / "a.safetensors", exact["a"])
    for format in ("int8_convrot", "nvfp4"):
        bake(Recipe(exact["a"], format=format), folder / f"a_{format}.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy.sd, LOAD.__name__, LOAD)
        clip, report = host.call("LoadShardedTextEncoder", first, "ace", "b.gguf")
    assert "cannot run it quantized" in report
    for name, encoder in (("a", "qwen3_06b"), ("b", "qwen3_2b")):
        weight = getattr(clip.cond_stage_model, encoder).transformer.model.layers[0].mlp.up_proj.weight
        limit = 0.1 if "nvfp4" in first else 0.01
        assert answers.error(weight.dequantize(), exact[name]["model.layers.0.mlp.up_proj.weight"]) < limit


def test_another_language_model_is_refused_by_name(models, cache_dir):
    tensors = samples.random_weights({"model.layers.0.mlp.up_proj.weight": (64, 64)})
    llama_cpp.write(models / "text_encoders" / "phi.gguf", "phi3", tensors, "Q8_0")
    with answers.refused("phi.gguf is a language model (phi3)", "only T5, UMT5"):
        host.call("LoadShardedTextEncoder", "phi.gguf")
    assert not cache_dir.exists()
