"""llama.cpp's text encoders, vision towers and tokenizers, against transformers and the tokenizers' own libraries."""

import base64
import json
import re
import shutil
from dataclasses import replace

import pytest
import samples
import torch
import transformers
from accelerate import init_empty_weights
from hypothesis import given
from hypothesis import strategies as st
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import ByteLevelBPETokenizer
from transformers.modeling_gguf_pytorch_utils import load_gguf_checkpoint

from support import answers, files, kitchen, llama_cpp
from support.answers import refused
from support.matrix import FULL
from weightlift import Recipe, bake, load_into
from weightlift.loaders.execute.executor import Executor
from weightlift.loaders.model.host import Host
from weightlift.loaders.plan import Policy, plan
from weightlift.loaders.quant import NARROW

TEXT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 400, "head_dim": 16}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "tie_word_embeddings": False}
T5 = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 2, "num_heads": 4, "vocab_size": 400}
TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64, "patch_size": 2}
SIGLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "T5": ("t5", "T5ForConditionalGeneration", T5),
    "T5 1.1": ("t5encoder", "T5EncoderModel", T5 | {"feed_forward_proj": "gated-gelu"}),
    "UMT5": ("t5encoder", "UMT5EncoderModel", T5),
    "Llama": ("llama", "LlamaForCausalLM", TEXT),
    "Mistral": ("mistral3", "MistralForCausalLM", TEXT),
    "Qwen 2.5": ("qwen2", "Qwen2ForCausalLM", TEXT),
    "Qwen 3": ("qwen3", "Qwen3ForCausalLM", TEXT),
    "Gemma 3": ("gemma3", "Gemma3ForCausalLM", TEXT),
}
WITH_TOWERS = {
    "qwen2vl": ("Qwen2_5_VLForConditionalGeneration", TOWER),
    "qwen3vl": ("Qwen3VLForConditionalGeneration", TOWER | {"deepstack_visual_indexes": [0, 1]}),
    "gemma3": ("Gemma3ForConditionalGeneration", SIGLIP | {"image_size": 56, "vision_use_head": False}),
}
PROMPT = "A red fox sleeps under a snowy pine at dawn, seen from above, in soft watercolour with visible paper grain."
TEXTS = st.lists(st.sampled_from([*"abe.,1 \né狐Ａ\U0001f98a", "  ", " the", "json", "<start_of_turn>"]))  # noqa: RUF001


def built(kind, settings):
    kind = getattr(transformers, kind)
    with init_empty_weights():
        model = kind(kind.config_class(**settings)).eval()
    model.tie_weights()
    return model


def random_tensors(model):
    return samples.random_weights({name: tuple(t.shape) for name, t in model.named_parameters()})


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("kind", ["F16", "Q8_0"])
def test_a_language_model_comes_back_as_transformers_has_it(tmp_path, name, kind):
    architecture, *how = MODELS[name]
    model, path = built(*how), tmp_path / "model.gguf"
    exact = llama_cpp.write(path, architecture, random_tensors(model), kind, (4, 2))
    load_into(model, Recipe(path, dtype=torch.float32))
    answers.assert_same(dict(model.named_parameters()), exact)
    words = {"input_ids": torch.arange(9)[None]} | (
        {"decoder_input_ids": torch.arange(9)[None]} if name == "T5" else {}
    )
    load_into(small := built(*how), path)
    assert answers.error(small(**words)[0], model(**words)[0]) < 0.2


def with_tower(folder, architecture, name="model-Q8_0.gguf", tower="mmproj-F16.gguf", **options):
    kind, vision = WITH_TOWERS[architecture]
    model = built(kind, {"text_config": TEXT, "vision_config": vision, "tie_word_embeddings": False})
    tensors = random_tensors(model)
    exact = llama_cpp.write(folder / name, architecture, tensors, "Q8_0")
    return model, exact | llama_cpp.write_tower(folder / tower, architecture, tensors, 64, "Q8_0", **options)


