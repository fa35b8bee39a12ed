"""The main job on published weights, through the queue: Stable Audio's T5, with a LoRA as PEFT saves it."""

import shutil
from pathlib import Path

import graphs
import peft
import pytest
import torch
import transformers

from support import answers, served

PROMPT = "A slow piano melody over soft rain, with distant thunder and a warm double bass."


@pytest.fixture
def t5(server, t5_base):
    """Its shards and the LoRA in the server's folders, and what transformers gives without and with that."""
    folders = [server.base / own for own in ("models/text_encoders/t5", "models/loras/t5_peft", "output/clip/t5")]
    model = transformers.T5EncoderModel.from_pretrained(t5_base).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(t5_base)
    model.save_pretrained(folders[0], max_shard_size="150MB")
    tokenizer.save_pretrained(folders[0])
    tokens = tokenizer(PROMPT, return_tensors="pt")
    with torch.no_grad():
        plain = model(**tokens).last_hidden_state
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=32, target_modules=["v", "o", "wi"])).eval()
        for name, parameter in model.named_parameters():
            parameter += torch.randn_like(parameter) * 0.25 * ("lora_B" in name)
        model.save_pretrained(folders[1])
        yield plain, model(**tokens).last_hidden_state
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)


def encoded(server, graph, clip):
    """The prompt's conditioning."""
    nodes = {
        "text": {"class_type": "CLIPTextEncode", "inputs": {"clip": clip, "text": PROMPT}},
        "plain": {"class_type": "ConditioningAsLatent", "inputs": {"conditioning": ["text", 0]}},
        "latent": {"class_type": "SaveLatent", "inputs": {"samples": ["plain", 0], "filename_prefix": "latent"}},
    }
    return served.latent_of(server, server.run(graph | nodes))


def test_t5_base_is_loaded_stacked_quantized_and_saved_as_transformers_computes_it(server, t5):
    plain, expected = t5
    stack = graphs.stack([("t5_peft/adapter_model.safetensors", 1.0)], clip=["clip", 0], on_unmatched="error")
    graph = graphs.chain(graphs.load("wan"), stack) | {
        "clip": {"class_type": "WeightliftLoadShardedTextEncoder", "inputs": {"encoder": "t5", "type": "stable_audio"}},
        "small": {
            "class_type": "WeightliftOptimizeTextEncoder",
            "inputs": {"clip": ["2", 1], "format": "int8_convrot"},
        },
    }
    saving = {"clip": ["small", 0], "filename_prefix": "clip/t5/saved"}
    save = {"save": {"class_type": "WeightliftSaveCheckpoint", "inputs": saving}}
    found = [encoded(server, graph, clip) for clip in (["clip", 0], ["2", 1])]
    found.append(encoded(server, graph | save, ["small", 0]))
    (path,) = (server.base / "output" / "clip" / "t5").iterdir()
    stock = {
        "stock": {
            "class_type": "CLIPLoader",
            "inputs": {"clip_name": str(Path("t5", path.name)), "type": "stable_audio"},
        }
    }
    found.append(encoded(server, stock, ["stock", 0]))
    loaded, stacked, small, saved = (own[:, : plain.shape[1]] for own in found)
    assert answers.error(expected, plain) > 0.1
    assert answers.error(loaded, plain) < 1e-4
    assert answers.error(stacked - plain, expected - plain) < 0.01
    assert answers.error(small, expected) < 0.02
    assert answers.error(small - plain, expected - plain) < 0.12
    assert answers.error(saved, small) < 2e-3