@pytest.mark.parametrize("architecture", ["qwen2vl", "qwen3vl"])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_vision_tower_is_found_beside_its_model(tmp_path, architecture, swapped):
    model, exact = with_tower(tmp_path, architecture, swapped=swapped)
    report = load_into(model, Recipe(tmp_path / "model-Q8_0.gguf", dtype=torch.float32))
    answers.assert_same(dict(model.named_parameters()), exact)
    assert "its vision tower is mmproj-F16.gguf" in report


def test_which_tower_is_taken(tmp_path):
    def tower_of(name):
        notes = Recipe(tmp_path / name).open().notes
        return next((note.removeprefix("its vision tower is ") for note in notes if "its vision" in note), None)

    with_tower(tmp_path, "qwen3vl", "Qwen3VL-8B-Q4_K_M.gguf", "mmproj-Qwen3VL-8B-F16.gguf")
    with_tower(tmp_path, "qwen2vl", "Qwen2.5-VL-7B-UD-Q4_K_XL.gguf", "other.gguf")
    assert tower_of("Qwen2.5-VL-7B-UD-Q4_K_XL.gguf") is None
    shutil.copy(tmp_path / "other.gguf", tmp_path / "mmproj-Qwen2.5-VL-7B-Tuned-F16.gguf")
    (note,) = (own for own in Recipe(tmp_path / "Qwen2.5-VL-7B-UD-Q4_K_XL.gguf").open().notes if "mmproj" in own)
    assert "Tuned-F16.gguf is named for another model, and is not used" in note
    for name in ("mmproj-model-f16-7B.gguf", "mmproj-BF16.gguf"):
        shutil.copy(tmp_path / "other.gguf", tmp_path / name)
        assert tower_of("Qwen2.5-VL-7B-UD-Q4_K_XL.gguf") == name
        (tmp_path / "mmproj-model-f16-7B.gguf").unlink(missing_ok=True)
    (tmp_path / "other.gguf").rename(tmp_path / "Qwen2.5-VL-7B-mmproj-BF16.gguf")
    assert tower_of("Qwen2.5-VL-7B-UD-Q4_K_XL.gguf") == "Qwen2.5-VL-7B-mmproj-BF16.gguf"
    assert tower_of("Qwen3VL-8B-Q4_K_M.gguf") == "mmproj-Qwen3VL-8B-F16.gguf"
    with refused("mmproj-BF16.gguf is a vision tower", "Pick its language model"):
        tower_of("mmproj-BF16.gguf")
    shutil.copy(tmp_path / "Qwen3VL-8B-Q4_K_M.gguf", tmp_path / "Qwen3VL-8B.i1-Q4_K_M.gguf")
    assert tower_of("Qwen3VL-8B.i1-Q4_K_M.gguf") == "mmproj-Qwen3VL-8B-F16.gguf"
    (tmp_path / "Qwen3VL-8B.i1-Q4_K_M.gguf").rename(tmp_path / "Tuned-Q8_0.gguf")
    with refused("needs its vision tower", "mmproj-Qwen3VL-8B-F16.gguf is named for", "mmproj-Tuned-Q8_0.gguf"):
        tower_of("Tuned-Q8_0.gguf")
    files.cut(tmp_path / "mmproj-Qwen3VL-8B-F16.gguf", 100)
    with refused("needs its vision tower", "mmproj-Qwen3VL-8B-F16.gguf is cut short"):
        tower_of("Qwen3VL-8B-Q4_K_M.gguf")
    (tmp_path / "mmproj-Qwen3VL-8B-F16.gguf").unlink()
    with refused("Qwen3VL-8B-Q4_K_M.gguf needs its vision tower", "Download the mmproj"):
        tower_of("Qwen3VL-8B-Q4_K_M.gguf")


def test_other_models_and_variants_are_refused_by_name(tmp_path):
    tensors = random_tensors(built(*MODELS["Llama"][1:]))
    llama_cpp.write(tmp_path / "gemma2.gguf", "gemma2", {n: t for n, t in tensors.items() if "attn" in n})
    with refused("gemma2.gguf is a language model (gemma2)", "only T5, UMT5", "safetensors"):
        Recipe(tmp_path / "gemma2.gguf").open()
    llama_cpp.write(tmp_path / "moe.gguf", "llama", tensors | {"model.layers.0.mlp.gate.weight": torch.ones(4, 64)})
    with refused("moe.gguf is a variant", "blk.0.ffn_gate_inp.weight"):
        Recipe(tmp_path / "moe.gguf").open()
    llama_cpp.write(path := tmp_path / "heads.gguf", "llama", tensors, fields=lambda writer: writer.add_head_count(5))
    with refused("heads.gguf is damaged", "count of heads"):
        Recipe(path).open()


def trained_tokenizer(folder, **options):
    SentencePieceTrainer.train(
        sentence_iterator=iter(json.__doc__.splitlines()),
        model_prefix=str(folder / "trained"),
        vocab_size=390,
        byte_fallback=True,
        minloglevel=2,
        **options,
    )
    return (folder / "trained.model").read_bytes()


def baked_tokenizer(folder, name, fields):
    architecture, *how = MODELS[name]
    llama_cpp.write(folder / "model.gguf", architecture, random_tensors(built(*how)), "Q8_0", (4, 2), fields)
    return files.read(bake(folder / "model.gguf", folder / "out.safetensors").files[0]).get("spiece_model")


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory, flan_t5):
    """Each as `bake` rebuilds it, and the original: UMT5's kind, T5's with its map of characters, and Gemma's kind."""
    folder, special = tmp_path_factory.mktemp("tokenizers"), ["<start_of_turn>", "<pad>", "<eos>", "<bos>", "<unk>"]
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "eos_piece": "<eos>", "bos_piece": "<bos>"}
    added = {"user_defined_symbols": ["<start_of_turn>", "▁▁", "\n"], "add_dummy_prefix": False}
    normalizer = json.loads((flan_t5 / "tokenizer.json").read_text(encoding="utf-8"))["normalizer"]
    table = base64.b64decode(normalizer.get("normalizers", [normalizer])[0]["precompiled_charsmap"])
    originals = [
        ("UMT5", trained_tokenizer(folder, **plain), "t5", 400, {"remove_extra_whitespaces": False}),
        ("UMT5", (flan_t5 / "spiece.model").read_bytes(), "t5", 32128, {"precompiled_charsmap": table}),
        (
            "Gemma 3",
            trained_tokenizer(folder, model_type="bpe", **plain, **ids, **added),
            "llama",
            400,
            {"special": special, "added": ["▁▁", "\n"]},
        ),
    ]
    pairs = []
    for name, original, *how, options in originals:
        fields = llama_cpp.sentencepiece_fields(original, *how, **options)
        rebuilt = baked_tokenizer(tmp_path_factory.mktemp("baked"), name, fields).numpy().tobytes()
        ends = {"add_bos": name == "Gemma 3", "add_eos": True}
        pairs.append([SentencePieceProcessor(model_proto=model, **ends) for model in (rebuilt, original)])
    return pairs


@given(parts=TEXTS | st.just([PROMPT]))
def test_a_rebuilt_tokenizer_gives_the_originals_tokens(tokenizers, parts):
    for ours, theirs in tokenizers:
        assert ours.encode("".join(parts)) == theirs.encode("".join(parts))


def test_mistrals_rebuilt_tokens_spell_what_the_original_encodes(tmp_path):
    original, special = ByteLevelBPETokenizer(), ["<unk>", "<s>", "</s>"]
    original.train_from_iterator([json.__doc__], 400, special_tokens=special, show_progress=False)
    fields, (architecture, *how) = llama_cpp.tekken_fields(original, len(special)), MODELS["Mistral"]
    llama_cpp.write(tmp_path / "model.gguf", architecture, random_tensors(built(*how)), "Q8_0", (4, 2), fields)
    baked = files.read(bake(tmp_path / "model.gguf", tmp_path / "out.safetensors").files[0])
    tekken = json.loads(baked["tekken_model"].numpy().tobytes())
    assert [own["token_str"] for own in tekken["special_tokens"]] == special
    first = tekken["config"]["default_num_special_tokens"]
    spelling = {first + own["rank"]: base64.b64decode(own["token_bytes"]) for own in tekken["vocab"]}
    for words in (PROMPT, json.__doc__, "".join(map(chr, range(0x800))) + "狐\U0001f98a"):
        assert b"".join(spelling[number] for number in original.encode(words).ids) == words.encode()


def test_a_tokenizer_is_only_rebuilt_where_it_is_needed_and_its_lack_is_named(tmp_path_factory):
    for name in ("T5 1.1", "Llama", "Qwen 3"):
        assert baked_tokenizer(tmp_path_factory.mktemp("none"), name, lambda writer: None) is None
    for name in ("UMT5", "Gemma 3"):
        with refused("model.gguf", "lacks the tokenizer"):
            baked_tokenizer(tmp_path_factory.mktemp("lacking"), name, lambda writer: None)


@pytest.fixture(scope="module", params=["t5_base", "smollm"])
def trained(request, tmp_path_factory):
    """A trained encoder's class and config, its weights, and its F16 GGUF."""
    folder, path = request.getfixturevalue(request.param), tmp_path_factory.mktemp("trained") / "F16.gguf"
    is_t5 = request.param == "t5_base"
    kind = transformers.T5EncoderModel if is_t5 else transformers.LlamaForCausalLM
    model = kind.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    config, weights = model.config, dict(model.named_parameters())
    heads = config.num_attention_heads, getattr(config, "num_key_value_heads", config.num_attention_heads)
    llama_cpp.write(path, "t5encoder" if is_t5 else "llama", weights, "F16", heads, llama_cpp.config_fields(config))
    yield model, transformers.AutoTokenizer.from_pretrained(folder)(PROMPT, return_tensors="pt").input_ids, path
    shutil.rmtree(path.parent)


@llama_cpp.needed
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q8_0", "Q6_K", "Q5_K", "Q4_K"])
def test_trained_models_from_llama_cpps_quantizer(trained, kind):
    """transformers reads the GGUF for itself. Then its model gets what a ComfyUI with every format would hold."""
    original, words, source = trained
    llama_cpp.run("llama-quantize", source, path := source.with_name(f"{kind}.gguf"), kind)
    with init_empty_weights():
        ours = type(original)(original.config).eval()
    ours.tie_weights()
    theirs = load_gguf_checkpoint(str(path), return_tensors=True, model_to_load=ours)["tensors"]
    load_into(ours, Recipe(path, dtype=torch.float32))
    decoded = dict(ours.named_parameters())
    answers.assert_same(
        decoded, {name: theirs.get(name, theirs.get("encoder.embed_tokens.weight")) for name in decoded}
    )

    def output(weights):
        return torch.func.functional_call(original, weights, (words,), {"output_hidden_states": True}).hidden_states[-1]

    linear = frozenset(f"{name}.weight" for name, layer in ours.named_modules() if type(layer) is torch.nn.Linear)
    model = replace(Recipe(path).open(), linear=linear)
    made = plan(model, {}, Policy(gguf=Host(NARROW)))
    steps = [
        step for step in made.steps if step.codec and (FULL or re.search(r"\.[45]\.(?:layer|mlp|self)", step.name))
    ]
    rounded = kitchen.decoded({n: t for result in Executor("cpu").run(steps) for n, t in result.tensors().items()})
    exact = dict(original.named_parameters())
    for step in steps:
        before, after = (answers.decibels(own[step.name], exact[step.name]) for own in (decoded, rounded))
        assert before - after <= 1.5 or (step.codec.bits == 8 and after > 36), step.name
    assert any(step.codec.bits < 8 for step in steps) == (kind in ("Q5_K", "Q4_K"))
    before, after = (answers.error(output(own), output(exact)) for own in (decoded, decoded | rounded))
    assert after < 1.2 * before or (kind == "Q8_0" and after < 0.1)
    path.unlink()
